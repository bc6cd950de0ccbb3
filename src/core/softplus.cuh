// Softplus for kernels, to the precision of a float.
#pragma once

namespace dropforge {

/// log(1 + e) for e in [0, 1], plus `base`: the series of 2 atanh(z) for a z of at most 1/3. Unlike
/// log1pf it has no branch, so a lane's several values overlap.
__device__ __forceinline__ float add_log1p(float base, float e) {
  const float z = __fdividef(e, 2.0F + e);
  float series = 0.0F;
#pragma unroll
  for (int n = 13; n > 0; n -= 2) series = fmaf(series, z * z, 2.0F / n);
  return fmaf(series, z, base);
}

__device__ __forceinline__ float softplus(float x) {
  const float e = expf(-fabsf(x));
  return add_log1p(fmaxf(x, 0.0F), e);
}

}  // namespace dropforge
