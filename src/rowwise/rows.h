// A tensor as numbered rows, and the pieces in which a row is read and written.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "core/dtype.h"
#include "core/host_device.h"
#include "core/integers.h"
#include "core/pairs.h"

#ifdef __CUDA_ARCH__
#define DROPFORGE_KEEP_ROLLED _Pragma("unroll 1")
#else
#define DROPFORGE_KEEP_ROLLED
#endif

namespace dropforge::rowwise {

constexpr int kPieceBytes = 16;

/// Neighbouring axes are folded into one wherever the strides allow, so most tensors have no inner
/// axis and find a row by one multiplication. Rows repeat along an axis whose stride is 0.
struct Rows {
  struct Axis {
    Divisor size;
    std::int64_t stride = 0;
  };

  void* data = nullptr;  ///< null when the argument is absent
  DType dtype = DType::kFloat32;
  int inner_axes = 0;
  std::int64_t outer_stride = 0;
  std::int64_t column_stride = 1;
  std::array<Axis, Tensor::kMaxRank - 1> inner{};  ///< the fastest first

  explicit constexpr operator bool() const { return data != nullptr; }

  /// In elements.
  [[nodiscard]] DROPFORGE_HOST_DEVICE std::int64_t start(int row) const {
    std::int64_t at = 0;
    DROPFORGE_KEEP_ROLLED
    for (int axis = 0; axis < inner_axes; ++axis) {
      at += row % inner[axis].size * inner[axis].stride;
      row = row / inner[axis].size;
    }
    return at + static_cast<unsigned>(row) * outer_stride;
  }

  /// Whether every row starts on a piece's boundary and has no gaps.
  [[nodiscard]] bool is_aligned() const {
    std::int64_t strides = outer_stride;
    for (const Axis& axis : inner) strides |= axis.stride;
    const auto address = reinterpret_cast<std::intptr_t>(data);
    return column_stride == 1 && (address | strides * dtype_size(dtype)) % kPieceBytes == 0;
  }
};

template <int N>
using Floats = std::array<float, N>;

/// N neighbours as they are stored. They are widened only when used, so a load can stay in flight.
template <DType kType, int N>
struct alignas(N* dtype_size(kType) < kPieceBytes ? N * dtype_size(kType) : kPieceBytes) Piece {
  static constexpr bool kInPairs = kType != DType::kFloat32 && N > 1;
  using Element = std::conditional_t<kType == DType::kFloat32, float, std::uint16_t>;

  std::array<std::conditional_t<kInPairs, std::uint32_t, Element>, kInPairs ? N / 2 : N> bits;

  DROPFORGE_HOST_DEVICE static Piece rounded(const Floats<N>& x) {
    if constexpr (kType == DType::kFloat32) {
      return {x};
    } else {
      Piece piece;
      DROPFORGE_UNROLL
      for (int j = 0; j < N; j += 2) piece.bits[j / 2] = to_16_bits({x[j], x[(j + 1) % N]}, kType);
      return piece;
    }
  }

  [[nodiscard]] DROPFORGE_HOST_DEVICE Floats<N> widened() const {
    if constexpr (kType == DType::kFloat32) {
      return bits;
    } else {
      Floats<N> x;
      DROPFORGE_UNROLL
      for (int j = 0; j < N; ++j) {
        const Pair pair = from_16_bits(bits[j / 2], kType);
        x[j] = j % 2 == 0 ? pair.low : pair.high;
      }
      return x;
    }
  }
};

/// The columns of a whole piece.
template <DType kType>
constexpr int kWide = kPieceBytes / dtype_size(kType);

/// One row, from some column on. A piece of several columns needs that place to be aligned.
template <DType kType>
struct Row {
  using Element = typename Piece<kType, 1>::Element;

  Element* first;
  std::int64_t stride;

  DROPFORGE_HOST_DEVICE static Row of(const Rows& rows, int row, std::int64_t column = 0) {
    // An absent tensor has no strides between its rows, so it stays null.
    const std::int64_t at = rows.start(row) + (rows ? column * rows.column_stride : 0);
    return {static_cast<Element*>(rows.data) + at, rows.column_stride};
  }

  template <int N>
  [[nodiscard]] DROPFORGE_HOST_DEVICE Piece<kType, N>& piece(int column) const {
    return reinterpret_cast<Piece<kType, N>&>(
        first[N == 1 ? column * stride : static_cast<unsigned>(column)]);
  }
};

/// Calls `body` with the floating dtype as a constant.
template <class Body>
DROPFORGE_HOST_DEVICE auto with_type(DType dtype, Body body) {
  if (dtype == DType::kBFloat16) return body(std::integral_constant<DType, DType::kBFloat16>{});
  if (dtype == DType::kFloat16) return body(std::integral_constant<DType, DType::kFloat16>{});
  return body(std::integral_constant<DType, DType::kFloat32>{});
}

/// A row whose dtype is a run-time value: for weights, which the cache holds, and single results.
class AnyRow {
 public:
  DROPFORGE_HOST_DEVICE AnyRow(const Rows& rows, int row)
      : rows_(rows), first_(static_cast<std::byte*>(rows.data)) {
    if (rows) first_ += rows.start(row) * (rows.dtype == DType::kFloat32 ? 4 : 2);
  }

  template <int N>
  [[nodiscard]] DROPFORGE_HOST_DEVICE Floats<N> load(int column) const {
    return with_type(rows_.dtype, [&](auto type) {
      const auto piece = as<type()>().template piece<N>(column);
      return piece.widened();
    });
  }

  DROPFORGE_HOST_DEVICE void store(float x) const {
    with_type(rows_.dtype, [&](auto type) {
      as<type()>().template piece<1>(0) = Piece<type(), 1>::rounded({x});
    });
  }

 private:
  template <DType kType>
  [[nodiscard]] DROPFORGE_HOST_DEVICE Row<kType> as() const {
    return {reinterpret_cast<typename Row<kType>::Element*>(first_), rows_.column_stride};
  }

  const Rows& rows_;
  std::byte* first_;
};

}  // namespace dropforge::rowwise
