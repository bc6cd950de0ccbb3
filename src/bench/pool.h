// The definition of the mean of a cache's slots, bound to the library.
#pragma once

#include <string_view>

#include "bench/operator.h"

namespace dropforge::bench {

const Operator* find_pool(std::string_view definition);

}  // namespace dropforge::bench
