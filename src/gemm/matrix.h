// Validated operands, and where each of their elements is. Host code and kernels share these.
#pragma once

#include <cstdint>

#include "core/dtype.h"
#include "core/host_device.h"
#include "core/numbers.h"
#include "dropforge/quantized.h"
#include "gemm/tiles.h"

namespace dropforge::gemm {

constexpr std::int64_t divide_up(std::int64_t x, std::int64_t step) {
  return (x + step - 1) / step;
}
constexpr std::int64_t round_up(std::int64_t x, std::int64_t step) {
  return divide_up(x, step) * step;
}

/// Each is at most 2^30.
struct Extent {
  int batch = 0;
  int rows = 0;
  int columns = 0;

  friend constexpr bool operator==(Extent, Extent) = default;
};

constexpr bool is_empty(Extent e) { return e.batch == 0 || e.rows == 0 || e.columns == 0; }

/// In elements. In a caller's tensor, one that is never stepped along becomes 0.
struct Strides {
  std::int64_t batch = 0;
  std::int64_t row = 0;
  std::int64_t column = 0;

  [[nodiscard]] constexpr std::int64_t at(std::int64_t l, std::int64_t r, std::int64_t c) const {
    return l * batch + r * row + c * column;
  }
};

/// Matrices of a floating dtype.
struct Dense {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  Extent extent;
  Strides strides;

  [[nodiscard]] DROPFORGE_HOST_DEVICE float value(int l, int row, int column) const {
    const std::int64_t i = strides.at(l, row, column);
    if (dtype == DType::kFloat32) return static_cast<const float*>(data)[i];
    const std::uint16_t bits = static_cast<const std::uint16_t*>(data)[i];
    return dtype == DType::kBFloat16 ? from_bfloat16(bits) : from_float16(bits);
  }

  DROPFORGE_HOST_DEVICE void set(int l, int row, int column, float x) const {
    const std::int64_t i = strides.at(l, row, column);
    if (dtype == DType::kFloat32) {
      static_cast<float*>(data)[i] = x;
    } else {
      static_cast<std::uint16_t*>(data)[i] =
          dtype == DType::kBFloat16 ? to_bfloat16(x) : to_float16(x);
    }
  }
};

/// Layout's three, and the two of tiles.h.
enum class Order : std::uint8_t { kRowMajor, kSwizzledScales, kAiter, kTiles, kFoldedTiles };

/// Quantised matrices, as stored or as packed. An element is its code's value, times its block's
/// scale, times its row's factor. Where an order is not strided, only the batch stride is used.
struct Matrix {
  Format format = Format::kMxfp4;
  Order order = Order::kRowMajor;
  bool float_scales = false;  ///< otherwise a byte each
  bool divides = false;
  Extent extent;
  int block_rows = 1;
  int block_columns = 32;
  std::uint8_t* codes = nullptr;
  void* scales = nullptr;
  float* tensor_scales = nullptr;  ///< may be null
  std::uint8_t* peaks = nullptr;   ///< of folded tiles: [batch, rows up to a whole tile]
  Strides code_strides;
  Strides scale_strides;
  Strides tensor_scale_strides;  ///< `row` steps from the even rows' scale to the odd rows'

  [[nodiscard]] constexpr bool is_fp4() const { return format != Format::kFp8; }
  [[nodiscard]] constexpr bool is_tiled() const { return order >= Order::kTiles; }
  [[nodiscard]] constexpr int blocks_per_row() const {
    return divide_up(extent.columns, block_columns);
  }

  /// The byte of `codes` that holds an element, unless the order is tiled.
  [[nodiscard]] constexpr std::int64_t code_at(int l, int row, int column) const {
    const int byte = is_fp4() ? column / 2 : column;
    if (order != Order::kAiter) return code_strides.at(l, row, byte);
    return l * code_strides.batch + std::int64_t{row / 16} * 8 * extent.columns +
           std::int64_t{byte / 16} * 256 + row % 16 * 16 + byte % 16;
  }

  /// The element of `scales` that serves an element.
  [[nodiscard]] constexpr std::int64_t scale_at(int l, int row, int column) const {
    const std::int64_t g = column / block_columns;
    if (order == Order::kRowMajor) return scale_strides.at(l, row / block_rows, g);
    const std::int64_t first = l * scale_strides.batch;
    if (order == Order::kSwizzledScales) {
      return first + (row / 128 * divide_up(blocks_per_row(), 4) + g / 4) * 512 + row % 32 * 16 +
             row / 32 % 4 * 4 + g % 4;
    }
    if (order == Order::kAiter) {
      return first + (row / 32 * divide_up(blocks_per_row(), 8) + g / 8) * 256 + g % 4 * 64 +
             row % 16 * 4 + g / 4 % 2 * 2 + row / 16 % 2;
    }
    return first + tiles::piece_at(format, extent.columns, row, column) +
           tiles::scale_at(format, row % tiles::kPieceSide, column % tiles::kPieceSide);
  }

  [[nodiscard]] DROPFORGE_HOST_DEVICE std::uint32_t code(int l, int row, int column) const {
    if (!is_tiled()) {
      const std::uint32_t byte = codes[code_at(l, row, column)];
      return is_fp4() ? byte >> column % 2 * 4 & 15 : byte;
    }
    const bool folded = order == Order::kFoldedTiles;
    const auto* piece = reinterpret_cast<const std::uint32_t*>(
        codes + l * code_strides.batch + tiles::piece_at(format, extent.columns, row, column));
    const tiles::Slot at =
        tiles::slot_of(folded, {row % tiles::kPieceSide, column % tiles::kPieceSide});
    return tiles::extract(folded, at.slot, piece[at.word]);
  }

  [[nodiscard]] DROPFORGE_HOST_DEVICE float unscaled(int l, int row, int column) const {
    return is_fp4() ? from_e2m1(code(l, row, column)) : from_e4m3(code(l, row, column));
  }

  [[nodiscard]] DROPFORGE_HOST_DEVICE float scale(int l, int row, int column) const {
    const std::int64_t i = scale_at(l, row, column);
    if (float_scales) return static_cast<const float*>(scales)[i];
    const std::uint8_t byte = static_cast<const std::uint8_t*>(scales)[i];
    return format == Format::kNvfp4 ? from_e4m3(byte) : from_e8m0(byte);
  }

  /// The tensor scale, as a multiplier.
  [[nodiscard]] DROPFORGE_HOST_DEVICE float factor(int l, int row) const {
    if (tensor_scales == nullptr) return 1.0F;
    const float stored = tensor_scales[tensor_scale_strides.at(l, row % 2, 0)];
    return divides ? 1.0F / stored : stored;
  }
};

}  // namespace dropforge::gemm
