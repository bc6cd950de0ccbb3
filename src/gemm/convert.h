// The conversions of quantized.h, on operands that are already checked and whose card is current.
#pragma once

#include "gemm/matrix.h"

namespace dropforge::gemm {

void run_quantize(const Dense& x, const Matrix& out, Rule rule, Device device, Stream stream);
void run_dequantize(const Matrix& x, const Dense& out, Device device, Stream stream);
/// Between equal dtypes, or to a wider one.
void run_copy(const Dense& x, const Dense& out, Device device, Stream stream);

}  // namespace dropforge::gemm
