// The definitions of a whole layer of experts, ours and the MLSys 2026 contest's, bound to the
// library.
#pragma once

#include <string_view>

#include "bench/operator.h"

namespace dropforge::bench {

const Operator* find_moe_layer(std::string_view definition);

}  // namespace dropforge::bench
