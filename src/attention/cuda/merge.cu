// Merges partial results. Neighbouring lanes take a row's runs.

#include <algorithm>
#include <bit>

#include "attention/cuda/kernels.h"
#include "core/launch.cuh"
#include "core/warp.cuh"

namespace dropforge::attention::cuda {
namespace {

constexpr int kThreads = 256;

template <int N>
__global__ void __launch_bounds__(kThreads)
    merge_kernel(const __grid_constant__ MergeParams p, int lane_bits) {
  const int row = blockIdx.x * (kThreads >> lane_bits) + (threadIdx.x >> lane_bits);
  const int lane = threadIdx.x & ((1 << lane_bits) - 1);
  await_previous_kernel();
  Total total;
  for (int column = lane * N; row < p.rows && column < p.out.width; column += N << lane_bits) {
    total = p.merge_run<N>(row, column);
  }
  __syncwarp();
  if (row < p.rows && lane == 0) p.store_lse(row, total);
}

}  // namespace

void launch_merge(const MergeParams& p, const DeviceFacts& card, Stream stream) {
  const int runs = std::min(p.out.width / (p.wide ? kWideRun : 1), kWarpSize);
  const int lane_bits = std::bit_width<unsigned>(runs - 1);
  launch("attention: the merge kernel", p.wide ? merge_kernel<kWideRun> : merge_kernel<1>,
         {dim3(ceil_div(p.rows, kThreads >> lane_bits)), kThreads}, card, stream, p, lane_bits);
}

}  // namespace dropforge::attention::cuda
