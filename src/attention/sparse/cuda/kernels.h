// The launchers of the sparse operators' kernels, but for those of items.h.
#pragma once

#include "attention/sparse/params.h"
#include "attention/sparse/ranking.h"
#include "core/device.h"

namespace dropforge::sparse::cuda {

void launch_top_k(const Ranking& p, const DeviceFacts& card, Stream stream);
void launch_general(const Params& p, const DeviceFacts& card, Stream stream);

}  // namespace dropforge::sparse::cuda
