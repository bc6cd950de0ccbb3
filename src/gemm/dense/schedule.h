// How the CUDA kernels cut a product into work. The planner and the kernels share it.
//
// A kernel finds L R^T. The left operand L is A and the right one R is B, unless they are swapped.
#pragma once

#include <algorithm>
#include <cstdint>

namespace dropforge::dense {

/// Hopper's kernels move operands in slabs of 64 rows, and walk K in steps of 128 bytes.
constexpr int kSlabRows = 64;
constexpr int kStepBytes = 128;
/// Of L, for one block: a slab for each of two warpgroups.
constexpr int kLeftRows = 2 * kSlabRows;
/// The largest cluster that every Hopper card can run.
constexpr int kMaxParts = 8;
/// The wide kernel's width for results that would leave SMs idle at 128. It is no whole number of
/// slabs, so its blocks do not pair, and it needs a plain call whose R is contiguous along K.
constexpr int kSlim = 96;
/// The rows of R that TMA moves at a time.
constexpr int right_slab_rows(int width) { return width % kSlabRows == 0 ? kSlabRows : width; }
/// Of the narrow kernel, by the rows of R in its tiles.
constexpr int blocks_per_sm(int width) { return width == 16 ? 2 : 1; }
/// Of either operand, for one block of the general kernel.
constexpr int kGeneralRows = 64;
/// A block of the copying kernel takes so many bytes of so many rows.
constexpr int kCopyRows = 8;
constexpr int kCopyBytes = 1024;

/// A number of rows of each operand, or a row of each.
struct Sides {
  int left = 0;
  int right = 0;

  friend constexpr bool operator==(Sides, Sides) = default;
};

/// A job is what a cluster does at one time. Cluster c takes jobs c, c + clusters and so on.
struct Schedule {
  Sides span;  ///< of a job. A gated pair of rows counts as one.
  Sides grid;  ///< of jobs
  int steps = 0;
  /// K is summed in this many parts, which are then added in order. A cluster has a block for each
  /// part, or one block that takes them in turn, and the bits are the same.
  int parts = 1;
  int cluster = 1;  ///< blocks
  int clusters = 0;

  [[nodiscard]] constexpr int jobs() const { return grid.left * grid.right; }
  [[nodiscard]] constexpr int blocks() const { return clusters * cluster; }
  [[nodiscard]] constexpr int first_step(int part) const { return steps * part / parts; }

  /// Where a job starts. Those that run together lie in a band, and share both operands in the L2.
  [[nodiscard]] constexpr Sides corner(int job) const {
    constexpr int kBand = 8;
    const int top = job / (kBand * grid.right) * kBand;
    const int in_band = job - top * grid.right;
    const int height = std::min(grid.left - top, int{kBand});
    return {(top + in_band % height) * span.left, in_band / height * span.right};
  }
};

}  // namespace dropforge::dense
