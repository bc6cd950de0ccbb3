// Runs a validated top-k.
#pragma once

#include "attention/sparse/top_k/ranking.h"
#include "core/device.h"

namespace dropforge::sparse {

void rank(const Ranking& p, Device device, Stream stream);

namespace cuda {
void launch_top_k(const Ranking& p, const DeviceFacts& card, Stream stream);
}

}  // namespace dropforge::sparse
