// Cross entropy, for the judge.
#pragma once

#include <string_view>

#include "bench/operator.h"

namespace dropforge::bench {

const Operator* find_loss(std::string_view definition);

}  // namespace dropforge::bench
