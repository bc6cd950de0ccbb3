// How Hopper's kernel cuts a product into work. The planner and the kernel share it.
#pragma once

#include <algorithm>
#include <cstdint>

#include "gemm/matrix.h"

namespace dropforge::gemm {

/// The kernel walks K in steps of this many columns, and sums FP8 products no further in one go.
constexpr int kStep = tiles::kSide;
/// The largest cluster that every Hopper card can run.
constexpr int kMaxSplit = 8;

/// A block's share of the output. Each of its two warpgroups takes `slabs` times 64 weight rows.
struct TileShape {
  int tokens;
  int slabs;

  [[nodiscard]] constexpr int rows() const { return 2 * 64 * slabs; }
  /// Two blocks to an SM let the next kernel start to fetch its weights while this one runs.
  [[nodiscard]] constexpr int blocks_per_sm() const { return tokens <= 32 ? 2 : 1; }
  /// Whether a block may take one tile after another, when K is not split.
  [[nodiscard]] constexpr bool is_persistent() const { return slabs == 2; }

  friend constexpr bool operator==(TileShape, TileShape) = default;
};

constexpr TileShape kTileShapes[] = {{16, 1}, {32, 1}, {64, 1}, {128, 2}};

/// One tile, from `first_step` up to but without `last_step`.
struct Work {
  int batch;
  int row;
  int token;
  int first_step;
  int last_step;
};

struct Schedule {
  /// Tiles that run together lie in a band this many high, so they share both operands in the L2.
  static constexpr int kBand = 8;

  TileShape shape{};
  int row_tiles = 0;
  int token_tiles = 0;
  int tiles = 0;  ///< of the whole batch
  int steps = 0;
  int split = 1;     ///< blocks in a cluster, which share a tile's steps; at most `steps`
  int clusters = 0;  ///< fewer than `tiles` only if the shape is persistent and `split` is 1

  [[nodiscard]] constexpr Work work(int tile, int rank) const {
    const int per_matrix = row_tiles * token_tiles;
    const int first_row = tile % per_matrix / (kBand * token_tiles) * kBand;
    const int in_band = tile % per_matrix - first_row * token_tiles;
    const int height = std::min(+kBand, row_tiles - first_row);
    return {tile / per_matrix, (first_row + in_band % height) * shape.rows(),
            in_band / height * shape.tokens, steps * rank / split, steps * (rank + 1) / split};
  }
};

}  // namespace dropforge::gemm
