// An operand as TMA sees it: in slabs of rows, 128 bytes of K at a time.
//
// TMA is slow to fill in absent rows, and what they hold reaches no stored result. So the last slab
// has a map of its own, whose box holds only rows that exist, and a slab past the end repeats it.
#pragma once

#include <cstdint>

#include "core/integers.h"
#include "gemm/dense/operands.h"
#include "gemm/dense/schedule.h"
#include "sm90/tma.cuh"

namespace dropforge::dense::cuda {

/// Maps a matrix that has_aligned_rows.
inline sm90::TileMap map_rows(const Matrix& m, sm90::Box box = {}) {
  return sm90::make_tile_map(m.data, dtype_size(m.dtype), {m.columns, m.rows, 1, 1},
                             {m.row_stride, 0, 0}, box);
}

enum Operand : uint8_t { kA, kB, kGate };

/// By operand: for its whole slabs, and for the last.
using Maps = sm90::TileMap[3][2];

/// A or B. With a gate, its slabs and B's alternate.
struct Source {
  Operand even;
  Operand odd;
  bool transposed;
  int step_columns;
  int whole_rows;
  int last_start;
  uint32_t whole_bytes;
  uint32_t last_bytes;

  /// Also fills in its maps.
  static Source of(const Params& p, Operand operand, int slab_rows, Maps& maps) {
    const Matrix& m = operand == kA ? p.a : p.b;
    const bool gated = operand == kB && p.gated;
    const bool transposed = !has_aligned_rows(m);
    const int last_start = (m.rows - 1) / slab_rows * slab_rows;
    // A box's own rows are whole pieces of 16 bytes.
    const int last_rows = transposed ? ceil_div(m.rows - last_start, 8) * 8 : m.rows - last_start;
    const auto map = [&](const Matrix& x, unsigned rows) {
      return transposed ? map_rows(x.transposed(), {.row_bytes = 2 * rows, .swizzled = true})
                        : map_rows(x, {rows});
    };
    const auto map_both = [&](const Matrix& x, sm90::TileMap(&both)[2]) {
      both[0] = map(x, slab_rows);
      both[1] = last_rows == slab_rows ? both[0] : map(x, last_rows);
    };
    map_both(m, maps[operand]);
    if (gated) map_both(p.gate, maps[kGate]);
    return {.even = gated ? kGate : operand,
            .odd = operand,
            .transposed = transposed,
            .step_columns = kStepBytes / dtype_size(m.dtype),
            .whole_rows = m.rows / slab_rows * slab_rows,
            .last_start = last_start,
            .whole_bytes = static_cast<uint32_t>(slab_rows * kStepBytes),
            .last_bytes = static_cast<uint32_t>(last_rows * kStepBytes)};
  }
};

/// A tile's slabs of one source. All that its steps share is worked out once, since a loader's
/// time for each step can set the kernel's pace.
template <int kCount>
class Slabs {
 public:
  __device__ Slabs(const Source& source, const Maps& maps, int first_row) : source_(source) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int start = first_row + (source.even == kGate ? i / 2 : i) * kSlabRows;
      const bool last = start >= source.whole_rows;
      maps_[i] = &maps[i % 2 == 0 ? source.even : source.odd][last];
      starts_[i] = min(start, source.last_start);
      bytes_ += last ? source.last_bytes : source.whole_bytes;
    }
  }

  /// Of all of them, for one step.
  [[nodiscard]] __device__ uint32_t bytes() const { return bytes_; }

  [[nodiscard]] __device__ sm90::TileAt at(int i, int step) const {
    const int k = step * source_.step_columns;
    const bool transposed = source_.transposed;
    return {*maps_[i], transposed ? starts_[i] : k, transposed ? k : starts_[i], 0, 0};
  }

 private:
  const Source& source_;
  const sm90::TileMap* maps_[kCount];
  int starts_[kCount];
  uint32_t bytes_ = 0;
};

}  // namespace dropforge::dense::cuda
