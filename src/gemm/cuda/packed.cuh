// What the formats that read tiles.h's layout have in common.
#pragma once

#include "gemm/cuda/ring.cuh"
#include "gemm/tiles.h"

namespace dropforge::gemm::cuda {

template <Format kFormat, class Scales>
struct PackedTiles {
  struct alignas(16) Piece {
    uint4 codes[sm90::kWarpgroupSize];
    Scales scales[sm90::kWarpgroupSize / 4];
  };
  static constexpr int kTileBytes = tiles::tile_bytes(kFormat);
  static_assert(4 * sizeof(Piece) == kTileBytes);

  template <int kRows>
  struct Stage {
    Piece pieces[kRows / kSlabRows][2];
  };

  static void map(Arguments& /*args*/, int /*rows*/) {}

  template <int kRows>
  static __device__ void hint(const Arguments& args, const Work& work, int step) {
#pragma unroll
    for (int row = 0; row < kRows; row += tiles::kSide) {
      sm90::hint_bytes(tile(args, work, row, step), kTileBytes);
    }
  }

  template <int kRows>
  static __device__ void load(Stage<kRows>& to, const Arguments& args, const Work& work, int step,
                              uint64_t* barrier) {
#pragma unroll
    for (int row = 0; row < kRows; row += tiles::kSide) {
      sm90::load_bytes(to.pieces[row / kSlabRows], tile(args, work, row, step), kTileBytes, barrier,
                       weight_reuse(args.schedule));
    }
  }

  Seat seat;

 protected:
  struct Share {
    uint32_t words[4];
    Scales scales;
  };

  template <int kRows>
  __device__ __forceinline__ Share read(const Stage<kRows>& stage, int half) const {
    const Piece& piece = stage.pieces[seat.slab][half];
    const uint4 codes = piece.codes[seat.thread];
    return {{codes.x, codes.y, codes.z, codes.w}, piece.scales[seat.thread / 4]};
  }

 private:
  /// Past the last row it is the last tile again, whose results are dropped.
  static __device__ const uint8_t* tile(const Arguments& args, const Work& work, int row,
                                        int step) {
    const Matrix& b = args.p.b;
    const int64_t down = min(work.row + row, b.extent.rows - 1) / tiles::kSide;
    return b.codes + work.batch * b.code_strides.batch +
           (down * args.schedule.steps + step) * kTileBytes;
  }
};

}  // namespace dropforge::gemm::cuda
