// The definitions of routing and aligning, bound to the library.
#pragma once

#include <string_view>

#include "bench/operator.h"
#include "dropforge/moe.h"

namespace dropforge::bench {

/// From the input `logits` and the options beside it.
moe::RouteArgs router_of(const Arguments& x, const Tensor& weights, const Tensor& ids);

const Operator* find_moe(std::string_view definition);

}  // namespace dropforge::bench
