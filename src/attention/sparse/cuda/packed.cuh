// Brings packed tokens into a stage of bfloat16. A warp gathers their bytes into the rows that they
// are to fill, and once those have landed it decodes them there.
//
// Four lanes decode a token, and each has 16 of every 64 columns, so that a quarter of a warp
// stores to all banks.
#pragma once

#include <algorithm>

#include "attention/cuda/slices.cuh"
#include "attention/sparse/cuda/scout.cuh"
#include "core/elements.cuh"
#include "core/pairs.h"
#include "sm90/tile.cuh"

namespace dropforge::sparse::cuda {

/// A lane's part in that, for the format of kBytes.
template <int kBytes>
class Decoder {
 public:
  /// Starts on kCount rows from `first` on. Each lane from `first_lane` on names one in `own`.
  template <int kCount, int kRows>
  static __device__ __forceinline__ void gather(sm90::Rows<kRows>* chunks, int first,
                                                const Heads& cache, Offsets own, int lane,
                                                int first_lane) {
    using attention::cuda::gather_rows;
    constexpr int kCodeBytes = 16 * kCodeWords * kCodedChunks;
    gather_rows<ceil_div(kCodeBytes, kLine), 1, kCount>(
        chunks, first, {.data = cache.data, .width = kCodeBytes}, own.first, lane, first_lane);
    if constexpr (kFormat.coded < kFormat.width) {
      const uint32_t plain = own.first == kZeros ? kZeros : own.first + kPlainStart;
      gather_rows<1, 1, kCount>(chunks + kCodedChunks, first, cache, plain, lane, first_lane);
    }
    if (lane / kCount * kCount != first_lane) return;
    const auto* scales = static_cast<const uint2*>(cache.data) + own.second;
#pragma unroll
    for (int i = 0; i < kScaleWords / 2; ++i) {
      uint4& piece = chunks[kScaleChunk].piece(first + lane % kCount, i / 2);
      sm90::gather((&reinterpret_cast<uint2&>(piece))[i % 2], scales + i, own.first == kZeros);
    }
  }

  /// By the whole warp, for eight rows.
  template <int kRows>
  static __device__ __forceinline__ void decode(sm90::Rows<kRows>* chunks, int row, int quarter) {
    Scales scales;
    Codes codes[kCodedChunks];
#pragma unroll
    for (int i = 0; i < kScaleWords; i += 4) {
      using Four = Vector<uint32_t, std::min(kScaleWords, 4)>;
      const auto four = reinterpret_cast<const Four&>(chunks[kScaleChunk].piece(row, i / 4));
#pragma unroll
      for (int j = 0; j < std::min(kScaleWords, 4); ++j) scales[i + j] = four.at[j];
    }
#pragma unroll
    for (int i = 0; i < kCodedChunks; ++i) {
      const int byte = (4 * i + quarter) * sizeof(Codes);
      const uint4& piece = chunks[4 * i * sizeof(Codes) / kLine].piece(row, byte % kLine / 16);
      codes[i] = reinterpret_cast<const Codes*>(&piece)[byte % 16 / sizeof(Codes)];
    }
    __syncwarp();
#pragma unroll
    for (int chunk = 0; chunk < kCodedChunks; ++chunk) {
      const float scale = scale_of(scales, chunk, quarter);
      uint32_t x[8];
#pragma unroll
      for (int i = 0; i < 8; i += 2) {
        const uint2 halves = attention::cuda::widen_codes(four_codes(codes[chunk], i / 2));
        const float2 low = unpack<fp16>(halves.x), high = unpack<fp16>(halves.y);
        x[i] = pack<bf16>(low.x * scale, low.y * scale);
        x[i + 1] = pack<bf16>(high.x * scale, high.y * scale);
      }
      chunks[chunk].piece(row, 2 * quarter) = {x[0], x[1], x[2], x[3]};
      chunks[chunk].piece(row, 2 * quarter + 1) = {x[4], x[5], x[6], x[7]};
    }
  }

 private:
  static constexpr Format kFormat = *std::ranges::find(kFormats, kBytes, &Format::bytes);
  static constexpr int kCodedChunks = kFormat.coded / 64;
  static constexpr int kCodeWords = kFormat.is_fp4() ? 2 : 4;
  static constexpr int kPlainStart = kFormat.row_bytes() / 16 - 8;
  static constexpr int kScaleWords = kFormat.scale_bytes / 4;
  static constexpr int kScaleChunk = 4;  ///< the first that no codes land in

  using Scales = uint32_t[kScaleWords];
  using Codes = Vector<uint32_t, kCodeWords>;  ///< a lane's, of 64 columns

  static __device__ __forceinline__ float scale_of(const Scales& scales, int chunk, int quarter) {
    constexpr int kBlock = kFormat.block;
    const int first = 64 * chunk / kBlock;
    if constexpr (kFormat.scale == Format::Scale::kFloatPowerOfTwo) {
      return __uint_as_float(scales[first]);
    } else {
      const uint8_t byte = scales[first / 4] >> (first % 4 + 16 * quarter / kBlock) * 8;
      return kCodeWords == 2 ? from_e4m3_pair(byte).low : from_e8m0(byte);
    }
  }

  /// As e4m3, which has every value of e2m1.
  static __device__ __forceinline__ uint32_t four_codes(const Codes& codes, int nth) {
    if constexpr (kCodeWords == 4) {
      return codes.at[nth];
    } else {
      const uint32_t nibbles = codes.at[nth / 2] >> nth % 2 * 16;
      return __byte_perm(0x3C383000, 0x4C484440, nibbles & 0x7777) |
             __byte_perm(0x8000, 0, nibbles >> 3 & 0x1111);
    }
  }
};

}  // namespace dropforge::sparse::cuda
