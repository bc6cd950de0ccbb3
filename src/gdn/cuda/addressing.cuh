// Where a kernel finds its rows, its state and its sequence.
#pragma once

#include "core/launch.cuh"
#include "core/warp.cuh"
#include "gdn/sequence.h"

namespace dropforge::gdn::cuda {

template <class Element>
__device__ __forceinline__ Element* row_of(const Rows& rows, int token, int head) {
  return static_cast<Element*>(rows.data) + token * rows.token_stride + head * rows.head_stride;
}

/// The element offset of one head's state.
__device__ __forceinline__ int64_t state_offset(const Pool& pool, int64_t slot, int head) {
  return slot * pool.slot_stride + head * pool.head_stride;
}

/// Asks the L2 for the offsets and indices around sequence `n`.
__device__ __forceinline__ void hint_sequences(const Params& p, int n) {
  const auto hint = [&](const Indices& x) {
    if (x.data != nullptr && n < p.sequences) hint_l2(x.address(n));
  };
  hint(p.offsets), hint(p.source.indices), hint(p.target.indices), hint(p.has_initial_state);
}

/// Every block reads all the offsets before its last span, so a grid's rows are capped.
constexpr int kMaxSpansAtOnce = 1024;

/// Lets a whole warp look up spans by rising number, reading each offset once.
class SpanCursor {
 public:
  __device__ Sequence seek(const Params& p, int n, int lane) {
    const int last = min(n, p.sequences);
    // These loads do not wait for the reduction, so the look-up costs one trip to memory.
    const Bounds bounds = bounds_of(p, n);
    if (p.offsets.data == nullptr)
      return resolve(bounds, n < p.sequences ? bounds.first : p.tokens);
#pragma unroll 1
    for (int i = next_ + lane; i <= last; i += kWarpSize) begin_ = max(begin_, offset_at(p, i));
    begin_ = __reduce_max_sync(kAllLanes, begin_);
    next_ = last + 1;
    return resolve(bounds, begin_);
  }

 private:
  int next_ = 0;
  int begin_ = 0;
};

}  // namespace dropforge::gdn::cuda
