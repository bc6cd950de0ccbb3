// What the formats that read tiles.h's layout have in common.
#pragma once

#include "gemm/cuda/ring.cuh"
#include "gemm/tiles.h"

namespace dropforge::gemm::cuda {

template <Format kFormat, class QuadScales>
struct PackedTiles {
  struct alignas(16) Piece {
    uint4 codes[sm90::kWarpgroupSize];
    QuadScales scales[sm90::kWarpgroupSize / 4];
  };
  static_assert(sizeof(Piece) == tiles::piece_bytes(kFormat));

  struct Panel {
    Piece pieces[2][2];
  };

  static void map(auto& /*args*/) {}

  /// Past the last row it is the last tile again, whose results are dropped.
  template <class Copy>
  static __device__ __forceinline__ void fetch(Panel& to, const auto& args, Corner at, Copy copy) {
    const Matrix& b = args.p.b;
    const int64_t down = min(at.row, b.extent.rows - 1) / tiles::kSide;
    copy(to, b.codes + at.batch * b.code_strides.batch +
                 (down * args.steps() + at.step) * sizeof(Panel));
  }

  struct Share {
    uint32_t words[4];
    QuadScales scales;
  };

  __device__ __forceinline__ Share read(const Panel& panel, int /*step*/, int half) const {
    const Piece& piece = panel.pieces[seat.slab_in_panel()][half];
    const uint4 codes = piece.codes[seat.thread];
    return {{codes.x, codes.y, codes.z, codes.w}, piece.scales[seat.thread / 4]};
  }

  Seat seat;
};

}  // namespace dropforge::gemm::cuda
