// From a thread's sums to results. Each choice is made once for all of them.
#pragma once

#include "core/activate.h"
#include "core/elements.cuh"
#include "gemm/dense/params.h"

namespace dropforge::dense::cuda {

template <int kCount>
__device__ __forceinline__ void scale(float (&x)[kCount], float factor) {
#pragma unroll
  for (float& value : x) value = __fmul_rn(value, factor);
}

template <int kCount>
__device__ __forceinline__ void round_all(float (&x)[kCount], DType dtype) {
  const auto to = [&]<class Element>() {
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      const float2 pair = unpack<Element>(pack<Element>(x[i], x[i + 1]));
      x[i] = pair.x;
      x[i + 1] = pair.y;
    }
  };
  if (dtype == DType::kBFloat16) to.template operator()<bf16>();
  if (dtype == DType::kFloat16) to.template operator()<fp16>();
}

/// Leaves the gated product in `up`. Both have been scaled.
template <int kCount>
__device__ __forceinline__ void apply_gate(float (&gate)[kCount], float (&up)[kCount],
                                           const Params& p) {
  round_all(gate, p.out.dtype);
  round_all(up, p.out.dtype);
  activate_all(gate, p.activation);
  round_all(gate, p.out.dtype);
#pragma unroll
  for (int i = 0; i < kCount; ++i) up[i] *= gate[i];
}

/// Adds the bias and beta's term to neighbours in a row of `out`, and stores those that exist.
template <int kCount>
__device__ __forceinline__ void store_run(const Params& p, int row, int column, const float* y) {
  const int count = row < p.out.rows ? p.out.columns - column : 0;
  with_elements(p.out.data, p.out.dtype, [&](auto* data) {
    auto* to = data + p.out.at(row, column);
    float results[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      results[i] = y[i];
      if (i < count && p.bias.data != nullptr) results[i] += p.bias.value(0, column + i);
      if (i < count && p.beta != 0) {
        results[i] = fmaf(p.beta, to[i * p.out.column_stride], results[i]);
      }
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i < count) to[i * p.out.column_stride] = results[i];
    }
  });
}

}  // namespace dropforge::dense::cuda
