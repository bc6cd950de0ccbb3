// The definition of the merge of partial attention, bound to the library.
#pragma once

#include <string_view>

#include "bench/operator.h"

namespace dropforge::bench {

const Operator* find_merge(std::string_view definition);

}  // namespace dropforge::bench
