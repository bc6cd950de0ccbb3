// Runs a validated dense product.
#pragma once

#include "core/device.h"
#include "gemm/dense/params.h"

namespace dropforge::dense {

/// `card` is null for the CPU. With fewer SMs than the real one, small shapes reach every kernel.
void run(const Call& call, const DeviceFacts* card, Stream stream);

}  // namespace dropforge::dense
