// The kernels of sparse attention. Each takes a call that has work, on the current card.
#pragma once

#include "attention/sparse/plan.h"
#include "core/device.h"

namespace dropforge::sparse::cuda {

struct Launch {
  const Plan& plan;
  Device device;
  const DeviceFacts& card;
  Stream stream;
};

void launch_general(const Launch& to);
void launch_narrow(const Launch& to);
void launch_runs(const Launch& to);
void launch_wide(const Launch& to);

}  // namespace dropforge::sparse::cuda
