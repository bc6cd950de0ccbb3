// The definition of native sparse attention, bound to the library.
#pragma once

#include <string_view>

#include "bench/operator.h"

namespace dropforge::bench {

const Operator* find_nsa(std::string_view definition);

}  // namespace dropforge::bench
