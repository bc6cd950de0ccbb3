// The layer's last step: each token's weighted sum of its slots' results, in the order of the
// slots.
#pragma once

#include "core/choices.h"
#include "core/device.h"
#include "moe/params.h"

namespace dropforge::moe {

struct CombineParams {
  Table results;  ///< [T * top-k, H] in 16 bits. Rows are aligned, and padded to kResultRun values.
  Table weights;  ///< Without data they are all 1.
  Table out;
  SlotIds ids;
  LocalExperts experts;
  int top_k = 0;
};

constexpr int kResultRun = 8;

/// On the CPU, in fp64.
void run_reference(const CombineParams& p);

namespace cuda {

void launch_combine(const CombineParams& p, const DeviceFacts& card, Stream stream);

}  // namespace cuda
}  // namespace dropforge::moe
