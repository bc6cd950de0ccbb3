// The dense product in fp64 loops on threads. It is also the CPU's backend.
#pragma once

#include "gemm/dense/params.h"

namespace dropforge::dense {

void run_reference(const Params& p);

}  // namespace dropforge::dense
