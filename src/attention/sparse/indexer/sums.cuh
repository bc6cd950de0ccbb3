// From the product of a tile of keys and a panel to scores in global memory.
//
// A thread has two keys, and a run of the panel's heads (see Panel). Heads are added in runs of
// kRun, and then in pairs of sums, so a score's bits depend on neither its panel nor its
// neighbours.
#pragma once

#include <limits>

#include "attention/sparse/indexer/stages.cuh"
#include "core/approximate.h"

namespace dropforge::sparse::indexer {

constexpr float kHidden = -std::numeric_limits<float>::infinity();

/// Unlike fmaxf, it keeps a NaN.
__device__ __forceinline__ float relu(float x) {
  asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(x));
  return x;
}

/// A thread's part in the scores of one panel.
template <class C>
class HeadSums {
 public:
  /// A thread's keys are `key` and the eighth after it.
  struct Keys {
    int key;
    KeyNote notes[2];
  };

  __device__ HeadSums(const Plan& plan, int lane) : plan_(plan), lane_in_quad_(lane % kQuad) {}

  __device__ __forceinline__ void take(const Queries<C>& queries, const Pass& pass, int panel) {
    read(weights_, queries.weights[panel][lane_in_quad_]);
    if constexpr (!C::kFp8) {
      read(shifts_, queries.lse[panel][lane_in_quad_]);
#pragma unroll
      for (float& shift : shifts_) shift *= -kLog2E;
    }
    const int first = panel * C::kColumns + lane_in_quad_ * C::kOwnColumns;
    const int row = first >> plan_.head_bits;
    rows_ = pass.rows + row;
    row_count_ = row << plan_.head_bits == first ? pass.row_count - row : 0;
  }

  __device__ __forceinline__ void finish(const float (&dots)[C::kColumns / 2],
                                         const Keys& keys) const {
    const float factors[2] = {plan_.p.scale * keys.notes[0].scale,
                              plan_.p.scale * keys.notes[1].scale};
    float sums[kRuns][2];
    if constexpr (C::kFp8) {
      // relu(f x) = |f| (sign(f) x + |x|) / 2, as x is not infinite. That leaves two FMAs a head.
      add_runs(sums, dots, [&](float x, int key, int) {
        return fmaf(copysignf(1.0F, factors[key]), x, fabsf(x));
      });
      join(sums, {0.5F * fabsf(factors[0]), 0.5F * fabsf(factors[1])}, keys);
    } else {
      if (plan_.p.lse.data == nullptr) {
        add_runs(sums, dots, [&](float x, int key, int) { return relu(factors[key] * x); });
      } else {
        add_runs(sums, dots, [&](float x, int key, int place) {
          return fast_exp2(fmaf(kLog2E * factors[key], x, shifts_[place]));
        });
      }
      join(sums, {1.0F, 1.0F}, keys);
    }
  }

 private:
  static constexpr int kRun = least_heads(C::kBytes);
  static constexpr int kRuns = C::kOwnColumns / kRun;

  static __device__ __forceinline__ void read(float (&to)[C::kOwnColumns], const float* from) {
#pragma unroll
    for (int i = 0; i < C::kOwnColumns; i += 4) {
      const float4 four = *reinterpret_cast<const float4*>(from + i);
      to[i] = four.x, to[i + 1] = four.y, to[i + 2] = four.z, to[i + 3] = four.w;
    }
  }

  template <class Activate>
  __device__ __forceinline__ void add_runs(float (&sums)[kRuns][2],
                                           const float (&dots)[C::kColumns / 2],
                                           Activate activate) const {
#pragma unroll
    for (int i = 0; i < C::kColumns / 2; ++i) {
      const int key = i / 2 % 2;
      const int place = i / 4 * 2 + i % 2;
      float& sum = sums[place / kRun][key];
      sum = fmaf(weights_[place], activate(dots[i], key, place), place % kRun == 0 ? 0.0F : sum);
    }
  }

  /// Adds neighbouring sums, of this thread and then of its quad, until each is a whole row's.
  template <int kCount>
  __device__ __forceinline__ void join(float (&sums)[kCount][2], const float (&factors)[2],
                                       const Keys& keys) const {
    const int heads = 1 << plan_.head_bits;
    if constexpr (kCount > 1) {
      if (heads > C::kOwnColumns / kCount) {
        float pairs[kCount / 2][2];
#pragma unroll
        for (int i = 0; i < kCount; ++i)
          pairs[i / 2][i % 2] = sums[i / 2 * 2][i % 2] + sums[i / 2 * 2 + 1][i % 2];
        return join(pairs, factors, keys);
      }
    } else {
#pragma unroll
      for (int bit = 1; bit < kQuad; bit *= 2) {
        if (heads <= bit * C::kOwnColumns) break;
#pragma unroll
        for (float& sum : sums[0]) sum += __shfl_xor_sync(kAllLanes, sum, bit);
      }
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const Row row = i < row_count_ ? rows_[i] : Row{};
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const int key = keys.key + 8 * j;
        const float score = keys.notes[j].exists != 0 ? factors[j] * sums[i][j] : kHidden;
        if (key < row.keys.begin || key >= row.keys.end) continue;
        __builtin_assume(__isGlobal(row.scores));
        (row.scores + keys.key)[8 * j] = score;
      }
    }
  }

  const Plan& plan_;
  int lane_in_quad_;
  const Row* rows_ = nullptr;
  int row_count_ = 0;  ///< from there to the pass's end; 0 if another lane stores this one's row
  float weights_[C::kOwnColumns];
  float shifts_[C::kOwnColumns];  ///< of the exponents, in base 2
};

/// Gives the columns outside each row's range minus infinity. The grid's `warps` each take an equal
/// span of all rows' columns.
__device__ __forceinline__ void clean(const Scoring& p, int warp, int warps, int lane) {
  const int64_t all = int64_t{p.rows} * p.columns;
  const int64_t each = ceil_div(all, int64_t{warps} * kWarpSize) * kWarpSize;
  const int64_t begin = warp * each;
  const int64_t end = min(begin + each, all);
#pragma unroll 1
  for (int64_t row = begin / p.columns; row * p.columns < end; ++row) {
    const Range own{int(max(begin - row * p.columns, int64_t{0})),
                    int(min(end - row * p.columns, int64_t{p.columns}))};
    const Range keys = p.ranges.of(p.first_row + row, p.keys);
    const int origin = p.from_start ? keys.begin : 0;
    float* scores = static_cast<float*>(p.out.data) + row * p.out.row_stride;
    const auto hide = [&](int from, int to) {
#pragma unroll 4
      for (int column = from + lane; column < to; column += kWarpSize) scores[column] = kHidden;
    };
    hide(own.begin, min(own.end, keys.begin - origin));
    hide(max(own.begin, keys.end - origin), own.end);
  }
}

}  // namespace dropforge::sparse::indexer
