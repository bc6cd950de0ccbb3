// Runs a validated dense product.
#pragma once

#include "core/device.h"
#include "gemm/dense/params.h"

namespace dropforge::dense {

/// `card` is null for the CPU. With fewer SMs than the real one, small shapes reach every kernel.
/// Operands are copied to the workspace only if it has room for all that need it.
void run(const Call& given, const DeviceFacts* card, Workspace workspace, Stream stream);

}  // namespace dropforge::dense
