// The definitions of the FP4 and FP8 quantisers, bound to the library.
#pragma once

#include <string_view>

#include "bench/operator.h"

namespace dropforge::bench {

const Operator* find_quantize(std::string_view definition);

}  // namespace dropforge::bench
