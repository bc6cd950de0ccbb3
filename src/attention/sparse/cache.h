// A cache of keys, plain or packed, as every backend reads it.
#pragma once

#include <array>
#include <cstdint>

#include "attention/heads.h"
#include "core/integers.h"

namespace dropforge::sparse {

using attention::Heads;
using attention::kNoPage;
using attention::Place;

/// How a token is packed. Its first `coded` columns are codes, and the rest bf16.
struct Format {
  enum class Scale : std::uint8_t { kFloat, kFloatPowerOfTwo, kE8M0, kE4M3 };

  int bytes = 0;  ///< 0 for a cache that is not packed
  int width = 0;
  int coded = 0;
  int block = 1;  ///< codes that share a scale
  Scale scale = Scale::kFloat;
  int scale_bytes = 0;  ///< of a token, with any padding
  bool scales_apart = true;

  [[nodiscard]] constexpr bool is_fp4() const { return scale == Scale::kE4M3; }
  [[nodiscard]] constexpr int row_bytes() const { return bytes - (scales_apart ? scale_bytes : 0); }
};

constexpr std::array<Format, 5> kFormats{{
    {656, 576, 512, 128, Format::Scale::kFloatPowerOfTwo, 16, false},
    {584, 512, 448, 64, Format::Scale::kE8M0, 8},
    {528, 512, 512, 32, Format::Scale::kE8M0, 16},
    {288, 512, 512, 16, Format::Scale::kE4M3, 32},
    {132, 128, 128, 128, Format::Scale::kFloat, 4},
}};

/// The three parts of a packed token.
struct PackedToken {
  std::uint8_t* codes;
  std::uint8_t* scales;
  std::uint16_t* plain;
};

struct Cache {
  Heads heads;  ///< Of a packed cache, its width is the bytes.
  Format format;
  Divisor page_size;

  [[nodiscard]] constexpr int width() const {
    return format.bytes == 0 ? heads.width : format.width;
  }
  [[nodiscard]] constexpr int slots() const { return heads.outer * heads.rows; }

  /// kNoPage for a slot that the cache lacks.
  [[nodiscard]] constexpr Place place(std::int64_t slot) const {
    if (slot < 0 || slot >= slots()) return {kNoPage};
    return {static_cast<int>(slot) / page_size, static_cast<int>(slot) % page_size};
  }

  [[nodiscard]] DROPFORGE_HOST_DEVICE PackedToken token(Place at) const {
    std::uint8_t* page = static_cast<std::uint8_t*>(heads.data) + at.outer * heads.outer_stride;
    std::uint8_t* row = page + std::int64_t{at.row} * format.row_bytes();
    std::uint8_t* apart = page + std::int64_t{heads.rows} * format.row_bytes() +
                          std::int64_t{at.row} * format.scale_bytes;
    return {
        row, format.scales_apart ? apart : row + format.coded,
        reinterpret_cast<std::uint16_t*>(row + format.row_bytes()) - (format.width - format.coded)};
  }

  [[nodiscard]] DROPFORGE_HOST_DEVICE float value(Place at, int head, int column) const {
    if (format.bytes == 0) return heads.value(at, head, column);
    const auto [codes, scales, plain] = token(at);
    if (column >= format.coded) return from_bfloat16(plain[column - format.coded]);
    const int block = column / format.block;
    if (format.is_fp4()) {
      return from_e2m1(codes[column / 2] >> column % 2 * 4) * from_e4m3(scales[block]);
    }
    const float code = from_e4m3(codes[column]);
    if (format.scale == Format::Scale::kE8M0) return code * from_e8m0(scales[block]);
    return code * reinterpret_cast<const float*>(scales)[block];
  }
};

}  // namespace dropforge::sparse
