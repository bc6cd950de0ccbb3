// Shares matrices among lanes, in runs of eight neighbours, and moves those runs.
//
// With kAligned every run is whole and moves in one access: 16 bytes of 16-bit values, or 8 or 4 of
// codes. Without it, any dtype, strides and sizes will do.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>

#include "gemm/convert/pairs.h"
#include "gemm/convert/task.h"
#include "gemm/matrix.h"

namespace dropforge::gemm::convert {

constexpr int kRun = 8;

struct Run {
  int l;
  int row;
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
        across_bits_(bits_for(divide_up(columns_, kRun * kDepth), kLeastAcross, kMaxLanes)),
        down_(1 << bits_for(rows_, 1, kMaxLanes >> across_bits_)) {}

  [[nodiscard]] Teams teams() const {
    return {{extent_.batch, static_cast<int>(divide_up(extent_.rows, rows_)),
             static_cast<int>(divide_up(extent_.columns, columns_))},
            down_ << across_bits_};
  }

  [[nodiscard]] constexpr int top(Item item) const { return item.row * rows_; }
  [[nodiscard]] constexpr int left(Item item) const { return item.column * columns_; }

  /// Calls use(run, fetch(run)) for each of a lane's runs. Aligned, it has several fetches in
  /// flight, so `fetch` should not look at what it loads.
  template <bool kAligned, class Fetch, class Use>
  DROPFORGE_HOST_DEVICE void walk(Item item, Fetch fetch, Use use) const {
    constexpr int kInFlight = kAligned ? kDepth : 1;
    const int bottom = std::min(top(item) + rows_, extent_.rows);
    const int right = std::min(left(item) + columns_, extent_.columns);
    const int step = kRun << across_bits_;
    const int start = left(item) + (item.lane * kRun & (step - 1));
    for (int row = top(item) + (item.lane >> across_bits_); row < bottom; row += down_) {
      for (int first = start; first < right; first += kInFlight * step) {
        const auto run = [&](int i) {
          const int column = first + i * step;
          return Run{item.l, row, column, kAligned ? kRun : std::min(right - column, +kRun)};
        };
        decltype(fetch(Run{})) held[kInFlight] = {};
        DROPFORGE_UNROLL
        for (int i = 0; i < kInFlight; ++i) {
          if (run(i).column < right) held[i] = fetch(run(i));
        }
        DROPFORGE_UNROLL
        for (int i = 0; i < kInFlight; ++i) {
          if (run(i).column < right) use(run(i), held[i]);
        }
      }
    }
  }

 private:
  static constexpr int kDepth = 4;
  static constexpr int kLeastAcross = 2;  ///< lanes, whose runs fill a 32-byte sector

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

/// Also, no run straddles two blocks.
inline bool is_aligned(const Matrix& m) {
  const int bytes = m.is_fp4() ? kRun / 2 : kRun;
  return !m.is_tiled() && (m.block_columns % kRun == 0 || m.blocks_per_row() == 1) &&
         m.extent.columns % kRun == 0 && has_aligned_rows(m.codes, m.code_strides, bytes, bytes);
}

DROPFORGE_HOST_DEVICE std::uint16_t* narrow_at(const Dense& x, Run run) {
  return static_cast<std::uint16_t*>(x.data) + x.strides.at(run.l, run.row, run.column);
}

/// NarrowValues, or Values with zeros after a short run. `widen` takes either.
template <bool kAligned>
DROPFORGE_HOST_DEVICE auto fetch_values(const Dense& x, Run run) {
  if constexpr (kAligned) {
    return *reinterpret_cast<const NarrowValues*>(narrow_at(x, run));
  } else {
    Values values{};
    DROPFORGE_UNROLL
    for (int i = 0; i < kRun; ++i) {
      if (i < run.size) values[i] = x.value(run.l, run.row, run.column + i);
    }
    return values;
  }
}

DROPFORGE_HOST_DEVICE Values widen(const Values& values, DType /*dtype*/) { return values; }

DROPFORGE_HOST_DEVICE Values widen(const NarrowValues& narrow, DType dtype) {
  Values values;
  DROPFORGE_UNROLL
  for (int i = 0; i < kRun; i += 2) {
    const Pair pair = from_16_bits(narrow.pairs[i / 2], dtype);
    values[i] = pair.low;
    values[i + 1] = pair.high;
  }
  return values;
}

/// Devices differ in the NaN that arithmetic gives, so this writes one kind for each dtype.
template <bool kAligned>
DROPFORGE_HOST_DEVICE void store_values(const Dense& out, Run run, const Values& values) {
  if (!kAligned && out.dtype == DType::kFloat32) {
    float* const first = static_cast<float*>(out.data) + out.strides.at(run.l, run.row, run.column);
    DROPFORGE_UNROLL
    for (int i = 0; i < kRun; ++i) {
      const bool nan = magnitude_bits(values[i]) > kInfinityBits;
      if (i < run.size) first[i * out.strides.column] = nan ? +kNan : +values[i];
    }
    return;
  }
  NarrowValues narrow;
  DROPFORGE_UNROLL
  for (int i = 0; i < kRun; i += 2) {
    narrow.pairs[i / 2] = to_16_bits({values[i], values[i + 1]}, out.dtype);
  }
  std::uint16_t* const first = narrow_at(out, run);
  if constexpr (kAligned) {
    *reinterpret_cast<NarrowValues*>(first) = narrow;
  } else {
    DROPFORGE_UNROLL
    for (int i = 0; i < kRun; ++i) {
      if (i < run.size) first[i * out.strides.column] = narrow.pairs[i / 2] >> i % 2 * 16;
    }
  }
}

}  // namespace dropforge::gemm::convert
