// The chain kernel's warps that talk to global memory. The loader picks the block's tasks and
// fetches their tiles, two warps bring the gates, and the storer sends the results back.
#pragma once

#include "core/launch.cuh"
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
      feed_legs(job, head);
    }
    post(Job{kNoJob}, 0);
    if (plan.relayed) only_await_previous_kernel();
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

  /// In a relay: waits for a chunk's record, and says how many in a row from it are there.
  __device__ int await_records(const Task& task, int chunk) const {
    const Params& p = args_.p;
    const uint32_t heads = args_.plan.heads_per_solve;
    const int own = task.place - first_place(offset_at(p, 0)) + chunk + lane_;
    const uint32_t item = uint32_t(own * p.value_heads + task.head) / heads;
    const int turn = item / uint32_t(args_.plan.solvers());
    const Arrivals turns(args_.board.turns[item - turn * args_.plan.solvers()]);
    uint32_t missing;
    sm90::spin_until([&] {
      missing = __ballot_sync(kAllLanes, turns.load(::cuda::memory_order_acquire) <= turn);
      return missing % 2 == 0;
    });
    __syncwarp();
    sm90::order_global_for_tma();
    return missing == 0 ? kWarpSize : __ffs(missing) - 1;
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
    const bool cuts = has_checkpoints(args_.p);
    if (cuts && lane_ == 0) legs = JobLegs(args_.p, job);
    const Task* whole = cuts ? nullptr : &post(job, head);
    do {
      feed(cuts ? post(lane_ == 0 ? legs.next(args_.p) : Job{}, head) : *whole);
    } while (__any_sync(kAllLanes, cuts && lane_ == 0 && legs.remain()));
  }

  /// Beside the products an instruction takes about ten cycles, and a read of shared memory far
  /// more. So each mover works from its own copy of the task, and does little for each chunk.
  __device__ void feed(const Task task) {
    const uint32_t first = step_;
    int ready = args_.plan.relayed && !task.solves() ? 0 : task.chunks;
    const auto fill = [&](auto load) {
      shared_.stored.wait(step_ - Shared::kStages);
      if (sm90::elect_one()) {
        shared_.loaded.arrive_expecting(step_, load());
        shared_.values_loaded.arrive_expecting(step_, 0);
      }
      ++step_;
    };
    task.walk(
        [&](int chunk) {
          if (chunk == ready) ready += await_records(task, chunk);
          load_chunk(task, first, chunk);
          ++step_;
        },
        [&](int i) {
          fill([&] { return task.folds > 0 ? load_transition(task, i) : load_state(task); });
        },
        [&] { fill([] { return 0; }); });  // only room, for the final state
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

  __device__ void load_chunk(const Task& task, uint32_t first_step, int chunk) const {
    Stage& stage = shared_.stage(step_);
    const sm90::TokenRun run = task.run(chunk);
    const sm90::TokenRun keys = task.keys(chunk);
    const sm90::TokenRun values{run.first, task.kind == JobKind::kTransition ? 0 : run.count,
                                run.head};
    const bool solves = task.solves(), output = task.has_output(), half = task.is_half();
    const Record* record =
        args_.board.records + ((task.place + chunk) * args_.p.value_heads + run.head);
    // What streams through the L2 unmarked also pushes out the kernel's code, and that costs 4 us.
    const Reuse reuse = args_.plan.fits_cache || solves ? Reuse::kNever : Reuse::kLikely;

    shared_.await_room(step_, first_step);
    if (sm90::elect_one()) {
      uint64_t* barrier = shared_.loaded.barrier(step_);
      shared_.loaded.arrive_expecting(
          step_, (solves ? 0 : sizeof(Record)) + (output ? 4 : 2) * sizeof(Tile));
      if (!solves) sm90::load_bytes(&stage.record, record, sizeof(Record), barrier, reuse);
      for (int j = 0; j < 2; ++j) {
        sm90::load_tile(stage.k[j], {solves ? args_.k : args_.solved_k, keys, j * Tile::kSide},
                        barrier, reuse);
      }
      for (int j = 0; j < 2 && output; ++j)
        sm90::load_tile(stage.q[j], {args_.q, keys, j * Tile::kSide}, barrier, reuse);
    }
    if (!half) shared_.stored.wait(step_ - Shared::kStages);
    if (sm90::elect_one()) {
      uint64_t* barrier = shared_.values_loaded.barrier(step_);
      shared_.values_loaded.arrive_expecting(step_, task.tiles() * sizeof(Tile));
      sm90::load_tile(stage.v[0], {args_.v, values, task.first_tile() * Tile::kSide}, barrier,
                      Reuse::kNever);
      if (!half)
        sm90::load_tile(stage.v[1], {args_.v, values, Tile::kSide}, barrier, Reuse::kNever);
    }
  }

  const Arguments& args_;
  Shared& shared_;
  int lane_;
  uint32_t posted_ = 0;
  uint32_t step_ = 0;
};

/// The gate warps take turns at the steps, and bring the gates of those that are to be solved.
__device__ __forceinline__ void run_gates(const Arguments& args, Shared& shared, uint32_t turn,
                                          int lane) {
  const Params& p = args.p;
  for_each_task(shared, [&](const Task task, const uint32_t first_step) {
    uint32_t step = first_step;
    const auto take = [&](int chunk) {
      const uint32_t own = step++;
      if (own % kGateWarps != turn) return;
      const bool needed = task.solves() && chunk >= 0;
      float4 piece{};
      if (needed) {
        const sm90::TokenRun run = task.run(chunk);
        piece = sum_gates(p, chunked::load_chunk_gates(p, run, lane), run.count, lane);
      }
      shared.await_room(own, first_step);
      if (needed) store_gates(piece, lane, shared.stage(own).gates);
      shared.loaded.arrive(own);
    };
    task.walk(
        take, [&](int) { take(-1); }, [&] { take(-1); });
  });
}

__device__ __forceinline__ void run_storer(const Arguments& args, Shared& shared) {
  for_each_task(shared, [&](const Task task, uint32_t step) {
    const auto empty = [&](bool has_any, auto store) {
      shared.done.wait(step);
      if (has_any) {
        sm90::publish_tiles();  // On behalf of the writers, who have no time for it.
        if (sm90::elect_one()) store(shared.stage(step)), sm90::await_stores();
      }
      shared.stored.arrive(step++);
    };
    task.walk(
        [&](int chunk) {
          const sm90::TokenRun run = task.run(chunk);
          empty(task.has_output(), [&](Stage& stage) {
            const int column = task.kind == JobKind::kLowHalf ? 0 : Tile::kSide;
            if (!task.is_half()) sm90::store_tile({args.out, run, 0}, stage.v[0], Reuse::kNever);
            sm90::store_tile({args.out, run, column}, stage.v[1], Reuse::kNever);
          });
        },
        [&](int) { empty(false, [](Stage&) {}); },
        [&] {
          empty(true, [&](Stage& stage) {
            for_each_state_tile(
                args.pool_of(task), args.map_of(task), task.target, task.head, task.skipped_tile(),
                stage.tiles(),
                [](Tile& tile, sm90::TileAt at) { sm90::store_tile(at, tile, Reuse::kNever); });
          });
        });
  });
}

}  // namespace dropforge::gdn::cuda::chain
