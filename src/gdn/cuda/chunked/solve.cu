// Solves the chunks of long sequences ahead of chain.cu, all at once, on every SM.
//
// A block fills an SM with four solver warpgroups. Each takes a chunk of one key head at a time,
// and fetches the next while it works through the value heads. When the chain needs a
// schedule, one more block writes it. In a relay the chain runs meanwhile, and watches each
// solver's count of turns.

#include <cuda/atomic>

#include "core/launch.cuh"
#include "gdn/cuda/addressing.cuh"
#include "gdn/cuda/chunked/scheduler.cuh"
#include "gdn/cuda/chunked/solver.cuh"
#include "gdn/cuda/kernels.h"
#include "sm90/signal.cuh"
#include "sm90/tma.cuh"

namespace dropforge::gdn::cuda {
namespace chunked {
namespace {

constexpr int kSolverWarps = sm90::kWarpgroupSize / kWarpSize;
constexpr int kThreads = kSolversPerBlock * sm90::kWarpgroupSize;
static_assert(kMaxHeadsPerSolve <= kSolverWarps, "a warp reads one head's gates");

struct Arguments {
  sm90::RaggedMap q, k, unit_keys;
  Params p;
  ChunkedPlan plan;
  Board board;
};

/// One solver's.
struct Shared {
  Tile q[2], k[2];
  SolverScratch<kMaxHeadsPerSolve> solver;
  ChunkGates gates[kMaxHeadsPerSolve];
  sm90::Signal<1> loaded;
  sm90::Signal<1> started;  ///< It has its first tiles.
};

/// A chunk of one key head, for some value heads from run.head on. It is empty after the last.
struct Item {
  sm90::TokenRun run;
  int place;
};

/// Walks a solver's items: the long sequences' chunks in order, each once for every group of value
/// heads. Each lane holds one sequence of a window that moves along the batch.
class ItemCursor {
 public:
  __device__ ItemCursor(const Arguments& args, int first_item, int lane)
      : args_(args), item_(first_item), lane_(lane) {}

  __device__ Item next() {
    const Params& p = args_.p;
    const uint32_t groups = p.value_heads / args_.plan.heads_per_solve;
    const int chunk = item_ / groups;
    const int first_head = item_ % groups * args_.plan.heads_per_solve;
    item_ += args_.plan.solvers();
    uint32_t later;  // the lanes whose sequences end after the chunk
    while ((later = __ballot_sync(kAllLanes, chunk < chunks_through_)) == 0) {
      if (window_ + kWarpSize >= p.sequences) return {};
      advance_window();
    }
    const int owner = __ffs(later) - 1;
    const int begin = __shfl_sync(kAllLanes, begin_, owner);
    const int end = __shfl_sync(kAllLanes, end_, owner);
    const int index =
        chunk - __shfl_sync(kAllLanes, chunks_through_, owner) + ceil_div(end - begin, kChunk);
    const int first = begin + index * kChunk;
    return {{first, min(end - first, kChunk), first_head}, first_place(begin) + index};
  }

 private:
  __device__ void advance_window() {
    window_ += kWarpSize;
    const int n = window_ + lane_;
    const Bounds bounds = n < args_.p.sequences ? bounds_of(args_.p, n) : Bounds{};
    const int tokens = tokens_in_use(args_.p);
    const int floor = __shfl_sync(kAllLanes, end_, kWarpSize - 1);
    const Sequence sequence = resolve(bounds, lane_prefix_max(max(floor, bounds.first)));
    const bool is_long = args_.plan.long_rule.holds(sequence, tokens);
    begin_ = sequence.begin;
    end_ = sequence.end;
    chunks_through_ = __shfl_sync(kAllLanes, chunks_through_, kWarpSize - 1) +
                      lane_prefix_sum(is_long ? chunks_of(sequence) : 0, lane_);
  }

  const Arguments& args_;
  uint32_t item_;
  int lane_;
  int window_ = -kWarpSize;
  int begin_ = 0;
  int end_ = 0;
  int chunks_through_ = 0;  ///< of the long sequences up to and with this lane's
};

__device__ __forceinline__ sm90::TokenRun keys_of(const ChunkedPlan& plan, sm90::TokenRun run) {
  return {run.first, run.count, int(uint32_t(run.head) / uint32_t(plan.group))};
}

/// Starts the loads of an item: its tiles, and the gates of this warp's head.
__device__ __forceinline__ void start_loads(const Arguments& args, Shared& shared,
                                            sm90::TokenRun run, int warp, int lane,
                                            PendingGates& gates) {
  if (run.count == 0) return;
  if (warp < args.plan.heads_per_solve)
    gates = load_chunk_gates(args.p, {run.first, run.count, run.head + warp}, lane);
  if (warp != 0 || !sm90::elect_one()) return;
  const sm90::TokenRun keys = keys_of(args.plan, run);
  const auto reuse = args.plan.fits_cache ? sm90::Reuse::kNever : sm90::Reuse::kLikely;
  shared.loaded.arrive_expecting(0, sizeof(shared.q) + sizeof(shared.k));
  for (int i = 0; i < 2; ++i) {
    sm90::load_tile(shared.k[i], {args.k, keys, i * Tile::kSide}, shared.loaded.barrier(0), reuse);
    sm90::load_tile(shared.q[i], {args.q, keys, i * Tile::kSide}, shared.loaded.barrier(0), reuse);
  }
}

/// Saves the keys that the solver has normalised in place, once for each key head.
__device__ __forceinline__ void store_unit_keys(const Arguments& args, Shared& shared,
                                                sm90::TokenRun run, int warp) {
  const bool first_group = run.head % args.plan.group == 0;
  if (!first_group || warp != 0 || !sm90::elect_one()) return;
  for (int i = 0; i < 2; ++i)
    sm90::store_tile({args.unit_keys, keys_of(args.plan, run), i * Tile::kSide}, shared.k[i]);
  sm90::await_stores();
}

template <class Element>
__global__ void __launch_bounds__(kThreads, 1)
    solve_kernel(const __grid_constant__ Arguments args) {
  extern __shared__ Shared memory[];
  const Params& p = args.p;
  const int group = uniform_warp() / kSolverWarps, warp = uniform_warp() % kSolverWarps;
  const int lane = threadIdx.x % kWarpSize;
  const int block = int(blockIdx.x) - args.plan.scheduled;
  if (block < 0) {
    if (group > 0) return;
    hint_sequences(p, threadIdx.x);
    await_previous_kernel();
    write_schedule(p, args.plan, args.board, *reinterpret_cast<ScheduleScratch*>(memory));
    return;
  }
  Shared& shared = memory[group];
  if (warp == 0) shared.loaded.init(lane, 1), shared.started.init(lane, 1);
  if (threadIdx.x == kWarpSize)
    sm90::hint_map(args.q.map), sm90::hint_map(args.k.map), hint_sequences(p, 0);
  shared.solver.init(threadIdx.x % sm90::kWarpgroupSize);
  sm90::publish_tiles();
  __syncthreads();
  only_await_previous_kernel();
  // Neighbouring items go to different blocks, so that few items have an SM each.
  const int number = group * args.plan.solve_blocks + block;
  const bool counts = warp == kSolverWarps - 1 && lane == 0;
  if (args.plan.relayed) {
    if (counts) args.board.turns[number] = 0;
    __syncthreads();
    if (threadIdx.x == kThreads - 1) let_next_kernel_start();
  } else {
    cudaTriggerProgrammaticLaunchCompletion();
  }

  const int barrier = 1 + group;
  const Solver<Element, kMaxHeadsPerSolve> solver(p, shared.solver, barrier, warp, lane);
  ItemCursor cursor(args, number, lane);
  PendingGates gates;
  Item item = cursor.next();
  // The solver before this one has an earlier item, so it has one too.
  if (args.plan.staggered && group > 0 && item.run.count > 0) memory[group - 1].started.wait(0);
  start_loads(args, shared, item.run, warp, lane, gates);
  for (uint32_t turn = 0; item.run.count > 0; ++turn) {
    Record* records = args.board.records + int64_t{item.place} * p.value_heads + item.run.head;
    const int heads = args.plan.heads_per_solve;
    if (warp < heads)
      store_gates(sum_gates(p, gates, item.run.count, lane), lane, shared.gates[warp]);
    sync_threads<sm90::kWarpgroupSize>(barrier);
    shared.loaded.wait(turn);
    if (turn == 0 && counts) shared.started.arrive(0);
    solver.run(shared.q, shared.k, item.run.count, heads, shared.gates, records, [&] {
      if (std::is_same_v<Element, fp16> && p.l2_norm) store_unit_keys(args, shared, item.run, warp);
      item = cursor.next();
      start_loads(args, shared, item.run, warp, lane, gates);
    });
    if (!args.plan.relayed) continue;
    sync_threads<sm90::kWarpgroupSize>(barrier);
    if (counts) {
      ::cuda::atomic_ref<int, ::cuda::thread_scope_device>(args.board.turns[number])
          .store(turn + 1, ::cuda::memory_order_release);
    }
  }
}

constexpr int kSharedBytes = kSolversPerBlock * sizeof(Shared);

template <class Element>
auto ready_kernel(Device card) {
  reserve_shared<solve_kernel<Element>>(kSharedBytes, card);
  return solve_kernel<Element>;
}

}  // namespace
}  // namespace chunked

void launch_solve(const Params& p, const ChunkedPlan& plan, const Board& board,
                  const DeviceFacts& device, Stream stream) {
  using namespace chunked;
  static_assert(sizeof(ScheduleScratch) <= sizeof(Shared));
  const auto kernel =
      p.dtype == DType::kBFloat16 ? ready_kernel<bf16>(p.device) : ready_kernel<fp16>(p.device);
  Arguments args{map_rows(p, p.q, p.key_heads), map_rows(p, p.k, p.key_heads), {}, p, plan, board};
  if (board.unit_keys.data != nullptr) args.unit_keys = map_rows(p, board.unit_keys, p.key_heads);
  const dim3 grid(plan.solve_blocks + plan.scheduled);
  launch("gdn: the solve kernel", kernel, {grid, kThreads, kSharedBytes}, device, stream, args);
}

}  // namespace dropforge::gdn::cuda
