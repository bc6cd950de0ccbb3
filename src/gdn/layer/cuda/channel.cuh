// One channel of the convolution, for one token.
#pragma once

#include "gdn/cuda/token.cuh"
#include "gdn/layer/cuda/activation.cuh"
#include "gdn/layer/cuda/sheets.cuh"
#include "gdn/layer/plan.h"

namespace dropforge::gdn::cuda {

constexpr int kTunedHistory = kTunedConvWidth - 1;

__device__ __forceinline__ void hint_inputs(const ConvParams& p, int channel, int n, int slot) {
  hint_l2(p.x.from(n).at(channel));
  if (!p.source.exists()) return;
#pragma unroll
  for (int i = 0; i < kTunedHistory; ++i) hint_l2(p.source.from(slot).at(channel, i));
}

/// It loads first and widens later, so that loads overlap.
class Channel {
 public:
  __device__ void load_token(const ConvParams& p, int channel, int n) {
    static_assert(kTunedConvWidth == 4);
    inputs_[kTunedHistory] = reinterpret_cast<const uint16_t*>(p.x.from(n).data)[channel];
    asm volatile(
        "{.reg .pred p4; setp.eq.s32 p4, %5, 4;"
        "@p4 ld.global.v4.u32 {%0, %1, %2, %3}, [%4]; @!p4 ld.global.v2.u32 {%0, %1}, [%4];}"
        : "=r"(taps_[0]), "=r"(taps_[1]), "+r"(taps_[2]), "+r"(taps_[3])
        : "l"(p.weight.at(channel)), "r"(p.weight.element_bytes));
    bias_ = load_bits(p.bias, channel);
  }

  __device__ void load_history(const ConvParams& p, int channel, int64_t slot) {
    const int bytes = slot != kNoSlot ? p.source.element_bytes : 0;
    const std::byte* next = p.source.from(slot).at(channel);
#pragma unroll
    for (int i = 0; i < kTunedHistory; ++i, next += p.source.column_bytes)
      inputs_[i] = load_bits(next, bytes);
  }

  /// The oldest is 0.
  __device__ float input(const ConvParams& p, int i) const {
    return widen(inputs_[i], i < kTunedHistory ? p.source.dtype : p.x.dtype);
  }

  /// Rounded, and summed in the order of the other kernels.
  __device__ float convolve(const ConvParams& p) const {
    const bool wide = p.weight.dtype == DType::kFloat32;
    float sum = widen(bias_, p.bias.dtype);
#pragma unroll
    for (int i = kTunedHistory; i >= 0; --i) {
      const uint32_t tap = wide ? taps_[i] : taps_[i / 2] >> i % 2 * 16;
      sum = fmaf(widen(tap, p.weight.dtype), input(p, i), sum);
    }
    return widen(narrow(activate(p.activation, sum), p.x.dtype), p.x.dtype);
  }

 private:
  uint32_t inputs_[kTunedConvWidth];
  uint32_t taps_[kTunedConvWidth] = {};  ///< two to a word, if they have 16 bits
  uint32_t bias_;
};

}  // namespace dropforge::gdn::cuda
