// The indexer's scores on Hopper's tensor cores.
//
//   warpgroups 0 to 2   take the products of a tile of 64 keys and a panel of queries, in turn
//   warps 12 to 15      load each pass's panels together, and fill a ring of tiles in turn
//
// Keys are the product's rows and heads its columns, so the sum over heads stays in a thread or its
// quad. A pass has up to three panels. With one, as in decode, each warpgroup takes every third
// tile; with three, each keeps a panel and all share every tile. Nothing overlaps within a
// warpgroup: while one adds up its heads, the others' products run.

#include <cuda_fp8.h>

#include "attention/sparse/indexer/sums.cuh"
#include "sm90/wgmma.cuh"

namespace dropforge::sparse::indexer {
namespace {

constexpr int kGroups = kMostPanels;
constexpr int kConsumerWarps = kGroups * sm90::kWarpgroupSize / kWarpSize;
constexpr int kLoaders = 4;
constexpr int kThreads = (kConsumerWarps + kLoaders) * kWarpSize;
constexpr int kRingBytes = 96 * 1024;
static_assert(kThreads == kCrewRows);

template <class C>
struct Shared {
  using Stage = typename KeyTile<C>::Stage;

  static constexpr uint32_t kDepth = kRingBytes / sizeof(Stage);
  static constexpr uint32_t kPasses = 2;
  static_assert(kDepth >= kLoaders, "or a loader could be lapped");

  Stage stages[kDepth];
  Queries<C> queries[kPasses];
  KeyNote notes[kDepth][kTileKeys];
  Schedule schedule;
  sm90::Signal<kDepth> loaded;
  sm90::Signal<kDepth> released;
  sm90::Signal<kPasses> opened;
  sm90::Signal<kPasses> closed;

  __device__ void init(int lane) {
    loaded.init(lane, KeyTile<C>::kArrivals);
    released.init(lane, kConsumerWarps);
    opened.init(lane, 2 * kLoaders * kWarpSize);  // for a thread's stores, and for its gathers
    closed.init(lane, kConsumerWarps);
  }
};

template <class C>
__device__ __forceinline__ void load_passes(const Plan& plan, const sm90::TileMap& map,
                                            Shared<C>& shared, int loader, int lane) {
  uint32_t passes = 0;
  uint32_t turn = loader;
  int skip = loader;
  shared.schedule.for_each_pass(plan, [&](const Pass& pass) {
    const PageList pages(plan.p, pass.request);
    pages.hint(pass.tiles, loader * kWarpSize + lane);
    shared.closed.wait_lap_before(passes);
#pragma unroll 1
    for (int first = loader * kWarpSize; first < pass.panels * C::kColumns;
         first += kLoaders * kWarpSize) {
      gather_queries(shared.queries[passes % shared.kPasses], plan, pass, first, lane);
    }
    shared.opened.arrive(passes);
    shared.opened.arrive_after_gathers(passes++);
#pragma unroll 1
    for (; skip < pass.tiles.size(); skip += kLoaders, turn += kLoaders) {
      const KeyTile<C> keys(plan, pages, pass.tiles.begin + skip, lane);
      const uint32_t stage = turn % shared.kDepth;
      shared.released.wait_lap_before(turn);
      keys.load(shared.stages[stage], shared.notes[stage], map, shared.loaded, turn);
    }
    skip -= pass.tiles.size();
  });
}

template <class C>
__device__ __forceinline__ void start_product(float (&dots)[C::kColumns / 2],
                                              const sm90::Rows<kTileKeys> (&keys)[C::kChunks],
                                              const sm90::Rows<C::kColumns> (&panel)[C::kChunks]) {
  const uint64_t a = sm90::describe_rows(keys[0]);
  const uint64_t b = sm90::describe_rows(panel[0]);
  const auto step = [&]<bool kAdd>(int i) {
    const uint64_t slice = i % 4 * sm90::kNextSlice;
    if constexpr (C::kFp8) {
      sm90::wgmma_fp8<kAdd>(dots, a + slice, b + slice);
    } else {
      sm90::wgmma<typename C::Element, kAdd>(dots, a + (i / 4 * sizeof(keys[0]) / 16 + slice),
                                             b + (i / 4 * sizeof(panel[0]) / 16 + slice));
    }
  };
  sm90::wgmma_begin(dots);
  step.template operator()<false>(0);
#pragma unroll
  for (int i = 1; i < 4 * C::kChunks; ++i) step.template operator()<true>(i);
  sm90::wgmma_commit();
}

/// Once for the whole warp.
template <uint32_t kDepth>
__device__ __forceinline__ void warp_arrives(sm90::Signal<kDepth>& signal, uint32_t step) {
  __syncwarp();
  if (sm90::elect_one()) signal.arrive(step);
  __syncwarp();
}

template <class C>
__device__ __forceinline__ void score_passes(const Plan& plan, Shared<C>& shared, int warp,
                                             int lane) {
  const int own_key = warp % 4 * 16 + lane / kQuad;
  HeadSums<C> sums(plan, lane);
  uint32_t passes = 0;
  uint32_t turn = 0;
  int panel = warp / 4;  // of the next tile; one that the pass lacks leaves this warpgroup idle
  shared.schedule.for_each_pass(plan, [&](const Pass& pass) {
    const Queries<C>& queries = shared.queries[passes % shared.kPasses];
    shared.opened.wait(passes);
    sm90::publish_tiles();
    int taken = -1;
#pragma unroll 1
    for (int tile = pass.tiles.begin; tile < pass.tiles.end; ++tile, ++turn) {
      // An idle warp too waits and releases, or the ring could lap it.
      shared.loaded.wait(turn);
      if (panel < pass.panels) {
        const uint32_t stage = turn % shared.kDepth;
        if (plan.box == 0) sm90::publish_tiles();
        if (panel != taken) sums.take(queries, pass, taken = panel);
        float dots[C::kColumns / 2];
        start_product<C>(dots, shared.stages[stage], queries.panels[panel]);
        const KeyNote* notes = shared.notes[stage] + own_key;
        const typename HeadSums<C>::Keys keys{tile * kTileKeys + own_key, {notes[0], notes[8]}};
        sm90::wgmma_wait<0>(dots);
        warp_arrives(shared.released, turn);
        sums.finish(dots, keys);
      } else {
        warp_arrives(shared.released, turn);
      }
      panel += (panel < pass.panels ? kGroups : 0) - pass.panels;
    }
    warp_arrives(shared.closed, passes++);
  });
}

template <class C>
__global__ void __launch_bounds__(kThreads, 1)
    products_kernel(const __grid_constant__ sm90::TileMap map, const __grid_constant__ Plan plan) {
  Shared<C>& shared = sm90::dynamic_shared<Shared<C>>();
  const int warp = uniform_warp();
  const int lane = threadIdx.x % kWarpSize;
  if (warp == 0) shared.init(lane);
  if (threadIdx.x == 0 && plan.box != 0) sm90::hint_map(map.map);
  __syncwarp();
  sm90::publish_tiles();
  await_previous_kernel();
  shared.schedule.make(plan);

  if (warp >= kConsumerWarps) {
    sm90::give_up_registers<56>();
    return load_passes(plan, map, shared, warp - kConsumerWarps, lane);
  }
  sm90::take_registers<152>();
  // While the first keys are on their way. A block's warps lie far apart, as short rows may not.
  const int blocks = plan.crews * plan.members;
  const int block = blockIdx.y * plan.crews + blockIdx.x;
  if (plan.p.clean) clean(plan.p, warp * blocks + block, kConsumerWarps * blocks, lane);
  __syncwarp();
  score_passes(plan, shared, warp, lane);
}

sm90::TileMap map_keys(const Plan& plan) {
  const Heads& k = plan.p.k.heads;
  if (plan.box == 0) return {};
  return sm90::make_tile_map(k.data, dtype_size(k.dtype), {k.width, k.rows, 1, k.outer},
                             {k.row_stride, 0, k.outer_stride}, {static_cast<unsigned>(plan.box)});
}

}  // namespace

void launch_products(const Plan& plan, Device device, const DeviceFacts& card, Stream stream) {
  const auto run = [&]<class C>(C) {
    constexpr int kBytes = sizeof(Shared<C>);
    static_assert(kBytes <= 227 * 1024);
    reserve_shared<products_kernel<C>>(kBytes, device);
    launch("sparse: the indexer's kernel", products_kernel<C>,
           {dim3(plan.crews, plan.members), kThreads, kBytes}, card, stream, map_keys(plan), plan);
  };
  if (plan.p.q.dtype == DType::kBFloat16) return run(Config<bf16, kNarrowPanel>{});
  if (plan.p.q.dtype == DType::kFloat16) return run(Config<fp16, kNarrowPanel>{});
  plan.panel_columns == kWidePanel ? run(Config<__nv_fp8_e4m3, kWidePanel>{})
                                   : run(Config<__nv_fp8_e4m3, kNarrowPanel>{});
}

}  // namespace dropforge::sparse::indexer
