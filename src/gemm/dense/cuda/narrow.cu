// The dense product for few results, which is bound by reading its longer operand. That goes on the
// left, 128 rows to a tile, and 16 or 64 rows of the other on the right. Two blocks share an SM.
//
//   warpgroups 0, 1   64 rows on the left each: with a gate, the gate's and B's
//   warp 8            fills the ring
//
// K is summed in parts. A cluster's blocks take one each, lay out their sums where their rings
// were, and each adds up a share of them in the order of the parts. A lone block takes the parts
// in turn, and makes the same additions.

#include "gemm/dense/cuda/results.cuh"
#include "gemm/dense/cuda/ring.cuh"
#include "sm90/cluster.cuh"

namespace dropforge::dense::cuda {
namespace {

constexpr int kThreads = kConsumers + kWarpSize;
constexpr int kBlocksPerSm = 2;
constexpr int kConsumerBarrier = 1;
constexpr int kPadding = 4;  ///< of a sheet's rows, which spreads an accumulator over the banks

template <int kWidth>
struct Shared {
  static constexpr uint32_t kDepth = kWidth == 16 ? 6 : 4;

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
__device__ __forceinline__ void load(const Arguments& args, Shared<kWidth>& shared, Sides corner,
                                     int step, uint32_t turn) {
  Stage<kWidth>& stage = shared.stages[turn % Shared<kWidth>::kDepth];
  uint64_t* barrier = shared.signals.loaded.barrier(turn);
  shared.signals.released.wait_lap_before(turn);
  // Steps go out in twos, so that memory is asked for 256 bytes of a row together.
  if (step % 2 == 0) shared.signals.released.wait_lap_before(turn + 1);
  if (!sm90::elect_one()) return;
  // Rows that only one block reads need not stay in the L2.
  const auto reuse =
      args.plan.schedule.grid.right == 1 ? sm90::Reuse::kNever : sm90::Reuse::kLikely;
  shared.signals.loaded.arrive_expecting(turn, sizeof(stage));
#pragma unroll
  for (int i = 0; i < kGroups; ++i) {
    sm90::load_tile(stage.left[i], args.left.slab(corner.left, i, step), barrier, reuse);
  }
  sm90::load_tile(stage.right[0], args.right.slab(corner.right, 0, step), barrier);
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
    consumer.sum(sums, args, s.first_step(part + 1) - s.first_step(part));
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

/// Four neighbours of the sheet, summed over the cluster and scaled.
__device__ __forceinline__ void add_up(float (&y)[4], const float* own, const Arguments& args) {
  const int blocks = args.plan.schedule.cluster;
  float4 sum = reinterpret_cast<const float4&>(*own);
  if (blocks > 1) {
    float4 parts[kMaxParts] = {};
#pragma unroll
    for (int rank = 0; rank < kMaxParts; ++rank) {
      if (rank < blocks) parts[rank] = sm90::load_from_block(sm90::address_in_block(own, rank));
    }
    sum = {};
#pragma unroll
    for (const float4& x : parts) sum = {sum.x + x.x, sum.y + x.y, sum.z + x.z, sum.w + x.w};
  }
  y[0] = sum.x, y[1] = sum.y, y[2] = sum.z, y[3] = sum.w;
  scale(y, args.p.alpha);
}

/// The cluster's consumers take a tile's results four at a time.
template <int kWidth>
__device__ __forceinline__ void store_share(const Arguments& args, const Shared<kWidth>& shared,
                                            Sides corner, int rank) {
  const Params& p = args.p;
  const Schedule& s = args.plan.schedule;
  const bool swapped = args.plan.swapped;
  const int first_row = swapped ? corner.right : corner.left;
  const int first_column = swapped ? corner.left : corner.right;
  const int rows = min(swapped ? kWidth : kLeftRows, p.out.rows - first_row);
  const int fours = (swapped ? s.span.left : kWidth) / 4;  // in a row
#pragma unroll 1
  for (int i = rank * kConsumers + threadIdx.x; i < rows * fours; i += s.cluster * kConsumers) {
    const int row = i / fours;
    const int column = i % fours * 4;
    const float* own = shared.sheet + row * pitch<kWidth>(args.plan) + column;
    float y[4];
    add_up(y, p.gated ? own + kSlabRows : own, args);
    if (p.gated) {
      float gate[4];
      add_up(gate, own, args);
      apply_gate(gate, y, p);
    }
    store_run<4>(p, first_row + row, first_column + column, y);
  }
}

template <int kWidth>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    narrow_kernel(const __grid_constant__ Arguments args) {
  Shared<kWidth>& shared = sm90::dynamic_shared<Shared<kWidth>>();
  const Schedule& s = args.plan.schedule;
  const Share share(s);
  const int warp = uniform_warp();
  const int first_job = blockIdx.x / s.cluster;
  const int first_step = s.first_step(share.first_part);
  if (warp == 0) shared.signals.init(threadIdx.x);
  if (warp == kLoaderWarp) hint<kWidth>(args, s.corner(first_job), first_step);
  __syncwarp();
  sm90::publish_tiles();
  __syncthreads();
  await_operands(args.plan);

  const auto sync_all = [&] { s.cluster == 1 ? __syncthreads() : sm90::sync_cluster(); };
  Consumer consumer(shared.stages, shared.signals, warp / 4);
  uint32_t turn = 0;  // the loader's
#pragma unroll 1
  for (int job = first_job; job < s.jobs(); job += s.clusters) {
    const Sides corner = s.corner(job);
    if (warp == kLoaderWarp) {
      const int last_step = s.first_step(share.last_part);
#pragma unroll 1
      for (int step = first_step; step < last_step; ++step)
        load(args, shared, corner, step, turn++);
    } else {
      sum_parts(args, shared, consumer, share);
    }
    __syncwarp();
    sync_all();
    if (warp != kLoaderWarp) store_share(args, shared, corner, share.rank);
    // Only once every block has read the sheet may TMA overwrite it, or its block exit.
    __syncwarp();
    sm90::publish_tiles();
    sync_all();
  }
}

template <int kWidth>
void launch_width(const Launch& launch) {
  constexpr int kSharedBytes = sizeof(Shared<kWidth>);
  static_assert(kBlocksPerSm * (kSharedBytes + 1024) <= 228 * 1024);
  reserve_shared<narrow_kernel<kWidth>>(kSharedBytes, launch.device);
  start("dense: the narrow kernel", narrow_kernel<kWidth>, kThreads, kSharedBytes, launch,
        Arguments::of(launch));
}

}  // namespace

void launch_narrow(const Launch& launch) {
  launch.plan.width == 16 ? launch_width<16>(launch) : launch_width<64>(launch);
}

}  // namespace dropforge::dense::cuda
