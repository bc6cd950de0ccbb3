// Quantizes bf16 x[rows, k] to E4M3, so that x is about code * scale. One scale for the tensor
// takes a pass of its own; one for each 128 values of a row does not. The scales are written
// transposed, as [k / 128, rows].

#include <cuda_fp8.h>

#include <algorithm>

#include "harness.h"

namespace snippets::fine_grained_quantization {

constexpr int kThreads = 256, kGroup = 128;

struct alignas(8) Four {
  bf16 at[4];
};

__host__ __device__ float scale_for(float largest) { return fmaxf(largest, 1e-4F) / 448; }

/// The largest magnitude in the warp, as bits. Floats that are not negative have their order.
__device__ uint32_t largest_in_warp(Four four) {
  float mine = 0;
  for (const bf16 value : four.at) mine = fmaxf(mine, fabsf(value));
  return __reduce_max_sync(~0U, __float_as_uint(mine));
}

__global__ void find_largest(const Four* x, int fours, uint32_t* largest) {
  uint32_t mine = 0;
  for (int i = blockIdx.x * kThreads + threadIdx.x; i < fours; i += gridDim.x * kThreads) {
    mine = max(mine, largest_in_warp(x[i]));
  }
  if (threadIdx.x % 32 == 0) atomicMax(largest, mine);
}

/// A warp takes a group, and a row of the grid takes a row.
template <bool kPerGroup>
__global__ void quantize(const Four* x, const uint32_t* of_tensor, __nv_fp8x4_e4m3* codes,
                         float* scales) {
  const int row = blockIdx.y, column = blockIdx.x * kThreads + threadIdx.x;
  const int index = row * gridDim.x * kThreads + column;
  const Four four = x[index];
  const float scale = scale_for(__uint_as_float(kPerGroup ? largest_in_warp(four) : *of_tensor));
  const auto scaled = [&, r = 1 / scale](int i) { return float(four.at[i]) * r; };
  codes[index] = __nv_fp8x4_e4m3(float4{scaled(0), scaled(1), scaled(2), scaled(3)});
  if (kPerGroup ? column % 32 == 0 : index == 0) scales[column / 32 * gridDim.y + row] = scale;
}

template <bool kPerGroup>
void run_with(const char* name) {
  constexpr int kRows = 4096, k = 4096, kCount = kRows * k, kSpan = kPerGroup ? kGroup : kCount;
  Trial trial;
  // A ninth power spreads the groups' maxima, so that one group's scale will not do for another.
  const auto x = trial.input<bf16>(kCount, [] {
    const float u = uniform(-2, 2), cube = u * u * u;
    return bf16(cube * cube * cube);
  });
  std::vector<float> maxima(kCount / kSpan);
  for (int i = 0; i < kCount; ++i)
    maxima[i / kSpan] = std::max(maxima[i / kSpan], fabsf(x.host[i]));

  const auto largest = trial.workspace<uint32_t>(1);
  const auto codes = trial.output<__nv_fp8_e4m3>(kCount, 0, [&](size_t i) {
    return float(__nv_fp8_e4m3(float(x.host[i]) * (1 / scale_for(maxima[i / kSpan]))));
  });
  const auto scales = trial.output<float>(kCount / kSpan, 0, [&](size_t i) {
    return scale_for(maxima[i % kRows * (k / kGroup) + i / kRows]);
  });
  trial.run(name, [&] {
    if (!kPerGroup) {
      cudaMemsetAsync(largest.device(), 0, sizeof(uint32_t));
      find_largest<<<8 * multiprocessors(), kThreads>>>(x.template device<Four>(), kCount / 4,
                                                        largest.device());
    }
    quantize<kPerGroup><<<dim3(k / 4 / kThreads, kRows), kThreads>>>(
        x.template device<Four>(), largest.device(), codes.template device<__nv_fp8x4_e4m3>(),
        scales.device());
  });
}

void run() {
  run_with<false>("a scale for the tensor");
  run_with<true>("a scale for each 128");
}

const Program program("fine_grained_quantization", run);

}  // namespace snippets::fine_grained_quantization
