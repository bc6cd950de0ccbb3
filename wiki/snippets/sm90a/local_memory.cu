// Two ways to count each thread's values in 16 bins. Compile with -Xptxas -v and compare.

#include "harness.h"

namespace snippets::local_memory {

constexpr int kBins = 16;

/// `values` and `counts` have a column for each thread.
template <bool kConstantIndices>
__global__ void count(const uint32_t* values, int* counts, int rows) {
  const int thread = blockIdx.x * blockDim.x + threadIdx.x, threads = gridDim.x * blockDim.x;
  int bins[kBins] = {};
  for (int row = 0; row < rows; ++row) {
    const unsigned bin = values[row * threads + thread] % kBins;
    if constexpr (kConstantIndices) {
#pragma unroll
      for (int i = 0; i < kBins; ++i) bins[i] += i == bin;  // stays in registers
    } else {
      ++bins[bin];  // moves the whole array to local memory
    }
  }
#pragma unroll
  for (int i = 0; i < kBins; ++i) counts[i * threads + thread] = bins[i];
}

void run() {
  constexpr int kRows = 128;
  const int blocks = 4 * multiprocessors(), threads = 256 * blocks;
  Trial trial;
  const auto values = trial.input<uint32_t>(kRows * threads, random_bits);
  const auto counts = trial.output<int>(kBins * threads, 0, [&](size_t i) {
    int found = 0;
    for (int row = 0; row < kRows; ++row) {
      found += values.host[row * threads + i % threads] % kBins == i / threads;
    }
    return found;
  });
  const auto launch = [&](auto kernel) {
    kernel<<<blocks, 256>>>(values.device(), counts.device(), kRows);
  };
  trial.run("indexed at run time", [&] { launch(count<false>); });
  trial.run("constant indices", [&] { launch(count<true>); });
}

const Program program("local_memory", run);

}  // namespace snippets::local_memory
