// The last of an epilogue, for a thread that holds a token's results in four neighbouring columns.
#pragma once

#include "core/elements.cuh"
#include "gemm/matrix.h"

namespace dropforge::gemm::cuda {

/// To bfloat16 or float16.
template <int kCount>
__device__ __forceinline__ void narrow(uint2 (&pairs)[kCount], const float4 (&y)[kCount],
                                       DType dtype) {
  const auto to = [&]<class Element>() {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      pairs[i] = {dropforge::pack<Element>(y[i].x, y[i].y),
                  dropforge::pack<Element>(y[i].z, y[i].w)};
    }
  };
  dtype == DType::kBFloat16 ? to.template operator()<bf16>() : to.template operator()<fp16>();
}

/// The first `count` of them, from element `at` on, in any dtype and strides.
__device__ __forceinline__ void store_singly(const Dense& out, int64_t at, float4 y, int count) {
#pragma unroll 1
  for (int i = 0; i < count; ++i, at += out.strides.column, y = {y.y, y.z, y.w}) {
    with_elements(out.data, out.dtype, [&](auto* to) { to[at] = y.x; });
  }
}

}  // namespace dropforge::gemm::cuda
