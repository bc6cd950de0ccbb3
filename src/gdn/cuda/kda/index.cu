// Reads the offsets and indices once, so that the other kernels find their work in two tables.
//
// Jobs of like length may swap places from run to run; no result depends on their order.

#include <cub/block/block_scan.cuh>

#include "core/launch.cuh"
#include "gdn/cuda/addressing.cuh"
#include "gdn/cuda/chunked/scheduler.cuh"
#include "gdn/cuda/kda/kernels.h"
#include "gdn/cuda/kda/segments.h"

namespace dropforge::gdn::cuda::kda {
namespace {

using chunked::kRanks;
using chunked::rank_of;

__global__ void __launch_bounds__(kRanks) index_kernel(const __grid_constant__ Call call) {
  using Scan = cub::BlockScan<int, kRanks, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage scans[3];
  __shared__ int jobs_by_rank[kRanks];
  const Params& p = call.p;
  const Board& board = call.board;
  const int spans = span_count(p);
  const int per_thread = ceil_div(spans, kRanks);
  const int first = min(spans, int(threadIdx.x) * per_thread);
  const int last = min(spans, first + per_thread);
  jobs_by_rank[threadIdx.x] = 0;
  hint_sequences(p, first);
  await_previous_kernel();

  const Bounds bounds = first < last ? bounds_of(p, first) : Bounds{};
  int highest = 0, begin = 0;
#pragma unroll 1
  for (int n = first; n < min(last, p.sequences); ++n) highest = max(highest, offset_at(p, n + 1));
  Scan(scans[0]).ExclusiveScan(highest, begin, max(0, offset_at(p, 0)),
                               [](int x, int y) { return max(x, y); });
  const auto for_each_span = [&](auto visit) {
    Sequence span = resolve(bounds, begin);
#pragma unroll 1
    for (int n = first; n < last; ++n) {
      if (n > first) span = sequence_at(p, n, span.end);
      if (has_work(p, span)) visit(n, span);
    }
  };

  Counts counts{};
  int next_chunk = 0;
  for_each_span([&](int n, const Sequence& span) {
    if (span.slots.live)
      for_each_segment(p, n, span,
                       [&](Segment segment, int64_t) { next_chunk += segment.chunks(); });
  });
  Scan(scans[1]).ExclusiveSum(next_chunk, next_chunk, counts.chunks);

  // chunks_of leaves the checkpoints' cuts out, so at most half of the SMs' count run in halves.
  const auto parts_of = [&](const Sequence& span) {
    return span.slots.live && runs_in_halves(chunks_of(span), counts.chunks, call.plan) ? 2 : 1;
  };
  for_each_span([&](int, const Sequence& span) {
    atomicAdd(&jobs_by_rank[rank_of(chunks_of(span))], parts_of(span));
  });
  __syncthreads();
  Scan(scans[2]).ExclusiveSum(jobs_by_rank[threadIdx.x], jobs_by_rank[threadIdx.x], counts.jobs);
  __syncthreads();

  if (threadIdx.x == 0) *board.counts = counts;
  for_each_span([&](int n, const Sequence& span) {
    const int parts = parts_of(span);
    Job* jobs = board.jobs + atomicAdd(&jobs_by_rank[rank_of(chunks_of(span))], parts);
    const JobKind kind = parts == 2 ? JobKind::kLowHalf : JobKind::kWhole;
    jobs[0] = {span, n, next_chunk, span.slots.live ? kind : JobKind::kPadding};
    if (parts == 2) jobs[1] = {span, n, next_chunk, JobKind::kHighHalf};
    if (!span.slots.live) return;
    for_each_segment(p, n, span, [&](Segment segment, int64_t) {
      Chunk* chunks = board.chunks + next_chunk;
      next_chunk += segment.chunks();
#pragma unroll 8
      for (int i = 0; i < segment.chunks(); ++i) chunks[i] = segment.chunk(i);
    });
  });
}

}  // namespace

void launch_index(const Call& call, const DeviceFacts& device, Stream stream) {
  launch("gdn: the per-key index kernel", index_kernel, {dim3(1), kRanks}, device, stream, call);
}

}  // namespace dropforge::gdn::cuda::kda
