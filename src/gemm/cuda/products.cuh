// A consumer warpgroup's walk along K: two forms for 16-bit tensor cores, and three for FP8. Each
// takes the first C::kTokens tokens of a stage, and any ring with the members of Shared.
#pragma once

#include <type_traits>

#include "gemm/cuda/ring.cuh"

namespace dropforge::gemm::cuda {

template <class C>
using Readers = typename C::Weights[C::kSlabs];

/// Takes half a step of one slab at a time. While the tensor cores have one such unit, it widens
/// the next and reads the one after: two warps to a scheduler cannot hide each other's waits.
template <class C>
__device__ __forceinline__ void sum_widened(typename C::Sums& sums, const Readers<C>& readers,
                                            auto& shared, const Work& work, uint32_t turn) {
  constexpr int kUnits = 2 * C::kSlabs;
  using Place = sm90::Place<C::kDepth>;
  const auto read = [&](Place at, int step, int unit) {
    const auto& reader = readers[unit % C::kSlabs];
    return reader.read(shared.panel(at, reader.seat), step, unit / C::kSlabs);
  };
  const uint64_t tokens = sm90::describe_rows(shared.ring.tokens[0][0]);
  uint32_t fragments[2][16];
#pragma unroll
  for (auto& d : sums) sm90::pin(d);
  int step = work.first_step;
  Place before = turn, now = turn;
  shared.await(now);
  auto next = read(now, step, 0);
  do {
    const uint32_t stage = now.slot * (sizeof(shared.ring.tokens[0]) / 16);
#pragma unroll
    for (int unit = 0; unit < kUnits; ++unit) {
      const int half = unit / C::kSlabs;
      auto& d = sums[unit % C::kSlabs];
      auto& a = fragments[unit % 2];
      const auto share = next;
      if (unit + 1 < kUnits) {
        next = read(now, step, unit + 1);
      } else {
        // After the last step it reads that one again, so the reads need no branch of their own.
        before = now;
        if (step + 1 < work.last_step) now.advance();
        shared.await(now);
        next = read(now, step + 1, 0);
      }
      readers[unit % C::kSlabs].widen(a, share);
      const uint64_t b = tokens + stage + half * sizeof(shared.ring.tokens[0][0]) / 16;
      sm90::wgmma_begin(a);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        sm90::wgmma<typename C::Element>(d, a + 4 * i, b + i * sm90::kNextSlice);
      }
      sm90::wgmma_commit();
      sm90::wgmma_wait<1>();
      if (unit == 0 && step != work.first_step) shared.released.arrive(before);
    }
  } while (++step < work.last_step);
  sm90::wgmma_wait<0>();
#pragma unroll
  for (auto& d : sums) sm90::pin(d);
  shared.released.arrive(before);
}

/// For Direct weights of 16 bits, whose step is 64 columns. Such stages are large and few, so each
/// goes back at once, while the other warpgroup has the tensor cores.
template <class C>
__device__ __forceinline__ void sum_direct(typename C::Sums& sums, const Readers<C>& readers,
                                           auto& shared, const Work& work, uint32_t turn) {
#pragma unroll
  for (auto& d : sums) sm90::pin(d);
  for (int step = work.first_step; step < work.last_step; ++step, ++turn) {
    shared.await(turn);
    const uint64_t b = sm90::describe_rows(shared.ring.tokens[turn % C::kDepth][0]);
    sm90::wgmma_begin();
#pragma unroll
    for (int s = 0; s < C::kSlabs; ++s) {
      const auto a = readers[s].read(shared.panel(turn, readers[s].seat), step, 0);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        sm90::wgmma<typename C::Element>(sums[s], a.slice(i), b + i * sm90::kNextSlice);
      }
    }
    sm90::wgmma_commit();
    sm90::wgmma_wait<0>();
    shared.released.arrive(turn);
  }
#pragma unroll
  for (auto& d : sums) sm90::pin(d);
}

/// Where a token's factor lies, so that a thread reads those of 8 accumulators at once.
constexpr int factor_at(int token) {
  return token / 16 * 16 + token / 2 % 4 * 4 + token / 8 % 2 * 2 + token % 2;
}

/// Calls use(i, factor) for each accumulator of a slab, with its token's factor at this turn.
template <class C, class Use>
__device__ __forceinline__ void for_each_factor(const auto& shared, uint32_t turn, Seat seat,
                                                Use use) {
  const float4* factors = shared.factors[turn % C::kDepth][seat.set] + seat.thread % 4;
#pragma unroll
  for (int first = 0; first < C::kTokens / 2; first += 8) {
    const float4 f = factors[first / 2];
    const float by[8] = {f.x, f.y, f.x, f.y, f.z, f.w, f.z, f.w};
#pragma unroll
    for (int i = 0; i < min(8, C::kTokens / 2); ++i) use(first + i, by[i]);
  }
}

/// Products on FP8 tensor cores, one slab and a few steps at a time. They keep too few bits for
/// long sums, so each such part starts afresh, and its caller adds it up in fp32.
template <class C, class Ring>
class Parts {
 public:
  using Part = float[C::kTokens / 2];

  __device__ Parts(const Readers<C>& readers, Ring& shared, uint32_t first, uint32_t last)
      : readers_(readers), shared_(shared), last_(last) {
    await(first);
    readers_[0].widen(operands_[0], read(0, first, 0));
  }

  /// Slabs come in turn. It goes half a step at a time, and widens one half ahead: at the end, the
  /// first of the next part.
  template <int kSteps>
  __device__ __forceinline__ const Part& multiply(int slab, uint32_t turn) {
#pragma unroll
    for (int unit = 0; unit < 2 * kSteps; ++unit) {
      const int half = unit % 2;
      const bool ends = unit + 1 == 2 * kSteps;
      const int next_slab = ends ? (slab + 1) % C::kSlabs : slab;
      const uint32_t next_turn = !ends           ? turn + (unit + 1) / 2
                                 : next_slab > 0 ? turn
                                                 : min(turn + kSteps, last_);
      if (half == 1 && next_slab == 0) await(next_turn);
      const auto next = read(next_slab, next_turn, 1 - half);

      auto& a = operands_[half];
      const auto& tokens = shared_.ring.tokens[(turn + unit / 2) % C::kDepth][0];
      const uint64_t b = sm90::describe_rows(tokens) + 2 * half * sm90::kNextSlice;
      if (unit == 0) sm90::pin(part_);
      a.pin();
      sm90::wgmma_begin();
      unit == 0 ? sm90::wgmma_fp8<false>(part_, a.slice(0), b)
                : sm90::wgmma_fp8<true>(part_, a.slice(0), b);
      sm90::wgmma_fp8<true>(part_, a.slice(1), b + sm90::kNextSlice);
      sm90::wgmma_commit();
      if (unit > 0) sm90::wgmma_wait<1>();
      readers_[next_slab].widen(operands_[1 - half], next);
    }
    operands_[0].pin();
    sm90::wgmma_wait<0>(part_);
    return part_;
  }

 private:
  __device__ __forceinline__ void await(uint32_t turn) const { shared_.loaded.wait(turn); }

  __device__ __forceinline__ auto read(int slab, uint32_t turn, int half) const {
    return readers_[slab].read(shared_.panel(turn, readers_[slab].seat), 0, half);
  }

  const Readers<C>& readers_;
  Ring& shared_;
  uint32_t last_;
  typename C::Weights::Operand operands_[2];
  Part part_ = {};
};

/// Each step is added with its scales. Meanwhile the other warpgroup has the tensor cores.
template <class C>
__device__ __forceinline__ void sum_promoted(typename C::Sums& sums, const Readers<C>& readers,
                                             auto& shared, const Work& work, uint32_t turn) {
  const uint32_t last = turn + (work.last_step - work.first_step - 1);
  Parts<C, std::remove_reference_t<decltype(shared)>> parts(readers, shared, turn, last);
  for (; turn <= last; ++turn) {
#pragma unroll
    for (int s = 0; s < C::kSlabs; ++s) {
      const auto& part = parts.template multiply<1>(s, turn);
      if (s == 0) shared.prepared.wait(turn);
      for_each_factor<C>(shared, turn, readers[s].seat,
                         [&](int i, float factor) { sums[s][i] += part[i] * factor; });
      sm90::pin(sums[s]);
    }
    shared.released.arrive(turn);
  }
}

/// The same where tokens have a scale for each instruction's 32 columns, and so four sets of
/// factors.
template <class C>
__device__ __forceinline__ void sum_by_slice(typename C::Sums& sums, const Readers<C>& readers,
                                             auto& shared, const Work& work, uint32_t turn) {
  float part[C::kTokens / 2] = {};
  for (int step = work.first_step; step < work.last_step; ++step, ++turn) {
    shared.loaded.wait(turn);
    shared.prepared.wait(turn);
    const uint64_t b = sm90::describe_rows(shared.ring.tokens[turn % C::kDepth][0]);
#pragma unroll
    for (int s = 0; s < C::kSlabs; ++s) {
      Seat seat = readers[s].seat;
      typename C::Weights::Operand a;
#pragma unroll
      for (int slice = 0; slice < 4; ++slice) {
        if (slice % 2 == 0) {
          readers[s].widen(a, readers[s].read(shared.panel(turn, seat), step, slice / 2));
        }
        a.pin();
        sm90::wgmma_begin(part);
        sm90::wgmma_fp8<false>(part, a.slice(slice % 2), b + slice * sm90::kNextSlice);
        sm90::wgmma_commit();
        sm90::wgmma_wait<0>(part);
        seat.set = slice;
        for_each_factor<C>(shared, turn, seat,
                           [&](int i, float factor) { sums[s][i] += part[i] * factor; });
        sm90::pin(sums[s]);
      }
    }
    shared.released.arrive(turn);
  }
}

/// Where a token has one scale for all of K, which is left to the caller: two steps at a time.
template <class C>
__device__ __forceinline__ void sum_unscaled(typename C::Sums& sums, const Readers<C>& readers,
                                             auto& shared, const Work& work, uint32_t turn) {
  const uint32_t last = turn + (work.last_step - work.first_step - 1);
  Parts<C, std::remove_reference_t<decltype(shared)>> parts(readers, shared, turn, last);
  const auto add = [&]<int kSteps>() {
#pragma unroll
    for (int s = 0; s < C::kSlabs; ++s) {
      const auto& part = parts.template multiply<kSteps>(s, turn);
#pragma unroll
      for (int i = 0; i < kSteps; ++i) {
        if (s == C::kSlabs - 1) shared.released.arrive(turn + i);
      }
#pragma unroll
      for (int i = 0; i < C::kTokens / 2; ++i) sums[s][i] += part[i];
      sm90::pin(sums[s]);
    }
    turn += kSteps;
  };
  while (turn < last) add.template operator()<2>();
  if (turn == last) add.template operator()<1>();
}

/// Thread i of a warpgroup brings the scale of token i. They are shared through a stage's factors,
/// which sum_unscaled does not use.
template <class C>
__device__ __forceinline__ void scale_by_token(typename C::Sums& sums, const Readers<C>& readers,
                                               Shared<C>& shared, float scale) {
  const int slab = readers[0].seat.slab;
  const int thread = readers[0].seat.thread;
  const int group = slab / C::kSlabs;
  if (thread < C::kTokens) {
    reinterpret_cast<float*>(shared.factors[group][slab / 2])[factor_at(thread)] = scale;
  }
  sync_threads<sm90::kWarpgroupSize>(kGroupBarrier + group);
#pragma unroll
  for (int s = 0; s < C::kSlabs; ++s) {
    for_each_factor<C>(shared, group, readers[s].seat,
                       [&](int i, float factor) { sums[s][i] *= factor; });
  }
}

}  // namespace dropforge::gemm::cuda
