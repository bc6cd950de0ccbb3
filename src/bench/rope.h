// The definitions of RoPE with the append to a cache, bound to the library.
#pragma once

#include <string_view>

#include "bench/operator.h"

namespace dropforge::bench {

const Operator* find_rope(std::string_view definition);

}  // namespace dropforge::bench
