// Tensors of indices and lengths, whose values the host never sees.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "attention/heads.h"
#include "core/indices.h"

namespace dropforge::sparse {

/// Of slots, rows and columns, so that the sum of two is an int.
constexpr int kMostIndices = 1 << 30;

/// Up to four axes. One that the caller's tensor lacks, or whose size is 1, has the stride 0.
struct Integers {
  Indices values;
  std::array<std::int64_t, 4> strides{};

  /// Clipped to -1 and kMostIndices, which as indices are both out of range.
  [[nodiscard]] DROPFORGE_HOST_DEVICE int at(int absent, int i, int j = 0, int k = 0,
                                             int l = 0) const {
    const std::int64_t x =
        values.at(i * strides[0] + j * strides[1] + k * strides[2] + l * strides[3], absent);
    return x < 0 ? -1 : x > kMostIndices ? kMostIndices : static_cast<int>(x);
  }

  /// Along the last axis.
  [[nodiscard]] DROPFORGE_HOST_DEVICE Indices row(int i, int j, int k) const {
    return {values.address(i * strides[0] + j * strides[1] + k * strides[2]), strides[3],
            values.dtype};
  }
};

}  // namespace dropforge::sparse
