// y = W[rows, 4096] x. Each block fetches x for itself, or two blocks fetch half each and both
// receive all of it.

#include <cooperative_groups.h>

#include <cuda/ptx>

#include "core/warp.cuh"
#include "harness.h"

namespace snippets::multicast {

namespace ptx = cuda::ptx;

constexpr int kLength = 4096, kWarps = 8;

/// Takes a row a warp, once `vector` has arrived.
__device__ void multiply(const float* w, const float* vector, uint64_t& loaded, float* y) {
  while (!ptx::mbarrier_try_wait_parity(&loaded, 0)) {
  }
  const size_t row = kWarps * blockIdx.x + threadIdx.x / 32;
  float sum = 0;
#pragma unroll 16
  for (int i = 0; i < kLength; i += 32) {
    sum += w[row * kLength + i + threadIdx.x % 32] * vector[i + threadIdx.x % 32];
  }
  sum = dropforge::lane_sum(sum);
  if (threadIdx.x % 32 == 0) y[row] = sum;
}

/// Makes a barrier that waits for all of x, whoever fetches it.
__device__ void expect_vector(uint64_t& loaded) {
  ptx::mbarrier_init(&loaded, 1);
  ptx::fence_mbarrier_init(ptx::sem_release, ptx::scope_cluster);
  ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, &loaded,
                                 kLength * sizeof(float));
}

__global__ void alone(const float* w, const float* x, float* y) {
  __shared__ alignas(16) float vector[kLength];
  __shared__ uint64_t loaded;
  if (threadIdx.x == 0) expect_vector(loaded);
  __syncthreads();
  if (threadIdx.x == 0) {
    ptx::cp_async_bulk(ptx::space_cluster, ptx::space_global, vector, x, sizeof(vector), &loaded);
  }
  multiply(w, vector, loaded, y);
}

__global__ void __cluster_dims__(2, 1, 1) in_pairs(const float* w, const float* x, float* y) {
  __shared__ alignas(16) float vector[kLength];
  __shared__ uint64_t loaded;
  const auto cluster = cooperative_groups::this_cluster();
  if (threadIdx.x == 0) expect_vector(loaded);  // Both halves.
  cluster.sync();  // The other block's barrier exists before a copy can reach it.
  if (threadIdx.x == 0) {
    const int half = cluster.block_rank() * kLength / 2;
    ptx::cp_async_bulk(ptx::space_cluster, ptx::space_global, vector + half, x + half,
                       sizeof(vector) / 2, &loaded, uint16_t{0b11});
  }
  multiply(w, vector, loaded, y);
  cluster.sync();  // No block leaves while its copy to the other may be under way.
}

void run() {
  constexpr int kRows = 4096;
  Trial trial;
  const auto w = trial.random<float>(kRows * kLength), x = trial.random<float>(kLength);
  const auto y = trial.output<float>(kRows, 1e-5, [&](size_t row) {
    double sum = 0;
    for (int i = 0; i < kLength; ++i) sum += double{w.host[row * kLength + i]} * x.host[i];
    return sum;
  });
  const auto launch = [&](auto kernel) {
    kernel<<<kRows / kWarps, 32 * kWarps>>>(w.device(), x.device(), y.device());
  };
  trial.run("each block fetches x", [&] { launch(alone); });
  trial.run("two blocks share it", [&] { launch(in_pairs); });
}

const Program program("multicast", run);

}  // namespace snippets::multicast
