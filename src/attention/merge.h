// A validated merge, and its arithmetic, which the CPU and CUDA share.
#pragma once

#include <array>
#include <cmath>

#include "attention/runs.h"
#include "attention/total.h"
#include "core/integers.h"

namespace dropforge::attention {

struct MergeParams {
  std::array<Heads, kMaxPartials> outs;
  std::array<Heads, kMaxPartials> lses;
  int count = 0;
  Heads out;
  Ending ending;
  bool wide = false;  ///< All have wide runs.
  int rows = 0;       ///< tokens times heads
  Divisor by_heads;
  Divisor by_tokens;

  [[nodiscard]] constexpr Place place_of(int row) const {
    return {row / by_heads / by_tokens, row / by_heads % by_tokens};
  }

  /// Writes some of a row's columns, and returns its total.
  template <int N>
  [[nodiscard]] DROPFORGE_HOST_DEVICE Total merge_run(int row, int column) const {
    const Place at = place_of(row);
    const int head = row % by_heads;
    Total total;
    Run<N> sums{};
    // In twos, so that their loads overlap.
    for (int first = 0; first < count; first += 2) {
      const int second = first + 1 < count ? first + 1 : first;
      const float logs[] = {lses[first].value(at, head), lses[second].value(at, head)};
      const Run<N> runs[] = {load_run<N>(outs[first], at, head, column),
                             load_run<N>(outs[second], at, head, column)};
      add<N>(total, sums, logs[0], runs[0]);
      if (second != first) add<N>(total, sums, logs[1], runs[1]);
    }
    const float factor = ending.factor(total, head);
    DROPFORGE_UNROLL
    for (int i = 0; i < N; ++i) sums[i] *= factor;
    store_run<N>(out, at, head, column, sums);
    return total;
  }

  /// Only once all of the row's columns are written, since it may overwrite a partial's.
  DROPFORGE_HOST_DEVICE void store_lse(int row, Total total) const {
    ending.store_lse(total, place_of(row), row % by_heads);
  }

 private:
  /// A partial's values are divided by its sum already, so here that is 1.
  template <int N>
  DROPFORGE_HOST_DEVICE void add(Total& total, Run<N>& sums, float lse,
                                 const Run<N>& values) const {
    if (std::isinf(lse)) return;
    const auto [own, other] = total.add({lse * (ending.form.base_2 ? 1.0F : kLog2E), 1.0F});
    DROPFORGE_UNROLL
    for (int i = 0; i < N; ++i) sums[i] = sums[i] * own + values[i] * other;
  }
};

}  // namespace dropforge::attention
