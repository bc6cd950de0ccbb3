// y[n] = x[k] W[k, n] with k divided among blocks, in one launch and with reproducible bits.

#include <cuda/atomic>

#include "harness.h"

namespace snippets::split_k {

constexpr int kWidth = 256, kWarps = kWidth / 32;

/// This thread's column of the product over rows [first, last). A warp reads a row at a time.
__device__ float multiply(const bf16* x, const bf16* w, int first, int last, int64_t n) {
  __shared__ float by_warp[kWarps][kWidth];
  const int warp = threadIdx.x / 32, column = threadIdx.x % 32 * 8;
  float sums[8] = {};
#pragma unroll 8
  for (int i = first + warp; i < last; i += kWarps) {
    const uint4 pack = *reinterpret_cast<const uint4*>(w + i * n + column);
    bf16 values[8];
    memcpy(values, &pack, sizeof(pack));
    for (int j = 0; j < 8; ++j) sums[j] += float(x[i]) * float(values[j]);
  }
  for (int j = 0; j < 8; ++j) by_warp[warp][column + j] = sums[j];
  __syncthreads();
  float sum = 0;
  for (const auto& part : by_warp) sum += part[threadIdx.x];
  return sum;
}

/// True throughout the block that calls last, which then sees what the others wrote before theirs.
__device__ bool arrive_last(uint32_t& counter, uint32_t blocks) {
  __syncthreads();  // Thread 0's release is to cover the whole block's writes.
  bool last = false;
  if (threadIdx.x == 0) {
    cuda::atomic_ref<uint32_t, cuda::thread_scope_device> arrivals(counter);
    last = arrivals.fetch_add(1, cuda::memory_order_acq_rel) == blocks - 1;
    if (last) arrivals.store(0, cuda::memory_order_relaxed);
  }
  return __syncthreads_or(last);
}

/// `arrivals` has a counter for each 256 columns, which is zero before the launch and after it.
__global__ void gemv(const bf16* x, const bf16* w, int k, int n, float* partials,
                     uint32_t* arrivals, bf16* y) {
  const int split = blockIdx.y, splits = gridDim.y;
  const int left = blockIdx.x * kWidth, column = left + threadIdx.x;
  float sum = multiply(x, w + left, k * split / splits, k * (split + 1) / splits, n);
  if (splits > 1) {
    partials[split * n + column] = sum;
    if (!arrive_last(arrivals[blockIdx.x], splits)) return;
    sum = 0;  // Its own part takes its turn too, so the order does not depend on who came last.
    for (int i = 0; i < splits; ++i) sum += partials[i * n + column];
  }
  y[column] = sum;
}

void run() {
  constexpr int k = 7168, n = 4096, kMostSplits = 256;
  Trial trial;
  const auto x = trial.random<bf16>(k), w = trial.random<bf16>(k * n);
  const auto partials = trial.workspace<float>(kMostSplits * n);
  const auto arrivals = trial.workspace<uint32_t>(n / kWidth);
  const auto y = trial.output<bf16>(n, 4e-3, [&](size_t column) {
    double sum = 0;
    for (int i = 0; i < k; ++i) sum += float(x.host[i]) * float(w.host[i * n + column]);
    return sum;
  });
  for (const int splits : {1, 8, 32, kMostSplits}) {
    trial.run("parts: " + std::to_string(splits), [&] {
      gemv<<<dim3(n / kWidth, splits), kWidth>>>(x.device(), w.device(), k, n, partials.device(),
                                                 arrivals.device(), y.device());
    });
  }
}

const Program program("split_k", run);

}  // namespace snippets::split_k
