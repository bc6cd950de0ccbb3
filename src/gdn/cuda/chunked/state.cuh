// A state's ways into and out of the summaries of lanes.
#pragma once

#include <cuda/atomic>

#include "gdn/cuda/chunked/pipeline.cuh"
#include "gdn/cuda/chunked/state_tiles.cuh"

namespace dropforge::gdn::cuda::chain {

__device__ __forceinline__ float4* carry_of(Summary& summary, StatePlace place, int quad) {
  return reinterpret_cast<float4*>(summary.carry) +
         (16 * place.tile + quad) * sm90::kWarpgroupSize + place.thread;
}

/// state = diagonal * I
__device__ __forceinline__ void set_state(float diagonal, StatePlace place, State& state) {
#pragma unroll
  for (int i = 0; i < 64; ++i) state[i] = place.row(i) == place.key(i) ? diagonal : 0.0F;
}

/// Another SM wrote the summary during this launch, so the loads pass the L1 by.
__device__ __forceinline__ void read_carry(Summary& summary, StatePlace place, State& state) {
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const float4 quad = __ldcg(carry_of(summary, place, i));
    state[4 * i] = quad.x, state[4 * i + 1] = quad.y, state[4 * i + 2] = quad.z,
              state[4 * i + 3] = quad.w;
  }
}

/// Adds this warpgroup's part to its lane's summary.
template <class Element>
__device__ __forceinline__ void write_summary(const Task& task, Summary& summary, StatePlace place,
                                              const State& state) {
  const uint32_t lane = place.thread % kWarpSize;
  if (task.kind == JobKind::kTransition) {
    const auto entry = [&](int i) {
      if (place.row(i) != place.key(i)) return state[i];
      summary.diagonal[place.key(i)] = state[i];
      return 0.0F;
    };
    auto* words = reinterpret_cast<uint32_t*>(summary.transition) + lane;
#pragma unroll
    for (int i = 0; i < 64; i += 2) {
      words[(place.row(i) / 8 * 16 + i / 4) * kWarpSize] = pack<Element>(entry(i), entry(i + 1));
    }
  } else {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      *carry_of(summary, place, i) = {state[4 * i], state[4 * i + 1], state[4 * i + 2],
                                      state[4 * i + 3]};
    }
  }
  __syncwarp();
  if (lane == 0)
    Arrivals(summary.arrivals).fetch_add(2 / task.tiles(), ::cuda::memory_order_release);
}

}  // namespace dropforge::gdn::cuda::chain
