// Replays a journal on the CPU.
#pragma once

#include "gdn/params.h"

namespace dropforge::gdn::cpu {

void commit(const Params& p);

}  // namespace dropforge::gdn::cpu
