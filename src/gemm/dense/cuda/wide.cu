// The dense product for results that fill the card. One block to an SM takes tiles of 128 rows of A
// and 96, 128, 192 or 256 of B in turn.
//
//   warpgroups 0, 1   64 rows of A each, by all of the tile's B
//   warpgroup 2       fills the ring, and runs ahead into the next tile
//
// The two blocks of a pair take neighbouring rows of A, and each fetches every other slab of B for
// both. Results leave by TMA where `out` allows it, and otherwise a warp at a time.

#include "core/integers.h"
#include "gemm/dense/cuda/results.cuh"
#include "gemm/dense/cuda/ring.cuh"
#include "sm90/cluster.cuh"

namespace dropforge::dense::cuda {
namespace {

constexpr int kThreads = kConsumers + sm90::kWarpgroupSize;  ///< Registers are traded by warpgroup.
constexpr int kConsumerRegisters = 232;
constexpr int kLoaderRegisters = 40;
constexpr int kGroupBarrier = 1;  ///< and the next

/// A warp takes longer to ask for a step than a narrow tile takes to multiply it, so there several
/// take the steps in turn.
constexpr int loaders(int width) { return width <= 128 ? 4 : 1; }

constexpr int kWarpRows = 16;
constexpr int kSlabSums = 32;  ///< a thread's, for a slab of B

/// A warp's results for one slab. The swizzle spreads an accumulator's rows over the banks.
struct Sheet {
  float values[kWarpRows][kSlabRows];

  __device__ float& at(int row, int column) { return values[row][column ^ row % 4 * 8]; }
};

template <int kWidth>
struct Shared {
  static constexpr int kSlabs = ceil_div(kWidth, kSlabRows);
  static constexpr uint32_t kDepth = kWidth <= 128 ? 6 : 4;
  /// Beside four of the widest stages there is room for half a tile's results.
  static constexpr int kOutboxSlabs = kWidth == 256 ? 2 : kSlabs;

  union Outbox {
    sm90::Tile tiles[kOutboxSlabs];
    Sheet sheets[sm90::kWarpgroupSize / kWarpSize];
  };

  Stage<kWidth> stages[kDepth];
  Outbox outboxes[kGroups];
  Signals<kDepth> signals;
  sm90::Signal<kDepth> invited;  ///< The other block of a pair has room for this step.
};

__device__ __forceinline__ bool is_paired(const Schedule& s) { return s.cluster == 2; }
__device__ __forceinline__ int first_job(const Schedule& s) {
  return is_paired(s) ? blockIdx.x / 2 : blockIdx.x;
}

/// Of this block's tile of a job.
__device__ __forceinline__ Sides corner_of(const Schedule& s, int job) {
  Sides corner = s.corner(job);
  if (is_paired(s)) corner.left += blockIdx.x % 2 * kLeftRows;
  return corner;
}

template <int kWidth>
__device__ __forceinline__ void load(const Arguments& args, Shared<kWidth>& shared,
                                     const Feed<kWidth>& feed, int step, uint32_t turn) {
  constexpr uint16_t kBoth = 0b11;
  Stage<kWidth>& stage = shared.stages[turn % Shared<kWidth>::kDepth];
  uint64_t* barrier = shared.signals.loaded.barrier(turn);
  const bool paired = is_paired(args.plan.schedule);
  const int rank = blockIdx.x % 2;
  shared.signals.released.wait_lap_before(turn);
  if (sm90::elect_one()) {
    shared.signals.loaded.arrive_expecting(turn, feed.bytes());
    if (paired) sm90::arrive_in_block(shared.invited.barrier(turn), 1 - rank);
#pragma unroll
    for (int i = 0; i < kGroups; ++i) {
      sm90::load_tile(stage.left[i], feed.left.at(i, step), barrier);
    }
  }
  if (paired) shared.invited.wait(turn);
  if (!sm90::elect_one()) return;
#pragma unroll
  for (int i = 0; i < Stage<kWidth>::kRightSlabs; ++i) {
    const sm90::TileAt from = feed.right.at(i, step);
    if (!paired) {
      sm90::load_tile(stage.right[i], from, barrier);
    } else if (i % 2 == rank) {
      sm90::multicast_tile(stage.right[i], from, barrier, kBoth);
    }
  }
}

/// Turns each pair of slabs, the gate's and B's, into one. They end up at the front.
template <int kCount>
__device__ __forceinline__ void gate_slabs(float (&sums)[kCount], const Params& p) {
  float gate[kCount / 2];
  float up[kCount / 2];
#pragma unroll
  for (int i = 0; i < kCount / 2; ++i) {
    const int at = i / kSlabSums * 2 * kSlabSums + i % kSlabSums;
    gate[i] = sums[at];
    up[i] = sums[at + kSlabSums];
  }
  apply_gate(gate, up, p);
#pragma unroll
  for (int i = 0; i < kCount / 2; ++i) sums[i] = up[i];
}

/// A lane fetches two of each slab's columns, and shuffles bring each thread those that it needs.
template <int kCount>
__device__ __forceinline__ void add_bias(float (&sums)[kCount], const Params& p, int first_column,
                                         int lane) {
  uint32_t bits[kCount / 16];
#pragma unroll
  for (int i = 0; i < kCount / 16; ++i) {
    const int column = min(first_column + i * kWarpSize + lane, p.out.columns - 1);
    bits[i] = load_bits(p.bias.data, p.bias.dtype, p.bias.at(0, column));
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (i % 4 >= 2) continue;
    const int owner = i / 4 % 4 * 8 + lane % 4 * 2 + i % 2;
    const float bias = __shfl_sync(kAllLanes, widen(bits[i / 16], p.bias.dtype), owner);
    sums[i] += bias;
    sums[i + 2] += bias;
  }
}

/// A warpgroup's way to `out`, for 64 rows from `row` and `slabs` slabs from `column`.
template <int kWidth>
struct Outlet {
  using Sums = float[kWidth / 2];
  static constexpr int kSlabs = Shared<kWidth>::kSlabs;
  static constexpr int kAtOnce = Shared<kWidth>::kOutboxSlabs;

  const Arguments& args;
  typename Shared<kWidth>::Outbox& outbox;
  int group;
  int warp;  ///< in the warpgroup
  int lane;

  /// Where a slab of results starts in its tile. A slim tile's two overlap.
  static constexpr int column_of(int slab) {
    return std::min(slab * kSlabRows, kWidth - kSlabRows);
  }

  /// Adds beta's term, for an `out` that TMA will store.
  template <class Out>
  __device__ __forceinline__ void add_old(Sums& sums, int row, int column) const {
    const Matrix& out = args.p.out;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int own_row = row + warp * kWarpRows + half * 8 + lane / 4;
      const int count = own_row < out.rows ? out.columns - column : 0;
      const auto* pairs = reinterpret_cast<const uint32_t*>(static_cast<const Out*>(out.data) +
                                                            own_row * out.row_stride + column);
      uint32_t old[kWidth / 8] = {};
#pragma unroll
      for (int i = 0; i < kWidth / 8; ++i) {
        if (8 * i < count) old[i] = pairs[4 * i + lane % 4];
      }
#pragma unroll
      for (int i = 0; i < kWidth / 8; ++i) {
        float* y = sums + 4 * i + 2 * half;
        y[0] = fmaf(args.p.beta, unpack<Out>(old[i]).x, y[0]);
        y[1] = fmaf(args.p.beta, unpack<Out>(old[i]).y, y[1]);
      }
    }
  }

  __device__ __forceinline__ void store_tiles(const Sums& sums, int row, int column,
                                              int slabs) const {
#pragma unroll
    for (int first = 0; first < kSlabs; first += kAtOnce) {
      if (first >= slabs) break;
      await_outbox();
      sync_threads<sm90::kWarpgroupSize>(kGroupBarrier + group);
      args.p.out.dtype == DType::kBFloat16 ? lay_out<bf16>(sums, first)
                                           : lay_out<fp16>(sums, first);
      sm90::publish_tiles();
      sync_threads<sm90::kWarpgroupSize>(kGroupBarrier + group);
      if (warp == 0 && sm90::elect_one()) {
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          if (first + i >= slabs) break;
          sm90::store_tile({args.out, column + column_of(first + i), row, 0, 0}, outbox.tiles[i]);
        }
        ::cuda::ptx::cp_async_bulk_commit_group();
      }
      __syncwarp();
    }
  }

  /// The thread that issued the last stores waits until TMA has read them.
  __device__ __forceinline__ void await_outbox() const {
    if (warp == 0 && sm90::elect_one()) {
      ::cuda::ptx::cp_async_bulk_wait_group_read(::cuda::ptx::n32_t<0>{});
    }
    __syncwarp();
  }

  /// For any dtype, strides and beta. Through a sheet, so that lanes store neighbouring columns.
  __device__ __forceinline__ void store_sheets(const Sums& sums, int row, int column,
                                               int slabs) const {
    Sheet& sheet = outbox.sheets[warp];
#pragma unroll 1
    for (int n = 0; n < slabs; ++n) {
      __syncwarp();
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        if (slab == n) spill(sheet, sums + slab * kSlabSums);
      }
      __syncwarp();
      with_elements(args.p.out.data, args.p.out.dtype, [&](auto* data) {
        drain(sheet, data, row + warp * kWarpRows, column + n * kSlabRows);
      });
    }
  }

 private:
  template <class Out>
  __device__ __forceinline__ void lay_out(const Sums& sums, int first_slab) const {
#pragma unroll
    for (int j = 0; j < 4 * kAtOnce; ++j) {
      const float* from = sums + column_of(first_slab + j / 4) / 2 + j % 4 * 8;
      uint32_t block[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) block[i] = pack<Out>(from[2 * i], from[2 * i + 1]);
      sm90::store_block(outbox.tiles[j / 4].block(warp * kWarpRows, j % 4 * 16, lane), block);
    }
  }

  __device__ __forceinline__ void spill(Sheet& sheet, const float* sums) const {
#pragma unroll
    for (int i = 0; i < kSlabSums; i += 2) {
      float& to = sheet.at(lane / 4 + i / 2 % 2 * 8, i / 4 * 8 + lane % 4 * 2);
      reinterpret_cast<float2&>(to) = {sums[i], sums[i + 1]};
    }
  }

  template <class Out>
  __device__ __forceinline__ void drain(Sheet& sheet, Out* data, int row, int column) const {
    const Matrix& out = args.p.out;
#pragma unroll 1
    for (int j = lane; j < kSlabRows; j += kWarpSize) {
      const int rows = column + j < out.columns ? out.rows - row : 0;
      Out* to = data + out.at(row, column + j);
      float y[kWarpRows];
#pragma unroll
      for (int i = 0; i < kWarpRows; ++i) y[i] = sheet.at(i, j);
      if (args.p.beta != 0) {
        Out old[kWarpRows] = {};
#pragma unroll
        for (int i = 0; i < kWarpRows; ++i) {
          if (i < rows) old[i] = to[i * out.row_stride];
        }
#pragma unroll
        for (int i = 0; i < kWarpRows; ++i) y[i] = fmaf(args.p.beta, old[i], y[i]);
      }
#pragma unroll
      for (int i = 0; i < kWarpRows; ++i) {
        if (i < rows) to[i * out.row_stride] = y[i];
      }
    }
  }
};

template <int kWidth>
__device__ __forceinline__ void consume(const Arguments& args, Shared<kWidth>& shared, int warp,
                                        int lane) {
  const Params& p = args.p;
  const Schedule& s = args.plan.schedule;
  const int group = warp / 4;
  Consumer consumer(shared.stages, shared.signals, group);
  const Outlet<kWidth> outlet{args, shared.outboxes[group], group, warp % 4, lane};
  float sums[kWidth / 2] = {};  // Zeroed for each tile, they would cost 350 instructions.
#pragma unroll 1
  for (int job = first_job(s); job < s.jobs(); job += s.clusters) {
    const Sides corner = corner_of(s, job);
    consumer.template sum<kWidth == 128>(sums, args, s.steps);
    if (p.alpha != 1) scale(sums, p.alpha);
    if (p.bias.data != nullptr) add_bias(sums, p, corner.right, lane);
    if constexpr (kWidth % (2 * kSlabRows) == 0) {
      if (p.gated) gate_slabs(sums, p);
    }
    const int row = corner.left + group * kSlabRows;
    if (kWidth != kSlim && p.beta != 0 && args.plan.stores_pieces) {
      p.out.dtype == DType::kBFloat16 ? outlet.template add_old<bf16>(sums, row, corner.right)
                                      : outlet.template add_old<fp16>(sums, row, corner.right);
    }
    const int slabs = ceil_div(s.span.right, kSlabRows);
    kWidth == kSlim || args.plan.stores_pieces
        ? outlet.store_tiles(sums, row, corner.right, slabs)
        : outlet.store_sheets(sums, row, corner.right, slabs);
  }
  outlet.await_outbox();
}

template <int kWidth>
__global__ void __launch_bounds__(kThreads, 1) wide_kernel(const __grid_constant__ Arguments args) {
  Shared<kWidth>& shared = sm90::dynamic_shared<Shared<kWidth>>();
  const Schedule& s = args.plan.schedule;
  const int warp = uniform_warp();
  const int lane = threadIdx.x % kWarpSize;
  if (warp == 0) {
    shared.signals.init(lane);
    shared.invited.init(lane, 1);
  }
  __syncwarp();
  sm90::publish_tiles();
  is_paired(s) ? sm90::sync_cluster() : __syncthreads();

  // A block stays until the other has all that it sent there.
  const auto leave = [&] {
    if (is_paired(s)) sm90::meet_cluster();
  };
  if (warp < kFirstLoader) {
    sm90::take_registers<kConsumerRegisters>();
    await_operands(args.plan);
    consume(args, shared, warp, lane);
    return leave();
  }
  sm90::give_up_registers<kLoaderRegisters>();
  constexpr int kLoaders = loaders(kWidth);
  if (int step = warp - kFirstLoader; step < kLoaders) {
    uint32_t turn = step;
    for (int job = first_job(s); job < s.jobs(); job += s.clusters, step -= s.steps) {
      const Feed<kWidth> feed(args, corner_of(s, job));
      if (job == first_job(s)) {
        if (warp == kFirstLoader) hint(args, feed, 0, 2);
        __syncwarp();
        await_operands(args.plan);
      }
#pragma unroll 1
      for (; step < s.steps; step += kLoaders, turn += kLoaders) {
        load(args, shared, feed, step, turn);
      }
    }
  }
  leave();
}

template <int kWidth>
void launch_width(const Launch& launch) {
  constexpr int kSharedBytes = sizeof(Shared<kWidth>);
  static_assert(kSharedBytes <= 227 * 1024);
  reserve_shared<wide_kernel<kWidth>>(kSharedBytes, launch.device);
  start("dense: the wide kernel", wide_kernel<kWidth>, kThreads, kSharedBytes, launch,
        Arguments::of(launch));
}

}  // namespace

void launch_wide(const Launch& launch) {
  switch (launch.plan.width) {
    case kSlim: return launch_width<kSlim>(launch);
    case 128: return launch_width<128>(launch);
    case 192: return launch_width<192>(launch);
    default: return launch_width<256>(launch);
  }
}

}  // namespace dropforge::dense::cuda
