// Packed NVFP4 weights on 16-bit tensor cores.
//
// A code is multiplied by 2^119 times its scale, the most that bfloat16 holds for a scale of 448.
// The product is 2^-7 times the weight, which both 16-bit types hold exactly.
#pragma once

#include "gemm/cuda/packed.cuh"
#include "gemm/cuda/widen.cuh"

namespace dropforge::gemm::cuda {

template <class Wide>
class Nvfp4 : public PackedTiles<Format::kNvfp4, uint2> {
 public:
  using Element = Wide;

  static constexpr int helper_warps(int /*tokens*/) { return 0; }

  __device__ void open(const auto& /*args*/, const Work& /*work*/, Seat place) { sit(place); }

  __device__ __forceinline__ void widen(uint32_t (&a)[16], const Share& share) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      // An E4M3 byte's bits, laid into a bfloat16 as a code's are, are 2^-120 times its value.
      const uint32_t extended =
          pick_bytes(i < 2 ? share.scales.x : share.scales.y, 0, i % 2 == 0 ? 0x9180 : 0xB3A2);
      const auto tiny = as_pair(extended << 4 & 0x87F0 * kBothHalves);
      const auto scales = __hmul2(__hmul2(tiny, power_of_two(120)), power_of_two(119));
      cuda::widen<Element>(a + 4 * i, share.words[i], scales);
    }
  }

  __device__ float factor(int /*row*/) const { return 0x1p7F; }
};

}  // namespace dropforge::gemm::cuda
