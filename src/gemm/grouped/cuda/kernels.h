// Hopper's grouped product. Each takes a call that has work, on the current card.
#pragma once

#include "core/device.h"
#include "gemm/grouped/plan.h"

namespace dropforge::gemm::grouped {

struct Launch {
  const Plan& plan;
  const Grouping& grouping;
  Device device;
  const DeviceFacts& card;
  Stream stream;
};

void zero_counter(int* counter, Stream stream);

// By the tensor cores' type.
void launch_16_bit(const Launch& launch);
void launch_fp8(const Launch& launch);

}  // namespace dropforge::gemm::grouped
