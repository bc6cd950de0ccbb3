// The tasks that write floating-point matrices.
#pragma once

#include <bit>
#include <cstdint>

#include "gemm/convert/runs.h"

namespace dropforge::gemm::convert {

constexpr int kWarpColumns = 1024;  ///< a patch of one row that makes a team of 32 lanes

/// How the scales of an aligned matrix follow each other along a row.
struct ScaleSteps {
  explicit ScaleSteps(const Matrix& x)
      : block_bits(std::bit_width<unsigned>(x.block_columns - 1)),
        one(x.blocks_per_row() > 1 ? x.scale_at(0, 0, x.block_columns) : 0),
        four(x.blocks_per_row() > 4 ? x.scale_at(0, 0, 4 * x.block_columns) : 0) {}

  [[nodiscard]] constexpr std::int64_t to(unsigned column) const {
    const unsigned block = column >> block_bits;
    return block / 4 * four + block % 4 * one;
  }

  int block_bits;
  std::int64_t one;
  std::int64_t four;
};

/// One row of an aligned matrix. `decode` gives each code times its scale.
class AlignedCodeRow {
 public:
  /// Each load has a register of its own, since two that shared one would wait for each other.
  struct Fetched {
    std::uint32_t codes[2];  ///< FP4 has only the first
    float float_scale;
    std::uint32_t scale_byte;
  };

  DROPFORGE_HOST_DEVICE AlignedCodeRow(const Matrix& x, const ScaleSteps& steps, int l, int row)
      : x_(x),
        steps_(steps),
        codes_(x.codes + x.code_strides.at(l, row, 0)),
        first_scale_(x.scale_at(l, row, 0)) {}

  [[nodiscard]] DROPFORGE_HOST_DEVICE Fetched fetch(Run run) const {
    const std::int64_t i = first_scale_ + steps_.to(run.column);
    const auto* const words = reinterpret_cast<const std::uint32_t*>(
        codes_ + (x_.is_fp4() ? run.column >> 1 : run.column));
    return {{words[0], x_.is_fp4() ? 0 : words[1]},
            x_.float_scales ? static_cast<const float*>(x_.scales)[i] : 0.0F,
            x_.float_scales ? 0U : static_cast<const std::uint8_t*>(x_.scales)[i]};
  }

  [[nodiscard]] DROPFORGE_HOST_DEVICE Values decode(Fetched stored) const {
    const float scale = x_.float_scales               ? stored.float_scale
                        : x_.format == Format::kNvfp4 ? from_e4m3_pair(stored.scale_byte).low
                                                      : from_e8m0(stored.scale_byte);
    Values values;
    if (x_.is_fp4()) {
      DROPFORGE_UNROLL
      for (int i = 0; i < kRun / 2; ++i) {
        const int odd = i % 2;
        const int half = i / 2;
        const Pair pair = from_e4m3_pair(widen_nibbles(stored.codes[0] >> 4 * odd) >> 16 * half);
        values[4 * half + odd] = pair.low * 0x1p6F * scale;
        values[4 * half + odd + 2] = pair.high * 0x1p6F * scale;
      }
    } else {
      DROPFORGE_UNROLL
      for (int i = 0; i < kRun; i += 2) {
        const Pair pair = from_e4m3_pair(stored.codes[i / 4] >> i % 4 * 8);
        values[i] = pair.low * scale;
        values[i + 1] = pair.high * scale;
      }
    }
    return values;
  }

 private:
  /// The E2M1 codes in the low nibbles of four bytes, as E4M3 codes of 2^-6 times their values.
  static constexpr std::uint32_t widen_nibbles(std::uint32_t bytes) {
    return (bytes & 0x08080808) << 4 | (bytes & 0x07070707) << 2;
  }

  const Matrix& x_;
  const ScaleSteps& steps_;
  const std::uint8_t* codes_;
  std::int64_t first_scale_;
};

/// The same for any matrix, in any order.
struct CodeRow {
  const Matrix& x;
  int l;
  int row;

  [[nodiscard]] DROPFORGE_HOST_DEVICE Values fetch(Run run) const {
    Values values{};
    DROPFORGE_UNROLL
    for (int i = 0; i < kRun; ++i) {
      const int column = run.column + i;
      if (i < run.size) values[i] = x.unscaled(l, row, column) * x.scale(l, row, column);
    }
    return values;
  }

  static DROPFORGE_HOST_DEVICE Values decode(const Values& values) { return values; }
};

template <bool kAligned>
struct Dequantize {
  Matrix x;
  Dense out;
  Indices counts;
  Patches patches{x.extent, 1, kWarpColumns};
  ScaleSteps steps{x};

  [[nodiscard]] Teams teams() const { return patches.teams(counts); }

  DROPFORGE_HOST_DEVICE void operator()(Item item) const {
    const auto source = row_of(item);
    const ValueRow<kAligned> target(out, item.l, item.row);
    const float factor = x.factor(item.l, item.row);
    patches.for_each_run<kAligned>(item, source, [&](Run run, const auto& fetched) {
      Values values = source.decode(fetched);
      DROPFORGE_UNROLL
      for (int i = 0; i < kRun; ++i) values[i] *= factor;
      target.store(run, values);
    });
  }

 private:
  [[nodiscard]] DROPFORGE_HOST_DEVICE auto row_of(Item item) const {
    if constexpr (kAligned) {
      return AlignedCodeRow(x, steps, item.l, item.row);
    } else {
      return CodeRow{x, item.l, item.row};
    }
  }
};

/// Only `out` need be aligned.
template <bool kAligned>
struct Copy {
  Dense x;
  Dense out;
  Indices counts;
  Patches patches{x.extent, 1, kWarpColumns};

  [[nodiscard]] Teams teams() const { return patches.teams(counts); }

  DROPFORGE_HOST_DEVICE void operator()(Item item) const {
    const ValueRow<kAligned> target(out, item.l, item.row);
    patches.for_each_run<false>(item, ValueRow<false>(x, item.l, item.row),
                                [&](Run run, const Values& values) { target.store(run, values); });
  }
};

}  // namespace dropforge::gemm::convert
