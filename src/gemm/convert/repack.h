// The tasks that move codes and scales between stored and packed weights.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "gemm/convert/quad.h"
#include "gemm/convert/stored.h"
#include "gemm/convert/task.h"
#include "gemm/rounding.h"

namespace dropforge::gemm::convert {

/// An item is a quad's share of a piece, padding included.
inline Teams quads_of(Extent extent) {
  return {{extent.batch, static_cast<int>(round_up(extent.rows, tiles::kSide) / 2),
           static_cast<int>(round_up(extent.columns, tiles::kSide) / tiles::kPieceSide)}};
}

/// Where such an item is.
struct QuadPlace {
  Format format;
  int top;
  int left;
  std::uint8_t* piece;

  DROPFORGE_HOST_DEVICE QuadPlace(const Matrix& packed, Item item)
      : format(packed.format),
        top(item.row / kQuadRowStep * 2 * kQuadRowStep + item.row % kQuadRowStep),
        left(item.column * tiles::kPieceSide),
        piece(packed.codes + item.l * packed.code_strides.batch +
              tiles::piece_at(format, packed.extent.columns, top, left)) {}

  [[nodiscard]] DROPFORGE_HOST_DEVICE QuadWords& words() const {
    const int first = tiles::slot_of(false, {top % tiles::kPieceSide, 0}).word;
    return reinterpret_cast<QuadWords*>(piece)[first / kQuadWords];
  }

  /// Calls visit(half, stretch, row, column, scale) for each stretch of QuadRows. `scale` points
  /// into the piece where a block starts, and is null elsewhere.
  template <class Visit>
  DROPFORGE_HOST_DEVICE void for_each_stretch(Visit visit) const {
    DROPFORGE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = top + half * kQuadRowStep;
      DROPFORGE_UNROLL
      for (int k = 0; k < tiles::kPieceSide; k += kStretch) {
        const bool starts = k % tiles::block_size(format) == 0;
        visit(half, k / kStretch, row, left + k,
              starts ? piece + tiles::scale_at(format, row % tiles::kPieceSide, k) : nullptr);
      }
    }
  }
};

template <bool kFolded>
struct PackTiles {
  Stored weights;
  Matrix packed;

  [[nodiscard]] Teams teams() const { return quads_of(packed.extent); }

  DROPFORGE_HOST_DEVICE void operator()(Item item) const {
    const QuadPlace place(packed, item);
    QuadRows rows;
    place.for_each_stretch([&](int half, int stretch, int row, int column, std::uint8_t* scale) {
      const bool exists = row < packed.extent.rows && column < packed.extent.columns;
      const StoredRow from = weights.row(item.l, row);
      rows.stretches[half][stretch] = exists ? from.codes(column) : 0;
      if (scale != nullptr) *scale = exists ? from.scale(column) : 0;
    });
    place.words() = Quad<kFolded>::pack(rows);
  }
};

template <bool kFolded>
struct UnpackTiles {
  Matrix packed;
  Stored weights;

  [[nodiscard]] Teams teams() const { return quads_of(packed.extent); }

  DROPFORGE_HOST_DEVICE void operator()(Item item) const {
    const QuadPlace place(packed, item);
    const QuadRows rows = Quad<kFolded>::unpack(place.words());
    place.for_each_stretch(
        [&](int half, int stretch, int row, int column, const std::uint8_t* scale) {
          if (row >= packed.extent.rows || column >= packed.extent.columns) return;
          const StoredRow to = weights.row(item.l, row);
          to.set_codes(column, rows.stretches[half][stretch]);
          if (scale != nullptr) to.scale(column) = *scale;
        });
  }
};

/// An item is the scale of a matrix's even or odd rows.
struct PackTensorScales {
  Stored weights;
  Matrix packed;

  [[nodiscard]] Teams teams() const { return {{packed.extent.batch, 2, 1}}; }

  DROPFORGE_HOST_DEVICE void operator()(Item item) const {
    const Matrix& from = weights.of(item.row);
    packed.tensor_scales[packed.tensor_scale_strides.at(item.l, item.row, 0)] =
        from.tensor_scales == nullptr
            ? 1.0F
            : from.tensor_scales[item.l * from.tensor_scale_strides.batch];
  }
};

/// Scales that share an element of the output are known to be equal.
struct UnpackTensorScales {
  Matrix packed;
  Stored weights;

  [[nodiscard]] Teams teams() const { return {{packed.extent.batch, weights.gated ? 2 : 1, 1}}; }

  DROPFORGE_HOST_DEVICE void operator()(Item item) const {
    const Matrix& to = weights.of(item.row);
    if (to.tensor_scales == nullptr || (item.l > 0 && to.tensor_scale_strides.batch == 0)) return;
    to.tensor_scales[item.l * to.tensor_scale_strides.batch] =
        packed.tensor_scales[packed.tensor_scale_strides.at(item.l, item.row, 0)];
  }
};

/// An item is 16 bytes of a row.
struct CopyFp8Codes {
  static constexpr int kBytes = 16;

  Matrix from;
  Matrix to;
  bool pads;  ///< fills the last item of a row with zeros

  [[nodiscard]] Teams teams() const {
    return {
        {to.extent.batch, to.extent.rows, static_cast<int>(divide_up(to.extent.columns, kBytes))}};
  }

  DROPFORGE_HOST_DEVICE void operator()(Item item) const {
    const int left = item.column * kBytes;
    const int size = std::min(to.extent.columns - left, +kBytes);
    const std::uint8_t* const source = from.codes + from.code_strides.at(item.l, item.row, left);
    std::uint8_t* const target = to.codes + to.code_strides.at(item.l, item.row, left);
    if (size == kBytes && from.code_strides.column == 1 && to.code_strides.column == 1) {
      std::memcpy(target, source, kBytes);
      return;
    }
    for (int i = 0; i < (pads ? kBytes : size); ++i) {
      target[i * to.code_strides.column] = i < size ? source[i * from.code_strides.column] : 0;
    }
  }
};

/// An item is a block. Scales that become E8M0 are known to have that form.
struct CopyFp8Scales {
  Matrix from;
  Matrix to;

  [[nodiscard]] Teams teams() const {
    return {{to.extent.batch, static_cast<int>(divide_up(to.extent.rows, to.block_rows)),
             to.blocks_per_row()}};
  }

  DROPFORGE_HOST_DEVICE void operator()(Item item) const {
    const float scale =
        from.scale(item.l, item.row * to.block_rows, item.column * to.block_columns);
    const std::int64_t i = to.scale_strides.at(item.l, item.row, item.column);
    if (to.float_scales) {
      static_cast<float*>(to.scales)[i] = scale;
    } else {
      static_cast<std::uint8_t*>(to.scales)[i] = to_e8m0(scale);
    }
  }
};

}  // namespace dropforge::gemm::convert
