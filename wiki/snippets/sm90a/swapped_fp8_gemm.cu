// Y[e] = X[e] W[e]^T for experts e of at most 16 tokens, computed as its transpose so that the
// weights fill wgmma's 64 rows. X[experts, 16, K] and W[experts, N, K] are E4M3, with fp32 scales
// [experts, K / 128, 16] and [experts, N / 128, K / 128]. N and K are multiples of 128.

#include <cuda_fp8.h>

#include <cuda/ptx>

#include "core/cuda_check.h"
#include "harness.h"
#include "sm90/signal.cuh"
#include "sm90/tma.cuh"
#include "sm90/wgmma.cuh"

namespace snippets::swapped_fp8_gemm {

namespace ptx = cuda::ptx;
using namespace dropforge::sm90;

constexpr int kTokens = 16, kStages = 4;

struct Stage {
  Tile weights;
  char tokens[kTokens * Tile::kRowBytes];
};

/// D[64, 16] = weights tokens^T over the stage's 128 values of K.
__device__ void multiply(float (&d)[8], const Stage& stage) {
  const Operand weights(&stage.weights), tokens(reinterpret_cast<const Tile*>(stage.tokens));
  wgmma_begin(d);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    asm volatile(
        "{ .reg .pred add; setp.ne.b32 add, %10, 0;\n"
        "wgmma.mma_async.sync.aligned.m64n16k32.f32.e4m3.e4m3 "
        "{%0,%1,%2,%3,%4,%5,%6,%7}, %8, %9, add, 1, 1; }"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]),
          "+f"(d[7])
        : "l"(weights.columns(i)), "l"(tokens.columns(i)), "r"(i));
  }
  wgmma_commit();
  wgmma_wait<0>(d);
}

// Where element i of this thread's accumulator lies.
__device__ int token_of(int i) { return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; }
__device__ int feature_of(int i) {
  return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + i / 2 % 2 * 8;
}

__global__ void __launch_bounds__(128)
    swapped_gemm(const __grid_constant__ CUtensorMap x, const __grid_constant__ CUtensorMap w,
                 const float* x_scales, const float* w_scales, const int* counts, bf16* y, int n,
                 int k) {
  const int expert = blockIdx.y, count = counts[expert];
  if (count <= 0) return;
  const int first_feature = 64 * blockIdx.x, w_row = expert * n + first_feature, steps = k / 128;

  __shared__ Stage stages[kStages];
  __shared__ Signal<kStages> loaded;
  loaded.init(threadIdx.x, 1);
  ptx::fence_mbarrier_init(ptx::sem_release, ptx::scope_cluster);
  __syncthreads();
  const auto load = [&](int step) {
    if (threadIdx.x != 0 || step >= steps) return;
    Stage& stage = stages[step % kStages];
    loaded.arrive_expecting(step, sizeof(Stage));
    ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, &stage.weights, &w,
                              {128 * step, w_row}, loaded.barrier(step));
    ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, stage.tokens, &x,
                              {128 * step, kTokens * expert}, loaded.barrier(step));
  };
  for (int step = 0; step < kStages; ++step) load(step);

  float partial[8] = {}, total[8] = {};
  for (int step = 0; step < steps; ++step) {
    const float w_scale = w_scales[w_row / 128 * steps + step];
    float scales[8];
    for (int i = 0; i < 8; ++i)
      scales[i] = w_scale * x_scales[(expert * steps + step) * kTokens + token_of(i)];
    loaded.wait(step);
    multiply(partial, stages[step % kStages]);
    for (int i = 0; i < 8; ++i) total[i] += scales[i] * partial[i];
    __syncthreads();  // All four warps have read the stage.
    load(step + kStages);
  }

  for (int i = 0; i < 8; ++i) {
    const size_t row = kTokens * expert + token_of(i);
    if (token_of(i) < count) y[row * n + first_feature + feature_of(i)] = total[i];
  }
}

/// Maps rows of `k` bytes, with the experts stacked, in boxes of `box_rows` by 128.
CUtensorMap map_bytes(const Array<uint8_t>& matrix, cuuint64_t k, cuuint32_t box_rows) {
  void* encode = nullptr;
  dropforge::check_cuda(
      cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &encode, 12000, cudaEnableDefault),
      "finding the encoder");
  const cuuint64_t sizes[] = {k, matrix.host.size() / k};
  const cuuint32_t box[] = {128, box_rows}, steps[] = {1, 1};
  CUtensorMap map;
  const CUresult status = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(encode)(
      &map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 2, matrix.device(), sizes, &k, box, steps,
      CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  require(status == CUDA_SUCCESS, "the driver refused a tensor map");
  return map;
}

void run() {
  constexpr int kExperts = 16, n = 2048, k = 2048, kSteps = k / 128;
  std::array<float, 256> decoded;
  for (int code = 0; code < 256; ++code)
    decoded[code] = __half(__nv_cvt_fp8_to_halfraw(code, __NV_E4M3));
  const auto draw_code = [] { return random_bits() & 0xBF; };  // below 2, and so never NaN

  Trial trial;
  const auto x = trial.input<uint8_t>(kExperts * kTokens * k, draw_code);
  const auto w = trial.input<uint8_t>(kExperts * n * k, draw_code);
  const auto x_scales = trial.random<float>(kExperts * kSteps * kTokens, 0.5, 2);
  const auto w_scales = trial.random<float>(kExperts * n / 128 * kSteps, 0.5, 2);
  const auto counts = trial.input<int>(kExperts, [] { return 1 + random_bits() % kTokens; });
  const auto y = trial.output<bf16>(kExperts * kTokens * n, 5e-3, [&](size_t i) -> double {
    const int row = i / n, expert = row / kTokens, token = row % kTokens,
              w_row = expert * n + i % n;
    if (token >= counts.host[expert]) return NAN;
    double sum = 0;
    for (int j = 0; j < k; ++j) {
      sum += decoded[x.host[row * k + j]] *
             x_scales.host[(expert * kSteps + j / 128) * kTokens + token] *
             decoded[w.host[w_row * k + j]] * w_scales.host[w_row / 128 * kSteps + j / 128];
    }
    return sum;
  });
  trial.run("16 experts of 2048 x 2048", [&] {
    swapped_gemm<<<dim3(n / 64, kExperts), 128>>>(map_bytes(x, k, kTokens), map_bytes(w, k, 64),
                                                  x_scales.device(), w_scales.device(),
                                                  counts.device(), y.device(), n, k);
  });
}

const Program program("swapped_fp8_gemm", run);

}  // namespace snippets::swapped_fp8_gemm
