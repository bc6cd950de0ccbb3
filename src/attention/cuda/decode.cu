// Attention for a few rows to a key head, which is bound by reading the cache.
//
//   warps 0 to 7   attend, as teams.cuh says
//   warps 8 to 11  fill a ring of stages, in turn

#include "attention/cuda/shares.cuh"
#include "attention/cuda/teams.cuh"

namespace dropforge::attention::cuda {
namespace {

constexpr int kLoaders = 4;
constexpr int kThreads = kTeamThreads + kLoaders * kWarpSize;
constexpr int kHintedTiles = 2;

template <class C>
struct Shared : TeamShared<C> {
  Share<C::kKeys, kThreads> share;

  static_assert(C::kDepth >= kLoaders, "or a loader could be lapped");
};

template <class C>
__device__ __forceinline__ void load_stages(const Arguments& args, Shared<C>& shared, int loader,
                                            int lane) {
  const Params& p = args.p;
  const sm90::Reuse reuse = args.split.reads_once ? sm90::Reuse::kNever : sm90::Reuse::kLikely;
  uint32_t turn = loader;
  int skip = loader;
  shared.share.for_each_piece(args, false, [&](const Piece& piece) {
#pragma unroll 1
    for (; skip < piece.tiles.size(); skip += kLoaders, turn += kLoaders) {
      const KeyTile<C::kKeys, C::kBytes> keys(args, piece.request, piece.kv_head,
                                              piece.tiles.begin + skip, lane);
      auto& stage = shared.stages[turn % C::kDepth];
      shared.released.wait_lap_before(turn);
      keys.fill(shared.loaded, turn, sizeof(stage), [&](uint64_t* barrier) {
        keys.template load<C::kFirstChunks>(stage, args.keys, p.k, barrier, reuse);
        keys.template load<C::kSecondChunks>(stage + C::kFirstChunks, args.second,
                                             C::kLatent ? p.k_rotary : p.v, barrier, reuse);
      });
    }
    skip -= piece.tiles.size();
  });
}

template <class C>
class Consumer {
 public:
  __device__ Consumer(const Arguments& args, Shared<C>& shared, int warp, int lane)
      : args_(args),
        shared_(shared),
        mate_(shared, warp, lane, args.split.rows / 16),
        lane_(lane) {}

  __device__ __forceinline__ void run(const Piece& piece) {
    const int row = mate_.row(piece.first_row);
    const int peers = mate_.peers();
    typename C::Products products(args_.p, piece.request, piece.kv_head, row, mate_.member(),
                                  lane_);
    Softmax softmax(args_.p, piece.request, piece.kv_head, row, lane_);
    int key = mate_.first_key();
#pragma unroll 1
    for (int tile = piece.tiles.begin; tile < piece.tiles.end; ++tile, ++turn_, key -= C::kKeys) {
      auto& stage = shared_.stages[turn_ % C::kDepth];
      shared_.loaded.wait(turn_);
#pragma unroll 1
      for (; key < C::kKeys; key += peers * kSlice) {
        float scores[kSlice / 2];
        mate_.score(scores, products, stage, key);
        const float2 factors = softmax.absorb(scores, tile * C::kKeys + key);
        products.add_values(scores, factors, stage + (C::kLatent ? 0 : C::kFirstChunks), key);
      }
      shared_.released.arrive(turn_);
    }
    mate_.finish(products, softmax, args_.p, piece.request, piece.first_row,
                 [&](int row, Total total, const auto& runs) {
                   const auto to =
                       row_of<typename C::Element>(args_, piece, row, total, lane_ == 0);
#pragma unroll
                   for (int j = 0; j < Teammate<C>::kRuns; ++j)
                     to.store(4 * (j * kWarpSize + lane_), runs[j]);
                 });
  }

 private:
  const Arguments& args_;
  Shared<C>& shared_;
  uint32_t turn_ = 0;
  Teammate<C> mate_;
  int lane_;
};

template <class C>
__global__ void __launch_bounds__(kThreads, 1)
    decode_kernel(const __grid_constant__ Arguments args) {
  Shared<C>& shared = sm90::dynamic_shared<Shared<C>>();
  const int warp = uniform_warp();
  const int lane = threadIdx.x % kWarpSize;
  shared.init(warp, lane, kLoadArrivals);
  __syncwarp();
  sm90::publish_tiles();
  shared.share.template open<kHintedTiles>(args, [&](const Request& r, int kv_head, int tile) {
    const KeyTile<C::kKeys, C::kBytes> keys(args, r, kv_head, tile, lane);
    keys.template hint<C::kFirstChunks>(args.keys);
    keys.template hint<C::kSecondChunks>(args.second);
  });

  if (warp >= kDecodeWarps) {
    sm90::give_up_registers<72>();
    return load_stages(args, shared, warp - kDecodeWarps, lane);
  }
  sm90::take_registers<216>();
  Consumer<C> consumer(args, shared, warp, lane);
  shared.share.for_each_piece(args, threadIdx.x == kTeamThreads - 1,
                              [&](const Piece& piece) { consumer.run(piece); });
}

template <class Element, Width kWidth, bool kFp8 = false>
void launch_instance(const Launch& to) {
  using C = TeamConfig<Element, key_columns(kWidth), value_columns(kWidth), kFp8>;
  launch_hopper<decode_kernel<C>, Shared<C>>(
      "attention: the decode kernel", {dim3(to.plan.blocks), kThreads}, to, arguments_for(to.plan));
}

}  // namespace

void launch_decode(const Launch& to) {
  const bool fp8 = to.plan.params.k.dtype == DType::kFloat8E4M3;
  with_element(to, [&]<class Element>() {
    using enum Width;
    switch (to.plan.width) {
      case k64: return launch_instance<Element, k64>(to);
      case k128:
        return fp8 ? launch_instance<Element, k128, true>(to) : launch_instance<Element, k128>(to);
      case kLatent: return launch_instance<Element, kLatent>(to);
      default:
        return fp8 ? launch_instance<Element, k256, true>(to) : launch_instance<Element, k256>(to);
    }
  });
}

}  // namespace dropforge::attention::cuda
