// What every backend's top-k shares: the order of scores, and how a choice is written.
#pragma once

#include <bit>
#include <cstdint>

#include "attention/sparse/cache.h"
#include "attention/sparse/ranges.h"

namespace dropforge::sparse {

struct Ranking {
  int rows = 0;
  int first_row = 0;  ///< of all tensors but `scores`, which may be a piece
  int k = 0;
  int pinned_first = 0;
  int pinned_last = 0;
  Heads scores;  ///< Its heads are the columns.
  RowRanges ranges;
  Integers counts;
  Pages pages;
  std::int32_t* indices = nullptr;
  std::int64_t row_stride = 0;
  std::int64_t column_stride = 0;

  [[nodiscard]] constexpr int width() const { return (k + 1) * ranges.group - 1; }
};

/// One row of scores. Its keys are numbered from its start.
class RankedRow {
 public:
  DROPFORGE_HOST_DEVICE RankedRow(const Ranking& p, int scores_row)
      : p_(p),
        scores_row_(scores_row),
        row_(p.first_row + scores_row),
        range_(p.ranges.of(row_, p.scores.heads)),
        wanted_(attention::clip(p.counts.at(p.k, row_), std::min(p.k, range_.size()))) {}

  [[nodiscard]] constexpr int size() const { return range_.size(); }
  [[nodiscard]] constexpr int wanted() const { return wanted_; }

  /// Rises with the score, and is the same for both zeros and for all NaNs.
  [[nodiscard]] DROPFORGE_HOST_DEVICE std::uint32_t merit(int key) const {
    constexpr std::uint32_t kZero = 0x80000000;
    const auto bits =
        std::bit_cast<std::uint32_t>(p_.scores.value({0, scores_row_}, range_.begin + key));
    const std::uint32_t magnitude = bits & ~kZero;
    if (key < p_.pinned_first || key >= size() - p_.pinned_last) return kZero + kInfinityBits + 2;
    if (magnitude > kInfinityBits) return kZero + kInfinityBits + 1;
    return bits == magnitude ? kZero + magnitude : kZero - magnitude;
  }

  /// Writes the key that comes `place`th among the chosen.
  DROPFORGE_HOST_DEVICE void choose(int place, int key) const {
    const int group = p_.ranges.group;
    for (int i = 0; i < group; ++i) write(place * group + i, p_.pages.slot(row_, key * group + i));
  }

  /// Writes the columns after the chosen keys': every `step`th, from the `first`.
  DROPFORGE_HOST_DEVICE void finish(int first, int step) const {
    const int group = p_.ranges.group, tail = p_.ranges.tail(row_, range_);
    for (int i = first; i < p_.width() - wanted_ * group; i += step) {
      write(wanted_ * group + i, i < tail ? p_.pages.slot(row_, size() * group + i) : -1);
    }
  }

 private:
  DROPFORGE_HOST_DEVICE void write(int column, int index) const {
    p_.indices[row_ * p_.row_stride + column * p_.column_stride] = index;
  }

  const Ranking& p_;
  int scores_row_;
  int row_;
  Range range_;
  int wanted_;
};

}  // namespace dropforge::sparse
