// The tasks that write floating-point matrices.
#pragma once

#include <bit>
#include <cstdint>

#include "gemm/convert/runs.h"

namespace dropforge::gemm::convert {

constexpr int kWarpColumns = 1024;  ///< a patch of one row that makes a team of 32 lanes

/// An aligned run's codes and scale, as they are stored.
struct StoredRun {
  std::uint64_t codes;
  std::uint32_t scale;
};

DROPFORGE_HOST_DEVICE StoredRun fetch_stored(const Matrix& x, Run run) {
  const std::uint8_t* const codes = x.codes + x.code_at(run.l, run.row, run.column);
  const std::int64_t i = x.scale_at(run.l, run.row, run.column);
  return {x.is_fp4() ? *reinterpret_cast<const std::uint32_t*>(codes)
                     : *reinterpret_cast<const std::uint64_t*>(codes),
          x.float_scales ? std::bit_cast<std::uint32_t>(static_cast<const float*>(x.scales)[i])
                         : static_cast<const std::uint8_t*>(x.scales)[i]};
}

/// The E2M1 codes in the low nibbles of four bytes, as E4M3 codes of 2^-6 times their values.
constexpr std::uint32_t widen_nibbles(std::uint32_t bytes) {
  return (bytes & 0x08080808) << 4 | (bytes & 0x07070707) << 2;
}

/// Each code times the scale.
DROPFORGE_HOST_DEVICE Values decode(const Matrix& x, StoredRun stored) {
  const float scale = x.float_scales               ? std::bit_cast<float>(stored.scale)
                      : x.format == Format::kNvfp4 ? from_e4m3(stored.scale)
                                                   : from_e8m0(stored.scale);
  Values values;
  if (x.is_fp4()) {
    DROPFORGE_UNROLL
    for (int i = 0; i < kRun / 2; ++i) {
      const int odd = i % 2;
      const int half = i / 2;
      const Pair pair = from_e4m3_pair(widen_nibbles(stored.codes >> 4 * odd) >> 16 * half);
      values[4 * half + odd] = pair.low * 0x1p6F * scale;
      values[4 * half + odd + 2] = pair.high * 0x1p6F * scale;
    }
  } else {
    DROPFORGE_UNROLL
    for (int i = 0; i < kRun; i += 2) {
      const Pair pair = from_e4m3_pair(stored.codes >> 8 * i);
      values[i] = pair.low * scale;
      values[i + 1] = pair.high * scale;
    }
  }
  return values;
}

/// The same, for any run in any order.
DROPFORGE_HOST_DEVICE Values decode(const Matrix& x, Run run) {
  Values values{};
  DROPFORGE_UNROLL
  for (int i = 0; i < kRun; ++i) {
    const int column = run.column + i;
    if (i < run.size)
      values[i] = x.unscaled(run.l, run.row, column) * x.scale(run.l, run.row, column);
  }
  return values;
}

template <bool kAligned>
struct Dequantize {
  Matrix x;
  Dense out;
  Patches patches{x.extent, 1, kWarpColumns};

  [[nodiscard]] Teams teams() const { return patches.teams(); }

  DROPFORGE_HOST_DEVICE void operator()(Item item) const {
    const float factor = x.factor(item.l, item.row);
    patches.walk<kAligned>(
        item,
        [&](Run run) {
          if constexpr (kAligned) {
            return fetch_stored(x, run);
          } else {
            return run;
          }
        },
        [&](Run run, auto fetched) {
          Values values = decode(x, fetched);
          DROPFORGE_UNROLL
          for (int i = 0; i < kRun; ++i) values[i] *= factor;
          store_values<kAligned>(out, run, values);
        });
  }
};

/// Only `out` need be aligned.
template <bool kAligned>
struct Copy {
  Dense x;
  Dense out;
  Patches patches{x.extent, 1, kWarpColumns};

  [[nodiscard]] Teams teams() const { return patches.teams(); }

  DROPFORGE_HOST_DEVICE void operator()(Item item) const {
    patches.walk<false>(
        item, [&](Run run) { return fetch_values<false>(x, run); },
        [&](Run run, const Values& values) { store_values<kAligned>(out, run, values); });
  }
};

}  // namespace dropforge::gemm::convert
