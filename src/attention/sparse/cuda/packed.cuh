// Decodes packed tokens to bfloat16, through registers. Four lanes share a token, and each has 16
// of every 64 columns, so that a quarter of a warp stores to all banks.
#pragma once

#include <algorithm>
#include <bit>

#include "attention/sparse/cuda/scout.cuh"
#include "core/elements.cuh"
#include "core/pairs.h"
#include "sm90/tile.cuh"

namespace dropforge::sparse::cuda {

/// A lane's share of a token in the format of kBytes.
template <int kBytes>
class Quarter {
 public:
  /// Only starts the loads.
  __device__ __forceinline__ Quarter(const void* cache, Offsets token, int quarter)
      : quarter_(quarter) {
    if (token.first == kZeros) return;
    const uint4* row = static_cast<const uint4*>(cache) + token.first;
    const void* scales = static_cast<const Vector<uint8_t, kScaleUnit>*>(cache) + token.second;
#pragma unroll
    for (int i = 0; i < kScaleWords; i += 4)
      load<std::min(kScaleWords, 4)>(scales_ + i, scales, i / 4);
#pragma unroll
    for (int i = 0; i < kCodedChunks; ++i) load<kCodeWords>(codes_[i], row, 4 * i + quarter);
    if constexpr (kFormat.coded < kFormat.width) {
      load<4>(plain_, row + kPlainStart, 2 * quarter);
      load<4>(plain_ + 4, row + kPlainStart, 2 * quarter + 1);
    }
  }

  template <int kRows>
  __device__ __forceinline__ void store(sm90::Rows<kRows>* chunks, int row) const {
    const auto put = [&](int chunk, const uint32_t(&x)[8]) {
      chunks[chunk].piece(row, 2 * quarter_) = {x[0], x[1], x[2], x[3]};
      chunks[chunk].piece(row, 2 * quarter_ + 1) = {x[4], x[5], x[6], x[7]};
    };
#pragma unroll
    for (int chunk = 0; chunk < kCodedChunks; ++chunk) {
      const float scale = scale_of(chunk);
      uint32_t pairs[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const Pair x = from_e4m3_pair(four_codes(chunk, i / 2) >> i % 2 * 16);
        pairs[i] = pack<bf16>(x.low * scale, x.high * scale);
      }
      put(chunk, pairs);
    }
    if constexpr (kFormat.coded < kFormat.width) put(kCodedChunks, plain_);
  }

 private:
  static constexpr Format kFormat = *std::ranges::find(kFormats, kBytes, &Format::bytes);
  static constexpr int kCodedChunks = kFormat.coded / 64;
  static constexpr int kCodeWords = kFormat.is_fp4() ? 2 : 4;
  static constexpr int kPlainStart = kFormat.row_bytes() / 16 - 8;
  static constexpr int kScaleWords = kFormat.scale_bytes / 4;

  /// The `nth` run of kWords.
  template <int kWords>
  static __device__ __forceinline__ void load(uint32_t* to, const void* from, int nth) {
    using Words = std::conditional_t<kWords == 4, uint4, uint2>;
    const auto words =
        std::bit_cast<Vector<uint32_t, kWords>>(__ldca(static_cast<const Words*>(from) + nth));
#pragma unroll
    for (int i = 0; i < kWords; ++i) to[i] = words.at[i];
  }

  __device__ __forceinline__ float scale_of(int chunk) const {
    constexpr int kBlock = kFormat.block;
    const int first = 64 * chunk / kBlock;
    if constexpr (kFormat.scale == Format::Scale::kFloatPowerOfTwo) {
      return __uint_as_float(scales_[first]);
    } else {
      const uint8_t byte = scales_[first / 4] >> (first % 4 + 16 * quarter_ / kBlock) * 8;
      return kCodeWords == 2 ? from_e4m3_pair(byte).low : from_e8m0(byte);
    }
  }

  /// As e4m3, which has every value of e2m1.
  __device__ __forceinline__ uint32_t four_codes(int chunk, int nth) const {
    if constexpr (kCodeWords == 4) {
      return codes_[chunk][nth];
    } else {
      const uint32_t nibbles = codes_[chunk][nth / 2] >> nth % 2 * 16;
      return __byte_perm(0x3C383000, 0x4C484440, nibbles & 0x7777) |
             __byte_perm(0x8000, 0, nibbles >> 3 & 0x1111);
    }
  }

  int quarter_;
  uint32_t scales_[kScaleWords] = {};
  uint32_t codes_[kCodedChunks][kCodeWords] = {};
  uint32_t plain_[8] = {};
};

}  // namespace dropforge::sparse::cuda
