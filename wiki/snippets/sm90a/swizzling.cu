// Transposes an n x n matrix, n a multiple of 32, through shared memory. As it lies, a column of
// the tile is all in one bank; swizzled, it is in all 32.

#include "harness.h"

namespace snippets::swizzling {

template <bool kSwizzled>
__global__ void transpose(const float* __restrict__ in, float* __restrict__ out, size_t n) {
  __shared__ float tile[32][32];
  const auto at = [&](int row, int column) -> float& {
    return tile[row][kSwizzled ? column ^ row : column];
  };
  const int lane = threadIdx.x;
  const size_t top = 32 * blockIdx.y, left = 32 * blockIdx.x;
  for (int i = 0; i < 32; i += 4) {
    const int row = i + threadIdx.y;
    at(row, lane) = in[(top + row) * n + left + lane];
  }
  __syncthreads();
  for (int i = 0; i < 32; i += 4) {
    const int column = i + threadIdx.y;
    out[(left + column) * n + top + lane] = at(lane, column);
  }
}

void run() {
  constexpr size_t n = 4096;
  Trial trial;
  const auto in = trial.random<float>(n * n);
  const auto out =
      trial.output<float>(n * n, 0, [&](size_t i) { return in.host[i % n * n + i / n]; });
  const auto launch = [&](auto kernel) {
    kernel<<<dim3(n / 32, n / 32), dim3(32, 4)>>>(in.device(), out.device(), n);
  };
  trial.run("as it lies", [&] { launch(transpose<false>); });
  trial.run("swizzled", [&] { launch(transpose<true>); });
}

const Program program("swizzling", run);

}  // namespace snippets::swizzling
