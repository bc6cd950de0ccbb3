// From a row's sums of values to `out`, or to the workspace if they cover only part of the keys.
// Of the threads that share a row, one must lead.
#pragma once

#include "attention/plan.h"
#include "core/elements.cuh"
#include "core/warp.cuh"

namespace dropforge::attention::cuda {

template <class Element>
struct Row {
  Element* to;
  float factor;
  int width;  ///< 0 for a row that does not exist

  /// In `out`. Its sums are still to be multiplied by `scale`.
  static __device__ __forceinline__ Row whole(const Params& p, const Request& r, int kv_head,
                                              int row, Total total, float scale, bool leads) {
    const Query query = p.query(r, kv_head, row);
    const bool exists = row < p.rows(r);
    if (leads && exists) p.ending.store_lse(total, query.place, query.head);
    return {static_cast<Element*>(p.out.data) + p.out.index(query.place, query.head),
            p.ending.factor(total, query.head) * scale, exists ? p.out.width : 0};
  }

  /// In the workspace, where `index` counts the rows of all slots.
  static __device__ __forceinline__ Row partial(const Split& split, int index, int width,
                                                Total total, float scale, bool leads) {
    if (leads && width != 0) split.logs[index] = total.peak + __log2f(total.sum);
    return {reinterpret_cast<Element*>(split.outs) + int64_t{index} * width,
            total.sum == 0 ? 0.0F : __fdividef(scale, total.sum), width};
  }

  __device__ __forceinline__ void store(int column, float4 x) const {
    const uint2 four{pack<Element>(x.x * factor, x.y * factor),
                     pack<Element>(x.z * factor, x.w * factor)};
    if (column < width) *reinterpret_cast<uint2*>(to + column) = four;
  }
};

/// For sums that lie as softmax.cuh says. Neighbours trade, so that a quad fills whole sectors.
template <class Element, int N>
__device__ __forceinline__ void store_rows(const Row<Element> (&rows)[2], const float (&sums)[N],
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
