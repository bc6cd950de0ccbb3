// The product on Hopper's tensor cores, for every weight format.
//
// wgmma takes only its left operand from registers, so the kernel finds the transpose, B A^T:
// weights are widened on the left, and tokens, as few as 8, come from shared memory on the right.
//
//   warpgroups 0, 1   products.cuh, epilogue.cuh   64 or 128 weight rows each
//   warp 8            loader.cuh                   fills a ring of stages, 128 columns to each
//   later warps       the format's helpers         prepare a stage, if it needs that
//
// With few tiles, a cluster's blocks share one along K. With many, a block takes them in turn.
//
// A format is a class, and an object of it is one thread's reader of one slab:
//
//   Element, Panel        the tensor cores' type, and 128 rows of a step's weights in shared memory
//   map, fetch            describe the weights to TMA, and name a panel's copies
//   helper_warps          how many it has. They run `prepare`, and `preparers` arrive for a stage
//   open, read, widen     take a seat, read half a step, and make it the left operand
//   Operand, token_scale  for FP8: that operand's type and, without helpers, a token's one scale
//   factor                what undoes the widening's scaling of the thread's two rows
#pragma once

#include <utility>

#include "core/launch.cuh"
#include "gemm/cuda/epilogue.cuh"
#include "gemm/cuda/loader.cuh"
#include "gemm/cuda/products.cuh"
#include "gemm/plan.h"

namespace dropforge::gemm::cuda {

constexpr int kLoaderWarp = kConsumers / kWarpSize;
constexpr int kConsumerRegisters = 232;
constexpr int kProducerRegisters = 40;
static_assert(2 * kConsumerRegisters + kProducerRegisters == 3 * 168, "a thread starts with 168");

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
  if constexpr (!C::kFp8) {
    sum_widened<C>(sums, readers, shared, work, turn);
  } else if constexpr (C::kHelpers == 0) {
    const float scale = C::Weights::token_scale(args, work, thread);
    sum_unscaled<C>(sums, readers, shared, work, turn);
    scale_by_token<C>(sums, readers, shared, scale);
  } else {
    sum_promoted<C>(sums, readers, shared, work, turn);
  }
  const Epilogue<C> epilogue(args, shared, work, group, thread);
  if constexpr (Shared<C>::kPersistent) {
    if (args.schedule.cluster.split == 1) return epilogue.stream(sums, affine);
  }
  epilogue.combine(sums, affine);
}

template <class C>
__global__ void __launch_bounds__(C::kThreads, C::kShape.blocks_per_sm())
    product_kernel(const __grid_constant__ Arguments args) {
  Shared<C>& shared = sm90::dynamic_shared<Shared<C>>();
  const Schedule& schedule = args.schedule;
  const int warp = uniform_warp();
  const int lane = threadIdx.x % kWarpSize;
  const Work first = schedule.work(schedule.first_job(blockIdx.x), schedule.rank(blockIdx.x));
  const Loader<C> loader(args, shared);
  if (warp == 0) shared.init(lane);
  if (warp == kLoaderWarp) loader.hint(first);
  __syncwarp();
  sm90::publish_tiles();
  loader.is_paired() ? sm90::sync_cluster() : __syncthreads();
  await_previous_kernel();

  // A block stays until the others have read its sums, or have all that it sent them.
  const auto leave = [&] {
    if (schedule.cluster.blocks() > 1) sm90::meet_cluster();
  };
  if (warp < kLoaderWarp) {
    if constexpr (C::kSlabs == 2) sm90::take_registers<kConsumerRegisters>();
    for_each_work<C>(schedule, first, [&](const Work& work, uint32_t turn) {
      consume(args, shared, work, turn, warp / 4, threadIdx.x % sm90::kWarpgroupSize);
    });
    if constexpr (requires { finish(shared); }) finish(shared);
    return leave();
  }
  if constexpr (C::kSlabs == 2) sm90::give_up_registers<kProducerRegisters>();
  if (warp == kLoaderWarp) {
    loader.run(first);
  } else if constexpr (C::kHelpers > 0) {
    for_each_work<C>(schedule, first, [&](const Work& work, uint32_t turn) {
      C::Weights::prepare(args, shared, work, turn, warp - kLoaderWarp - 1, lane);
    });
  }
  if (schedule.cluster.split > 1) sm90::meet_cluster();  // for Epilogue::combine
  leave();
}

/// Maps matrices whose rows are contiguous.
inline sm90::TileMap map_matrices(void* data, int element_bytes, Extent extent, Strides strides,
                                  sm90::Box box) {
  return sm90::make_tile_map(data, element_bytes, {extent.columns, extent.rows, extent.batch, 1},
                             {strides.row, strides.batch, 0}, box);
}

inline sm90::TileMap map_values(const Dense& x, sm90::Box box) {
  return map_matrices(x.data, 2, x.extent, x.strides, box);
}

inline sm90::TileMap map_codes(const Matrix& fp8, sm90::Box box) {
  return map_matrices(fp8.codes, 1, fp8.extent, fp8.code_strides, box);
}

/// `map` describes the tokens with a given box. A ragged last tile loads only those that exist.
template <class C, class Map>
void map_tokens(Arguments& args, int tokens, Map map) {
  const unsigned ragged = tokens % C::kTokens;
  args.tokens[0] = map(sm90::Box{C::kTokens});
  args.tokens[1] = ragged == 0 ? args.tokens[0] : map(sm90::Box{ragged});
  args.whole_tokens = tokens - ragged;
  args.absent_tokens = ragged == 0 ? 0 : C::kTokens - ragged;
}

template <class C>
void launch_kernel(const Arguments& args, Device device, const DeviceFacts& card, Stream stream) {
  constexpr int kSharedBytes = sizeof(Shared<C>);
  static_assert(C::kShape.blocks_per_sm() * (kSharedBytes + 1024) <= 228 * 1024);
  // Blocks that start early go wherever there is room, and two would share an SM while another
  // stood idle. If there are SMs enough, asking for over half of one's memory keeps them apart.
  constexpr int kLoneBytes = std::max(kSharedBytes, 116 * 1024);
  const unsigned cluster = args.schedule.cluster.blocks();
  const int blocks = args.schedule.clusters * cluster;
  const int bytes = blocks <= card.multiprocessors ? kLoneBytes : kSharedBytes;
  reserve_shared<product_kernel<C>>(kLoneBytes, device);
  launch("gemm: the product kernel", product_kernel<C>, {dim3(blocks), C::kThreads, bytes, cluster},
         card, stream, args);
}

template <class C>
void launch_instance(const Plan& plan, Device device, const DeviceFacts& card, Stream stream) {
  const Params& p = plan.params;
  Arguments args{
      .p = p, .schedule = plan.schedule, .shift = plan.shift, .wide_stores = plan.wide_stores};
  map_tokens<C>(args, p.a.extent().rows, [&](sm90::Box box) {
    return C::kFp8 ? map_codes(p.a.quantized, box) : map_values(p.a.dense, box);
  });
  C::Weights::map(args);
  launch_kernel<C>(args, device, card, stream);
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
