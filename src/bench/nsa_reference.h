// Seeded samples of native sparse attention, in fp64.
#pragma once

#include <cstdint>
#include <vector>

#include "bench/attention_reference.h"
#include "bench/rows.h"
#include "dropforge/nsa.h"

namespace dropforge::bench {

/// The first block, a token's own, and the one before that.
constexpr int kPinnedBlocks = 3;

/// Throws ArgumentError unless the offsets rise from 0 to all the tokens.
std::vector<Span> sequences_of(const sparse::NsaArgs& args);

/// Of "out". The call has offsets and all three gates, and chooses at least kPinnedBlocks.
///
/// A token whose choice hangs on a near tie has several right results. It is no sample, and the
/// next stands in for it. In every sample, then, only one choice is right.
Reference sample_nsa(const sparse::NsaArgs& args, const PeriodOf& period_of, std::uint64_t seed);

}  // namespace dropforge::bench
