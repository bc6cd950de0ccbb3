// The kernels of sparse attention. Each takes a call that has work, on the current card.
#pragma once

#include "attention/sparse/params.h"
#include "core/device.h"

namespace dropforge::sparse::cuda {

void launch_general(const Params& p, const DeviceFacts& card, Stream stream);

}  // namespace dropforge::sparse::cuda
