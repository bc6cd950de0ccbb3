// The conversions of quantized.h, on operands that are already checked and whose card is current.
// With `counts`, they convert only that many rows of each matrix, whose blocks are one row high.
#pragma once

#include "core/indices.h"
#include "gemm/matrix.h"

namespace dropforge::gemm {

void run_quantize(const Dense& x, const Matrix& out, Rule rule, Device device, Stream stream,
                  Indices counts = {});
void run_dequantize(const Matrix& x, const Dense& out, Device device, Stream stream,
                    Indices counts = {});
/// Between equal dtypes, or to a wider one.
void run_copy(const Dense& x, const Dense& out, Device device, Stream stream, Indices counts = {});

}  // namespace dropforge::gemm
