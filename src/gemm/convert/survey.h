// Looks at every value of FP4 weights, for what Packing says of them.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/dtype.h"
#include "gemm/convert/stored.h"
#include "gemm/convert/task.h"
#include "gemm/rounding.h"

namespace dropforge::gemm::convert {

/// An MXFP4 element that float16 cannot hold, in a form that is greatest for the first of them.
struct Misfit {
  unsigned long long key = 0;  ///< 0 for none. This is the type that atomicMax takes.

  static constexpr Misfit at(std::uint64_t index, std::uint32_t scale, std::uint32_t code) {
    return {~(index << 12 | scale << 4 | code)};
  }
  [[nodiscard]] constexpr std::int64_t index() const { return ~key >> 12; }
  [[nodiscard]] constexpr int scale() const { return ~key >> 4 & 0xFF; }
  [[nodiscard]] constexpr int code() const { return ~key & 0xF; }
};

/// Each starts at 0 and only grows, so rows may report in any order.
struct Findings {
  unsigned highest_scale = 0;
  unsigned lowest_below_nan = 0;  ///< kNanE8M0 less the lowest scale; 0 if no block has a value
  unsigned has_nan = 0;
  unsigned widest_span = 0;  ///< among the scales of one row's blocks that are not all zeros
  Misfit misfit;
};

/// An item is a row, padding included.
struct Survey {
  Stored weights;
  std::uint8_t* peaks;  ///< written unless null
  Findings* findings;

  [[nodiscard]] Teams teams() const { return {{weights.extent().batch, padded_rows(), 1}}; }

  DROPFORGE_HOST_DEVICE void operator()(Item item) const {
    unsigned peak = 0;
    if (item.row < weights.extent().rows) {
      if (weights.even.format == Format::kNvfp4) {
        survey_nvfp4(weights.row(item.l, item.row));
      } else {
        peak = survey_mxfp4(item);
      }
    }
    if (peaks != nullptr) peaks[std::int64_t{item.l} * padded_rows() + item.row] = peak;
  }

 private:
  static constexpr int kBlock = tiles::block_size(Format::kMxfp4);
  static constexpr std::uint64_t kMagnitudes = 0x7777777777777777;
  // Under these scale bytes float16 holds every code: 0.5 is at least 2^-24, and 6 at most 49152.
  static constexpr unsigned kLeastSafe = 127 - 23;
  static constexpr unsigned kMostSafe = 127 + 13;

  [[nodiscard]] constexpr int padded_rows() const {
    return round_up(weights.extent().rows, tiles::kSide);
  }

  /// float16 holds every product of an E2M1 code and an E4M3 scale.
  DROPFORGE_HOST_DEVICE void survey_nvfp4(StoredRow row) const {
    bool has_nan = false;
    for (int k = 0; k < weights.extent().columns; k += tiles::block_size(Format::kNvfp4)) {
      has_nan |= (row.scale(k) & kNanE4M3) == kNanE4M3;
    }
    if (has_nan) keep_max(findings->has_nan, 1U);
  }

  /// Returns the row's peak.
  [[nodiscard]] DROPFORGE_HOST_DEVICE unsigned survey_mxfp4(Item item) const {
    const StoredRow row = weights.row(item.l, item.row);
    unsigned highest = 0;
    unsigned lowest = kNanE8M0;
    unsigned peak = 0;
    bool has_nan = false;
    Misfit misfit;
    for (int k = 0; k < weights.extent().columns; k += kBlock) {
      const unsigned scale = row.scale(k);
      const bool nan = scale == kNanE8M0;
      has_nan |= nan;
      if (!nan) highest = std::max(highest, scale);
      if (((row.codes(k) | row.codes(k + kStretch)) & kMagnitudes) == 0) continue;
      lowest = std::min(lowest, scale);
      peak = std::max(peak, scale);
      if (misfit.key == 0 && !nan && (scale < kLeastSafe || scale > kMostSafe)) {
        misfit = first_misfit(item, k, scale);
      }
    }
    keep_max(findings->highest_scale, highest);
    keep_max(findings->lowest_below_nan, kNanE8M0 - lowest);
    if (has_nan) keep_max(findings->has_nan, 1U);
    if (peak > lowest) keep_max(findings->widest_span, peak - lowest);
    keep_max(findings->misfit.key, misfit.key);
    return peak;
  }

  [[nodiscard]] DROPFORGE_HOST_DEVICE Misfit first_misfit(Item item, int first,
                                                          unsigned scale) const {
    const StoredRow row = weights.row(item.l, item.row);
    const Extent extent = weights.extent();
    for (int k = first; k < first + kBlock; ++k) {
      const std::uint32_t code = row.codes(k - k % kStretch) >> k % kStretch * 4 & 15;
      const std::uint32_t bits = magnitude_bits(from_e2m1(code) * from_e8m0(scale));
      const float held = round_to(DType::kFloat16, std::bit_cast<float>(bits));
      if (bits < kInfinityBits && magnitude_bits(held) == bits) continue;
      return Misfit::at((std::int64_t{item.l} * extent.rows + item.row) * extent.columns + k, scale,
                        code);
    }
    return {};
  }
};

}  // namespace dropforge::gemm::convert
