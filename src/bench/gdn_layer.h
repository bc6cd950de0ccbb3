// The definitions of the Gated DeltaNet layer and of its parts, bound to the library.
#pragma once

#include <string_view>

#include "bench/operator.h"

namespace dropforge::bench {

const Operator* find_gdn_layer(std::string_view definition);

}  // namespace dropforge::bench
