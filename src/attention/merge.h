// A validated merge, and its arithmetic, which the CPU and CUDA share.
#pragma once

#include <array>
#include <cmath>

#include "attention/total.h"

namespace dropforge::attention {

struct MergeParams {
  std::array<Heads, kMaxPartials> outs;
  std::array<Heads, kMaxPartials> lses;
  int count = 0;
  Heads out;
  Ending ending;

  [[nodiscard]] constexpr std::int64_t rows() const {
    return std::int64_t{out.outer} * out.rows * out.heads;
  }

  [[nodiscard]] constexpr Place place_of(std::int64_t row) const {
    return {static_cast<int>(row / out.heads / out.rows),
            static_cast<int>(row / out.heads % out.rows)};
  }

  /// A partial's values are divided by its sum already, so here that is 1.
  [[nodiscard]] DROPFORGE_HOST_DEVICE Total total_of(int partial, Place at, int head) const {
    const float lse = lses[partial].value(at, head);
    if (std::isinf(lse)) return {};
    return {lse * (ending.form.base_2 ? 1.0F : kLog2E), 1.0F};
  }
};

}  // namespace dropforge::attention
