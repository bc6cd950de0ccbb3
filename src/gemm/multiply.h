// The last of a product's three steps, which tests also call with schedules of their own.
#pragma once

#include "core/indices.h"
#include "gemm/plan.h"

namespace dropforge::gemm {

/// For a call that is not empty, and a plan whose workspace is large enough.
void run(const Call& call, const Plan& plan, Stream stream);

/// Writes what the plan keeps of A in the workspace, or only `counts` rows of each matrix. The
/// call's card is current.
void stage_activations(const Call& call, const Plan& plan, Stream stream, Indices counts = {});

}  // namespace dropforge::gemm
