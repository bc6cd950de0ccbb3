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
    const char* piece = reinterpret_cast<const char*>(&panel.pieces[0][half]);
    const uint4 codes = *reinterpret_cast<const uint4*>(piece + codes_);
    return {{codes.x, codes.y, codes.z, codes.w},
            *reinterpret_cast<const QuadScales*>(piece + scales_)};
  }

  Seat seat;

 protected:
  /// Found from the seat at each read, the two offsets would cost six instructions a step.
  __device__ void sit(Seat place) {
    seat = place;
    const uint32_t slab = seat.slab_in_panel() * sizeof(Panel::pieces[0]);
    codes_ = slab + seat.thread * sizeof(uint4);
    scales_ = slab + offsetof(Piece, scales) + seat.thread / 4 * sizeof(QuadScales);
    asm("" : "+r"(codes_), "+r"(scales_));
  }

 private:
  uint32_t codes_;
  uint32_t scales_;
};

}  // namespace dropforge::gemm::cuda
