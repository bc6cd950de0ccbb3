// From a thread's sums of values to `out`, or to the workspace if they cover only part of the keys.
#pragma once

#include "attention/plan.h"
#include "core/elements.cuh"
#include "core/warp.cuh"

namespace dropforge::attention::cuda {

/// How a thread's eight sums of each 16 columns lie.
enum class Columns : uint8_t {
  kInPairs,  ///< as softmax.cuh says
  kInFours,  ///< The first four are even columns, and the others the odd ones beside them.
};

/// Calls use(row, column, four neighbouring sums) for all of them. A quad then fills whole sectors.
template <Columns kOrder, int N, class Use>
__device__ __forceinline__ void for_each_four(const float (&sums)[N], int lane, Use use) {
#pragma unroll
  for (int i = 0; i < N / 4; ++i) {
    const int row = i % 2;
    const float* left = sums + i / 2 * 8 + 2 * row;
    const float* right = left + 4;
    if constexpr (kOrder == Columns::kInFours) {
      use(row, i / 2 * 16 + lane % 4 * 4, float4{left[0], right[0], left[1], right[1]});
    } else {
      const bool odd = lane % 2 != 0;
      const float x = __shfl_xor_sync(kAllLanes, odd ? left[0] : right[0], 1);
      const float y = __shfl_xor_sync(kAllLanes, odd ? left[1] : right[1], 1);
      use(row, i / 2 * 16 + lane % 2 * 8 + (lane & 2) * 2,
          odd ? float4{x, y, right[0], right[1]} : float4{left[0], left[1], x, y});
    }
  }
}

/// Where a thread's two rows go in `out`.
template <class Element>
class Results {
 public:
  /// `row` is the upper one. Of the threads that share a row, one must lead.
  __device__ __forceinline__ Results(const Params& p, const Request& r, int kv_head, int row,
                                     const Total (&totals)[2], bool leads)
      : width_(p.out.width) {
    const float scale = p.value_scale(r, kv_head);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Query query = p.query(r, kv_head, row + 8 * i);
      const bool exists = row + 8 * i < p.rows(r);
      rows_[i] = exists ? static_cast<Element*>(p.out.data) + p.out.index(query.place, query.head)
                        : nullptr;
      factors_[i] = p.ending.factor(totals[i], query.head) * scale;
      if (exists && leads) p.ending.store_lse(totals[i], query.place, query.head);
    }
  }

  template <Columns kOrder = Columns::kInPairs, int N>
  __device__ __forceinline__ void store(const float (&sums)[N], int first_column, int lane) const {
    for_each_four<kOrder>(sums, lane, [&](int row, int column, float4 x) {
      const float f = factors_[row];
      const uint2 four{pack<Element>(x.x * f, x.y * f), pack<Element>(x.z * f, x.w * f)};
      column += first_column;
      if (rows_[row] != nullptr && column < width_)
        *reinterpret_cast<uint2*>(rows_[row] + column) = four;
    });
  }

 private:
  int width_;
  Element* rows_[2];
  float factors_[2];
};

/// The same for a slot of the workspace, with `row` counted in its unit.
class PartialResults {
 public:
  __device__ __forceinline__ PartialResults(const Split& split, int width, int slot, int row,
                                            int rows, const Total (&totals)[2], bool leads)
      : width_(width),
        upper_(split.sums + int64_t{slot * split.rows + row} * width),
        rows_left_(rows - row) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (leads && 8 * i < rows_left_) split.totals[slot * split.rows + row + 8 * i] = totals[i];
    }
  }

  template <Columns kOrder = Columns::kInPairs, int N>
  __device__ __forceinline__ void store(const float (&sums)[N], int first_column, int lane) const {
    for_each_four<kOrder>(sums, lane, [&](int row, int column, float4 x) {
      column += first_column;
      if (8 * row < rows_left_ && column < width_)
        *reinterpret_cast<float4*>(upper_ + 8 * row * width_ + column) = x;
    });
  }

 private:
  int width_;
  float* upper_;
  int rows_left_;
};

}  // namespace dropforge::attention::cuda
