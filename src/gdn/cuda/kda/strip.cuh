// A warp's eight tokens of one head, in fp32. Each lane has four neighbouring keys of them all.
#pragma once

#include "core/warp.cuh"
#include "gdn/cuda/gates.cuh"
#include "gdn/workspace.h"
#include "sm90/tile.cuh"

namespace dropforge::gdn::cuda::kda {

using sm90::Tile;

constexpr int kStrip = 8;
constexpr int kLaneKeys = kTunedHeadSize / kWarpSize;

/// A value for each of a lane's keys.
struct alignas(16) Quad {
  float at[kLaneKeys];

  template <class Value>
  static __device__ __forceinline__ Quad of(Value value) {
    return {{value(0), value(1), value(2), value(3)}};
  }

  template <class Element>
  static __device__ __forceinline__ Quad unpacked(uint2 bits) {
    const float2 low = unpack<Element>(bits.x), high = unpack<Element>(bits.y);
    return {{low.x, low.y, high.x, high.y}};
  }

  template <class Element>
  __device__ __forceinline__ uint2 packed() const {
    return {pack<Element>(at[0], at[1]), pack<Element>(at[2], at[3])};
  }

  __device__ __forceinline__ Quad operator*(const Quad& other) const {
    return of([&](int i) { return at[i] * other.at[i]; });
  }
  __device__ __forceinline__ Quad operator*(float factor) const {
    return of([&](int i) { return at[i] * factor; });
  }
  __device__ __forceinline__ float dot(const Quad& other) const {
    return at[3] * other.at[3] +
           (at[2] * other.at[2] + (at[1] * other.at[1] + at[0] * other.at[0]));
  }
};

/// Sums 16 values over the warp, with one shuffle for each. Lanes 2 i and 2 i + 1 get sum i.
__device__ __forceinline__ float scatter_sums(float (&x)[16], uint32_t lane) {
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    const int kept = 8 >> step;
    const bool high = (lane & 2 * kept) != 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (i >= kept) continue;
      const float given = __shfl_xor_sync(kAllLanes, high ? x[i] : x[i + kept], 2 * kept);
      x[i] = (high ? x[i + kept] : x[i]) + given;
    }
  }
  return lane_sum<1, 2>(x[0]);
}

/// This lane's four 16-bit elements in a pair of tiles. `first_row` is a multiple of 8.
__device__ __forceinline__ uint2& piece_of(Tile* tiles, uint32_t first_row, uint32_t row,
                                           uint32_t lane) {
  return tiles[lane / 16].at<uint2>(first_row, row, lane % 16 * kLaneKeys);
}

/// A strip's rows of q and k, and the factors that make each token's three rows of them.
template <class Element>
class Tokens {
 public:
  /// The strip begins at token `first` of a chunk of `count`.
  __device__ Tokens(const Params& p, Tile* q, Tile* k, const float* betas, int first, int count,
                    uint32_t lane) {
#pragma unroll
    for (int t = 0; t < kStrip; ++t) {
      q_[t] = Quad::unpacked<Element>(piece_of(q, first, t, lane));
      k_[t] = Quad::unpacked<Element>(piece_of(k, first, t, lane));
    }
    float norm = 1.0F;
    if (p.l2_norm) {
      float squares[2 * kStrip];
#pragma unroll
      for (int t = 0; t < kStrip; ++t) {
        squares[t] = q_[t].dot(q_[t]);
        squares[kStrip + t] = k_[t].dot(k_[t]);
      }
      norm = norm_factor(p, scatter_sums(squares, lane));
    }
    const int token = first + lane / 2 % kStrip;
    const float weight = lane >= 2 * kStrip && lane % 2 == 1 ? betas[token] : 1.0F;
    factor_ = token < count ? norm * weight : 0.0F;
  }

  /// q, k and k beta, all normalised.
  __device__ Quad read(int t) const { return q_[t] * factor(2 * t); }
  __device__ Quad recall(int t) const { return k_[t] * factor(2 * (kStrip + t)); }
  __device__ Quad write(int t) const { return k_[t] * factor(2 * (kStrip + t) + 1); }

 private:
  __device__ float factor(int lane) const { return __shfl_sync(kAllLanes, factor_, lane); }

  Quad q_[kStrip], k_[kStrip];
  float factor_;
};

}  // namespace dropforge::gdn::cuda::kda
