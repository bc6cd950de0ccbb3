// The definitions of products with FP4 and FP8 weights, bound to the library.
#pragma once

#include <string_view>

#include "bench/operator.h"

namespace dropforge::bench {

const Operator* find_gemm(std::string_view definition);

}  // namespace dropforge::bench
