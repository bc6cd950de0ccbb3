// The online softmax of every tensor-core kernel, with its cap and its mask.
//
// Scores and sums lie as mma and wgmma leave them: a thread has two rows, 8 apart, and of each 8
// columns the two at 2 (lane % 4). So element i is in its row i / 2 % 2, and a quad shares a row.
#pragma once

#include "attention/params.h"
#include "core/approximate.h"
#include "core/warp.cuh"

namespace dropforge::attention::cuda {

/// What brings a part's sums from its own peak to that of all parts.
__device__ __forceinline__ float share_of(float own, float peak) {
  return own == -kInfinity ? 0.0F : fast_exp2(own - peak);
}

template <int N>
__device__ __forceinline__ void scale_rows(float (&sums)[N], float2 factors) {
#pragma unroll
  for (int i = 0; i < N; ++i) sums[i] *= i / 2 % 2 == 0 ? factors.x : factors.y;
}

/// For the factors of Totals::absorb, which are nearly always 1.
template <class... Sums>
__device__ __forceinline__ void rescale(float2 factors, Sums&... sums) {
  if (__any_sync(kAllLanes, factors.x != 1 || factors.y != 1)) (scale_rows(sums, factors), ...);
}

/// The totals of a thread's two rows.
class Totals {
 public:
  /// A row's peak follows only a score that is this many bits above it. Weights may then reach 16.
  static constexpr float kSlack = 4;

  /// Turns the scores of 2 N keys into weights, and returns the factors for the sums so far.
  /// `scale` takes a score to bits.
  template <int N>
  __device__ __forceinline__ float2 absorb(float (&scores)[N], float scale, float slack = kSlack) {
    float peaks[4];  // two chains for each row
#pragma unroll
    for (int i = 0; i < N; ++i) peaks[i % 4] = i < 4 ? scores[i] : fmaxf(peaks[i % 4], scores[i]);
    float bases[2];
    float factors[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float peak = scale * lane_max<1, 4>(fmaxf(peaks[2 * i], peaks[2 * i + 1]));
      Total& total = totals_[i];
      const bool grows = peak > total.peak + slack;
      factors[i] = grows ? fast_exp2(total.peak - peak) : 1.0F;
      total = {grows ? peak : total.peak, total.sum * factors[i]};
      bases[i] = total.peak == -kInfinity ? 0.0F : total.peak;
    }
    float sums[4];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      scores[i] = fast_exp2(fmaf(scores[i], scale, -bases[i / 2 % 2]));
      sums[i % 4] = i < 4 ? scores[i] : sums[i % 4] + scores[i];
    }
    totals_[0].sum += sums[0] + sums[1];
    totals_[1].sum += sums[2] + sums[3];
    return {factors[0], factors[1]};
  }

  /// Of the whole row.
  __device__ __forceinline__ Total total(int row) const {
    return {totals_[row].peak, lane_sum<1, 4>(totals_[row].sum)};
  }

 private:
  Total totals_[2];  ///< with only this lane's share of each sum
};

/// Over the keys in a window.
class Softmax {
 public:
  /// `row` is the thread's upper one. Rows past the request's see what its last does.
  __device__ __forceinline__ Softmax(const Params& p, const Request& r, int kv_head, int row,
                                     int lane)
      : softcap_(p.softcap), scale_(p.score_scale(r, kv_head) * kLog2E) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Range keys = p.requests.visible(r, min((row + 8 * i) / p.by_group, r.queries - 1));
      keys_[i] = {keys.begin - lane % 4 * 2, keys.end - lane % 4 * 2};
    }
  }

  template <int N>
  __device__ __forceinline__ float2 absorb(float (&scores)[N], int first_key) {
    float scale = scale_;
    if (softcap_ > 0) scale = cap(scores);
    const bool clipped = first_key < keys_[1].begin || first_key + 2 * N - 6 > keys_[0].end;
    if (__any_sync(kAllLanes, clipped)) mask(scores, first_key);
    return totals_.absorb(scores, scale);
  }

  __device__ __forceinline__ Total total(int row) const { return totals_.total(row); }

 private:
  /// Leaves tanh in the scores, and returns their new scale. tanh.approx would cost a cap of 50 an
  /// error of 0.02 in a logit.
  template <int N>
  __device__ __forceinline__ float cap(float (&scores)[N]) const {
    const float twice = __fdividef(2 * scale_, softcap_);
#pragma unroll
    for (int i = 0; i < N; ++i) scores[i] = 1 - __fdividef(2.0F, 1 + fast_exp2(scores[i] * twice));
    return softcap_ * kLog2E;
  }

  template <int N>
  __device__ __forceinline__ void mask(float (&scores)[N], int first_key) const {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const Range keys = keys_[i / 2 % 2];
      const int column = i / 4 * 8 + i % 2;
      if (column < keys.begin - first_key || column >= keys.end - first_key) scores[i] = -kInfinity;
    }
  }

  const float& softcap_;
  float scale_;    ///< from a score to bits
  Range keys_[2];  ///< less the lane's first column
  Totals totals_;
};

}  // namespace dropforge::attention::cuda
