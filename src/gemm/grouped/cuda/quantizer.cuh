// A feeder's way to fill its stages from 16-bit tokens, with the bits of gemm::quantize.
//
// Eight lanes round a token's 128 columns, so a turn takes four tokens. Loads wait behind the
// weights for a microsecond or more, so they run some turns ahead, from one step into the next.
#pragma once

#include <array>
#include <bit>

#include "core/pairs.h"
#include "gemm/grouped/cuda/ring.cuh"
#include "gemm/rounding.h"

namespace dropforge::gemm::grouped {

class Quantizer {
 public:
  static constexpr int kTokensAtOnce = 4;

  /// For the steps of a tile from `step` on, kFeeders apart.
  __device__ Quantizer(const Arguments& args, Inbox& inbox, const Tokens& tokens, int step,
                       int lane)
      : args_(args),
        inbox_(inbox),
        tokens_(tokens),
        lane_(lane),
        column_(step * kStep + lane % 8 * 8) {
#pragma unroll 1
    for (int i = 0; i < Inbox::kTurns; ++i) request();
  }

  /// Rounds this lane's next 16 values, and returns their block's scale.
  __device__ __forceinline__ float next(uint4& codes) {
    sm90::await_gathers<Inbox::kTurns - 1>();
    __syncwarp();
    const uint4* own = &inbox_.pieces[turn_ % Inbox::kTurns][lane_ / 8][lane_ % 8 * 2];
    const auto pairs = std::bit_cast<Pairs>(std::array{own[0], own[1]});
    const float scale = args_.p.a.dense.dtype == DType::kBFloat16
                            ? round<DType::kBFloat16>(pairs, codes)
                            : round<DType::kFloat16>(pairs, codes);
    __syncwarp();
    request();
    return scale;
  }

 private:
  using Pairs = std::array<uint32_t, 8>;

  __device__ __forceinline__ void request() {
    const int token = first_token_ + lane_ / 8;
    const char* from = tokens_.row(tokens_.sources[token]) + 2 * int64_t{column_};
    const int columns_left = token < tokens_.count ? args_.p.b.extent.columns - column_ : 0;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      sm90::gather(inbox_.pieces[turn_ % Inbox::kTurns][lane_ / 8][8 * i + lane_ % 8],
                   from + 128 * i, columns_left <= 64 * i);
    }
    sm90::commit_gathers();
    ++turn_;
    if ((first_token_ += kTokensAtOnce) < tokens_.count) return;
    first_token_ = 0;
    column_ += kFeeders * kStep;
  }

  template <DType kType>
  static __device__ __forceinline__ float round(const Pairs& pairs, uint4& codes) {
    uint32_t peaks = 0;
#pragma unroll
    for (const uint32_t pair : pairs) peaks = __vmaxu2(peaks, pair & 0x7FFF7FFF);
    uint32_t peak = max(peaks >> 16, peaks & 0xFFFF);
#pragma unroll
    for (int bit = 1; bit < 8; bit *= 2) peak = max(peak, __shfl_xor_sync(kAllLanes, peak, bit));
    const BlockScale scale = fp8_scale(magnitude_bits(from_16_bits(peak, kType).low), Rule::kFree);
    const auto two = [&](int i) {
      const Pair x = from_16_bits(pairs[i], kType);
      return to_e4m3_pair({x.low * scale.multiplier, x.high * scale.multiplier});
    };
    codes = {two(0) | two(1) << 16, two(2) | two(3) << 16, two(4) | two(5) << 16,
             two(6) | two(7) << 16};
    return __uint_as_float(scale.bits);
  }

  const Arguments& args_;
  Inbox& inbox_;
  const Tokens& tokens_;
  int lane_;
  // Of the next request.
  uint32_t turn_ = 0;
  int first_token_ = 0;
  int column_;
};

}  // namespace dropforge::gemm::grouped
