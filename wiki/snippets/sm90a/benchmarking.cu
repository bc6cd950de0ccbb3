// One kernel, timed on the same 8 MiB of input at every call, and on copies that exceed the L2.

#include "harness.h"

namespace snippets::benchmarking {

constexpr int kThreads = 256, kPerThread = 4;

/// Sums each thread's values.
__global__ void add_up(const float4* x, float* sums) {
  float sum = 0;
  for (int i = 0; i < kPerThread; ++i) {
    const float4 four = x[(blockIdx.x * kPerThread + i) * kThreads + threadIdx.x];
    sum += four.x + four.y + four.z + four.w;
  }
  sums[blockIdx.x * kThreads + threadIdx.x] = sum;
}

void run() {
  constexpr int kBlocks = 512;
  Trial trial;
  const auto x = trial.random<float>(kBlocks * kPerThread * kThreads * 4);
  const auto sums = trial.output<float>(kBlocks * kThreads, 1e-5, [&](size_t thread) {
    double sum = 0;
    for (int i = 0; i < kPerThread; ++i) {
      const size_t four = (thread / kThreads * kPerThread + i) * kThreads + thread % kThreads;
      for (const float value : x.host.subspan(4 * four, 4)) sum += value;
    }
    return sum;
  });
  const auto launch = [&](const void* input) {
    add_up<<<kBlocks, kThreads>>>(static_cast<const float4*>(input), sums.device());
  };
  trial.run("one input, reused", [&] { launch(x.buffer->copy(0)); });
  trial.run("a copy for each call", [&] { launch(x.device()); });
}

const Program program("benchmarking", run);

}  // namespace snippets::benchmarking
