// Each thread's softmax denominator, the sum of 2^(q . k) over all keys, with some of the powers
// computed by multiply-adds. The length of q sets how much other work each power comes with.

#include "harness.h"

namespace snippets::software_exp {

constexpr int kThreads = 256, kKeys = 512;

__device__ float hardware_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

/// 2^x for x < 128, by FlashAttention-4's cubic. Gives exactly 0 from -127 down.
__device__ float software_exp2(float x) {
  constexpr float kShift = 0x1.8p23F;  // floats of this size are 1 apart
  x = fmaxf(x, -127.0F);
  const float shifted = __fadd_rd(x, kShift);
  const float f = x - (shifted - kShift);
  const float p = ((0.07711909F * f + 0.2275644F) * f + 0.69514614F) * f + 1.0F;
  return __uint_as_float(__float_as_uint(p) + (__float_as_uint(shifted) << 23));
}

/// Emulates kEmulated of every four.
template <int kLength, int kEmulated>
__global__ void denominators(const float* queries, const float* all_keys, float* sums) {
  __shared__ alignas(16) float keys[kKeys * kLength];
  for (int i = threadIdx.x; i < kKeys * kLength; i += kThreads) keys[i] = all_keys[i];
  const int row = blockIdx.x * kThreads + threadIdx.x;
  float q[kLength], sum = 0;
  for (int d = 0; d < kLength; ++d) q[d] = queries[row * kLength + d];
  __syncthreads();

#pragma unroll 16
  for (int key = 0; key < kKeys; ++key) {
    float score = 0;
    for (int d = 0; d < kLength; ++d) score += q[d] * keys[key * kLength + d];
    sum += key % 4 < kEmulated ? software_exp2(score) : hardware_exp2(score);
  }
  sums[row] = sum;
}

template <int kLength>
void run_with() {
  const int blocks = 8 * multiprocessors(), rows = blocks * kThreads;
  Trial trial;
  const auto queries = trial.random<float>(rows * kLength, -2, 2);
  const auto keys = trial.random<float>(kKeys * kLength);
  const auto sums = trial.output<float>(rows, 1e-4, [&](size_t row) {
    double sum = 0;
    for (int key = 0; key < kKeys; ++key) {
      double score = 0;
      for (int d = 0; d < kLength; ++d)
        score += queries.host[row * kLength + d] * keys.host[key * kLength + d];
      sum += exp2(score);
    }
    return sum;
  });
  const auto launch = [&](auto kernel) {
    kernel<<<blocks, kThreads>>>(queries.device(), keys.device(), sums.device());
  };
  const std::string name = "q of " + std::to_string(kLength);
  trial.run(name + ", none emulated", [&] { launch(denominators<kLength, 0>); });
  trial.run(name + ", a quarter", [&] { launch(denominators<kLength, 1>); });
  trial.run(name + ", all", [&] { launch(denominators<kLength, 4>); });
}

void run() {
  run_with<1>();
  run_with<6>();
}

const Program program("software_exp", run);

}  // namespace snippets::software_exp
