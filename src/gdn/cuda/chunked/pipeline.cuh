// What the chain kernel's warps share: its arguments, its shared memory and their signals.
#pragma once

#include <cuda/atomic>

#include "core/warp.cuh"
#include "gdn/cuda/chunked/solver.cuh"
#include "gdn/job_legs.h"
#include "gdn/plan.h"
#include "sm90/signal.cuh"
#include "sm90/tma.cuh"
#include "sm90/wgmma.cuh"

namespace dropforge::gdn::cuda::chain {

using chunked::kBlocks;
using chunked::kKeySteps;
using sm90::Operand;
using sm90::Reuse;
using sm90::Tile;
using Arrivals = ::cuda::atomic_ref<int, ::cuda::thread_scope_device>;

constexpr int kGroupWarps = sm90::kWarpgroupSize / kWarpSize;
constexpr int kChainWarps = 2 * kGroupWarps;
constexpr int kGateWarps = 2;

struct Arguments {
  sm90::RaggedMap q, k, v, out;
  sm90::RaggedMap solved_k;  ///< k, or Board::unit_keys
  sm90::TileMap source, target, checkpoints;
  Params p;
  Board board;
  ChunkedPlan plan;

  __device__ const Pool& pool_of(const Job& job) const {
    return job.saves ? p.checkpoints.pool : p.target;
  }
  __device__ const sm90::TileMap& map_of(const Job& job) const {
    return job.saves ? checkpoints : target;
  }
};

/// A leg of a job, for one head. Its steps of the pipeline are its chunks, its start (the state
/// from its slot, or each fold) and the state to its slot, as far as it has them.
struct Task : Job {
  int head;
  int key_head;
  int chunks;  ///< 0 for an empty sequence, whose state passes through

  /// The chunks that come before the start: they are solved while the state is on its way.
  __device__ int lead() const { return solves() ? min(chunks, 2) : 0; }
  __device__ int start_steps() const { return (source != kNoSlot) + folds; }
  __device__ int steps() const { return chunks + start_steps() + (target != kNoSlot); }

  /// Calls on_chunk(chunk), on_start(number) or on_end() for each step, in order.
  template <class OnChunk, class OnStart, class OnEnd>
  __device__ __forceinline__ void walk(OnChunk on_chunk, OnStart on_start, OnEnd on_end) const {
    int chunk = 0;
#pragma unroll 1
    for (int end = lead(), starts = start_steps();; end = chunks, starts = 0) {
#pragma unroll 1
      for (; chunk < end; ++chunk) on_chunk(chunk);
#pragma unroll 1
      for (int i = 0; i < starts; ++i) on_start(i);
      if (chunk == chunks) break;
    }
    if (target != kNoSlot) on_end();
  }

  __device__ bool solves() const { return place == kNoPlace; }
  /// Tiles of 64 value rows: how many, and the first.
  __device__ int tiles() const { return is_half() ? 1 : 2; }
  __device__ int first_tile() const { return kind == JobKind::kHighHalf ? 1 : 0; }
  __device__ int skipped_tile() const { return is_half() ? 1 - first_tile() : -1; }

  __device__ sm90::TokenRun run(int chunk) const {
    const int first = begin + chunk * kChunk;
    return {first, min(end - first, kChunk), head};
  }
  __device__ sm90::TokenRun keys(int chunk) const {
    return {run(chunk).first, run(chunk).count, key_head};
  }
};

__device__ __forceinline__ Summary& summary_of(const Arguments& args, int lane, int head) {
  return args.board.summaries[lane * args.p.value_heads + head];
}

/// A chunk's operands. A step that moves a state or a transition uses it as plain tiles.
struct alignas(1024) Stage {
  Tile q[2], k[2];
  /// A whole job's output replaces its v. A half's goes beside it, so the next v need not wait.
  Tile v[2];
  Record record;
  chunked::ChunkGates gates;
  char room_for_a_state[2 * sizeof(Tile) - sizeof(Record) - sizeof(chunked::ChunkGates)];

  __device__ Tile* tiles() { return reinterpret_cast<Tile*>(this); }
};

static_assert(sizeof(Stage) == sizeof(float) * Summary::kElements);

struct Shared {
  static constexpr uint32_t kStages = 3;
  static constexpr uint32_t kTasks = 4;

  Stage stages[kStages];
  chunked::SolverScratch<1> solvers[2];
  Task tasks[kTasks];
  JobLegs legs;  ///< the loader's, which has no registers for it
  // Deep enough for the gate warps, which see only every other step.
  sm90::Signal<8> loaded, values_loaded, done, stored;  ///< of steps; `loaded` is all but v
  sm90::Signal<kTasks> task_posted, task_finished;

  __device__ void init(int lane) {
    loaded.init(lane, 1 + kWarpSize);  // the loader's copies and a gate warp
    values_loaded.init(lane, 1);
    done.init(lane, kChainWarps * kWarpSize);
    stored.init(lane, kWarpSize);
    task_posted.init(lane, kWarpSize);
    task_finished.init(lane, (kChainWarps + 1 + kGateWarps) * kWarpSize);
  }

  /// Waits until all but v may be written for a step of the task that began at `first`. A chunk
  /// leaves only v's place to the storer, but the task before may have left a whole stage.
  __device__ void await_room(uint32_t step, uint32_t first) {
    (step - first < kStages ? stored : done).wait(step - kStages);
  }

  __device__ Stage& stage(uint32_t step) { return stages[step % kStages]; }
};

/// Calls body(task, its first step) for each task that the loader posts, up to one of padding.
template <class Body>
__device__ __forceinline__ void for_each_task(Shared& shared, Body body) {
  for (uint32_t number = 0, step = 0;; ++number) {
    shared.task_posted.wait(number);
    const Task& task = shared.tasks[number % Shared::kTasks];
    if (task.kind == JobKind::kPadding) return;
    body(task, step);
    step += task.steps();
    shared.task_finished.arrive(number);
  }
}

}  // namespace dropforge::gdn::cuda::chain
