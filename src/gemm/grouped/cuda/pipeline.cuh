// The grouped product on Hopper. It has the formats and the walks along K of the plain one, in
// gemm/cuda/pipeline.cuh, and like that it finds the transpose: weights on the left of wgmma, and
// tokens on the right.
//
//   warpgroups 0, 1   products.cuh, outlet.cuh   64 or 128 weight rows each
//   warp 8            scheduler.cuh              posts a ticket for each of the block's tiles
//   warps 9 to 11     feeder.cuh                 fill a ring of stages
//
// Blocks stay until the work is done, and the ring runs on from one tile into the next. A tile uses
// the narrowest wgmma that holds its tokens. K is never split, so a row's result does not depend on
// the other rows.
#pragma once

#include "gemm/cuda/direct.cuh"
#include "gemm/grouped/cuda/feeder.cuh"
#include "gemm/grouped/cuda/kernels.h"
#include "gemm/grouped/cuda/outlet.cuh"
#include "gemm/grouped/cuda/scheduler.cuh"

namespace dropforge::gemm::grouped {

/// Direct weights of kBytes each. If B is in halves, a box takes a row of one and then of the
/// other.
template <int kBytes>
struct Mapped : cuda::Direct {
  static void map(Arguments& args) {
    const Params& p = args.p;
    const Strides strides = kBytes == 1 ? p.b.code_strides : p.plain_b.strides;
    const auto [experts, n, k] = p.b.extent;
    const unsigned halves = args.in_halves ? 2 : 1;
    args.panels = sm90::make_tile_map(kBytes == 1 ? p.b.codes : p.plain_b.data, kBytes,
                                      {k, halves, n / halves, experts},
                                      {n / 2 * strides.row, strides.row, strides.batch},
                                      {.rows = halves, .layers = kPanelRows / halves});
  }

  template <class Copy>
  static __device__ __forceinline__ void fetch(Panel& to, const Arguments& args, cuda::Corner at,
                                               Copy copy) {
    copy(to, {args.panels, at.step * (128 / kBytes), 0, at.row >> int{args.in_halves}, at.batch});
  }
};

/// An instance as the walks along K see it, for a tile with at most kWidth tokens.
template <class C, int kWidth>
struct Narrowed : C {
  static constexpr int kTokens = kWidth;
  using Sums = float[C::kSlabs][kWidth / 2];
};

/// The next width after this one. Where two blocks widen to 16 bits, ptxas lacks the registers for
/// a third loop, and would run all wgmmas one at a time.
template <class C>
constexpr int wider(int width) {
  return C::kShape == kShort && C::kParts == 2 ? C::kTokens : 2 * width;
}

template <class C, int kWidth = C::kTokens / 4>
__device__ __forceinline__ void multiply(typename C::Sums& all, const cuda::Readers<C>& readers,
                                         Shared<C>& shared, const Work& work, uint32_t turn,
                                         int tokens) {
  if constexpr (kWidth < C::kTokens) {
    if (tokens > kWidth)
      return multiply<C, wider<C>(kWidth)>(all, readers, shared, work, turn, tokens);
  }
  using N = Narrowed<C, kWidth>;
  typename N::Sums sums = {};
  if constexpr (!C::kFp8 && C::kDirect) {
    cuda::sum_direct<N>(sums, readers, shared, work, turn);
  } else if constexpr (!C::kFp8) {
    cuda::sum_widened<N>(sums, readers, shared, work, turn);
  } else if constexpr (C::kScaling == Scaling::kAtTheEnd) {
    cuda::sum_unscaled<N>(sums, readers, shared, work, turn);
  } else if constexpr (C::kScaling == Scaling::kEachStep) {
    cuda::sum_promoted<N>(sums, readers, shared, work, turn);
  } else {
    cuda::sum_by_slice<N>(sums, readers, shared, work, turn);
  }
#pragma unroll
  for (int s = 0; s < C::kSlabs; ++s) {
    const float factors[] = {readers[s].factor(0), readers[s].factor(1)};
#pragma unroll
    for (int i = 0; i < C::kTokens / 2; ++i) {
      all[s][i] = i < kWidth / 2 ? sums[s][i] * factors[i / 2 % 2] : 0.0F;
    }
  }
}

template <class C>
__device__ __forceinline__ void consume(const Arguments& args, Shared<C>& shared, int group,
                                        int thread) {
  shared.for_each_ticket([&](const Ticket<C::kTokens>& ticket, int tokens, uint32_t n) {
    const Work work{.batch = ticket.expert, .row = ticket.row, .last_step = args.steps()};
    cuda::Readers<C> readers;
#pragma unroll
    for (int s = 0; s < C::kSlabs; ++s) {
      Seat seat{group * C::kSlabs + s, thread};
      seat.set = C::kSets != 2 ? 0 : args.in_halves ? seat.row() % 2 : seat.panel();
      readers[s].open(args, work, seat);
    }
    typename C::Sums sums;
    multiply<C>(sums, readers, shared, work, n * args.steps(), tokens);
    shared.priced.wait(n);
    Outlet<C>(args, shared, ticket, tokens, group, thread).run(sums);
  });
}

template <class C>
__global__ void __launch_bounds__(kThreads, C::kBlocksPerSm)
    grouped_kernel(const __grid_constant__ Arguments args) {
  Shared<C>& shared = sm90::dynamic_shared<Shared<C>>();
  const int warp = uniform_warp();
  const int lane = threadIdx.x % kWarpSize;
  const Scheduler<C> scheduler(args, shared);
  if (warp == 0) shared.init(lane);
  scheduler.clear();
  __syncwarp();
  sm90::publish_tiles();
  __syncthreads();
  if (!args.chained) await_previous_kernel();
  scheduler.count();
  __syncthreads();

  constexpr int kSchedulerWarp = kConsumers / kWarpSize;
  if (warp < kSchedulerWarp) {
    sm90::take_registers<C::kConsumerRegisters>();
    // Without the shuffle, ptxas would read the thread's number again in every step.
    return consume(args, shared, warp / 4,
                   __shfl_sync(kAllLanes, threadIdx.x, lane) % sm90::kWarpgroupSize);
  }
  sm90::give_up_registers<C::kOtherRegisters>();
  if (warp == kSchedulerWarp) return scheduler.run(lane);
  Feeder<C>(args, shared, warp - kSchedulerWarp - 1, lane).run();
}

/// All but the map of the weights.
inline Arguments arguments_for(const Launch& launch, int step_columns) {
  const Plan& plan = launch.plan;
  const Params& p = plan.product.params;
  const Strides a = p.a.is_quantized ? p.a.quantized.code_strides : p.a.dense.strides;
  const int bytes = p.a.is_quantized ? 1 : 2;
  const int row_tiles = ceil_div(p.b.extent.rows, plan.shape.rows());
  const bool fp8_b = plan.product.path == Path::kFp8;
  const bool by_row = p.b.blocks_per_row() == 1;
  return {.p = p,
          .g = launch.grouping,
          .a = static_cast<const char*>(p.a.is_quantized ? p.a.quantized.codes : p.a.dense.data),
          .a_batch_stride = a.batch * bytes,
          .a_row_stride = static_cast<uint32_t>(a.row * bytes),
          .a_scales = Scales::of(p.a.quantized),
          .b_block_scales = fp8_b && !by_row ? Scales::of(p.b) : Scales{},
          .b_row_scales = fp8_b && by_row ? Scales::of(p.b) : Scales{},
          .counter = plan.counter,
          .step_count = ceil_div(p.b.extent.columns, step_columns),
          .most_tiles = plan.most_tiles,
          .row_tiles = row_tiles,
          .by_row_tiles = Divisor(row_tiles),
          .tiles_per_run = Divisor(ceil_div(launch.grouping.block, plan.shape.tokens)),
          .shift = plan.product.shift,
          .in_halves = launch.grouping.gate.order != Gate::Order::kInterleaved,
          .wide_stores = plan.product.wide_stores,
          .feeders_quantize = plan.feeders_quantize,
          .chained = plan.chained};
}

template <class C>
void launch_instance(const Launch& to) {
  constexpr int kBytes = sizeof(Shared<C>);
  static_assert(C::kBlocksPerSm * (kBytes + 1024) <= 228 * 1024);
  Arguments args = arguments_for(to, C::kColumns);
  C::Weights::map(args);
  reserve_shared<grouped_kernel<C>>(kBytes, to.device);
  launch("gemm: the grouped kernel", grouped_kernel<C>, {dim3(to.plan.blocks), kThreads, kBytes},
         to.card, to.stream, args);
}

template <class Weights, class Element, Scaling kScaling = Scaling::kAtTheEnd>
void launch_format(const Launch& launch) {
  if (launch.plan.shape == kTall)
    return launch_instance<Config<Weights, Element, true, kScaling>>(launch);
  launch_instance<Config<Weights, Element, false, kScaling>>(launch);
}

}  // namespace dropforge::gemm::grouped
