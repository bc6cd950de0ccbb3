// Runs a validated top-k.
#pragma once

#include "attention/sparse/top_k/plan.h"
#include "attention/sparse/top_k/ranking.h"
#include "core/device.h"

namespace dropforge::sparse {

void rank(const Ranking& p, Device device, Stream stream);

namespace cuda {
void launch_short_rows(const Ranking& p, const DeviceFacts& card, Stream stream);
void launch_long_rows(const Ranking& p, const LongRowPlan& plan, Device device, Stream stream);
}  // namespace cuda

}  // namespace dropforge::sparse
