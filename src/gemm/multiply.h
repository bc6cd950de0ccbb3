// The last of a product's three steps, which tests also call with schedules of their own.
#pragma once

#include "gemm/plan.h"

namespace dropforge::gemm {

/// For a call that is not empty, and a plan whose workspace is large enough.
void run(const Call& call, const Plan& plan, Stream stream);

/// Null for the CPU.
const DeviceFacts* card_of(Device device);
/// Writes what the plan keeps of A in the workspace. The call's card is current.
void stage_activations(const Call& call, const Plan& plan, Stream stream);

}  // namespace dropforge::gemm
