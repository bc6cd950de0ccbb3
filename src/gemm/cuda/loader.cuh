// The warp that fills the ring.
#pragma once

#include "gemm/cuda/copies.cuh"
#include "gemm/cuda/ring.cuh"
#include "sm90/cluster.cuh"

namespace dropforge::gemm::cuda {

template <class C>
class Loader {
 public:
  __device__ Loader(const Arguments& args, Shared<C>& shared) : args_(args), shared_(shared) {}

  __device__ bool is_paired() const { return C::kMayPair && args_.schedule.cluster.paired; }

  /// For while the previous kernel runs: asks the L2 for the first steps.
  __device__ __forceinline__ void hint(const Work& work) const {
    if (!sm90::elect_one()) return;
    const int end = min(work.last_step, work.first_step + kHintedSteps);
#pragma unroll 1
    for (int step = work.first_step; step < end; ++step) {
#pragma unroll
      for (int panel = 0; panel < C::kSlabs; ++panel) fetch_panel(0, work, step, panel, Hint{});
      fetch_tokens(0, work, step, Hint{});
    }
  }

  __device__ __forceinline__ void run(const Work& first) const {
    for_each_work<C>(args_.schedule, first, [&](const Work& work, uint32_t turn) {
#pragma unroll 1
      for (int step = work.first_step; step < work.last_step; ++step) load(work, step, turn++);
    });
  }

 private:
  /// Hints and loads share TMA's queue, so more than these would hold up the first loads.
  static constexpr int kHintedSteps = 2;
  static constexpr int kTokenBytes = kStep * sizeof(typename C::Element);

  __device__ bool is_ragged(const Work& work) const { return work.token >= args_.whole_tokens; }

  __device__ __forceinline__ void load(const Work& work, int step, uint32_t turn) const {
    const uint32_t slot = turn % C::kDepth;
    uint64_t* barrier = shared_.loaded.barrier(turn);
    const int rank = blockIdx.x % 2;
    shared_.released.wait_lap_before(turn);
    if (sm90::elect_one()) {
      const int absent = is_ragged(work) ? args_.absent_tokens : 0;
      shared_.loaded.arrive_expecting(turn, C::kLoadedBytes - absent * kTokenBytes);
      if (is_paired()) {
        sm90::arrive_in_block(shared_.invited.barrier(turn), 1 - rank);
      } else {
        // Weights that only one block reads need not stay in the L2.
        const bool once = args_.schedule.token_tiles == 1;
        const Load copy{barrier, once ? sm90::Reuse::kNever : sm90::Reuse::kLikely};
#pragma unroll
        for (int panel = 0; panel < C::kSlabs; ++panel) fetch_panel(slot, work, step, panel, copy);
      }
      fetch_tokens(slot, work, step, Load{barrier});
    }
    if constexpr (C::kMayPair) {
      if (!is_paired()) return;
      shared_.invited.wait(turn);
      if (sm90::elect_one()) fetch_panel(slot, work, step, rank, LoadForPair{barrier});
    }
  }

  template <class Copy>
  __device__ __forceinline__ void fetch_panel(uint32_t slot, const Work& work, int step, int panel,
                                              Copy copy) const {
    C::Weights::fetch(shared_.ring.weights[slot][panel], args_,
                      {work.batch, work.row + panel * kPanelRows, step}, copy);
  }

  template <class Copy>
  __device__ __forceinline__ void fetch_tokens(uint32_t slot, const Work& work, int step,
                                               Copy copy) const {
    constexpr int kParts = sizeof(typename C::Element);
#pragma unroll
    for (int i = 0; i < kParts; ++i) {
      copy(shared_.ring.tokens[slot][i],
           {args_.tokens[is_ragged(work)], step * kStep + i * kStep / kParts, work.token,
            work.batch, 0});
    }
  }

  const Arguments& args_;
  Shared<C>& shared_;
};

}  // namespace dropforge::gemm::cuda
