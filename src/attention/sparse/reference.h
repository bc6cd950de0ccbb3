// Sparse attention in fp64 loops, on threads. It is the CPU's path.
#pragma once

#include "attention/sparse/params.h"

namespace dropforge::sparse {

void run_reference(const Params& p);

}  // namespace dropforge::sparse
