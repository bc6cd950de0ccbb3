// The recurrence in plain fp64 loops, which every backend is judged against.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "gdn/params.h"

namespace dropforge::gdn {

/// What one token does to a head's state.
struct ReferenceToken {
  std::vector<double> decay;  ///< [K]
  std::vector<double> k;      ///< [K]
  std::vector<double> u;      ///< [V]
};

/// One value head of one sequence, not rounded.
struct ReferenceHead {
  std::vector<double> out;              ///< [end - begin, V]
  std::vector<double> state;            ///< [V, K]
  std::vector<ReferenceToken> journal;  ///< the first tokens, up to p.journal.capacity
};

/// Runs value head `head` over tokens [begin, end), from slot `slot` of p.source, or from zero if
/// `slot` is negative. `p` describes host memory, which is only read.
ReferenceHead reference_head(const Params& p, int head, int begin, int end, std::int64_t slot);

/// The same over any tokens of the batch, in the order given: a path through a tree of drafts.
ReferenceHead reference_path(const Params& p, int head, std::span<const int> tokens,
                             std::int64_t slot);

/// The [V, K] state after these entries of a row of p.journal.
std::vector<double> reference_replay(const Params& p, std::int64_t row, int head,
                                     std::span<const int> entries, std::int64_t slot);

}  // namespace dropforge::gdn
