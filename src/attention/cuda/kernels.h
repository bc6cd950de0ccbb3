// The family's kernels. Each takes a call that has work, on the current card.
#pragma once

#include "attention/merge.h"
#include "attention/plan.h"
#include "attention/rope.h"
#include "core/device.h"

namespace dropforge::attention::cuda {

struct Launch {
  const Plan& plan;
  Device device;
  const DeviceFacts& card;
  Stream stream;
};

void launch_general(const Launch& to, int max_queries);
void launch_prefill(const Launch& to);
void launch_decode(const Launch& to);
void launch_latent(const Launch& to);
/// After either of the last two, for the units that they cut.
void launch_join(const Launch& to);

void launch_merge(const MergeParams& p, const DeviceFacts& card, Stream stream);
void launch_rope(const RopeParams& p, const DeviceFacts& card, Stream stream);

}  // namespace dropforge::attention::cuda
