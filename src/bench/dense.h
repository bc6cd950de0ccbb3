// The definitions of the dense product and the gated MLP, bound to the library.
#pragma once

#include <string_view>

#include "bench/operator.h"

namespace dropforge::bench {

const Operator* find_dense(std::string_view definition);

}  // namespace dropforge::bench
