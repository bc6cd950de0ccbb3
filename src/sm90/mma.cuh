// A single warp's product, for fewer rows than wgmma has. Its fragments are those of one of wgmma's
// warps.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/elements.cuh"

namespace dropforge::sm90 {

/// D[16, 8] += A[16, 16] B[16, 8], where `low` and `high` hold B's first and last eight rows.
template <class Element>
__device__ __forceinline__ void mma(float* d, const uint32_t* a, uint32_t low, uint32_t high) {
#define DROPFORGE_MMA(type)                                   \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type  \
      ".f32 "                                                 \
      "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])        \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(low), "r"(high))
  if constexpr (std::is_same_v<Element, bf16>) {
    DROPFORGE_MMA("bf16");
  } else {
    DROPFORGE_MMA("f16");
  }
#undef DROPFORGE_MMA
}

}  // namespace dropforge::sm90
