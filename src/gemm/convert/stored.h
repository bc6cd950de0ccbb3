// Weights as a checkpoint holds them, addressed by the rows of their packed form.
#pragma once

#include <cstdint>
#include <cstring>

#include "core/host_device.h"
#include "gemm/matrix.h"

namespace dropforge::gemm::convert {

/// In every stored layout, the eight bytes of this many FP4 codes are evenly spaced.
constexpr int kStretch = 16;

/// One row of a stored FP4 matrix.
struct StoredRow {
  const Matrix& matrix;
  int l;
  int row;

  [[nodiscard]] DROPFORGE_HOST_DEVICE std::uint8_t& scale(int column) const {
    return static_cast<std::uint8_t*>(matrix.scales)[matrix.scale_at(l, row, column)];
  }

  /// The stretch from `column` on, with the first code in the low bits.
  [[nodiscard]] DROPFORGE_HOST_DEVICE std::uint64_t codes(int column) const {
    const std::uint8_t* const first = matrix.codes + matrix.code_at(l, row, column);
    const std::int64_t stride = matrix.code_strides.column;
    std::uint64_t bits = 0;
    if (stride == 1) {
      std::memcpy(&bits, first, sizeof bits);
    } else {
      for (int i = 0; i < kStretch / 2; ++i) bits |= std::uint64_t{first[i * stride]} << 8 * i;
    }
    return bits;
  }

  DROPFORGE_HOST_DEVICE void set_codes(int column, std::uint64_t bits) const {
    std::uint8_t* const first = matrix.codes + matrix.code_at(l, row, column);
    const std::int64_t stride = matrix.code_strides.column;
    if (stride == 1) {
      std::memcpy(first, &bits, sizeof bits);
    } else {
      for (int i = 0; i < kStretch / 2; ++i) first[i * stride] = bits >> 8 * i;
    }
  }
};

/// A matrix, or a gated pair whose rows alternate.
struct Stored {
  Matrix even;
  Matrix odd;  ///< `even` again, unless gated
  bool gated;

  [[nodiscard]] constexpr const Matrix& of(int row) const { return row % 2 == 0 ? even : odd; }
  [[nodiscard]] constexpr StoredRow row(int l, int row) const {
    return {of(row), l, gated ? row / 2 : row};
  }
  [[nodiscard]] constexpr Extent extent() const {
    return {even.extent.batch, even.extent.rows * (gated ? 2 : 1), even.extent.columns};
  }
};

}  // namespace dropforge::gemm::convert
