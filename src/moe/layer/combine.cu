// A thread sums kResultRun neighbouring values of a token. Lane j of its warp looks up slot j.

#include <algorithm>

#include "core/elements.cuh"
#include "core/launch.cuh"
#include "core/warp.cuh"
#include "moe/layer/combine.h"

namespace dropforge::moe::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kWarpColumns = kWarpSize * kResultRun;
constexpr int kInFlight = 8;
static_assert(kMaxChoices <= kWarpSize);

using Run = Vector<uint32_t, kResultRun / 2>;

template <class Element>
__device__ __forceinline__ void store(const CombineParams& p, bool wide, int token, int column,
                                      const float (&sums)[kResultRun]) {
  if (wide && column + kResultRun <= p.out.columns) {
    Run run;
#pragma unroll
    for (int i = 0; i < kResultRun / 2; ++i)
      run.at[i] = pack<Element>(sums[2 * i], sums[2 * i + 1]);
    reinterpret_cast<Run&>(p.out.at<Element>(token, column)) = run;
    return;
  }
  with_elements(p.out.data, p.out.dtype, [&](auto* out) {
#pragma unroll
    for (int i = 0; i < kResultRun; ++i) {
      if (column + i < p.out.columns) out[p.out.index(token, column + i)] = sums[i];
    }
  });
}

/// `wide` means that `out` is like the results, and takes a run in one store.
template <class Element>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    combine_kernel(const __grid_constant__ CombineParams p, bool wide) {
  const int lane = threadIdx.x % kWarpSize;
  const int token = blockIdx.x;
  // The two products lie between this kernel and whatever wrote the routing, and both have waited.
  const int choice = min(lane, p.top_k - 1);
  const float own =
      p.weights.data == nullptr
          ? 1.0F
          : widen(load_bits(p.weights.data, p.weights.dtype, p.weights.index(token, choice)),
                  p.weights.dtype);
  const uint32_t present = __ballot_sync(
      kAllLanes, p.experts.of(p.ids.at(token, choice)) != kNoExpert && lane < p.top_k);
  await_previous_kernel();

  for (int first = (blockIdx.y * kWarps + uniform_warp()) * kWarpColumns; first < p.out.columns;
       first += gridDim.y * kWarps * kWarpColumns) {
    const int column = first + lane * kResultRun;
    float sums[kResultRun] = {};
    for (int j = 0; j < p.top_k; j += kInFlight) {
      const uint32_t wanted = column < p.out.columns ? present >> j : 0;
      Run runs[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if ((wanted >> i & 1) == 0) continue;
        runs[i] =
            reinterpret_cast<const Run&>(p.results.at<Element>(token * p.top_k + j + i, column));
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const float weight = __shfl_sync(kAllLanes, own, j + i);
        if ((wanted >> i & 1) == 0) continue;
#pragma unroll
        for (int n = 0; n < kResultRun / 2; ++n) {
          const float2 pair = unpack<Element>(runs[i].at[n]);
          sums[2 * n] = fmaf(weight, pair.x, sums[2 * n]);
          sums[2 * n + 1] = fmaf(weight, pair.y, sums[2 * n + 1]);
        }
      }
    }
    store<Element>(p, wide, token, column, sums);
  }
}

}  // namespace

void launch_combine(const CombineParams& p, const DeviceFacts& card, Stream stream) {
  constexpr int kMaxGridHeight = 65535;
  const Table& out = p.out;
  const bool wide =
      out.dtype == p.results.dtype && out.column_stride == 1 &&
      (reinterpret_cast<std::intptr_t>(out.data) | 2 * out.row_stride) % sizeof(Run) == 0;
  const dim3 grid(out.rows, std::min(ceil_div(out.columns, kWarps * kWarpColumns), kMaxGridHeight));
  launch("moe: the combine kernel",
         p.results.dtype == DType::kBFloat16 ? combine_kernel<bf16> : combine_kernel<fp16>,
         {grid, kWarps * kWarpSize}, card, stream, p, wide);
}

}  // namespace dropforge::moe::cuda
