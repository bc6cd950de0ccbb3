// Which rows of A meet which matrix of B, and how a pair of results is gated. Every backend reads
// the layouts of grouped.h through this, and a plain product is the simplest of them.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "core/choices.h"
#include "dropforge/grouped.h"
#include "gemm/matrix.h"

namespace dropforge::gemm {

constexpr int kNoRow = -1;

/// Places that belong to one expert. Each holds a row of `out`, or padding.
struct Run {
  int expert = kNoExpert;
  int begin = 0;
  int end = 0;  ///< It is `begin` if there is no expert.
};

struct Grouping {
  /// There is a run for each expert, for each block of places, or for each slot.
  enum class Kind : std::uint8_t {
    kMasked,
    kOffsets,
    kPrefixSums,
    kContiguous,
    kGathered,
    kChoices
  };

  Kind kind = Kind::kMasked;
  int runs = 0;
  int places = 0;
  int rows = 0;   ///< of one matrix of `out`
  int block = 1;  ///< the alignment or block size
  Divisor by_block;
  Divisor top_k;  ///< rows of `out` for one of A
  int expected_rows = 0;
  LocalExperts experts;
  /// The counts, offsets, ends, or experts of rows or blocks. Without counts, every row exists.
  Indices index;
  Indices slots;
  Indices total;
  SlotIds chosen;
  Dense input_weights;  ///< Its data may be null.
  Gate gate;

  /// For a batch of plain products.
  static constexpr Grouping whole(Extent out) {
    return {.runs = out.batch, .places = out.rows, .rows = out.rows, .expected_rows = out.rows};
  }

  [[nodiscard]] constexpr bool runs_are_blocks() const {
    return kind == Kind::kContiguous || kind == Kind::kGathered;
  }

  /// The matrix of A and of `out` in which an expert's rows lie.
  [[nodiscard]] constexpr int batch(int expert) const { return kind == Kind::kMasked ? expert : 0; }

  [[nodiscard]] DROPFORGE_HOST_DEVICE Run run(int i) const {
    switch (kind) {
      case Kind::kMasked: return clipped(i, 0, index.at(i, places));
      case Kind::kOffsets: return clipped(i, index.at(i, 0), index.at(i + 1, 0));
      case Kind::kPrefixSums: {
        const Run gap = clipped(i, i == 0 ? 0 : index.at(i - 1, 0), 0);
        return clipped(i, std::int64_t{(gap.begin + block - 1) / by_block} * block, index.at(i, 0));
      }
      case Kind::kChoices: return clipped(experts.of(chosen.at(i)), i, i + 1);
      default: {
        const std::int64_t begin = std::int64_t{i} * block;
        const std::int64_t end = std::min(begin + block, total.at(0, places));
        return clipped(experts.of(index.at(kind == Kind::kGathered ? i : begin, 0)), begin, end);
      }
    }
  }

  /// The row of `out` at one of an expert's places, or kNoRow.
  [[nodiscard]] DROPFORGE_HOST_DEVICE int row(int expert, int place) const {
    if (kind == Kind::kContiguous) return index.at(place, 0) == expert ? place : kNoRow;
    const std::int64_t slot = slots.at(place, place);
    return slot >= 0 && slot < rows ? static_cast<int>(slot) : kNoRow;
  }

  [[nodiscard]] DROPFORGE_HOST_DEVICE float input_weight(int row) const {
    return input_weights.data == nullptr ? 1.0F : input_weights.value(0, row / top_k, row % top_k);
  }

  /// Kernels take B's `n` rows with the two of a gated pair side by side. This is the i-th.
  [[nodiscard]] constexpr int weight_row(int i, int n) const {
    return gate.order == Gate::Order::kInterleaved ? i : i % 2 * (n / 2) + i / 2;
  }

  /// Of such a pair's results. Comparisons keep a NaN, which min and max would drop.
  template <class Real, class Sigmoid>
  [[nodiscard]] DROPFORGE_HOST_DEVICE Real gated(Real even, Real odd, Sigmoid sigmoid) const {
    const bool swapped = gate.order == Gate::Order::kUpFirst;
    const Real limit = gate.limit;
    const auto capped = [&](Real x) { return x > limit ? limit : x; };
    const Real g = capped(swapped ? odd : even);
    const Real up = -capped(-capped(swapped ? even : odd));
    return g * sigmoid(gate.alpha * g) * (up + gate.offset);
  }

  template <class Real>
  [[nodiscard]] DROPFORGE_HOST_DEVICE Real gated(Real even, Real odd) const {
    return gated(even, odd, [](Real x) { return 1 / (1 + std::exp(-x)); });
  }

 private:
  [[nodiscard]] constexpr Run clipped(int expert, std::int64_t begin, std::int64_t end) const {
    const auto first = static_cast<int>(std::clamp<std::int64_t>(begin, 0, places));
    const auto last = static_cast<int>(std::clamp<std::int64_t>(end, first, places));
    return {expert, first, expert == kNoExpert ? first : last};
  }
};

}  // namespace dropforge::gemm
