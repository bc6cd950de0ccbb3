// Packed MXFP4 weights on 16-bit tensor cores.
//
// A code is multiplied by 2^(126 - shift) times its scale, whose exponent field is a sum of the
// scale's byte and a constant. The plan's shift keeps that finite, and the epilogue undoes it.
#pragma once

#include "gemm/cuda/packed.cuh"
#include "gemm/cuda/widen.cuh"

namespace dropforge::gemm::cuda {

template <class Wide>
class Mxfp4 : public PackedTiles<Format::kMxfp4, uint32_t> {
 public:
  using Element = Wide;

  static constexpr int helper_warps(int /*tokens*/) { return 0; }

  __device__ void open(const auto& args, const Work& /*work*/, Seat place) {
    sit(place);
    shift_ = args.shift;
  }

  __device__ __forceinline__ void widen(uint32_t (&a)[16], const Share& share) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t bytes = pick_bytes(share.scales, 0, i < 2 ? 0x4140 : 0x4342);
      const uint32_t scales = bytes * 128 + (126 - shift_) * (kBothHalves << 7);
      cuda::widen<Element>(a + 4 * i, share.words[i], as_pair(scales));
    }
  }

  __device__ float factor(int /*row*/) const { return from_e8m0(127 + shift_); }

 private:
  int shift_;
};

}  // namespace dropforge::gemm::cuda
