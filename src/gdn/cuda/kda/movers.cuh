// The per-key chain kernel's two warps that talk to global memory. The loader draws jobs and turns
// them into steps, and the storer sends the outputs back.
#pragma once

#include "gdn/cuda/addressing.cuh"
#include "gdn/cuda/kda/pipeline.cuh"
#include "gdn/cuda/kda/segments.h"

namespace dropforge::gdn::cuda::kda {

class Loader {
 public:
  __device__ Loader(const Arguments& args, Shared& shared, int lane)
      : args_(args), shared_(shared), lane_(lane) {}

  __device__ void run() {
    const Board& board = args_.call.board;
    const uint32_t heads = args_.call.pass.heads;
    const uint32_t tickets = board.counts->jobs * heads;
    for (uint32_t ticket = blockIdx.x; ticket < tickets;) {
      const Job job = board.jobs[ticket / heads];
      const int head = args_.call.pass.first_head + ticket % heads;
      if (job.kind == JobKind::kPadding) {
        zero_output(job.span, head);
      } else {
        feed(job, head);
      }
      ticket = gridDim.x + __shfl_sync(kAllLanes, lane_ == 0 ? atomicAdd(board.tickets, 1) : 0, 0);
    }
    const Step stop{Step::Kind::kStop};
    post_back(stop, [](Back&, uint64_t*) { return 0; });
    post_front(stop, [](uint64_t*) { return 0; });
  }

 private:
  __device__ void zero_output(const Sequence& span, int head) const {
    constexpr int kLanesPerRow = kTunedHeadSize * 2 / sizeof(uint4);
#pragma unroll 1
    for (int t = lane_ / kLanesPerRow; t < span.end - span.begin; t += kWarpSize / kLanesPerRow) {
      auto* row =
          reinterpret_cast<uint4*>(row_of<uint16_t>(args_.call.p.out, span.begin + t, head));
      row[lane_ % kLanesPerRow] = {};
    }
  }

  __device__ void feed(const Job& job, int head) {
    const int8_t skipped = job.kind == JobKind::kWhole ? -1 : job.kind == JobKind::kLowHalf;
    const auto save = [&](Step::Kind kind, int64_t slot) {
      post_front({kind, skipped, int(slot), {0, 0, head}}, [](uint64_t*) { return 0; });
    };
    load_state({Step::Kind::kStart, skipped, int(job.span.slots.source), {0, 0, head}});
    int number = job.first_chunk;
    for_each_segment(args_.call.p, job.sequence, job.span, [&](Segment segment, int64_t slot) {
#pragma unroll 1
      for (int i = 0; i < segment.chunks(); ++i) {
        const auto [first, count] = segment.chunk(i);
        load_chunk({Step::Kind::kChunk, skipped, 0, {first, count, head}}, number++);
      }
      if (slot != kNoSlot) save(Step::Kind::kCheckpoint, slot);
    });
    if (job.span.slots.target != kNoSlot) save(Step::Kind::kFinish, job.span.slots.target);
  }

  /// Waits for room, and has one lane call load(barrier), which returns the bytes that it asked
  /// for.
  template <class Load>
  __device__ void post_front(const Step& step, Load load) {
    const bool takes_both = step.kind != Step::Kind::kChunk;
    shared_.front_free.wait(front_ - (takes_both || took_both_ ? 1 : Shared::kFronts));
    if (sm90::elect_one()) {
      shared_.steps[front_ % Shared::kFronts] = step;
      shared_.front_loaded.arrive_expecting(front_, load(shared_.front_loaded.barrier(front_)));
    }
    __syncwarp();
    took_both_ = takes_both;
    ++front_;
  }

  template <class Load>
  __device__ void post_back(const Step& step, Load load) {
    shared_.back_free.wait(back_ - Shared::kBacks);
    if (sm90::elect_one()) {
      Back& back = shared_.backs[back_ % Shared::kBacks];
      back.step = step;
      shared_.back_loaded.arrive_expecting(back_, load(back, shared_.back_loaded.barrier(back_)));
    }
    __syncwarp();
    ++back_;
  }

  __device__ void load_state(const Step& step) {
    post_front(step, [&](uint64_t* barrier) {
      uint32_t bytes = 0;
      if (step.slot == kNoSlot) return bytes;
      chain::for_each_state_tile(args_.call.p.source, args_.source, step.slot, step.run.head,
                                 step.skipped, shared_.state_tiles(),
                                 [&](Tile& tile, sm90::TileAt at) {
                                   sm90::load_tile(tile, at, barrier, Reuse::kNever);
                                   bytes += sizeof(Tile);
                                 });
      return bytes;
    });
  }

  __device__ void load_chunk(const Step& step, int number) {
    const Pass& pass = args_.call.pass;
    const sm90::TokenRun rows{step.run.first, step.run.count, step.run.head - pass.first_head};
    const sm90::TokenRun corners{first_corner_row(rows.first), max(0, rows.count - kCorner),
                                 rows.head};
    // The other half wants the same rows.
    const Reuse reuse = step.skipped < 0 ? Reuse::kNever : Reuse::kLikely;
    const auto load_rows = [&](Tile(&tiles)[2], int column, uint64_t* barrier) {
      for (int i = 0; i < 2; ++i)
        sm90::load_tile(tiles[i], {args_.rows, rows, column + i * Tile::kSide}, barrier, reuse);
    };

    post_back(step, [&](Back& back, uint64_t* barrier) {
      const int64_t place = int64_t{number} * pass.heads + rows.head;
      sm90::load_bytes(back.decay, args_.call.board.decays + place * kTunedHeadSize,
                       sizeof(back.decay), barrier, reuse);
      for (int i = 0; i < 2; ++i) {
        if (i != step.skipped)
          sm90::load_tile(back.v[i], {args_.v, step.run, i * Tile::kSide}, barrier, Reuse::kNever);
      }
      sm90::load_tile(back.triangles, {args_.rows, rows, column::kTriangles}, barrier, reuse);
      sm90::load_tile(back.corners, {args_.corners, corners, 0}, barrier, reuse);
      load_rows(back.write, column::kWrite, barrier);
      return sizeof(back.decay) + (step.skipped < 0 ? 6 : 5) * sizeof(Tile);
    });
    post_front(step, [&](uint64_t* barrier) {
      Front& front = shared_.fronts[front_ % Shared::kFronts];
      load_rows(front.recall, column::kRecall, barrier);
      load_rows(front.read, column::kRead, barrier);
      return sizeof(Front);
    });
  }

  const Arguments& args_;
  Shared& shared_;
  int lane_;
  uint32_t front_ = 0;
  uint32_t back_ = 0;
  bool took_both_ = false;
};

__device__ __forceinline__ void run_storer(const Arguments& args, Shared& shared) {
  for (uint32_t number = 0;; ++number) {
    const Back& back = shared.backs[number % Shared::kBacks];
    shared.back_done.wait(number);
    const Step step = back.step;
    if (step.kind == Step::Kind::kStop) return;
    sm90::publish_tiles();  // On behalf of the writers, who have no time for it.
    if (sm90::elect_one()) {
      for (int i = 0; i < 2; ++i) {
        if (i != step.skipped)
          sm90::store_tile({args.out, step.run, i * Tile::kSide}, back.v[i], Reuse::kNever);
      }
      sm90::await_stores();
    }
    shared.back_free.arrive(number);
  }
}

}  // namespace dropforge::gdn::cuda::kda
