// The product on Hopper's tensor cores, for every weight format.
//
// wgmma takes only its left operand from registers, so the kernel finds the transpose, B A^T:
// weights are widened on the left, and tokens, as few as 16, come from shared memory on the right.
//
//   warpgroups 0, 1   products.cuh, epilogue.cuh   64 or 128 weight rows each
//   warp 8            below                        fills a ring of stages, 128 columns to each
//   warps 9 to 11     the format's                 prepare a stage, if it needs that
//
// With few tiles, a cluster's blocks share one along K. With many, a block takes them in turn.
//
// A format is a class, and an object of it is one thread's reader of one slab:
//
//   Element, Stage<rows>     the tensor cores' type, and a step's weights in shared memory
//   map, hint, load          describe the weights to TMA, ask the L2 for a step, and fetch one
//   kPreparers, prepare      how many helper threads arrive for a stage, and their loop
//   widen or operand         the left operand, for 16 bits or for FP8
//   factor                   what undoes the widening's scaling of the thread's two rows
#pragma once

#include <utility>

#include "core/launch.cuh"
#include "gemm/cuda/epilogue.cuh"
#include "gemm/cuda/products.cuh"
#include "gemm/plan.h"

namespace dropforge::gemm::cuda {

constexpr int kThreads = 3 * sm90::kWarpgroupSize;
constexpr int kLoaderWarp = kConsumers / kWarpSize;
constexpr int kConsumerRegisters = 232;
constexpr int kProducerRegisters = 40;
static_assert(2 * kConsumerRegisters + kProducerRegisters == 3 * 168, "a thread starts with 168");

template <class C>
__device__ __forceinline__ void load(const Arguments& args, Shared<C>& shared, const Work& work,
                                     uint32_t turn) {
  constexpr int kParts = sizeof(typename C::Element);
  for (int step = work.first_step; step < work.last_step; ++step, ++turn) {
    shared.released.wait(turn - C::kDepth);
    if (!sm90::elect_one()) continue;
    const uint32_t slot = turn % C::kDepth;
    uint64_t* barrier = shared.loaded.barrier(turn);
    shared.loaded.arrive_expecting(turn, C::kLoadedBytes);
    C::Weights::load(shared.ring.weights[slot], args, work, step, barrier);
#pragma unroll
    for (int i = 0; i < kParts; ++i) {
      sm90::load_tile(shared.ring.tokens[slot][i],
                      {args.a, step * kStep + i * kStep / kParts, work.token, work.batch, 0},
                      barrier);
    }
  }
}

template <class C>
__device__ __forceinline__ void consume(const Arguments& args, Shared<C>& shared, const Work& work,
                                        uint32_t turn, int group, int thread) {
  Readers<C> readers;
  Affine affine[C::kSlabs];
#pragma unroll
  for (int s = 0; s < C::kSlabs; ++s) {
    readers[s].open(args, work, {group * C::kSlabs + s, thread});
    affine[s] = Affine(args.p, work, readers[s]);
  }
  typename C::Sums sums = {};
  if constexpr (C::kFp8) {
    sum_promoted<C>(sums, readers, shared, work, turn);
  } else {
    sum_widened<C>(sums, readers, shared, work, turn);
  }
  const Epilogue<C> epilogue(args, shared, work, group, thread);
  if constexpr (Shared<C>::kPersistent) {
    if (args.schedule.split == 1) return epilogue.stream(sums, affine);
  }
  epilogue.combine(sums, affine);
}

template <class C>
__global__ void __launch_bounds__(kThreads, C::kShape.blocks_per_sm())
    product_kernel(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(1024) unsigned char memory[];
  auto& shared = *reinterpret_cast<Shared<C>*>(memory);
  const Schedule& schedule = args.schedule;
  const int warp = uniform_warp();
  const int lane = threadIdx.x % kWarpSize;
  if (warp == 0) shared.init(lane);
  if (warp == kLoaderWarp && sm90::elect_one()) {
    sm90::hint_map(args.a.map);
    const Work first = schedule.work(blockIdx.x / schedule.split, blockIdx.x % schedule.split);
    const int end = min(first.last_step, first.first_step + int{C::kDepth});
    for (int step = first.first_step; step < end; ++step) {
      C::Weights::template hint<C::kRows>(args, first, step);
    }
  }
  sm90::publish_tiles();
  __syncthreads();
  await_previous_kernel();

  if (warp < kLoaderWarp) {
    if constexpr (C::kSlabs == 2) sm90::take_registers<kConsumerRegisters>();
    for_each_work<C>(schedule, [&](const Work& work, uint32_t turn) {
      consume<C>(args, shared, work, turn, warp / 4, threadIdx.x % sm90::kWarpgroupSize);
    });
  } else {
    if constexpr (C::kSlabs == 2) sm90::give_up_registers<kProducerRegisters>();
    for_each_work<C>(schedule, [&](const Work& work, uint32_t turn) {
      if (warp == kLoaderWarp) {
        load<C>(args, shared, work, turn);
      } else if constexpr (C::Weights::kPreparers > 0) {
        C::Weights::prepare(args, shared, work, turn, warp - kLoaderWarp - 1, lane);
      }
    });
    if (schedule.split == 1) return;
    __syncwarp();
    sm90::sync_cluster();
    sm90::sync_cluster();
  }
}

/// Maps matrices whose rows are contiguous.
inline sm90::TileMap map_matrices(void* data, int element_bytes, Extent extent, Strides strides,
                                  sm90::Box box) {
  return sm90::make_tile_map(data, element_bytes, {extent.columns, extent.rows, extent.batch, 1},
                             {strides.row, strides.batch, 0}, box);
}

template <class C>
void launch_instance(const Plan& plan, Device device, const DeviceFacts& card, Stream stream) {
  constexpr int kSharedBytes = sizeof(Shared<C>);
  static_assert(C::kShape.blocks_per_sm() * (kSharedBytes + 1024) <= 228 * 1024);
  const Params& p = plan.params;
  const Schedule& s = plan.schedule;
  const sm90::Box box{C::kTokens};
  const Matrix& codes = p.a.quantized;
  const Dense& values = p.a.dense;
  Arguments args{.a = C::kFp8 ? map_matrices(codes.codes, 1, codes.extent, codes.code_strides, box)
                              : map_matrices(values.data, 2, values.extent, values.strides, box),
                 .p = p,
                 .schedule = s,
                 .shift = plan.shift,
                 .wide_stores = plan.wide_stores};
  C::Weights::map(args, C::kRows);
  reserve_shared<product_kernel<C>>(kSharedBytes, device);
  launch("gemm: the product kernel", product_kernel<C>,
         {dim3(s.clusters * s.split), kThreads, kSharedBytes, static_cast<unsigned>(s.split)}, card,
         stream, args);
}

template <Path kPath, class Weights, int kShapeIndex = 0>
void launch_product(const Plan& plan, Device device, const DeviceFacts& card, Stream stream) {
  if constexpr (kShapeIndex < std::ssize(kTileShapes)) {
    if constexpr (has_instance(kPath, kTileShapes[kShapeIndex])) {
      if (plan.schedule.shape == kTileShapes[kShapeIndex]) {
        return launch_instance<Config<Weights, kShapeIndex>>(plan, device, card, stream);
      }
    }
    launch_product<kPath, Weights, kShapeIndex + 1>(plan, device, card, stream);
  }
}

/// For a format that widens to A's own 16-bit type.
template <Path kPath, template <class> class Weights>
void launch_widened(const Plan& plan, Device device, const DeviceFacts& card, Stream stream) {
  if (plan.params.a.dense.dtype == DType::kBFloat16) {
    launch_product<kPath, Weights<bf16>>(plan, device, card, stream);
  } else {
    launch_product<kPath, Weights<fp16>>(plan, device, card, stream);
  }
}

}  // namespace dropforge::gemm::cuda
