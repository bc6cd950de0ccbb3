// From a row's sums of values to `out`, or to the workspace if they cover only part of the keys.
// Of the threads that share a row, one must lead.
#pragma once

#include "attention/plan.h"
#include "core/elements.cuh"
#include "core/warp.cuh"

namespace dropforge::attention::cuda {

template <class Element>
class FinalRow {
 public:
  __device__ __forceinline__ FinalRow(const Params& p, const Request& r, int kv_head, int row,
                                      Total total, bool leads)
      : width_(row < p.rows(r) ? p.out.width : 0) {
    const Query query = p.query(r, kv_head, row);
    to_ = static_cast<Element*>(p.out.data) + p.out.index(query.place, query.head);
    factor_ = p.ending.factor(total, query.head) * p.value_scale(r, kv_head);
    if (leads && width_ != 0) p.ending.store_lse(total, query.place, query.head);
  }

  __device__ __forceinline__ void store(int column, float4 x) const {
    const uint2 four{pack<Element>(x.x * factor_, x.y * factor_),
                     pack<Element>(x.z * factor_, x.w * factor_)};
    if (column < width_) *reinterpret_cast<uint2*>(to_ + column) = four;
  }

 private:
  int width_;  ///< 0 for a row that does not exist
  Element* to_;
  float factor_;
};

class PartialRow {
 public:
  /// `index` counts the rows of all slots.
  __device__ __forceinline__ PartialRow(const Split& split, int index, int width, Total total,
                                        bool leads)
      : width_(width), to_(split.sums + int64_t{index} * width) {
    if (leads && width != 0) split.totals[index] = total;
  }

  __device__ __forceinline__ void store(int column, float4 x) const {
    if (column < width_) *reinterpret_cast<float4*>(to_ + column) = x;
  }

 private:
  int width_;
  float* to_;
};

/// For sums that lie as softmax.cuh says. Neighbours trade, so that a quad fills whole sectors.
template <class Row, int N>
__device__ __forceinline__ void store_rows(const Row (&rows)[2], const float (&sums)[N],
                                           int first_column, int lane) {
  const bool odd = lane % 2 != 0;
#pragma unroll
  for (int i = 0; i < N / 4; ++i) {
    const float* left = sums + i / 2 * 8 + i % 2 * 2;
    const float* right = left + 4;
    const float x = __shfl_xor_sync(kAllLanes, odd ? left[0] : right[0], 1);
    const float y = __shfl_xor_sync(kAllLanes, odd ? left[1] : right[1], 1);
    rows[i % 2].store(first_column + i / 2 * 16 + lane % 2 * 8 + (lane & 2) * 2,
                      odd ? float4{x, y, right[0], right[1]} : float4{left[0], left[1], x, y});
  }
}

}  // namespace dropforge::attention::cuda
