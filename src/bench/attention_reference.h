// Seeded samples of attention, in fp64.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>

#include "bench/compare.h"
#include "dropforge/attention.h"

namespace dropforge::bench {

/// Of an input of the call, as Arguments gives it.
using PeriodOf = std::function<std::size_t(const Tensor&)>;

/// A group of the output `out_name` is a token's head, or enough neighbours for 128 values. Small
/// calls are checked whole. Of others it takes the first and last token of every request, each
/// token that sees no key, and seeded picks from equal stretches of the rest.
Reference sample_attention(const attention::Args& args, const PeriodOf& period_of,
                           const std::string& out_name, std::uint64_t seed);

}  // namespace dropforge::bench
