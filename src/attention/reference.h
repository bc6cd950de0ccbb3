// The CPU's path: plain loops in fp64, on threads.
#pragma once

#include "attention/params.h"

namespace dropforge::attention {

void run_reference(const Params& p);

}  // namespace dropforge::attention
