// What Hopper's two dense kernels share: a ring of stages, each a step of both operands, and the
// products that drain it.
//
// TMA fills a stage in slabs of 64 x 128 bytes. A slab's rows run along K, or for a transposed
// operand across it, and wgmma reads either. Dtypes and transposes pick a loop, not a kernel.
#pragma once

#include <cstdint>

#include "core/warp.cuh"
#include "gemm/dense/cuda/launch.cuh"
#include "gemm/dense/cuda/source.cuh"
#include "sm90/signal.cuh"
#include "sm90/tma.cuh"
#include "sm90/wgmma_shared.cuh"

namespace dropforge::dense::cuda {

constexpr int kGroups = kLeftRows / kSlabRows;
constexpr int kConsumers = kGroups * sm90::kWarpgroupSize;
constexpr int kFirstLoader = kConsumers / kWarpSize;

struct Arguments {
  Plan plan;
  Source left;
  Source right;
  Params p;
  Maps maps;
  sm90::TileMap out;  ///< if the wide kernel stores pieces

  static Arguments of(const Launch& launch) {
    const Params& p = launch.p;
    const Plan& plan = launch.plan;
    Arguments args{.plan = plan, .p = p};
    args.left = Source::of(p, plan.swapped ? kB : kA, kSlabRows, args.maps);
    args.right = Source::of(p, plan.swapped ? kA : kB, right_slab_rows(plan.width), args.maps);
    if (plan.path == Path::kWide && plan.stores_pieces) args.out = map_rows(p.out);
    return args;
  }
};

template <int kWidth>
struct Stage {
  static constexpr int kRightRows = right_slab_rows(kWidth);
  static constexpr int kRightSlabs = kWidth / kRightRows;

  sm90::Rows<kSlabRows> left[kGroups];
  sm90::Rows<kRightRows> right[kRightSlabs];
};

/// What fills a tile's stages.
template <int kWidth>
struct Feed {
  Slabs<kGroups> left;
  Slabs<Stage<kWidth>::kRightSlabs> right;

  __device__ Feed(const Arguments& args, Sides corner)
      : left(args.left, args.maps, corner.left), right(args.right, args.maps, corner.right) {}

  [[nodiscard]] __device__ uint32_t bytes() const { return left.bytes() + right.bytes(); }
};

/// For while the previous kernel runs: asks the L2 for a tile's first steps. Hints and loads share
/// TMA's queue, so a block that cannot start early asks for only two.
template <int kWidth>
__device__ __forceinline__ void hint(const Arguments& args, const Feed<kWidth>& feed,
                                     int first_step, int steps) {
  if (!sm90::elect_one()) return;
  const int end = min(first_step + steps, args.plan.schedule.steps);
#pragma unroll 1
  for (int step = first_step; step < end; ++step) {
#pragma unroll
    for (int i = 0; i < kGroups; ++i) sm90::hint_tile(feed.left.at(i, step));
#pragma unroll
    for (int i = 0; i < Stage<kWidth>::kRightSlabs; ++i) {
      sm90::hint_tile(feed.right.at(i, step));
    }
  }
}

/// Turns count a block's steps across its tiles.
template <uint32_t kDepth>
struct Signals {
  sm90::Signal<kDepth> loaded;
  sm90::Signal<kDepth> released;

  __device__ void init(int lane) {
    loaded.init(lane, 1);
    released.init(lane, kConsumers);
  }
};

/// A consumer thread's view of the ring.
template <int kWidth, uint32_t kDepth>
class Consumer {
 public:
  using Sums = float[kWidth / 2];

  __device__ Consumer(Stage<kWidth> (&stages)[kDepth], Signals<kDepth>& signals, int group)
      : stages_(stages), signals_(signals), group_(group) {}

  /// Overwrites `sums` with the product over the next `steps` stages.
  template <bool kHasFp8>
  __device__ __forceinline__ void sum(Sums& sums, const Arguments& args, int steps) {
    __builtin_assume(steps > 0);
    if constexpr (kHasFp8) {
      if (args.p.a.dtype == DType::kFloat8E4M3) return sum_fp8(sums, steps);
    }
    args.p.a.dtype == DType::kBFloat16 ? sum_as<bf16>(sums, args, steps)
                                       : sum_as<fp16>(sums, args, steps);
  }

 private:
  using Along = sm90::Along;

  static constexpr int kSlices = 4;  ///< wgmmas in a step
  /// A wide tile keeps the tensor cores busy from step to step. The narrowest waits on memory, so
  /// it hands a stage back at once.
  static constexpr int kRunning = kWidth >= kSlabRows ? 1 : 0;

  template <class Element>
  __device__ __forceinline__ void sum_as(Sums& sums, const Arguments& args, int steps) {
    const auto with_right = [&]<Along kRight>() {
      args.left.transposed ? sum_16_bit<Element, Along::kOuter, kRight>(sums, steps)
                           : sum_16_bit<Element, Along::kInner, kRight>(sums, steps);
    };
    if constexpr (kWidth % kSlabRows == 0) {
      if (args.right.transposed) return with_right.template operator()<Along::kOuter>();
    }
    with_right.template operator()<Along::kInner>();
  }

  template <class Element, Along kLeft, Along kRight>
  __device__ __forceinline__ void sum_16_bit(Sums& sums, int steps) {
    constexpr uint64_t kNextLeft = sm90::next_slice(kLeft);
    constexpr uint64_t kNextRight = sm90::next_slice(kRight);
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ++turn_) {
      const Stage<kWidth>& stage = stages_[turn_ % kDepth];
      const uint64_t left = sm90::describe<kLeft>(stage.left[group_]);
      const uint64_t right = sm90::describe<kRight>(stage.right[0]);
      signals_.loaded.wait(turn_);
      sm90::wgmma_begin(sums);
#pragma unroll
      for (int i = 0; i < kSlices; ++i) {
        sm90::wgmma_shared<Element, kLeft, kRight>(sums, left + i * kNextLeft,
                                                   right + i * kNextRight, i > 0 || step > 0);
      }
      sm90::wgmma_commit();
      sm90::wgmma_wait<kRunning>();
      if (step >= kRunning) signals_.released.arrive(turn_ - kRunning);
    }
    sm90::wgmma_wait<0>(sums);
    if (kRunning > 0) signals_.released.arrive(turn_ - 1);
  }

  /// FP8 tensor cores keep about 14 bits of a sum, so it moves to fp32 after each step.
  __device__ __forceinline__ void sum_fp8(Sums& sums, int steps) {
    Sums part = {};
#pragma unroll
    for (float& x : sums) x = 0;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ++turn_) {
      const Stage<kWidth>& stage = stages_[turn_ % kDepth];
      const uint64_t left = sm90::describe_rows(stage.left[group_]);
      const uint64_t right = sm90::describe_rows(stage.right[0]);
      signals_.loaded.wait(turn_);
      sm90::wgmma_begin(part);
      sm90::wgmma_fp8<false>(part, left, right);
#pragma unroll
      for (int i = 1; i < kSlices; ++i) {
        sm90::wgmma_fp8<true>(part, left + i * sm90::kNextSlice, right + i * sm90::kNextSlice);
      }
      sm90::wgmma_commit();
      sm90::wgmma_wait<0>(part);
      signals_.released.arrive(turn_);
#pragma unroll
      for (int i = 0; i < kWidth / 2; ++i) sums[i] += part[i];
    }
  }

  Stage<kWidth> (&stages_)[kDepth];
  Signals<kDepth>& signals_;
  int group_;
  uint32_t turn_ = 0;
};

}  // namespace dropforge::dense::cuda
