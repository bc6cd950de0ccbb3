// The definitions of attention, ours and FlashInfer's, bound to the library.
#pragma once

#include <string_view>

#include "bench/operator.h"

namespace dropforge::bench {

const Operator* find_attention(std::string_view definition);

}  // namespace dropforge::bench
