// Applies schedule.h to the lengths on the device: one block of the solve kernel writes
// the jobs that the chain kernel will draw.
//
// Jobs start in this order: the lanes' first phase, the unsplit sequences from the longest down,
// the lanes' second phase. Sequences of like length may swap places from run to run, as may the
// numbers of their lanes; no result depends on either.
#pragma once

#include <cub/block/block_scan.cuh>

#include "gdn/plan.h"

namespace dropforge::gdn::cuda::chunked {

constexpr int kRanks = 128;  ///< also the block's threads

/// Sorts by length: rank 0 is the longest, and each doubling of the chunks spans 4 ranks.
__device__ __forceinline__ int rank_of(int chunks) {
  constexpr int kMantissaBits = 23;
  const uint32_t above_one = __float_as_uint(chunks + 1.0F) - __float_as_uint(1.0F);
  return kRanks - 1 - (above_one >> (kMantissaBits - 2));
}

struct ScheduleScratch {
  using Scan = cub::BlockScan<int, kRanks, cub::BLOCK_SCAN_WARP_SCANS>;

  Scan::TempStorage scans[2];
  int jobs_by_rank[kRanks];
  int total_chunks;
  int total_sequences;
  int total_lanes;
  struct Lane {
    Sequence span;
    int n, first, count;
  } lanes[kRanks];
};

__device__ __forceinline__ void write_schedule(const Params& p, const ChunkedPlan& plan,
                                               const Board& board, ScheduleScratch& scratch) {
  using Scan = ScheduleScratch::Scan;
  int* const jobs_by_rank = scratch.jobs_by_rank;
  const int spans = span_count(p);
  const int per_thread = ceil_div(spans, kRanks);
  const int first = min(spans, int(threadIdx.x) * per_thread);
  const int last = min(spans, first + per_thread);

  const Bounds bounds = first < last ? bounds_of(p, first) : Bounds{};
  const int tokens = tokens_in_use(p);
  int highest = 0, longest = 0;
#pragma unroll 1
  for (int n = first; n < min(last, p.sequences); ++n) {
    highest = max(highest, offset_at(p, n + 1));
    longest = max(longest, offset_at(p, n + 1) - max(0, offset_at(p, n)));
  }
  jobs_by_rank[threadIdx.x] = 0;
  if (threadIdx.x == 0) scratch.total_chunks = scratch.total_sequences = scratch.total_lanes = 0;
  if (__syncthreads_and(
          needs_no_schedule(p, plan.long_rule, ceil_div(longest, kChunk), plan.chain_blocks))) {
    if (threadIdx.x == 0) *board.queue = {0, Board::kInTurn};
    return;
  }

  int begin = 0;
  Scan(scratch.scans[0]).ExclusiveScan(highest, begin, max(0, offset_at(p, 0)), [](int x, int y) {
    return max(x, y);
  });
  // Most batches have a span per thread at most, and that one stays in registers.
  const Sequence own = resolve(bounds, begin);
  const auto for_each_span = [&](auto visit) {
    Sequence span = own;
#pragma unroll 1
    for (int n = first; n < last; ++n) {
      if (n > first) span = sequence_at(p, n, span.end);
      // Padding comes in pieces, so that many SMs share a large gap.
      for (Sequence piece = span; has_work(p, piece);
           piece.begin = piece.end, piece.end = span.end) {
        if (!span.slots.live)
          piece.end = piece.begin + min(piece.end - piece.begin, kPaddingPerJob);
        visit(n, piece);
        if (piece.end == span.end) break;
      }
    }
  };
  const auto lanes_of = [&](const Sequence& span) {
    if (!plan.long_rule.holds(span, tokens)) return 0;
    const int64_t total = whole_cost(scratch.total_chunks, scratch.total_sequences);
    return lanes_for(p, chunks_of(span), total, plan.chain_blocks);
  };

  for_each_span([&](int, const Sequence& span) {
    if (!span.slots.live) return;
    atomicAdd(&scratch.total_chunks, chunks_of(span));
    atomicAdd(&scratch.total_sequences, 1);
  });
  __syncthreads();

  for_each_span([&](int n, const Sequence& span) {
    const int lanes = lanes_of(span);
    if (lanes > 1) {
      const int first_lane = atomicAdd(&scratch.total_lanes, lanes);
#pragma unroll 1
      for (int i = 0; i < lanes; ++i) scratch.lanes[first_lane + i] = {span, n, first_lane, lanes};
    } else {
      atomicAdd(&jobs_by_rank[rank_of(chunks_of(span))], lanes + 1);
    }
  });
  __syncthreads();

  int unsplit = 0;
  Scan(scratch.scans[1])
      .ExclusiveSum(jobs_by_rank[threadIdx.x], jobs_by_rank[threadIdx.x], unsplit);
  const int per_phase = 2 * scratch.total_lanes;
  if (threadIdx.x == 0) *board.queue = {0, (2 * per_phase + unsplit) * p.value_heads};
  for (int i = threadIdx.x; i < scratch.total_lanes * p.value_heads; i += kRanks) {
    board.summaries[i].arrivals = 0;
  }
  for (int i = threadIdx.x; i < 2 * per_phase; i += kRanks) {
    const int phase = i >= per_phase, lane = (i - phase * per_phase) / 2;
    const auto& [span, n, first_lane, lanes] = scratch.lanes[lane];
    board.jobs[i + phase * unsplit] =
        lane_job(n, span, first_lane, lanes, lane - first_lane, phase, i % 2);
  }
  __syncthreads();

  for_each_span([&](int n, const Sequence& span) {
    const int lanes = lanes_of(span);
    if (lanes > 1) return;
    Job* jobs =
        board.jobs + per_phase + atomicAdd(&jobs_by_rank[rank_of(chunks_of(span))], lanes + 1);
    jobs[0] = job_of(n, span, plan.long_rule.holds(span, tokens),
                     lanes == 0 ? JobKind::kWhole : JobKind::kLowHalf);
    if (lanes == 1) jobs[1] = job_of(n, span, true, JobKind::kHighHalf);
  });
}

}  // namespace dropforge::gdn::cuda::chunked
