// Sparse attention for any dtype, format and strides, on any card, in fp32 without tensor cores.
//
// A warp takes one head of one query, and its keys 32 at a time. Each lane looks one up. The lanes
// then share the columns of each key in turn, first to score it and then to add its value.

#include <algorithm>

#include "attention/sparse/cuda/kernels.h"
#include "core/launch.cuh"
#include "core/warp.cuh"

namespace dropforge::sparse::cuda {
namespace {

using attention::kInfinity;
using attention::Total;

constexpr int kWarps = 4;

/// Calls use(j, place) for each lane j whose key is not skipped.
template <class Use>
__device__ __forceinline__ void for_each_key(Place own, Use use) {
  for (unsigned rest = __ballot_sync(kAllLanes, own.outer != kNoPage); rest != 0;
       rest &= rest - 1) {
    const int j = __ffs(rest) - 1;
    use(j, Place{__shfl_sync(kAllLanes, own.outer, j), __shfl_sync(kAllLanes, own.row, j)});
  }
}

/// `sums` is the warp's own, and a lane uses only every 32nd.
__device__ void attend_row(const Params& p, Place token, int head, float* sums, int lane) {
  const int kv_head = head / p.group_size;
  for (int i = lane; i < p.out.width; i += kWarpSize) sums[i] = 0;
  Total total;
  for (const Source& s : p.sources) {
    const KeyList keys(s, token, kv_head);
    for (int first = 0; first < keys.size(); first += kWarpSize) {
      const Place own = s.k.place(first + lane < keys.size() ? keys.slot(first + lane) : -1);
      float score = -kInfinity;
      for_each_key(own, [&](int j, Place at) {
        float dot = 0;
        for (int i = lane; i < p.q.width; i += kWarpSize) {
          dot += p.q.value(token, head, i) * s.k.value(at, kv_head, i);
        }
        for (int i = lane; i < p.q_rotary.width; i += kWarpSize) {
          dot += p.q_rotary.value(token, head, i) * s.k_rotary.value(at, kv_head, i);
        }
        dot = lane_sum(dot);
        if (lane == j) score = dot * p.scale * kLog2E;
      });

      const float peak = lane_max(score);
      const float weight = score == -kInfinity ? 0.0F : exp2f(score - peak);
      const auto [kept, share] = total.add({peak, lane_sum(weight)});
      for (int i = lane; i < p.out.width; i += kWarpSize) sums[i] *= kept;
      const float own_weight = weight * share;
      for_each_key(own, [&](int j, Place at) {
        const float w = __shfl_sync(kAllLanes, own_weight, j);
        for (int i = lane; i < p.out.width; i += kWarpSize)
          sums[i] += w * s.v.value(at, kv_head, i);
      });
    }
  }
  const float factor = p.ending.factor(total, head);
  for (int i = lane; i < p.out.width; i += kWarpSize) p.store(token, head, i, sums[i] * factor);
  if (lane == 0) p.store_logits(total, token, head);
}

__global__ void __launch_bounds__(kWarps* kWarpSize)
    general_kernel(const __grid_constant__ Params p) {
  __shared__ float sums[kWarps][attention::kMaxValueWidth];
  const int warp = uniform_warp();
  await_previous_kernel();
  for (int head = blockIdx.y * kWarps + warp; head < p.q.heads; head += gridDim.y * kWarps) {
    attend_row(p, p.token(blockIdx.x), head, sums[warp], threadIdx.x % kWarpSize);
  }
}

}  // namespace

void launch_general(const Launch& to) {
  const Params& p = to.plan.params;
  const dim3 grid(p.tokens(), std::min(ceil_div(p.q.heads, kWarps), 4096));
  launch("sparse: the general kernel", general_kernel, {grid, kWarps * kWarpSize}, to.card,
         to.stream, p);
}

}  // namespace dropforge::sparse::cuda
