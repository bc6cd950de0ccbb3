// The product in plain fp64 loops over threads. It is also what runs on the CPU.
#pragma once

#include "gemm/grouping.h"
#include "gemm/params.h"

namespace dropforge::gemm {

void run_reference(const Params& p, const Grouping& g);

}  // namespace dropforge::gemm
