// Turns and stores tokens. A block takes some of one token's items.

#include <algorithm>

#include "attention/cuda/kernels.h"
#include "core/launch.cuh"

namespace dropforge::attention::cuda {
namespace {

constexpr int kThreads = 128;

template <int N>
__global__ void __launch_bounds__(kThreads) rope_kernel(const __grid_constant__ RopeParams p) {
  await_previous_kernel();
  for (int64_t i = blockIdx.x; i < int64_t{p.outer} * p.rows; i += gridDim.x) {
    const RopeParams::Token token = p.token(i);
    const int step = gridDim.y * kThreads;
    int item = blockIdx.y * kThreads + threadIdx.x;
    const auto pass = [&](const Passage& s) {
      for (; item < s.items; item += step) p.move<N>(s, token, item);
      item -= s.items;
    };
    pass(p.q), pass(p.k), pass(p.v);
  }
}

}  // namespace

void launch_rope(const RopeParams& p, const DeviceFacts& card, Stream stream) {
  const int64_t tokens = std::min<int64_t>(int64_t{p.outer} * p.rows, 1 << 24);
  // With few tokens, a token's items are spread over blocks until the card is full.
  const int most = std::max(ceil_div(p.q.items + p.k.items + p.v.items, kThreads), 1);
  const dim3 grid(tokens, std::clamp<int64_t>(16 * card.multiprocessors / tokens, 1, most));
  launch("attention: the rope kernel", p.wide ? rope_kernel<kWideRun> : rope_kernel<1>,
         {grid, kThreads}, card, stream, p);
}

}  // namespace dropforge::attention::cuda
