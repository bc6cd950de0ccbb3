// The product in plain fp64 loops over threads. It is also what runs on the CPU.
#pragma once

#include "gemm/params.h"

namespace dropforge::gemm {

void run_reference(const Params& p);

}  // namespace dropforge::gemm
