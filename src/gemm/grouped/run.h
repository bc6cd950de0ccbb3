// The last of a grouped product's three steps, which tests also call with plans of their own.
#pragma once

#include "gemm/grouped/plan.h"

namespace dropforge::gemm::grouped {

/// For a call that has work, and a plan whose workspace is large enough.
void run(const Call& call, const Plan& plan, Stream stream);

}  // namespace dropforge::gemm::grouped
