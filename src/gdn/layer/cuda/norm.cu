// The gated RMSNorm, at the speed of moving its rows.

#include <algorithm>

#include "core/launch.cuh"
#include "core/warp.cuh"
#include "gdn/cuda/addressing.cuh"
#include "gdn/layer/cuda/kernels.h"
#include "gdn/layer/cuda/norm.cuh"
#include "gdn/layer/cuda/sheets.cuh"

namespace dropforge::gdn::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kTokens = 2;
constexpr int kWidth = sizeof(RowPiece) / 2;

/// kLanes lanes take one head of `run` tokens, kTokens at a time, in one access each for a row.
/// Blocks start from the end, where the L2 still holds what the kernel before has written.
template <class Element, int kLanes>
__global__ void __launch_bounds__(kThreads, 4)
    norm_kernel(const __grid_constant__ NormParams p, const int run) {
  const unsigned group = (gridDim.x - 1 - blockIdx.x) * (kThreads / kLanes) + threadIdx.x / kLanes;
  const unsigned head = group % p.heads, first = group / p.heads * run;
  const int column = threadIdx.x % kLanes * kWidth;
  int count = column < p.size && first < p.tokens ? min(p.tokens - first, run) : 0;
  const Element* x_at = row_of<Element>(p.x, first, head) + column;
  const Element* z_at = row_of<Element>(p.z, first, head) + column;
  Element* out_at = row_of<Element>(p.out, first, head) + column;
  await_previous_kernel();

  RowPiece x[kTokens] = {}, z[kTokens] = {};
  const auto fetch = [&](int left) {
#pragma unroll
    for (int t = 0; t < kTokens; ++t, x_at += p.x.token_stride, z_at += p.z.token_stride) {
      if (t >= left) continue;
      x[t] = *reinterpret_cast<const RowPiece*>(x_at);
      z[t] = *reinterpret_cast<const RowPiece*>(z_at);
    }
  };
  fetch(count);
  float weight[kWidth];
  const std::byte* next = p.weight.at(min(column, p.size - kWidth));
#pragma unroll
  for (int j = 0; j < kWidth; ++j, next += p.weight.channel_bytes) {
    weight[j] = widen(load_bits(next, p.weight.element_bytes), p.weight.dtype);
  }
#pragma unroll 1
  for (int done = 0; done < run; done += kTokens, count -= kTokens) {
    RowPiece xs[kTokens], zs[kTokens];
    for (int t = 0; t < kTokens; ++t) xs[t] = x[t], zs[t] = z[t];
    fetch(count - kTokens);
#pragma unroll
    for (int t = 0; t < kTokens; ++t, out_at += p.out.token_stride) {
      const RowNorm norm(p, lane_sum<1, kLanes>(squares_of<Element>(xs[t])));
      RowPiece out;
#pragma unroll
      for (int j = 0; j < kWidth / 2; ++j) {
        const float2 pair = unpack<Element>(xs[t].at[j]), gates = unpack<Element>(zs[t].at[j]);
        out.at[j] = pack<Element>(norm(pair.x, gain(p, weight[2 * j], gates.x)),
                                  norm(pair.y, gain(p, weight[2 * j + 1], gates.y)));
      }
      if (t < count) *reinterpret_cast<RowPiece*>(out_at) = out;
    }
  }
}

/// Any size, dtype and alignment: a warp reads its row twice.
__global__ void __launch_bounds__(kThreads)
    general_norm_kernel(const __grid_constant__ NormParams p) {
  const unsigned row = blockIdx.x * (kThreads / kWarpSize) + threadIdx.x / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  await_previous_kernel();
  if (row >= p.tokens * p.heads) return;
  const int token = row / p.heads, head = row % p.heads;
  with_elements(p.x.data, p.dtype, [&]<class Element>(Element*) {
    const Element* x = row_of<Element>(p.x, token, head);
    const Element* z = row_of<Element>(p.z, token, head);
    Element* out = row_of<Element>(p.out, token, head);
    float squares = 0.0F;
    for (int i = lane; i < p.size; i += kWarpSize) squares += float(x[i]) * float(x[i]);
    const RowNorm norm(p, lane_sum(squares));
    for (int i = lane; i < p.size; i += kWarpSize) {
      out[i] = norm(x[i], gain(p, load(p.weight, i), z[i]));
    }
  });
}

template <int kLanes>
void launch_rows(const NormParams& p, const DeviceFacts& device, Stream stream) {
  const auto kernel =
      p.dtype == DType::kBFloat16 ? norm_kernel<bf16, kLanes> : norm_kernel<fp16, kLanes>;
  // Setting up costs as much as two tokens, so runs grow once there are blocks for several waves.
  constexpr int kRowsPerSm = 8 * kThreads / kLanes * kTokens, kMostTurns = 8;
  const int turns = p.tokens * p.heads / (kRowsPerSm * device.multiprocessors);
  const int run = kTokens * std::clamp(turns, 1, kMostTurns);
  const dim3 grid(ceil_div(ceil_div(p.tokens, run) * p.heads, kThreads / kLanes));
  launch("gdn: the norm kernel", kernel, {grid, kThreads}, device, stream, p, run);
}

}  // namespace

void launch_norm(const NormParams& p, const DeviceFacts& device, Stream stream) {
  if (p.tokens == 0) return;
  if (!fits_vector_norm(p)) {
    const dim3 grid(ceil_div(p.tokens * p.heads, kThreads / kWarpSize));
    launch("gdn: the general norm kernel", general_norm_kernel, {grid, kThreads}, device, stream,
           p);
  } else if (p.size <= kWarpSize / 2 * kWidth) {
    launch_rows<kWarpSize / 2>(p, device, stream);
  } else {
    launch_rows<kWarpSize>(p, device, stream);
  }
}

}  // namespace dropforge::gdn::cuda
