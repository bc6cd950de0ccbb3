// What Hopper's two dense kernels share: a ring of stages, each a step of both operands, and the
// products that drain it.
//
// TMA fills a stage in slabs of 64 x 128 bytes. A slab's rows run along K, or for a transposed
// operand across it, and wgmma reads either. Dtypes and transposes pick a loop, not a kernel.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>

#include "core/warp.cuh"
#include "gemm/dense/cuda/launch.cuh"
#include "sm90/signal.cuh"
#include "sm90/tma.cuh"
#include "sm90/wgmma_shared.cuh"

namespace dropforge::dense::cuda {

constexpr int kGroups = kLeftRows / kSlabRows;
constexpr int kConsumers = kGroups * sm90::kWarpgroupSize;
constexpr int kFirstLoader = kConsumers / kWarpSize;

/// Maps a matrix that has_aligned_rows.
inline sm90::TileMap map_rows(const Matrix& m, int box_rows = kSlabRows) {
  return sm90::make_tile_map(m.data, dtype_size(m.dtype), {m.columns, m.rows, 1, 1},
                             {m.row_stride, 0, 0}, {static_cast<unsigned>(box_rows)});
}

/// An operand as TMA sees it.
struct Source {
  sm90::TileMap maps[2];  ///< If gated, even slabs come from the first, which is the gate's.
  bool gated;
  bool transposed;
  int step_columns;
  int box_rows;
  int last_start = std::numeric_limits<int>::max();  ///< A slab that would start later starts here.

  static Source of(const Matrix& m, const Matrix* gate, int box_rows) {
    const bool transposed = !has_aligned_rows(m);
    const auto map = [&](const Matrix& x) {
      return map_rows(transposed ? x.transposed() : x, box_rows);
    };
    const sm90::TileMap own = map(m);
    return {{gate != nullptr ? map(*gate) : own, own},
            gate != nullptr,
            transposed,
            kStepBytes / dtype_size(m.dtype),
            box_rows};
  }

  /// Of slab `i` of a tile that starts at `first_row`.
  __device__ __forceinline__ int start_of(int first_row, int i) const {
    return min(first_row + (gated ? i / 2 : i) * kSlabRows, last_start);
  }

  __device__ __forceinline__ sm90::TileAt slab(int first_row, int i, int step) const {
    const int row = start_of(first_row, i);
    const int k = step * step_columns;
    return {maps[gated ? i % 2 : 0], transposed ? row : k, transposed ? k : row, 0, 0};
  }
};

struct Arguments {
  Source left;
  Source right;
  sm90::TileMap out;  ///< if the wide kernel stores pieces
  Params p;
  Plan plan;

  static Arguments of(const Launch& launch) {
    const Params& p = launch.p;
    const Plan& plan = launch.plan;
    const Matrix* gate = p.gated ? &p.gate : nullptr;
    const Matrix& right = plan.swapped ? p.a : p.b;
    int right_rows = right_slab_rows(plan.width);
    // TMA is slow to fill in rows that do not exist, and what they hold reaches no stored result.
    if (plan.path == Path::kNarrow && has_aligned_rows(right))
      right_rows = std::min(right_rows, right.rows);
    Source left =
        plan.swapped ? Source::of(p.b, gate, kSlabRows) : Source::of(p.a, nullptr, kSlabRows);
    const bool stores_tiles = plan.path == Path::kWide && plan.stores_pieces;
    // So too a ragged slab moves back over rows that exist, if those may be stored twice.
    if (stores_tiles && !left.transposed) left.last_start = std::max(p.a.rows - kSlabRows, 0);
    return {left, Source::of(right, plan.swapped ? nullptr : gate, right_rows),
            stores_tiles ? map_rows(p.out) : sm90::TileMap{}, p, plan};
  }
};

template <int kWidth>
struct Stage {
  static constexpr int kRightRows = right_slab_rows(kWidth);
  static constexpr int kRightSlabs = kWidth / kRightRows;

  sm90::Rows<kSlabRows> left[kGroups];
  sm90::Rows<kRightRows> right[kRightSlabs];
};

/// For while the previous kernel runs: asks the L2 for a tile's first steps. Hints and loads share
/// TMA's queue, so a block that cannot start early asks for only two.
template <int kWidth>
__device__ __forceinline__ void hint(const Arguments& args, Sides corner, int first_step,
                                     int steps) {
  if (!sm90::elect_one()) return;
  const int end = min(first_step + steps, args.plan.schedule.steps);
#pragma unroll 1
  for (int step = first_step; step < end; ++step) {
#pragma unroll
    for (int i = 0; i < kGroups; ++i) sm90::hint_tile(args.left.slab(corner.left, i, step));
#pragma unroll
    for (int i = 0; i < Stage<kWidth>::kRightSlabs; ++i) {
      sm90::hint_tile(args.right.slab(corner.right, i, step));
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
