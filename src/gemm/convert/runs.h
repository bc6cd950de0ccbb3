// Shares matrices among lanes, in runs of eight neighbours, and moves those runs.
//
// With kAligned every run is whole and moves in one access: 16 bytes of 16-bit values, or 8 or 4 of
// codes. Without it, any dtype, strides and sizes will do.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>

#include "core/pairs.h"
#include "gemm/convert/task.h"
#include "gemm/matrix.h"

namespace dropforge::gemm::convert {

constexpr int kRun = 8;

struct Run {
  int column;
  int size;  ///< less than kRun at the end of a ragged patch
};

using Values = std::array<float, kRun>;

struct alignas(16) NarrowValues {
  std::uint32_t pairs[kRun / 2];
};

/// Cuts matrices into patches, each for a team. Neighbouring lanes take neighbouring runs.
class Patches {
 public:
  Patches(Extent extent, int rows, int columns)
      : extent_(extent),
        rows_(std::clamp(extent.rows, 1, rows)),
        columns_(std::clamp(extent.columns, 1, columns)),
        across_bits_(bits_for(divide_up(columns_, kRun * kDepth), least_across(extent), kMaxLanes)),
        down_(1 << bits_for(rows_, 1, kMaxLanes >> across_bits_)) {}

  [[nodiscard]] Teams teams(Indices counts = {}) const {
    return {{extent_.batch, static_cast<int>(divide_up(extent_.rows, rows_)),
             static_cast<int>(divide_up(extent_.columns, columns_))},
            down_ << across_bits_,
            counts};
  }

  [[nodiscard]] constexpr int top(Item item) const { return item.row * rows_; }
  [[nodiscard]] constexpr int left(Item item) const { return item.column * columns_; }

  template <class Visit>
  DROPFORGE_HOST_DEVICE void for_each_row(Item item, Visit visit) const {
    const int bottom = std::min(top(item) + rows_, extent_.rows);
    for (int row = top(item) + (item.lane >> across_bits_); row < bottom; row += down_) visit(row);
  }

  /// Calls use(run, source.fetch(run)) for each of a lane's runs in one row. Aligned, it has
  /// several fetches in flight, so those should not look at what they load.
  template <bool kAligned, class Source, class Use>
  DROPFORGE_HOST_DEVICE void for_each_run(Item item, const Source& source, Use use) const {
    constexpr int kInFlight = kAligned ? kDepth : 1;
    const int right = std::min(left(item) + columns_, extent_.columns);
    const int step = kRun << across_bits_;
    const int start = left(item) + (item.lane * kRun & (step - 1));
    for (int first = start; first < right; first += kInFlight * step) {
      const auto run = [&](int i) {
        const int column = first + i * step;
        return Run{column, kAligned ? kRun : std::min(right - column, +kRun)};
      };
      // Past the end it fetches the first run again: under a condition, each load would get its
      // own copy of the row's addressing.
      decltype(source.fetch(Run{})) held[kInFlight];
      DROPFORGE_UNROLL
      for (int i = 0; i < kInFlight; ++i)
        held[i] = source.fetch(run(run(i).column < right ? i : 0));
      DROPFORGE_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        if (run(i).column < right) use(run(i), held[i]);
      }
    }
  }

 private:
  static constexpr int kDepth = 4;

  /// Two lanes finish a block sooner. But a large matrix is bound by instructions, and one lane
  /// finds the block and its scale only once.
  static int least_across(Extent e) {
    constexpr double kLarge = 1 << 22;
    return 1.0 * e.batch * e.rows * e.columns < kLarge ? 2 : 1;
  }

  static int bits_for(int lanes, int least, int most) {
    return std::bit_width(static_cast<unsigned>(std::clamp(lanes, least, most) - 1));
  }

  Extent extent_;
  int rows_;
  int columns_;
  int across_bits_;  ///< log2 of the lanes along a row
  int down_;         ///< the rows that a team takes at once
};

/// Whether each row starts at a multiple of `count` elements, which are `bytes` long together.
inline bool has_aligned_rows(const void* data, Strides strides, int count, int bytes) {
  return reinterpret_cast<std::uintptr_t>(data) % bytes == 0 && strides.column == 1 &&
         strides.row % count == 0 && strides.batch % count == 0;
}

inline bool is_aligned(const Dense& x) {
  return x.dtype != DType::kFloat32 && x.extent.columns % kRun == 0 &&
         has_aligned_rows(x.data, x.strides, kRun, sizeof(NarrowValues));
}

/// Also, no run straddles two blocks, and a shift finds its own.
inline bool is_aligned(const Matrix& m) {
  const int bytes = m.is_fp4() ? kRun / 2 : kRun;
  const bool even_blocks =
      m.block_columns >= kRun && std::has_single_bit<unsigned>(m.block_columns);
  return m.order <= Order::kSwizzledScales && (even_blocks || m.blocks_per_row() == 1) &&
         m.extent.columns % kRun == 0 && has_aligned_rows(m.codes, m.code_strides, bytes, bytes);
}

/// One row of a Dense. Devices differ in the NaN that arithmetic gives, so it stores one kind for
/// each dtype.
template <bool kAligned>
class ValueRow;

template <>
class ValueRow<true> {
 public:
  DROPFORGE_HOST_DEVICE ValueRow(const Dense& x, int l, int row)
      : first_(static_cast<std::uint16_t*>(x.data) + x.strides.at(l, row, 0)), dtype_(x.dtype) {}

  [[nodiscard]] DROPFORGE_HOST_DEVICE NarrowValues fetch(Run run) const { return at(run); }

  [[nodiscard]] DROPFORGE_HOST_DEVICE Values widen(const NarrowValues& narrow) const {
    Values values;
    DROPFORGE_UNROLL
    for (int i = 0; i < kRun; i += 2) {
      const Pair pair = from_16_bits(narrow.pairs[i / 2], dtype_);
      values[i] = pair.low;
      values[i + 1] = pair.high;
    }
    return values;
  }

  /// The greatest magnitude_bits. Without their signs, 16-bit floats are in order as they are.
  [[nodiscard]] DROPFORGE_HOST_DEVICE std::uint32_t peak(const NarrowValues& narrow) const {
    std::uint32_t top = 0;
    DROPFORGE_UNROLL
    for (const std::uint32_t pair : narrow.pairs)
      top = std::max(top, std::max(pair << 1, pair << 17));
    return magnitude_bits(from_16_bits(top >> 17, dtype_).low);
  }

  DROPFORGE_HOST_DEVICE void store(Run run, const Values& values) const {
    NarrowValues narrow;
    DROPFORGE_UNROLL
    for (int i = 0; i < kRun; i += 2) {
      narrow.pairs[i / 2] = to_16_bits({values[i], values[i + 1]}, dtype_);
    }
    at(run) = narrow;
  }

 private:
  [[nodiscard]] DROPFORGE_HOST_DEVICE NarrowValues& at(Run run) const {
    return *reinterpret_cast<NarrowValues*>(first_ + run.column);
  }

  std::uint16_t* first_;
  DType dtype_;
};

template <>
class ValueRow<false> {
 public:
  DROPFORGE_HOST_DEVICE ValueRow(const Dense& x, int l, int row) : x_(x), l_(l), row_(row) {}

  /// Zeros follow a short run.
  [[nodiscard]] DROPFORGE_HOST_DEVICE Values fetch(Run run) const {
    Values values{};
    DROPFORGE_UNROLL
    for (int i = 0; i < kRun; ++i) {
      if (i < run.size) values[i] = x_.value(l_, row_, run.column + i);
    }
    return values;
  }

  static DROPFORGE_HOST_DEVICE Values widen(const Values& values) { return values; }

  static DROPFORGE_HOST_DEVICE std::uint32_t peak(const Values& values) {
    std::uint32_t top = 0;
    DROPFORGE_UNROLL
    for (int i = 0; i < kRun; ++i) top = std::max(top, magnitude_bits(values[i]));
    return top;
  }

  DROPFORGE_HOST_DEVICE void store(Run run, const Values& values) const {
    DROPFORGE_UNROLL
    for (int i = 0; i < kRun; ++i) {
      if (i < run.size) store(x_.strides.at(l_, row_, run.column + i), values[i]);
    }
  }

 private:
  DROPFORGE_HOST_DEVICE void store(std::int64_t i, float value) const {
    if (x_.dtype == DType::kFloat32) {
      static_cast<float*>(x_.data)[i] = magnitude_bits(value) > kInfinityBits ? +kNan : value;
    } else {
      static_cast<std::uint16_t*>(x_.data)[i] = to_16_bits({value, 0.0F}, x_.dtype);
    }
  }

  const Dense& x_;
  int l_;
  int row_;
};

}  // namespace dropforge::gemm::convert
