// A consumer warpgroup's walk along K: one form for 16-bit tensor cores, and one for FP8.
#pragma once

#include "gemm/cuda/ring.cuh"

namespace dropforge::gemm::cuda {

template <class C>
using Readers = typename C::Weights[C::kSlabs];

/// Takes half a step of one slab at a time, and widens the next while the tensor cores have it.
template <class C>
__device__ __forceinline__ void sum_widened(typename C::Sums& sums, const Readers<C>& readers,
                                            Shared<C>& shared, const Work& work, uint32_t turn) {
  uint32_t fragments[2][16];
  for (int step = work.first_step; step < work.last_step; ++step, ++turn) {
    const uint32_t slot = turn % C::kDepth;
    shared.await(turn);
#pragma unroll
    for (int unit = 0; unit < 2 * C::kSlabs; ++unit) {
      const int half = unit / C::kSlabs;
      auto& d = sums[unit % C::kSlabs];
      auto& a = fragments[unit % 2];
      readers[unit % C::kSlabs].widen(a, shared.ring.weights[slot], step, half);
      const uint64_t b = sm90::describe_rows(shared.ring.tokens[slot][half]);
      sm90::wgmma_begin(a);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        sm90::wgmma<typename C::Element>(d, a + 4 * i, b + i * sm90::kNextSlice);
      }
      sm90::wgmma_commit();
      sm90::wgmma_wait<1>();
      if (unit == 0 && step != work.first_step) shared.released.arrive(turn - 1);
    }
  }
  sm90::wgmma_wait<0>();
#pragma unroll
  for (auto& d : sums) sm90::pin(d);
  shared.released.arrive(turn - 1);
}

/// Where a token's factor lies, so that a thread reads those of 8 accumulators at once.
constexpr int factor_at(int token) {
  return token / 16 * 16 + token / 2 % 4 * 4 + token / 8 % 2 * 2 + token % 2;
}

/// FP8 tensor cores keep too few bits for long sums, so each step starts afresh and is added in
/// fp32, with its scales. Meanwhile the other warpgroup has the tensor cores.
template <class C>
__device__ __forceinline__ void sum_promoted(typename C::Sums& sums, const Readers<C>& readers,
                                             Shared<C>& shared, const Work& work, uint32_t turn) {
  float part[C::kTokens / 2] = {};
  for (int step = work.first_step; step < work.last_step; ++step, ++turn) {
    const uint32_t slot = turn % C::kDepth;
    const uint64_t b = sm90::describe_rows(shared.ring.tokens[slot][0]);
    shared.await(turn);
#pragma unroll
    for (int s = 0; s < C::kSlabs; ++s) {
      auto a = readers[s].operand(shared.ring.weights[slot]);
      a.begin(part);
      sm90::wgmma_fp8<false>(part, a.slice(0), b);
#pragma unroll
      for (int i = 1; i < 4; ++i) sm90::wgmma_fp8<true>(part, a.slice(i), b + i * sm90::kNextSlice);
      sm90::wgmma_commit();
      sm90::wgmma_wait<0>(part);

      const Seat seat = readers[s].seat;
      const float4* factors = shared.factors[slot][seat.slab / 2] + seat.thread % 4;
#pragma unroll
      for (int j = 0; j < C::kTokens / 16; ++j) {
        const float4 f = factors[4 * j];
        const float by[8] = {f.x, f.y, f.x, f.y, f.z, f.w, f.z, f.w};
#pragma unroll
        for (int i = 0; i < 8; ++i) sums[s][8 * j + i] += part[8 * j + i] * by[i];
      }
      sm90::pin(sums[s]);
    }
    shared.released.arrive(turn);
  }
}

}  // namespace dropforge::gemm::cuda
