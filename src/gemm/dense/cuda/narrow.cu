// The dense product for few results, which is bound by reading its longer operand. That goes on the
// left, 128 rows to a tile, and 16, 64 or 128 rows of the other on the right.
//
//   warpgroups 0, 1   64 rows on the left each: with a gate, the gate's and B's
//   from warp 8       one or four warps fill the ring, taking its steps in turn
//
// K is summed in parts. A cluster's blocks take one each, lay out their sums where their rings
// were, and each adds up a share of them in the order of the parts. A lone block takes the parts
// in turn, and makes the same additions.

#include "core/clusters.h"
#include "core/pairs.h"
#include "gemm/dense/cuda/results.cuh"
#include "gemm/dense/cuda/ring.cuh"
#include "sm90/cluster.cuh"

namespace dropforge::dense::cuda {
namespace {

/// Where blocks come and go in waves, one warp is slow to fill a new block's ring.
constexpr int loaders(int width) { return blocks_per_sm(width) > 1 ? 4 : 1; }
constexpr int threads(int width) { return kConsumers + loaders(width) * kWarpSize; }

constexpr int kConsumerBarrier = 1;
constexpr int kPadding = 4;  ///< of a sheet's rows, which spreads an accumulator over the banks

template <int kWidth>
struct Shared {
  static constexpr uint32_t kDepth = kWidth == 64 ? 8 : 6;

  union {
    Stage<kWidth> stages[kDepth];
    float sheet[kLeftRows * (kWidth + kPadding)];  ///< with rows and columns as `out` has them
  };
  Signals<kDepth> signals;
};

/// The floats from one row of the sheet to the next.
template <int kWidth>
__device__ __forceinline__ int pitch(const Plan& plan) {
  static_assert(kWidth <= kLeftRows, "or the swapped sheet would be the larger");
  return (plan.swapped ? kLeftRows : kWidth) + kPadding;
}

/// A block's parts of K, and their steps.
struct Share {
  int rank;
  int first_part;
  int last_part;

  __device__ explicit Share(const Schedule& s)
      : rank(blockIdx.x % s.cluster),
        first_part(rank),
        last_part(s.cluster == 1 ? s.parts : rank + 1) {}
};

template <int kWidth>
__device__ __forceinline__ void load(const Arguments& args, Shared<kWidth>& shared,
                                     const Feed<kWidth>& feed, int step, uint32_t turn) {
  Stage<kWidth>& stage = shared.stages[turn % Shared<kWidth>::kDepth];
  uint64_t* barrier = shared.signals.loaded.barrier(turn);
  // Steps go out together, so that memory is asked for 256 or 512 bytes of a row at a time.
  constexpr uint32_t kTogether = loaders(kWidth) > 1 ? 1 : Shared<kWidth>::kDepth >= 8 ? 4 : 2;
  shared.signals.released.wait_lap_before(turn);
  if (kTogether > 1 && step % kTogether == 0) {
    shared.signals.released.wait_lap_before(turn + kTogether - 1);
  }
  if (!sm90::elect_one()) return;
  // Rows that only one block reads need not stay in the L2.
  const auto reuse =
      args.plan.schedule.grid.right == 1 ? sm90::Reuse::kNever : sm90::Reuse::kLikely;
  shared.signals.loaded.arrive_expecting(turn, feed.bytes());
#pragma unroll
  for (int i = 0; i < kGroups; ++i) {
    sm90::load_tile(stage.left[i], feed.left.at(i, step), barrier, reuse);
  }
#pragma unroll
  for (int i = 0; i < Stage<kWidth>::kRightSlabs; ++i) {
    sm90::load_tile(stage.right[i], feed.right.at(i, step), barrier);
  }
}

/// Sums the block's parts of a tile into the sheet.
template <int kWidth, uint32_t kDepth>
__device__ __forceinline__ void sum_parts(const Arguments& args, Shared<kWidth>& shared,
                                          Consumer<kWidth, kDepth>& consumer, Share share) {
  const Schedule& s = args.plan.schedule;
  float totals[kWidth / 2] = {};
  float sums[kWidth / 2] = {};
#pragma unroll 1
  for (int part = share.first_part; part < share.last_part; ++part) {
    consumer.template sum<kWidth == 16>(sums, args, s.first_step(part + 1) - s.first_step(part));
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) totals[i] += sums[i];
  }
  sync_threads<kConsumers>(kConsumerBarrier);
  const int down = args.plan.swapped ? 1 : pitch<kWidth>(args.plan);
  const int across = args.plan.swapped ? pitch<kWidth>(args.plan) : 1;
  const int left = threadIdx.x / kWarpSize * 16 + threadIdx.x / 4 % 8;
  float* own = shared.sheet + left * down + threadIdx.x % 4 * 2 * across;
#pragma unroll
  for (int i = 0; i < kWidth / 2; ++i) {
    own[i / 2 % 2 * 8 * down + (i / 4 * 8 + i % 2) * across] = totals[i];
  }
}

/// Runs of four neighbours in the sheet, summed over the cluster and scaled.
template <int kRuns>
__device__ __forceinline__ void add_up(float (&y)[4 * kRuns], const float* sheet,
                                       const int (&starts)[kRuns], const Arguments& args) {
  constexpr int kAtOnce = kRuns == 1 ? kMaxParts : kMaxParts / 2;
  const int blocks = args.plan.schedule.cluster;
#pragma unroll
  for (float& sum : y) sum = 0;
#pragma unroll 1
  for (int first = 0; first < blocks; first += kAtOnce) {
    float4 parts[kAtOnce * kRuns] = {};
#pragma unroll
    for (int i = 0; i < kAtOnce * kRuns; ++i) {
      const int rank = first + i / kRuns, start = starts[i % kRuns];
      if (rank < blocks && start >= 0)
        parts[i] = sm90::load_from_block(sm90::address_in_block(sheet + start, rank));
    }
#pragma unroll
    for (int i = 0; i < kAtOnce * kRuns; ++i) {
      float* sum = y + i % kRuns * 4;
      sum[0] += parts[i].x, sum[1] += parts[i].y, sum[2] += parts[i].z, sum[3] += parts[i].w;
    }
  }
  scale(y, args.p.alpha);
}

__device__ __forceinline__ bool packs(const Arguments& args) {
  return args.plan.stores_pieces && args.p.bias.data == nullptr && args.p.beta == 0;
}

/// Neighbouring results of a call that packs them.
__device__ __forceinline__ void store_four(const Matrix& out, int row, int column, const float* y) {
  auto* to = static_cast<uint16_t*>(out.data) + row * out.row_stride + column;
  *reinterpret_cast<uint2*>(to) = {to_16_bits({y[0], y[1]}, out.dtype),
                                   to_16_bits({y[2], y[3]}, out.dtype)};
}

/// The cluster's consumers take a tile's results in runs of four, a few runs at a time. This
/// runs once, so it waits for each of its instructions to be fetched: a plain call has few.
template <int kWidth, bool kPlain>
__device__ __forceinline__ void store_share(const Arguments& args, const Shared<kWidth>& shared,
                                            Sides corner, int rank) {
  constexpr int kRuns = kPlain && kWidth > 16 ? 3 : 1;
  const Params& p = args.p;
  const Schedule& s = args.plan.schedule;
  const bool swapped = args.plan.swapped;
  const int first_row = swapped ? corner.right : corner.left;
  const int first_column = swapped ? corner.left : corner.right;
  const int columns = swapped ? s.span.left : kWidth;
  const int shift = __ffs(columns) - 1;
  const int end = min(swapped ? kWidth : kLeftRows, p.out.rows - first_row) * columns;
  const int step = 4 * s.cluster * kConsumers;
#pragma unroll 1
  for (int first = 4 * (rank * kConsumers + threadIdx.x); first < end; first += kRuns * step) {
    const auto row = [&](int run) { return (first + run * step) >> shift; };
    const int column = first & (columns - 1);
    if (first_column + column >= p.out.columns) return;
    int starts[kRuns];
#pragma unroll
    for (int i = 0; i < kRuns; ++i)
      starts[i] = first + i * step < end ? row(i) * pitch<kWidth>(args.plan) + column : -1;
    float y[4 * kRuns];
    add_up(y, shared.sheet + (!kPlain && p.gated ? kSlabRows : 0), starts, args);
    if (!kPlain && p.gated) {
      float gate[4 * kRuns];
      add_up(gate, shared.sheet, starts, args);
      apply_gate(gate, y, p);
    }
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      const int to_row = first_row + row(i), to_column = first_column + column;
      if (starts[i] < 0) continue;
      kPlain || packs(args) ? store_four(p.out, to_row, to_column, y + 4 * i)
                            : store_run<4>(p, to_row, to_column, y + 4 * i);
    }
  }
}

template <int kWidth>
__global__ void __launch_bounds__(threads(kWidth), blocks_per_sm(kWidth))
    narrow_kernel(const __grid_constant__ Arguments args) {
  Shared<kWidth>& shared = sm90::dynamic_shared<Shared<kWidth>>();
  const Schedule& s = args.plan.schedule;
  const Share share(s);
  const int warp = uniform_warp();
  const int first_job = blockIdx.x / s.cluster;
  const int first_step = s.first_step(share.first_part);
  if (warp == 0) shared.signals.init(threadIdx.x);
  __syncwarp();
  sm90::publish_tiles();
  __syncthreads();

  Consumer consumer(shared.stages, shared.signals, warp / 4);
  const bool plain = packs(args) && !args.p.gated;
  const int steps = s.first_step(share.last_part) - first_step;
  int own = warp - kFirstLoader;  // a loader's next step of the job
  uint32_t turn = own;
#pragma unroll 1
  for (int job = first_job; job < s.jobs(); job += s.clusters) {
    const Sides corner = s.corner(job);
    if (warp >= kFirstLoader) {
      const Feed<kWidth> feed(args, corner);
      if (job == first_job && warp == kFirstLoader) {
        hint(args, feed, first_step, 2 * blocks_per_sm(kWidth));
      }
      __syncwarp();
      if (!args.plan.capped) only_await_previous_kernel();
#pragma unroll 1
      for (; own < steps; own += loaders(kWidth), turn += loaders(kWidth)) {
        load(args, shared, feed, first_step + own, turn);
      }
      own -= steps;
      // Only now, so that the next kernel's hints use the memory while this one ends.
      if (!args.plan.capped) cudaTriggerProgrammaticLaunchCompletion();
    } else {
      if (!args.plan.capped) only_await_previous_kernel();
      sum_parts(args, shared, consumer, share);
    }
    __syncwarp();
    s.cluster == 1 ? __syncthreads() : sm90::sync_cluster();
    if (warp < kFirstLoader) {
      plain ? store_share<kWidth, true>(args, shared, corner, share.rank)
            : store_share<kWidth, false>(args, shared, corner, share.rank);
    }
    // Only once every block has read the sheet may TMA overwrite it, or its block exit.
    __syncwarp();
    if (job + s.clusters < s.jobs()) sm90::publish_tiles();
    s.cluster == 1 ? __syncthreads() : sm90::meet_cluster();
  }
}

template <int kWidth>
void launch_width(const Launch& launch) {
  constexpr int kSharedBytes = sizeof(Shared<kWidth>);
  static_assert(blocks_per_sm(kWidth) * (kSharedBytes + 1024) <= 228 * 1024);
  // Blocks that start early go wherever there is room. Over half of an SM's memory keeps them
  // apart.
  constexpr int kLoneBytes = std::max(kSharedBytes, 116 * 1024);
  const Schedule& s = launch.plan.schedule;
  const bool lone = s.clusters <= resident_clusters(s.cluster, 1, launch.card.multiprocessors);
  reserve_shared<narrow_kernel<kWidth>>(kLoneBytes, launch.device);
  start("dense: the narrow kernel", narrow_kernel<kWidth>, threads(kWidth),
        lone ? kLoneBytes : kSharedBytes, launch, Arguments::of(launch));
}

}  // namespace

void launch_narrow(const Launch& launch) {
  switch (launch.plan.width) {
    case 16: return launch_width<16>(launch);
    case 64: return launch_width<64>(launch);
    default: return launch_width<128>(launch);
  }
}

}  // namespace dropforge::dense::cuda
