// Activations and RMSNorm, for the judge.
#pragma once

#include <string_view>

#include "bench/operator.h"

namespace dropforge::bench {

const Operator* find_rowwise(std::string_view definition);

}  // namespace dropforge::bench
