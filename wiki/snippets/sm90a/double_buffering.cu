// Sums, by thread, each value's distance from the next 32 in its tile. With two buffers, the next
// tile arrives while this one is read.

#include <cuda_pipeline.h>

#include "harness.h"

namespace snippets::double_buffering {

constexpr int kThreads = 256, kTile = 4 * kThreads;

__host__ __device__ float roughness(const float* tile, int thread) {
  float sum = 0;
#pragma unroll
  for (int part = 0; part < kTile; part += kThreads) {
    const int i = part + thread;
    for (int lag = 1; lag <= 32; ++lag) sum += fabsf(tile[i] - tile[(i + lag) & (kTile - 1)]);
  }
  return sum;
}

/// Starts this thread's part of the block's tile t, of `count`, on its way.
__device__ void fetch(float* buffer, const float* in, int t, int count) {
  const float* tile = in + (size_t{blockIdx.x} * count + t) * kTile;
  if (t < count) __pipeline_memcpy_async(buffer + 4 * threadIdx.x, tile + 4 * threadIdx.x, 16);
  __pipeline_commit();
}

__global__ void __launch_bounds__(kThreads, 4) one_buffer(const float* in, float* out, int count) {
  __shared__ alignas(16) float buffer[kTile];
  float sum = 0;
  for (int t = 0; t < count; ++t) {
    fetch(buffer, in, t, count);
    __pipeline_wait_prior(0);
    __syncthreads();
    sum += roughness(buffer, threadIdx.x);
    __syncthreads();
  }
  out[blockIdx.x * kThreads + threadIdx.x] = sum;
}

__global__ void __launch_bounds__(kThreads, 4) two_buffers(const float* in, float* out, int count) {
  __shared__ alignas(16) float buffers[2][kTile];
  float sum = 0;
  fetch(buffers[0], in, 0, count);
  for (int t = 0; t < count; ++t) {
    __pipeline_wait_prior(0);  // This thread's part of tile t is here.
    __syncthreads();           // So is everyone's, and nobody still reads tile t - 1.
    fetch(buffers[(t + 1) % 2], in, t + 1, count);
    sum += roughness(buffers[t % 2], threadIdx.x);
  }
  out[blockIdx.x * kThreads + threadIdx.x] = sum;
}

void run() {
  for (const int blocks_per_sm : {1, 4}) {
    const int blocks = blocks_per_sm * multiprocessors(), count = 32 / blocks_per_sm;
    Trial trial;
    const auto in = trial.random<float>(blocks * count * kTile);
    const auto out = trial.output<float>(blocks * kThreads, 1e-5, [&](size_t i) {
      const float* tiles = &in.host[i / kThreads * count * kTile];
      double sum = 0;
      for (int t = 0; t < count; ++t) sum += roughness(tiles + t * kTile, i % kThreads);
      return sum;
    });
    const auto launch = [&](auto kernel) {
      kernel<<<blocks, kThreads>>>(in.device(), out.device(), count);
    };
    const std::string name = "blocks per SM: " + std::to_string(blocks_per_sm);
    trial.run(name + ", one buffer", [&] { launch(one_buffer); });
    trial.run(name + ", two buffers", [&] { launch(two_buffers); });
  }
}

const Program program("double_buffering", run);

}  // namespace snippets::double_buffering
