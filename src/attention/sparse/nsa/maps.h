// Turns the sequences' offsets, which the host never sees, into the integers that the steps take.
//
// Tokens are numbered through the batch, and so are blocks. Sequence s has those from
// offsets[s] / block_size + s on, which leaves room for its incomplete one whatever the lengths.
#pragma once

#include <algorithm>
#include <cstdint>

#include "attention/requests.h"
#include "attention/sparse/integers.h"

namespace dropforge::sparse::native {

using attention::Range;

struct Sequences {
  Integers offsets;
  int length = 0;  ///< of each, if there are no offsets
  int count = 0;
  int tokens = 0;
  int block_size = 1;

  [[nodiscard]] constexpr int blocks() const { return tokens / block_size + count + 1; }

  [[nodiscard]] DROPFORGE_HOST_DEVICE int start(int s) const {
    s = attention::clip(s, count);
    return attention::clip(offsets.at(s * length, s), tokens);
  }
  [[nodiscard]] DROPFORGE_HOST_DEVICE int first_block(int s) const {
    return start(s) / block_size + s;
  }

  /// -1 and `count` stand for the padding at either end, and have no tokens.
  [[nodiscard]] DROPFORGE_HOST_DEVICE Range at(int s) const {
    return Range::within(tokens, start(s), start(s + 1));
  }

  /// The last, from -1 to `count`, that has begun.
  template <class HasBegun>
  [[nodiscard]] DROPFORGE_HOST_DEVICE int find(HasBegun has_begun) const {
    int low = -1;
    for (int high = count + 1; high - low > 1;) {
      const int middle = (low + high) / 2;
      (has_begun(middle) ? low : high) = middle;
    }
    return low;
  }
};

/// An item is a token. Padding gets empty ranges.
struct TokenMap {
  int rows = 0;
  int columns = 1;
  Sequences sequences;
  Range* keys = nullptr;    ///< [tokens]: its sequence, up to and with itself
  Range* blocks = nullptr;  ///< [tokens]: the blocks that those lie in

  template <class Real>
  DROPFORGE_HOST_DEVICE void run(int token, int /*column*/) const {
    const int s = sequences.find([&](int i) { return sequences.start(i) <= token; });
    const Range own = sequences.at(s);
    const int first = sequences.first_block(s);
    const bool padding = own.size() == 0;
    keys[token] = padding ? Range{} : Range{own.begin, token + 1};
    blocks[token] =
        padding ? Range{} : Range{first, first + (token - own.begin) / sequences.block_size + 1};
  }
};

/// An item is a member of a block.
///
/// The compressed branch's mask is a staircase, with a step for each block: the tokens that see all
/// blocks before it, and not itself. A step is a request of dense attention. Read as offsets, the
/// steps' ranges are every other request, so their keys can overlap; those between have no queries.
struct BlockMap {
  int rows = 0;
  int columns = 0;
  Sequences sequences;
  std::int32_t* members = nullptr;  ///< [blocks, columns]: tokens, or -1 in an incomplete block
  Range* step_queries = nullptr;    ///< [blocks]
  Range* step_keys = nullptr;       ///< [blocks]

  template <class Real>
  DROPFORGE_HOST_DEVICE void run(int block, int member) const {
    const int s = sequences.find([&](int i) { return sequences.first_block(i) <= block; });
    const Range own = sequences.at(s);
    const int first = sequences.first_block(s);
    const std::int64_t begin = own.begin + std::int64_t{block - first} * sequences.block_size;
    const std::int64_t end = begin + sequences.block_size;
    const bool complete = begin >= own.begin && end <= own.end;
    members[std::int64_t{block} * columns + member] = complete ? begin + member : -1;
    if (member != 0) return;

    // A block is seen from its own last token on.
    const auto inside = [&](std::int64_t token) {
      return static_cast<int>(std::clamp<std::int64_t>(token, own.begin, own.end));
    };
    step_queries[block] = {inside(begin - 1), inside(end - 1)};
    step_keys[block] = {first, block};
  }
};

}  // namespace dropforge::sparse::native
