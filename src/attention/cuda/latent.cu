// MLA for many heads, which is bound by the tensor cores. The sums of 64 rows are half an SM's
// registers, so two warpgroups have 256 columns each.
//
//   warpgroup 0   scores a stage, takes the softmax, hands the weights over, and adds its values
//   warpgroup 1   adds its values. A thread's weights are those of its twin, so they need no layout
//   warps 8, 9    have a stage each
//   warps 10, 11  gather the queries

#include "attention/cuda/products.cuh"
#include "attention/cuda/shares.cuh"

namespace dropforge::attention::cuda {
namespace {

using sm90::kWarpgroupSize;

constexpr int kRows = tile_of(Kernel::kLatent, Width::kLatent).rows;
constexpr int kKeys = tile_of(Kernel::kLatent, Width::kLatent).keys;
constexpr int kLatentChunks = kLatentWidth / 64;
constexpr int kColumns = kLatentWidth / 2;
constexpr int kThreads = 3 * kWarpgroupSize;
constexpr uint32_t kDepth = 2;

using Weights = uint32_t[kKeys / 4];

struct Shared {
  sm90::Rows<kRows> q[kLatentChunks + 1];
  sm90::Rows<kKeys> stages[kDepth][kLatentChunks + 1];
  uint4 weights[kKeys / 16][kWarpgroupSize];
  float4
      note[kWarpgroupSize];  ///< the factors that come with the weights, or at the end two Totals

  sm90::Signal<1> q_loaded, q_released;
  sm90::Signal<kDepth> loaded, released;
  sm90::Signal<1> handed, taken;
  Share<kKeys, kThreads> share;

  __device__ void init(int lane) {
    q_loaded.init(lane, kRows);
    q_released.init(lane, kWarpgroupSize);
    loaded.init(lane, kLoadArrivals);
    released.init(lane, 2 * kWarpgroupSize);
    handed.init(lane, kWarpgroupSize);
    taken.init(lane, kWarpgroupSize);
  }
};

__device__ __forceinline__ void load_queries(const Arguments& args, Shared& shared, int half,
                                             int lane) {
  const Params& p = args.p;
  const Range rows{half * kWarpSize, (half + 1) * kWarpSize};
  uint32_t n = 0;
  shared.share.for_each_piece(args, half == 0 && lane == 0, [&](const Piece& piece) {
    shared.q_released.wait_lap_before(n);
    gather_queries<kLatentChunks>(shared.q, rows, p, p.q, piece.request, piece.kv_head,
                                  piece.first_row, lane);
    gather_queries<1>(shared.q + kLatentChunks, rows, p, p.q_rotary, piece.request, piece.kv_head,
                      piece.first_row, lane);
    shared.q_loaded.arrive_after_gathers(n++);
  });
}

__device__ __forceinline__ void hint(const Arguments& args, const KeyTile<kKeys>& keys) {
  keys.hint<kLatentChunks>(args.keys);
  keys.hint<1>(args.second);
}

/// With only two stages a load has little time, so its lines are asked for a turn ahead.
__device__ __forceinline__ void load_stages(const Arguments& args, Shared& shared, int loader,
                                            int lane) {
  uint32_t turn = loader;
  int skip = loader;
  shared.share.for_each_piece(args, false, [&](const Piece& piece) {
#pragma unroll 1
    for (; skip < piece.tiles.size(); skip += kDepth, turn += kDepth) {
      const KeyTile<kKeys> keys(args, piece.request, piece.kv_head, piece.tiles.begin + skip, lane);
      auto& stage = shared.stages[turn % kDepth];
      if (turn >= kDepth) hint(args, keys);
      shared.released.wait_lap_before(turn);
      keys.fill(shared.loaded, turn, sizeof(stage), [&](uint64_t* barrier) {
        keys.load<kLatentChunks>(stage, args.keys, args.p.k, barrier, sm90::Reuse::kLikely);
        keys.load<1>(stage + kLatentChunks, args.second, args.p.k_rotary, barrier,
                     sm90::Reuse::kLikely);
      });
    }
    skip -= piece.tiles.size();
  });
}

template <class Element>
class Consumer {
 public:
  __device__ Consumer(const Arguments& args, Shared& shared, int thread)
      : args_(args), shared_(shared), thread_(thread) {}

  __device__ __forceinline__ void lead(const Piece& piece) {
    Softmax softmax(args_.p, piece.request, piece.kv_head, piece.first_row + row(), lane());
    ValueSums<kColumns> sums;
    float scores[kKeys / 2] = {};
    shared_.q_loaded.wait(pieces_);
#pragma unroll 1
    for (int tile = piece.tiles.begin; tile < piece.tiles.end; ++tile) {
      shared_.loaded.wait(turn_);
      start_scores<Element>(scores, shared_.q, 0, shared_.stages[turn_ % kDepth]);
      sm90::wgmma_wait<0>(scores);
      const float2 factors = softmax.absorb(scores, tile * kKeys);
      Weights weights;
      sm90::to_operand<Element>(scores, weights);
      hand_over({factors.x, factors.y}, [&] {
#pragma unroll
        for (int i = 0; i < kKeys / 16; ++i) {
          shared_.weights[i][thread_] = {weights[4 * i], weights[4 * i + 1], weights[4 * i + 2],
                                         weights[4 * i + 3]};
        }
      });
      add_values(sums, weights, factors, 0);
    }
    shared_.q_released.arrive(pieces_++);
    const Total totals[] = {softmax.total(0), softmax.total(1)};
    hand_over({totals[0].peak, totals[0].sum, totals[1].peak, totals[1].sum}, [] {});
    store(piece, sums, totals, 0);
  }

  __device__ __forceinline__ void follow(const Piece& piece) {
    ValueSums<kColumns> sums;
#pragma unroll 1
    for (int tile = piece.tiles.begin; tile < piece.tiles.end; ++tile) {
      shared_.loaded.wait(turn_);
      Weights weights;
      const float4 note = take_over([&] {
#pragma unroll
        for (int i = 0; i < kKeys / 16; ++i) {
          const uint4 x = shared_.weights[i][thread_];
          weights[4 * i] = x.x, weights[4 * i + 1] = x.y, weights[4 * i + 2] = x.z,
                      weights[4 * i + 3] = x.w;
        }
      });
      add_values(sums, weights, {note.x, note.y}, kColumns);
    }
    const float4 note = take_over([] {});
    store(piece, sums, {{note.x, note.y}, {note.z, note.w}}, kColumns);
  }

 private:
  __device__ int lane() const { return thread_ % kWarpSize; }
  __device__ int row() const { return thread_ / kWarpSize * 16 + lane() / 4; }

  __device__ __forceinline__ void hand_over(float4 note, auto write) {
    shared_.taken.wait_lap_before(notes_);
    write();
    shared_.note[thread_] = note;
    shared_.handed.arrive(notes_++);
  }

  __device__ __forceinline__ float4 take_over(auto read) {
    shared_.handed.wait(notes_);
    read();
    const float4 note = shared_.note[thread_];
    shared_.taken.arrive(notes_++);
    return note;
  }

  __device__ __forceinline__ void add_values(ValueSums<kColumns>& sums, Weights& weights,
                                             float2 factors, int first_column) {
    sums.rescale(factors);
    sums.start_adding<Element>(weights, shared_.stages[turn_ % kDepth] + first_column / 64);
    sm90::wgmma_wait<0>(weights);
    sums.pin();
    shared_.released.arrive(turn_++);
  }

  __device__ __forceinline__ void store(const Piece& piece, const ValueSums<kColumns>& sums,
                                        const Total (&totals)[2], int first_column) const {
    const bool leads = first_column == 0 && lane() % 4 == 0;
    const Row<Element> rows[] = {row_of<Element>(args_, piece, row(), totals[0], leads),
                                 row_of<Element>(args_, piece, row() + 8, totals[1], leads)};
    sums.store(rows, first_column, lane());
  }

  const Arguments& args_;
  Shared& shared_;
  int thread_;
  uint32_t turn_ = 0;
  uint32_t pieces_ = 0;
  uint32_t notes_ = 0;
};

template <class Element>
__global__ void __launch_bounds__(kThreads, 1)
    latent_kernel(const __grid_constant__ Arguments args) {
  Shared& shared = sm90::dynamic_shared<Shared>();
  const int warp = uniform_warp();
  const int lane = threadIdx.x % kWarpSize;
  if (warp == 0) shared.init(lane);
  __syncwarp();
  sm90::publish_tiles();
  shared.share.open<kDepth>(args, [&](const Request& r, int kv_head, int tile) {
    hint(args, KeyTile<kKeys>(args, r, kv_head, tile, lane));
  });

  const int role = warp - 2 * kWarpgroupSize / kWarpSize;
  if (role < 0) {
    sm90::take_registers<224>();
    Consumer<Element> consumer(args, shared,
                               __shfl_sync(kAllLanes, threadIdx.x, lane) % kWarpgroupSize);
    if (warp < 4)
      return shared.share.for_each_piece(args, false,
                                         [&](const Piece& piece) { consumer.lead(piece); });
    return shared.share.for_each_piece(args, false,
                                       [&](const Piece& piece) { consumer.follow(piece); });
  }
  sm90::give_up_registers<56>();
  role < kDepth ? load_stages(args, shared, role, lane)
                : load_queries(args, shared, role - kDepth, lane);
}

}  // namespace

void launch_latent(const Launch& to) {
  with_element(to, [&]<class Element>() {
    launch_hopper<latent_kernel<Element>, Shared>("attention: the latent kernel", kThreads, to);
  });
}

}  // namespace dropforge::attention::cuda
