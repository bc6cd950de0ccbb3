// The definitions of grouped products, bound to the library.
#pragma once

#include <string_view>

#include "bench/operator.h"

namespace dropforge::bench {

const Operator* find_grouped(std::string_view definition);

}  // namespace dropforge::bench
