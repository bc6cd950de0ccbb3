// Sums the rows of each matrix x[kRows, 256] on four blocks. Their parts meet in a workspace and a
// second kernel, or in the cluster's shared memory.

#include <cooperative_groups.h>

#include "harness.h"

namespace snippets::clusters {

constexpr int kBlocks = 4, kRows = 128, kWidth = 256;

__device__ float sum_own_rows(const float* x) {
  constexpr int kOwn = kRows / kBlocks;
  float sum = 0;
#pragma unroll
  for (int row = 0; row < kOwn; ++row) sum += x[(blockIdx.x * kOwn + row) * kWidth + threadIdx.x];
  return sum;
}

__global__ void write_parts(const float* x, float* parts) {
  parts[blockIdx.x * kWidth + threadIdx.x] = sum_own_rows(x);
}

__global__ void add_parts(const float* parts, float* sums) {
  float sum = 0;
  for (int i = 0; i < kBlocks; ++i) sum += parts[(blockIdx.x * kBlocks + i) * kWidth + threadIdx.x];
  sums[blockIdx.x * kWidth + threadIdx.x] = sum;
}

__global__ void __cluster_dims__(kBlocks, 1, 1) sum_in_cluster(const float* x, float* sums) {
  __shared__ float partial[kWidth];
  const auto cluster = cooperative_groups::this_cluster();
  float sum = sum_own_rows(x);
  partial[threadIdx.x] = sum;
  cluster.sync();  // Every block runs, and has written its part.
  if (cluster.block_rank() == 0) {
    for (int rank = 1; rank < kBlocks; ++rank) {
      sum += cluster.map_shared_rank(partial, rank)[threadIdx.x];
    }
    sums[blockIdx.x / kBlocks * kWidth + threadIdx.x] = sum;
  }
  cluster.sync();  // No block leaves while its part may still be read.
}

void run() {
  constexpr int kMatrices = 32;
  Trial trial;
  const auto x = trial.random<float>(kMatrices * kRows * kWidth);
  const auto parts = trial.workspace<float>(kMatrices * kBlocks * kWidth);
  const auto sums = trial.output<float>(kMatrices * kWidth, 1e-5, [&](size_t i) {
    double sum = 0;
    for (int row = 0; row < kRows; ++row)
      sum += x.host[(i / kWidth * kRows + row) * kWidth + i % kWidth];
    return sum;
  });
  trial.run("two kernels", [&] {
    write_parts<<<kMatrices * kBlocks, kWidth>>>(x.device(), parts.device());
    add_parts<<<kMatrices, kWidth>>>(parts.device(), sums.device());
  });
  trial.run("one cluster",
            [&] { sum_in_cluster<<<kMatrices * kBlocks, kWidth>>>(x.device(), sums.device()); });
}

const Program program("clusters", run);

}  // namespace snippets::clusters
