// Merges partial results. A warp takes one row, and lane i brings the weight of partial i.

#include <algorithm>

#include "attention/cuda/kernels.h"
#include "core/elements.cuh"
#include "core/launch.cuh"
#include "core/warp.cuh"

namespace dropforge::attention::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kRun = 4;  ///< a lane's neighbouring columns
static_assert(kMaxPartials <= kWarpSize);

/// In 16 bits and aligned, a run is one access.
__device__ __forceinline__ float4 load_run(const Heads& t, bool wide, Place at, int head,
                                           int column) {
  if (!wide) {
    const auto value = [&](int i) { return t.value(at, head, min(column + i, t.width - 1)); };
    return {value(0), value(1), value(2), value(3)};
  }
  const uint2 bits = reinterpret_cast<const uint2*>(t.data)[t.index(at, head, column) / kRun];
  return {widen(bits.x, t.dtype), widen(bits.x >> 16, t.dtype), widen(bits.y, t.dtype),
          widen(bits.y >> 16, t.dtype)};
}

__device__ __forceinline__ void store_run(const Heads& t, bool wide, Place at, int head, int column,
                                          float4 y) {
  if (wide) {
    const auto two = [&](float low, float high) {
      return t.dtype == DType::kBFloat16 ? pack<bf16>(low, high) : pack<fp16>(low, high);
    };
    reinterpret_cast<uint2*>(t.data)[t.index(at, head, column) / kRun] = {two(y.x, y.y),
                                                                          two(y.z, y.w)};
    return;
  }
  for (int i = column; i < min(column + kRun, t.width); ++i, y = {y.y, y.z, y.w})
    t.set(at, head, i, y.x);
}

__global__ void __launch_bounds__(kWarps* kWarpSize)
    merge_kernel(const __grid_constant__ MergeParams p, bool wide) {
  const int lane = threadIdx.x % kWarpSize;
  await_previous_kernel();
  for (int64_t row = int64_t{blockIdx.x} * kWarps + uniform_warp(); row < p.rows();
       row += int64_t{gridDim.x} * kWarps) {
    const Place at = p.place_of(row);
    const int head = row % p.out.heads;
    const Total own = lane < p.count ? p.total_of(lane, at, head) : Total{};
    const float peak = lane_max(own.peak);
    const float share = own.sum == 0 ? 0.0F : exp2f(own.peak - peak);
    const Total total{peak, lane_sum(share)};
    const float weight = share * p.ending.factor(total, head);
    const uint32_t present = __ballot_sync(kAllLanes, own.sum != 0);

    for (int start = 0; start < p.out.width; start += kWarpSize * kRun) {
      const int column = start + lane * kRun;
      float4 y{};
#pragma unroll 2
      for (int i = 0; i < p.count; ++i) {
        const float w = __shfl_sync(kAllLanes, weight, i);
        if ((present >> i & 1) == 0 || column >= p.out.width) continue;
        const float4 x = load_run(p.outs[i], wide, at, head, column);
        y = {fmaf(w, x.x, y.x), fmaf(w, x.y, y.y), fmaf(w, x.z, y.z), fmaf(w, x.w, y.w)};
      }
      if (column < p.out.width) store_run(p.out, wide, at, head, column, y);
    }
    if (lane == 0) p.ending.store_lse(total, at, head);
  }
}

}  // namespace

void launch_merge(const MergeParams& p, const DeviceFacts& card, Stream stream) {
  const auto is_wide = [](const Heads& t) {
    return t.dtype != DType::kFloat32 && t.is_in_pieces();
  };
  const bool wide =
      is_wide(p.out) && std::all_of(p.outs.begin(), p.outs.begin() + p.count, is_wide);
  const dim3 grid(std::min<int64_t>(ceil_div<int64_t>(p.rows(), kWarps), 1 << 20));
  launch("attention: the merge kernel", merge_kernel, {grid, kWarps * kWarpSize}, card, stream, p,
         wide);
}

}  // namespace dropforge::attention::cuda
