// The definitions of speculative decoding, bound to gdn::verify and gdn::commit.
#pragma once

#include <string_view>

#include "bench/operator.h"

namespace dropforge::bench {

const Operator* find_gdn_verify(std::string_view definition);

}  // namespace dropforge::bench
