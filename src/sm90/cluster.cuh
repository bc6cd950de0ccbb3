// The blocks of a cluster. A kernel that is launched without clusters has one block in each.
#pragma once

#include <cstdint>

#include "sm90/tile.cuh"

namespace dropforge::sm90 {

/// By every thread of the cluster. Each then sees what the others wrote before it.
__device__ __forceinline__ void sync_cluster() {
  asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

/// Reads the counterpart of `own` in another block, which must not exit meanwhile.
__device__ __forceinline__ float4 load_from_block(const float4& own, int rank) {
  float4 x;
  asm volatile(
      "{.reg .u32 there; mapa.shared::cluster.u32 there, %4, %5;"
      " ld.shared::cluster.v4.f32 {%0,%1,%2,%3}, [there];}"
      : "=f"(x.x), "=f"(x.y), "=f"(x.z), "=f"(x.w)
      : "r"(shared_address(&own)), "r"(rank)
      : "memory");
  return x;
}

}  // namespace dropforge::sm90
