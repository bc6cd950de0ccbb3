// Two warpgroups that attend for 64 rows over a latent. Those rows' sums are half an SM's
// registers, so each has 256 columns.
//
//   the leader    scores a stage, takes the softmax, hands the weights over, and adds its values
//   the follower  adds its values. A thread's weights are those of its twin, so they need no layout
#pragma once

#include "attention/cuda/products.cuh"
#include "sm90/signal.cuh"

namespace dropforge::attention::cuda {

using sm90::kWarpgroupSize;

/// A key has kChunks of 64 columns.
template <int kChunks>
struct PairShared {
  static constexpr int kRows = tile_of(Kernel::kLatent, Width::kLatent).rows;
  static constexpr int kKeys = tile_of(Kernel::kLatent, Width::kLatent).keys;
  static constexpr uint32_t kDepth = 2;

  sm90::Rows<kRows> q[kChunks];
  sm90::Rows<kKeys> stages[kDepth][kChunks];
  uint4 weights[kKeys / 16][kWarpgroupSize];
  /// The factors that come with the weights, or at the end two Totals.
  float4 note[kWarpgroupSize];

  sm90::Signal<1> q_loaded, q_released;
  sm90::Signal<kDepth> loaded, released;
  sm90::Signal<1> handed, taken;

  /// By a warp, with the arrivals that bring the queries and those that fill a stage.
  __device__ void init(int lane, int q_arrivals, int arrivals) {
    q_loaded.init(lane, q_arrivals);
    q_released.init(lane, kWarpgroupSize);
    loaded.init(lane, arrivals);
    released.init(lane, 2 * kWarpgroupSize);
    handed.init(lane, kWarpgroupSize);
    taken.init(lane, kWarpgroupSize);
  }
};

/// A thread of either.
template <class Element, int kChunks>
class Twin {
 public:
  using Shared = PairShared<kChunks>;
  static constexpr int kColumns = kLatentWidth / 2;
  using Sums = ValueSums<kColumns>;
  using Scores = float[Shared::kKeys / 2];

  __device__ Twin(Shared& shared, int thread) : shared_(shared), thread_(thread) {}

  __device__ int lane() const { return thread_ % kWarpSize; }
  /// The thread's upper one.
  __device__ int row() const { return thread_ / kWarpSize * 16 + lane() / 4; }

  /// The leader's, around each set of queries.
  __device__ __forceinline__ void await_queries() const { shared_.q_loaded.wait(queries_); }
  __device__ __forceinline__ void release_queries() { shared_.q_released.arrive(queries_++); }

  /// Returns the place of the next stage, once that is filled. `lead` or `follow` then releases it.
  __device__ __forceinline__ uint32_t await_stage() const {
    shared_.loaded.wait(turn_);
    return turn_ % Shared::kDepth;
  }

  /// absorb(scores) is the softmax's.
  template <class Absorb>
  __device__ __forceinline__ void lead(Sums& sums, Scores& scores, Absorb absorb) {
    start_scores<Element>(scores, shared_.q, 0, shared_.stages[turn_ % Shared::kDepth]);
    sm90::wgmma_wait<0>(scores);
    const float2 factors = absorb(scores);
    Weights weights;
    sm90::to_operand<Element>(scores, weights);
    hand_over({factors.x, factors.y}, [&] {
#pragma unroll
      for (int i = 0; i < Shared::kKeys / 16; ++i) {
        const uint32_t* four = weights + 4 * i;
        shared_.weights[i][thread_] = {four[0], four[1], four[2], four[3]};
      }
    });
    add_values(sums, weights, factors, 0);
  }

  __device__ __forceinline__ void follow(Sums& sums) {
    Weights weights;
    const float4 note = take_over([&] {
#pragma unroll
      for (int i = 0; i < Shared::kKeys / 16; ++i) {
        const uint4 x = shared_.weights[i][thread_];
        uint32_t* four = weights + 4 * i;
        four[0] = x.x, four[1] = x.y, four[2] = x.z, four[3] = x.w;
      }
    });
    add_values(sums, weights, {note.x, note.y}, kColumns);
  }

  __device__ __forceinline__ void give_totals(const Total (&totals)[2]) {
    hand_over({totals[0].peak, totals[0].sum, totals[1].peak, totals[1].sum}, [] {});
  }

  __device__ __forceinline__ void take_totals(Total (&totals)[2]) {
    const float4 note = take_over([] {});
    totals[0] = {note.x, note.y}, totals[1] = {note.z, note.w};
  }

 private:
  using Weights = uint32_t[Shared::kKeys / 4];

  __device__ __forceinline__ void hand_over(float4 note, auto write) {
    shared_.taken.wait_lap_before(notes_);
    write();
    shared_.note[thread_] = note;
    shared_.handed.arrive(notes_++);
  }

  __device__ __forceinline__ float4 take_over(auto read) {
    shared_.handed.wait(notes_);
    read();
    const float4 note = shared_.note[thread_];
    shared_.taken.arrive(notes_++);
    return note;
  }

  __device__ __forceinline__ void add_values(Sums& sums, Weights& weights, float2 factors,
                                             int first_column) {
    sums.rescale(factors);
    sums.template start_adding<Element>(weights,
                                        shared_.stages[turn_ % Shared::kDepth] + first_column / 64);
    sm90::wgmma_wait<0>(weights);
    sums.pin();
    shared_.released.arrive(turn_++);
  }

  Shared& shared_;
  int thread_;
  uint32_t turn_ = 0;
  uint32_t queries_ = 0;
  uint32_t notes_ = 0;
};

}  // namespace dropforge::attention::cuda
