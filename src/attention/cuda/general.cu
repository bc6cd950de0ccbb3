// Attention for any dtype, head size and strides, on any card, in fp32 without tensor cores.
//
// A warp takes one query of one head. Its lanes each score a key, and then share the values'
// columns.

#include <algorithm>

#include "attention/cuda/kernels.h"
#include "core/launch.cuh"
#include "core/warp.cuh"

namespace dropforge::attention::cuda {
namespace {

constexpr int kWarps = 4;

__device__ float dot(const Heads& q, const Query& query, const Heads& k, Place key, int kv_head) {
  float sum = 0;
#pragma unroll 4
  for (int i = 0; i < q.width; ++i)
    sum = fmaf(q.value(query.place, query.head, i), k.value(key, kv_head, i), sum);
  return sum;
}

/// `sums` is the warp's own, and a lane uses only every 32nd.
__device__ void attend_row(const Params& p, const Request& r, int kv_head, int row, float* sums,
                           int lane) {
  const Query query = p.query(r, kv_head, row);
  const Range keys = p.requests.visible(r, query.token);
  const float scale = p.score_scale(r, kv_head);
  for (int i = lane; i < p.v.width; i += kWarpSize) sums[i] = 0;
  Total total;
  for (int first = keys.begin; first < keys.end; first += kWarpSize) {
    const bool exists = first + lane < keys.end;
    const Place key = exists ? p.requests.locate(r, first + lane) : Place{kNoPage};
    float score = 0;
    if (key.outer != kNoPage)
      score = scale * (dot(p.q, query, p.k, key, kv_head) +
                       dot(p.q_rotary, query, p.k_rotary, key, kv_head));
    if (p.softcap > 0) score = p.softcap * tanhf(score / p.softcap);
    score = exists ? score * kLog2E : -kInfinity;
    const float peak = lane_max(score);
    const float weight = score == -kInfinity ? 0.0F : exp2f(score - peak);
    const auto [own, other] = total.add({peak, lane_sum(weight)});

    for (int start = 0; start < p.v.width; start += kWarpSize) {
      const int column = min(start + lane, p.v.width - 1);
      float sum = 0;
#pragma unroll 4
      for (int j = 0; j < kWarpSize; ++j) {
        const Place at{__shfl_sync(kAllLanes, key.outer, j), __shfl_sync(kAllLanes, key.row, j)};
        sum = fmaf(__shfl_sync(kAllLanes, weight, j),
                   at.outer == kNoPage ? 0.0F : p.v.value(at, kv_head, column), sum);
      }
      if (start + lane < p.v.width) sums[column] = sums[column] * own + sum * other;
    }
  }
  const float factor = p.ending.factor(total, query.head) * p.value_scale(r, kv_head);
  for (int i = lane; i < p.v.width; i += kWarpSize)
    p.out.set(query.place, query.head, i, sums[i] * factor);
  if (lane == 0) p.ending.store_lse(total, query.place, query.head);
}

__global__ void __launch_bounds__(kWarps* kWarpSize)
    general_kernel(const __grid_constant__ Params p) {
  __shared__ float sums[kWarps][kMaxValueWidth];
  const int warp = uniform_warp();
  await_previous_kernel();
  for (int b = blockIdx.y; b < p.requests.count; b += gridDim.y) {
    const Request r = p.requests.at(b);
    for (int i = blockIdx.x * kWarps + warp; i < p.rows(r) * p.k.heads; i += gridDim.x * kWarps) {
      attend_row(p, r, i / p.rows(r), i % p.rows(r), sums[warp], threadIdx.x % kWarpSize);
    }
  }
}

}  // namespace

void launch_general(const Launch& to, int max_queries) {
  const Params& p = to.plan.params;
  const dim3 grid(std::min(ceil_div(max_queries * p.q.heads, kWarps), 4096),
                  std::min(p.requests.count, 4096));
  launch("attention: the general kernel", general_kernel, {grid, kWarps * kWarpSize}, to.card,
         to.stream, p);
}

}  // namespace dropforge::attention::cuda
