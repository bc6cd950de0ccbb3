// The chain kernel's warps that talk to global memory. The loader picks the block's tasks and
// fetches their tiles, two warps bring the gates, and the storer sends the results back.
#pragma once

#include "gdn/cuda/addressing.cuh"
#include "gdn/cuda/chunked/pipeline.cuh"
#include "gdn/cuda/chunked/state_tiles.cuh"

namespace dropforge::gdn::cuda::chain {

class Loader {
 public:
  __device__ Loader(const Arguments& args, Shared& shared, int lane)
      : args_(args), shared_(shared), lane_(lane) {}

  __device__ void run() {
    const Params& p = args_.p;
    const ChunkedPlan& plan = args_.plan;
    SpanCursor cursor;
    bool scheduled = plan.scheduled;
    for (int turn = blockIdx.x;; turn += gridDim.x) {
      Board::Queue queue{};
      if (scheduled) queue = draw_ticket();
      scheduled = scheduled && queue.tickets != Board::kInTurn;
      if (!scheduled) queue = {turn, span_count(p) * plan.parts * p.value_heads};
      if (queue.next_ticket >= queue.tickets) break;
      const int number = uint32_t(queue.next_ticket) / uint32_t(p.value_heads);
      const int head = queue.next_ticket - number * p.value_heads;
      const Job job = scheduled ? args_.board.jobs[number] : direct_job(cursor, number);
      if (job.kind == JobKind::kPadding) {
        zero_output(job, head);
        continue;
      }
      await_summaries(job, head);
      if (has_checkpoints(p)) {
        feed_legs(job, head);
      } else {
        feed(post(job, head));
      }
    }
    post(Job{kNoJob}, 0);
  }

 private:
  static constexpr Job kNoJob{.kind = JobKind::kPadding};

  /// A job waits only for earlier tickets, and only running blocks hold tickets. So the kernel
  /// finishes however few of its blocks the card lets in at once.
  __device__ Board::Queue draw_ticket() const {
    const int tickets = args_.board.queue->tickets;
    const int ticket = lane_ == 0 ? atomicAdd(&args_.board.queue->next_ticket, 1) : 0;
    return {__shfl_sync(kAllLanes, ticket, 0), tickets};
  }

  /// Without a schedule, the jobs are the spans' parts in order.
  __device__ Job direct_job(SpanCursor& cursor, int number) const {
    const bool halves = args_.plan.parts == 2;
    const bool second = halves && number % 2 == 1;
    const int n = halves ? number / 2 : number;
    const Sequence span = cursor.seek(args_.p, n, lane_);
    if (!has_work(args_.p, span) || (second && !span.slots.live)) return kNoJob;
    const JobKind kind = second ? JobKind::kHighHalf : halves ? JobKind::kLowHalf : JobKind::kWhole;
    return job_of(
        n, span,
        args_.plan.solve_blocks > 0 && args_.plan.long_rule.holds(span, tokens_in_use(args_.p)),
        kind);
  }

  __device__ void zero_output(const Job& job, int head) const {
    constexpr int kLanesPerRow = kTunedHeadSize * 2 / sizeof(uint4);
#pragma unroll 1
    for (int t = lane_ / kLanesPerRow; t < job.end - job.begin; t += kWarpSize / kLanesPerRow) {
      auto* row = reinterpret_cast<uint4*>(row_of<uint16_t>(args_.p.out, job.begin + t, head));
      row[lane_ % kLanesPerRow] = {};
    }
  }

  __device__ void await_summaries(const Job& job, int head) const {
    if (job.first_lane == kNoLane) return;
#pragma unroll 1
    for (int i = lane_; i <= job.folds; i += kWarpSize) {
      const Arrivals arrivals(summary_of(args_, job.first_lane + i, head).arrivals);
      sm90::spin_until(
          [&] { return arrivals.load(::cuda::memory_order_acquire) == 2 * kChainWarps; });
    }
    __syncwarp();
    sm90::order_global_for_tma();
  }

  /// Only the first lane's job counts.
  __device__ const Task& post(const Job& job, int head) {
    shared_.task_finished.wait(posted_ - Shared::kTasks);
    Task& posted = shared_.tasks[posted_ % Shared::kTasks];
    const int key_head = uint32_t(head) / uint32_t(args_.plan.group);
    if (lane_ == 0) posted = {job, head, key_head, ceil_div(job.end - job.begin, kChunk)};
    __syncwarp();
    shared_.task_posted.arrive(posted_++);
    return posted;
  }

  __device__ void feed_legs(const Job& job, int head) {
    JobLegs& legs = shared_.legs;
    if (lane_ == 0) legs = JobLegs(args_.p, job);
    do {
      feed(post(lane_ == 0 ? legs.next(args_.p) : Job{}, head));
    } while (__any_sync(kAllLanes, lane_ == 0 && legs.remain()));
  }

  __device__ void feed(const Task& task) {
    const int steps = task.steps();
    for (int i = 0; i < steps; ++i, ++step_) {
      const int chunk = task.chunk_at(i);
      if (chunk >= 0) {
        load_chunk(task, i, chunk);
        continue;
      }
      shared_.stored.wait(step_ - Shared::kStages);
      if (!sm90::elect_one()) continue;
      const int start = i - task.lead();
      const uint32_t bytes = start >= task.start_steps() ? 0  // only room, for the final state
                             : task.folds > 0            ? load_transition(task, start)
                                                         : load_state(task);
      shared_.loaded.arrive_expecting(step_, bytes);
      shared_.values_loaded.arrive_expecting(step_, 0);
    }
  }

  __device__ uint32_t load_state(const Task& task) const {
    for_each_state_tile(args_.p.source, args_.source, task.source, task.head, task.skipped_tile(),
                        shared_.stage(step_).tiles(), [&](Tile& tile, sm90::TileAt at) {
                          sm90::load_tile(tile, at, shared_.loaded.barrier(step_), Reuse::kNever);
                        });
    return task.tiles() * Summary::kElements / 2 *
           (args_.p.source.dtype == DType::kFloat32 ? 4 : 2);
  }

  __device__ uint32_t load_transition(const Task& task, int fold) const {
    const auto& transition = summary_of(args_, task.first_lane + 1 + fold, task.head).transition;
    sm90::load_bytes(&shared_.stage(step_), transition, sizeof(transition),
                     shared_.loaded.barrier(step_));
    return sizeof(transition);
  }

  __device__ void load_chunk(const Task& task, int i, int chunk) const {
    Stage& stage = shared_.stage(step_);
    const sm90::TokenRun run = task.run(chunk);
    const sm90::TokenRun keys = task.keys(chunk);
    const sm90::TokenRun values{run.first, task.kind == JobKind::kTransition ? 0 : run.count,
                                run.head};
    const bool solves = task.solves(), output = task.has_output();
    const int tiles = task.tiles(), first_column = task.first_tile() * Tile::kSide;
    const Record* record =
        args_.board.records + int64_t{task.place + chunk} * args_.p.value_heads + run.head;
    const Reuse reuse = args_.plan.fits_cache ? Reuse::kNever : Reuse::kLikely;

    shared_.await_room(step_, i);
    if (sm90::elect_one()) {
      uint64_t* barrier = shared_.loaded.barrier(step_);
      shared_.loaded.arrive_expecting(
          step_, (solves ? 0 : sizeof(Record)) + (output ? 4 : 2) * sizeof(Tile));
      if (!solves) sm90::load_bytes(&stage.record, record, sizeof(Record), barrier, reuse);
      for (int j = 0; j < 2; ++j) {
        sm90::load_tile(stage.k[j], {solves ? args_.k : args_.solved_k, keys, j * Tile::kSide},
                        barrier, reuse);
        if (output) sm90::load_tile(stage.q[j], {args_.q, keys, j * Tile::kSide}, barrier, reuse);
      }
    }
    shared_.stored.wait(step_ - Shared::kStages);
    if (sm90::elect_one()) {
      uint64_t* barrier = shared_.values_loaded.barrier(step_);
      shared_.values_loaded.arrive_expecting(step_, tiles * sizeof(Tile));
      for (int j = 0; j < 2; ++j) {
        if (j < tiles)
          sm90::load_tile(stage.v[j], {args_.v, values, first_column + j * Tile::kSide}, barrier,
                          Reuse::kNever);
      }
    }
  }

  const Arguments& args_;
  Shared& shared_;
  int lane_;
  uint32_t posted_ = 0;
  uint32_t step_ = 0;
};

/// A task that solves its own chunks holds two stages at once, so its loads start late. A gate warp
/// is two steps ahead of them.
__device__ __forceinline__ void hint_keys(const Arguments& args, sm90::TokenRun keys) {
  if (args.plan.fits_cache || !sm90::elect_one()) return;
  for (int column = 0; column < kTunedHeadSize; column += Tile::kSide) {
    sm90::hint_tile({args.k, keys, column});
    sm90::hint_tile({args.q, keys, column});
  }
}

/// The gate warps take turns at the steps, and bring the gates of those that are to be solved.
__device__ __forceinline__ void run_gates(const Arguments& args, Shared& shared, uint32_t turn,
                                          int lane) {
  const Params& p = args.p;
  for_each_task(shared, [&](const Task& task, uint32_t first_step) {
    for (int i = (turn - first_step) % kGateWarps; i < task.steps(); i += kGateWarps) {
      const uint32_t step = first_step + i;
      const bool needed = task.solves() && task.chunk_at(i) >= 0;
      float4 piece{};
      if (needed) {
        const sm90::TokenRun run = task.run(task.chunk_at(i));
        piece = sum_gates(p, chunked::load_chunk_gates(p, run, lane), run.count, lane);
        if (step >= Shared::kStages) hint_keys(args, task.keys(task.chunk_at(i)));
      }
      shared.await_room(step, i);
      if (needed) store_gates(piece, lane, shared.stage(step).gates);
      shared.loaded.arrive(step);
    }
  });
}

__device__ __forceinline__ void run_storer(const Arguments& args, Shared& shared) {
  for_each_task(shared, [&](const Task& task, uint32_t step) {
    const int steps = task.steps();
    const int tiles = task.tiles(), first_column = task.first_tile() * Tile::kSide;
    for (int i = 0; i < steps; ++i, ++step) {
      Stage& stage = shared.stage(step);
      const bool output = task.chunk_at(i) >= 0 && task.has_output();
      const bool state = i == steps - 1 && task.target != kNoSlot;
      const sm90::TokenRun run = task.run(max(0, task.chunk_at(i)));
      shared.done.wait(step);
      sm90::publish_tiles();  // On behalf of the writers, who have no time for it.
      if ((output || state) && sm90::elect_one()) {
        if (state) {
          for_each_state_tile(args.pool_of(task), args.map_of(task), task.target, task.head,
                              task.skipped_tile(), stage.tiles(), [](Tile& tile, sm90::TileAt at) {
                                sm90::store_tile(at, tile, Reuse::kNever);
                              });
        } else {
          for (int j = 0; j < 2; ++j) {
            if (j < tiles)
              sm90::store_tile({args.out, run, first_column + j * Tile::kSide}, stage.v[j],
                               Reuse::kNever);
          }
        }
        sm90::await_stores();
      }
      shared.stored.arrive(step);
    }
  });
}

}  // namespace dropforge::gdn::cuda::chain
