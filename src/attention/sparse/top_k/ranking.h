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

/// Of a key that does not exist. Every score's merit is far above it.
constexpr std::uint32_t kNoMerit = 0;

/// Rises with the score, and is the same for both zeros and for all NaNs.
constexpr std::uint32_t merit_of(float score) {
  constexpr std::uint32_t kZero = 0x80000000;
  const auto bits = std::bit_cast<std::uint32_t>(score);
  const bool negative = bits - kZero <= kInfinityBits;  // which a NaN never is
  return std::min(negative ? -bits : bits | kZero, kZero + kInfinityBits + 1);
}

/// One row of scores. Its keys are those that have to compete, numbered from 0: pinned keys do not,
/// and none does in a row that takes them all.
class RankedRow {
 public:
  DROPFORGE_HOST_DEVICE RankedRow(const Ranking& p, int scores_row)
      : p_(p), scores_row_(scores_row) {
    const int count = p.counts.at(p.k, row());
    range_ = p.ranges.of(row(), p.scores.heads);
    const int all = range_.size();
    taken_ = attention::clip(count, std::min(p.k, all));
    open_ = Range::within(all, taken_ == all ? all : p.pinned_first, all - p.pinned_last);
  }

  [[nodiscard]] constexpr int size() const { return open_.size(); }

  /// Fewer than size(), unless it is 0.
  [[nodiscard]] constexpr int wanted() const {
    return std::max(taken_ - (range_.size() - size()), 0);
  }

  [[nodiscard]] constexpr const Heads& scores() const { return p_.scores; }

  /// Where a key is among those.
  [[nodiscard]] constexpr std::int64_t offset(int key) const {
    return p_.scores.index({0, scores_row_}, range_.begin + open_.begin + key);
  }

  /// Writes the key that comes `place`th among the winners.
  DROPFORGE_HOST_DEVICE void choose(int place, int key) const {
    write_tokens(open_.begin + place, open_.begin + key);
  }

  /// Writes every `step`th of all the other places, from the `first`.
  DROPFORGE_HOST_DEVICE void finish(int first, int step) const {
    for (int i = first; i < taken_ - wanted(); i += step) {
      const bool early = i < open_.begin;
      write_tokens(early ? i : i + wanted(), early ? i : i + size());
    }
    const int group = p_.ranges.group, rest = p_.width() - taken_ * group;
    const int tail = group == 1 ? 0 : p_.ranges.tail(row(), range_);
    for (int i = first; i < rest; i += step) {
      write(taken_ * group + i, i < tail ? p_.pages.slot(row(), range_.size() * group + i) : -1);
    }
  }

 private:
  [[nodiscard]] constexpr int row() const { return p_.first_row + scores_row_; }

  DROPFORGE_HOST_DEVICE void write_tokens(int place, int key) const {
    const int group = p_.ranges.group, page_size = p_.pages.page_size;
    if (group == 1 && page_size == 0) return write(place, key);
    // A power of two that divides the pages' size keeps a group in one page, for one look-up.
    const int together = ((group | page_size) & (group - 1)) == 0 ? group : 1;
    for (int first = 0; first < group; first += together) {
      const int slot = p_.pages.slot(row(), key * group + first);
      for (int i = 0; i < together; ++i) {
        write(place * group + first + i, slot >= 0 && slot + i < kMostIndices ? slot + i : -1);
      }
    }
  }

  DROPFORGE_HOST_DEVICE void write(int column, int index) const {
    p_.indices[row() * p_.row_stride + column * p_.column_stride] = index;
  }

  const Ranking& p_;
  int scores_row_;
  Range range_;
  Range open_;  ///< the keys that compete, counted from the range's start
  int taken_;
};

}  // namespace dropforge::sparse
