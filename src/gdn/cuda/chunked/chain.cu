// Prefill on Hopper's tensor cores at head size 128: the serial part, 64 tokens after 64 tokens.
//
// With M and P as in solver.cuh, and G the running sum of log decay in the chunk:
//
//   U = (I + M)^-1 (V - exp(G) K S^T)
//   O = exp(G) Q S^T + P U
//   S = exp(G_last) S + U^T (exp(G_last - G) beta K)
//
// One persistent block per SM runs a pipeline of three stages, across one task after another:
//
//   warpgroups 0, 1   recurrence.cuh   64 value rows each, with S held in registers throughout;
//                     solver.cuh       between chunks, M and P, unless solve.cu found them ahead
//   warpgroup 2       movers.cuh       a warp picks tasks and loads, one stores, two bring gates
//
// schedule.h says how sequences become jobs, and job_legs.h how checkpoints cut them.

#include "core/launch.cuh"
#include "gdn/cuda/chunked/movers.cuh"
#include "gdn/cuda/chunked/recurrence.cuh"
#include "gdn/cuda/kernels.h"

namespace dropforge::gdn::cuda {
namespace chain {
namespace {

constexpr int kThreads = 3 * sm90::kWarpgroupSize;
constexpr int kChainRegisters = 224;
constexpr int kMoverRegisters = 56;
static_assert(2 * kChainRegisters + kMoverRegisters == 3 * 168, "a thread starts with 168");

enum MoverWarp : int { kLoaderWarp = kChainWarps, kStorerWarp, kFirstGateWarp };

template <class Element>
__global__ void __launch_bounds__(kThreads, 1)
    chain_kernel(const __grid_constant__ Arguments args) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  const int warp = uniform_warp();
  const int lane = threadIdx.x % kWarpSize;
  if (warp == kFirstGateWarp) shared.init(lane);
  if (warp == kLoaderWarp) hint_sequences(args.p, lane);
  if (warp == kStorerWarp && lane == 0) {
    for (const auto* rows : {&args.k, &args.solved_k, &args.q, &args.v, &args.out})
      sm90::hint_map(rows->map);
    if (args.p.source.slots > 0) sm90::hint_map(args.source.map);
    if (args.p.target.slots > 0) sm90::hint_map(args.target.map);
  }
  if (warp < kChainWarps)
    shared.solvers[warp / kGroupWarps].init(threadIdx.x % sm90::kWarpgroupSize);
  sm90::publish_tiles();
  __syncthreads();
  if (args.plan.relayed) {
    // The solve kernel has waited for all before it, and says when each record is ready.
    cudaTriggerProgrammaticLaunchCompletion();
    forget_stale_reads();
  } else {
    await_previous_kernel();
  }

  if (warp < kChainWarps) {
    sm90::take_registers<kChainRegisters>();
    const Recurrence<Element> recurrence(args, shared, warp / kGroupWarps, warp % kGroupWarps,
                                         lane);
    State state{};
    for_each_task(shared,
                  [&](const Task& task, uint32_t step) { recurrence.run(task, step, state); });
  } else {
    sm90::give_up_registers<kMoverRegisters>();
    if (warp == kLoaderWarp) Loader(args, shared, lane).run();
    if (warp == kStorerWarp) run_storer(args, shared);
    if (warp >= kFirstGateWarp) run_gates(args, shared, warp - kFirstGateWarp, lane);
  }
}

template <class Element>
auto ready_kernel(Device card) {
  reserve_shared<chain_kernel<Element>>(sizeof(Shared), card);
  return chain_kernel<Element>;
}

}  // namespace
}  // namespace chain

void launch_chain(const Params& p, const ChunkedPlan& plan, const Board& board,
                  const DeviceFacts& device, Stream stream) {
  using namespace chain;
  const auto kernel =
      p.dtype == DType::kBFloat16 ? ready_kernel<bf16>(p.device) : ready_kernel<fp16>(p.device);
  const sm90::RaggedMap k = map_rows(p, p.k, p.key_heads);
  const sm90::RaggedMap solved_k =
      board.unit_keys.data != nullptr ? map_rows(p, board.unit_keys, p.key_heads) : k;
  const Arguments args{map_rows(p, p.q, p.key_heads),
                       k,
                       map_rows(p, p.v, p.value_heads),
                       map_rows(p, p.out, p.value_heads),
                       solved_k,
                       map_pool(p, p.source),
                       map_pool(p, p.target),
                       map_pool(p, p.checkpoints.pool),
                       p,
                       board,
                       plan};
  launch("gdn: the chain kernel", kernel, {dim3(plan.chain_blocks), kThreads, sizeof(Shared)},
         device, stream, args);
}

}  // namespace dropforge::gdn::cuda
