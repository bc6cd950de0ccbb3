// Packed MXFP4 weights on FP8 tensor cores.
#pragma once

#include "gemm/cuda/packed.cuh"
#include "gemm/cuda/widen.cuh"

namespace dropforge::gemm::cuda {

/// A block's scale goes into its codes' exponents, so that the row's peak becomes 2^6.
class Folded : public PackedTiles<Format::kMxfp4, uint32_t> {
 public:
  struct Operand {
    uint32_t fragments[8];

    __device__ void pin() { sm90::pin(fragments); }
    __device__ const uint32_t* slice(int i) const { return fragments + 4 * i; }
  };

  __device__ void open(const auto& args, const Work& work, Seat place) {
    sit(place);
    const Matrix& b = args.p.b;
    const uint8_t* peaks = b.peaks + work.batch * round_up(b.extent.rows, tiles::kSide);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      lift_[i] = kPeakExponent - peaks[min(work.row + seat.row() + 8 * i, b.extent.rows - 1)];
    }
  }

  __device__ __forceinline__ void widen(Operand& a, const Share& share) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      uint32_t* slice = a.fragments + i / 2 * 4;
      const uint32_t byte = pick_bytes(share.scales, 0, 0x4440 + i);
      widen_folded(slice[i % 2], slice[i % 2 + 2], share.words[i], byte + lift_[i % 2]);
    }
  }

  __device__ float factor(int row) const {
    return from_e8m0(kPeakExponent - lift_[row]) / (1 << kPeakExponent);
  }

 private:
  static constexpr int kPeakExponent = 6;
  static_assert(kPeakExponent - (tiles::kFoldSpan - 1) == -5, "what widen_folded takes");

  int lift_[2];
};

}  // namespace dropforge::gemm::cuda
