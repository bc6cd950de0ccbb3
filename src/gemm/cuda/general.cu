// The product for any format, layout and alignment, on any card, in fp32 without tensor cores.
//
// A warp takes two weight rows, which are a gated pair, and eight tokens. Its lanes share K.

#include <algorithm>

#include "core/launch.cuh"
#include "core/warp.cuh"
#include "gemm/cuda/kernels.h"

namespace dropforge::gemm::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kTokens = 8;

__device__ float value(const Matrix& m, int l, int row, int k) {
  return m.unscaled(l, row, k) * m.scale(l, row, k);
}

__device__ void multiply_pair(const Params& p, int l, int token, int row, int lane) {
  const int tokens = min(kTokens, p.out.extent.rows - token);
  const int rows[2] = {row, min(row + 1, p.b.extent.rows - 1)};
  float sums[kTokens][2] = {};
  for (int k = lane; k < p.b.extent.columns; k += kWarpSize) {
    const float weights[2] = {value(p.b, l, rows[0], k), value(p.b, l, rows[1], k)};
#pragma unroll
    for (int m = 0; m < kTokens; ++m) {
      if (m == tokens) break;
      const float x = p.a.is_quantized ? value(p.a.quantized, l, token + m, k)
                                       : p.a.dense.value(l, token + m, k);
      for (int i = 0; i < 2; ++i) sums[m][i] = fmaf(x, weights[i], sums[m][i]);
    }
  }

  float y[2] = {};  // of this lane's token
  for (int i = 0; i < 2; ++i) {
#pragma unroll
    for (int m = 0; m < kTokens; ++m) {
      const float sum = lane_sum(sums[m][i]);
      if (m == lane) y[i] = sum;
    }
    y[i] = fmaf(y[i], p.a.factor(l) * p.b.factor(l, rows[i]), p.bias_of(l, rows[i]));
  }
  if (lane >= tokens) return;
  if (p.gated) return p.out.set(l, token + lane, row / 2, gated_product(y[0], y[1]));
  for (int i = 0; i < 2; ++i) p.out.set(l, token + lane, rows[i], y[i]);
}

__global__ void __launch_bounds__(kWarps* kWarpSize)
    general_kernel(const __grid_constant__ Params p, int64_t tasks) {
  await_previous_kernel();
  const int64_t pairs = divide_up(p.b.extent.rows, 2);
  const int64_t groups = divide_up(p.out.extent.rows, kTokens);
  for (int64_t task = int64_t{blockIdx.x} * kWarps + uniform_warp(); task < tasks;
       task += int64_t{gridDim.x} * kWarps) {
    multiply_pair(p, task / pairs / groups, task / pairs % groups * kTokens, task % pairs * 2,
                  threadIdx.x % kWarpSize);
  }
}

}  // namespace

void launch_general(const Params& p, const DeviceFacts& card, Stream stream) {
  const int64_t tasks =
      p.b.extent.batch * divide_up(p.out.extent.rows, kTokens) * divide_up(p.b.extent.rows, 2);
  const auto blocks = static_cast<unsigned>(std::min<int64_t>(divide_up(tasks, kWarps), 1 << 20));
  launch("gemm: the general kernel", general_kernel, {dim3(blocks), kWarps * kWarpSize}, card,
         stream, p, tasks);
}

}  // namespace dropforge::gemm::cuda
