// The product for any format, layout and grouping, on any card, in fp32 without tensor cores.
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

/// Lane m has the row of `out` for token m, or kNoRow.
__device__ void multiply_pair(const Params& p, const Grouping& g, int expert, int own, int pair,
                              int lane) {
  const int l = g.batch(expert);
  const int n = p.b.extent.rows;
  const int rows[2] = {g.weight_row(2 * pair, n), g.weight_row(min(2 * pair + 1, n - 1), n)};
  int sources[kTokens];
#pragma unroll
  for (int m = 0; m < kTokens; ++m) {
    sources[m] = __shfl_sync(kAllLanes, own == kNoRow ? kNoRow : own / g.top_k, m);
  }
  float sums[kTokens][2] = {};
  for (int k = lane; k < p.b.extent.columns; k += kWarpSize) {
    float weights[2];
    for (int i = 0; i < 2; ++i) {
      weights[i] =
          p.has_plain_b() ? p.plain_b.value(expert, rows[i], k) : value(p.b, expert, rows[i], k);
    }
#pragma unroll
    for (int m = 0; m < kTokens; ++m) {
      if (sources[m] == kNoRow) continue;
      const float x = p.a.is_quantized ? value(p.a.quantized, l, sources[m], k)
                                       : p.a.dense.value(l, sources[m], k);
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
  }
  if (own == kNoRow) return;
  for (int i = 0; i < 2; ++i) {
    const float factor = g.input_weight(own) * p.a.factor(l) * p.b.factor(expert, rows[i]);
    y[i] = fmaf(y[i], factor, p.bias_of(expert, rows[i]));
  }
  if (p.gated) return p.out.set(l, own, pair, g.gated(y[0], y[1]));
  for (int i = 0; i < 2; ++i) p.out.set(l, own, rows[i], y[i]);
}

/// For each pair, `teams` warps take a run's tokens in turn.
__global__ void __launch_bounds__(kWarps* kWarpSize)
    general_kernel(const __grid_constant__ Params p, const __grid_constant__ Grouping g,
                   int64_t teams) {
  await_previous_kernel();
  const int lane = threadIdx.x % kWarpSize;
  const int64_t pairs = divide_up(p.b.extent.rows, 2);
  for (int64_t task = int64_t{blockIdx.x} * kWarps + uniform_warp(); task < g.runs * teams * pairs;
       task += int64_t{gridDim.x} * kWarps) {
    const Run run = g.run(task / pairs / teams);
    for (int64_t first = run.begin + task / pairs % teams * kTokens; first < run.end;
         first += teams * kTokens) {
      const bool exists = lane < kTokens && first + lane < run.end;
      const int own = exists ? g.row(run.expert, first + lane) : kNoRow;
      if (__any_sync(kAllLanes, own != kNoRow)) {
        multiply_pair(p, g, run.expert, own, task % pairs, lane);
      }
    }
  }
}

}  // namespace

void launch_general(const Params& p, const Grouping& g, const DeviceFacts& card, Stream stream) {
  const bool short_runs = g.runs_are_blocks() || g.kind == Grouping::Kind::kChoices;
  const int64_t teams = divide_up(short_runs ? g.block : g.expected_rows, kTokens);
  const int64_t tasks = g.runs * teams * divide_up(p.b.extent.rows, 2);
  const auto blocks = static_cast<unsigned>(std::min<int64_t>(divide_up(tasks, kWarps), 1 << 20));
  launch("gemm: the general kernel", general_kernel, {dim3(blocks), kWarps * kWarpSize}, card,
         stream, p, g, teams);
}

}  // namespace dropforge::gemm::cuda
