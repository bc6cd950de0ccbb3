// The dense product's kernels. Each takes a call whose `out` is not empty, on the current card.
#pragma once

#include "gemm/dense/plan.h"

namespace dropforge::dense::cuda {

struct Launch {
  const Params& p;
  Plan plan;
  Device device;
  const DeviceFacts& card;
  Stream stream;
};

void launch_copy(const Copy& copy, const Launch& launch);
void launch_general(const Launch& launch);
void launch_wide(const Launch& launch);
void launch_narrow(const Launch& launch);

}  // namespace dropforge::dense::cuda
