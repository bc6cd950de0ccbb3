// MLA for many heads, which is bound by the tensor cores.
//
//   warps 0 to 7  attend, as pair.cuh says
//   warps 8, 9    have a stage each
//   warps 10, 11  gather the queries

#include "attention/cuda/pair.cuh"
#include "attention/cuda/shares.cuh"

namespace dropforge::attention::cuda {
namespace {

constexpr int kLatentChunks = kLatentWidth / 64;
constexpr int kThreads = 3 * kWarpgroupSize;

using Pair = PairShared<kLatentChunks + 1>;
constexpr int kKeys = Pair::kKeys;
constexpr uint32_t kDepth = Pair::kDepth;

struct Shared : Pair {
  Share<kKeys, kThreads> share;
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
      : args_(args), twin_(shared, thread) {}

  __device__ __forceinline__ void lead(const Piece& piece) {
    Softmax softmax(args_.p, piece.request, piece.kv_head, piece.first_row + twin_.row(),
                    twin_.lane());
    typename Half::Sums sums;
    typename Half::Scores scores = {};
    twin_.await_queries();
#pragma unroll 1
    for (int tile = piece.tiles.begin; tile < piece.tiles.end; ++tile) {
      twin_.await_stage();
      twin_.lead(sums, scores, [&](auto& scores) { return softmax.absorb(scores, tile * kKeys); });
    }
    twin_.release_queries();
    const Total totals[] = {softmax.total(0), softmax.total(1)};
    twin_.give_totals(totals);
    store(piece, sums, totals, 0);
  }

  __device__ __forceinline__ void follow(const Piece& piece) {
    typename Half::Sums sums;
#pragma unroll 1
    for (int tile = piece.tiles.begin; tile < piece.tiles.end; ++tile) {
      twin_.await_stage();
      twin_.follow(sums);
    }
    Total totals[2];
    twin_.take_totals(totals);
    store(piece, sums, totals, Half::kColumns);
  }

 private:
  using Half = Twin<Element, kLatentChunks + 1>;

  __device__ __forceinline__ void store(const Piece& piece, const typename Half::Sums& sums,
                                        const Total (&totals)[2], int first_column) const {
    const bool leads = first_column == 0 && twin_.lane() % 4 == 0;
    const Row<Element> rows[] = {row_of<Element>(args_, piece, twin_.row(), totals[0], leads),
                                 row_of<Element>(args_, piece, twin_.row() + 8, totals[1], leads)};
    sums.store(rows, first_column, twin_.lane());
  }

  const Arguments& args_;
  Half twin_;
};

template <class Element>
__global__ void __launch_bounds__(kThreads, 1)
    latent_kernel(const __grid_constant__ Arguments args) {
  Shared& shared = sm90::dynamic_shared<Shared>();
  const int warp = uniform_warp();
  const int lane = threadIdx.x % kWarpSize;
  if (warp == 0) shared.init(lane, Pair::kRows, kLoadArrivals);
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
    launch_hopper<latent_kernel<Element>, Shared>("attention: the latent kernel",
                                                  {dim3(to.plan.blocks), kThreads}, to,
                                                  arguments_for(to.plan));
  });
}

}  // namespace dropforge::attention::cuda
