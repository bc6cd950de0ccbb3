// A call for the indexer's scores, and its general form, for any dtypes and strides: an item is one
// score. products.cu has Hopper's.
#pragma once

#include <cmath>
#include <limits>

#include "attention/sparse/cache.h"
#include "attention/sparse/ranges.h"

namespace dropforge::sparse {

struct Scoring {
  int rows = 0;
  int columns = 0;
  int first_row = 0;  ///< of all tensors but `out`, which may be a piece
  int keys = 0;
  bool clean = false;
  bool from_start = false;
  float scale = 1.0F;
  Heads q, k_scales, weights, lse;
  Cache k;
  RowRanges ranges;
  Pages pages;
  Heads out;  ///< Its heads are the columns.

  template <class Real>
  DROPFORGE_HOST_DEVICE void run(int out_row, int column) const {
    const int row = first_row + out_row;
    const Range range = ranges.of(row, keys);
    const int key = column + (from_start ? range.begin : 0);
    const bool inside = key >= range.begin && key < range.end;
    if (!inside && !clean) return;
    const Place at = k.place(inside ? pages.slot(row, key) : -1);
    out.set({0, out_row}, column, 0,
            at.outer == kNoPage ? -std::numeric_limits<float>::infinity() : score<Real>(row, at));
  }

 private:
  template <class Real>
  [[nodiscard]] DROPFORGE_HOST_DEVICE float score(int row, Place at) const {
    // A key is decoded once for several heads.
    constexpr int kHeads = 16;
    const Real factor = Real{scale} * k_scales.value_or(1.0F, {0, at.outer}, at.row);
    Real total = 0;
    for (int first = 0; first < q.heads; first += kHeads) {
      std::array<Real, kHeads> dots{};
      for (int i = 0; i < q.width; ++i) {
        const Real key = k.value(at, 0, i);
        DROPFORGE_UNROLL
        for (int h = 0; h < kHeads; ++h) {
          if (first + h < q.heads) dots[h] += q.value({0, row}, first + h, i) * key;
        }
      }
      DROPFORGE_UNROLL
      for (int h = 0; h < kHeads; ++h) {
        if (first + h < q.heads) total += weighed(row, first + h, factor * dots[h]);
      }
    }
    return total;
  }

  template <class Real>
  [[nodiscard]] DROPFORGE_HOST_DEVICE Real weighed(int row, int head, Real s) const {
    const Real positive = lse.data != nullptr ? std::exp(s - lse.value({0, row}, head))
                          : s < 0             ? 0
                                              : s;
    return weights.value_or(1.0F, {0, row}, head) * positive;
  }
};

}  // namespace dropforge::sparse
