// Attention for a few rows to a key head, which is bound by reading the cache.
//
//   warps 0 to 7   in teams: each has 16 rows, its own slices of the keys, and its own softmax
//   warps 8 to 10  fill a ring of stages, in turn
//
// A team is one warp for each 128 columns of the values. Its warps each score their own columns of
// a slice and add up the scores, so none holds more than 64 sums. Teams meet only when a piece
// ends.

#include <array>
#include <bit>

#include "attention/cuda/shares.cuh"
#include "attention/cuda/slices.cuh"
#include "attention/cuda/softmax.cuh"
#include "sm90/wgmma.cuh"

namespace dropforge::attention::cuda {
namespace {

constexpr int kLoaders = 3;
constexpr int kConsumers = kDecodeWarps * kWarpSize;
constexpr int kThreads = kConsumers + kLoaders * kWarpSize;
constexpr int kConsumerBarrier = 1;
constexpr int kTeamBarrier = 2;  ///< and the next three

template <class Type, Width kWidth, bool kIsFp8>
struct Config {
  using Element = Type;

  static constexpr bool kLatent = kWidth == Width::kLatent;
  static constexpr int kBytes = kIsFp8 ? 1 : 2;
  static constexpr int kKeys = tile_of(Kernel::kDecode, kWidth).keys;
  static constexpr int kTeams = decode_teams(kWidth);
  static constexpr int kTeamSize = kDecodeWarps / kTeams;
  static constexpr int kColumns = value_columns(kWidth) / kTeamSize;
  /// A stage has the keys and then the values, or the latent and then its rotary columns.
  static constexpr int kFirstChunks = value_columns(kWidth) * kBytes / kChunkBytes;
  static constexpr int kSecondChunks = kLatent ? 1 : kFirstChunks;

  using Stage = sm90::Rows<kKeys>[kFirstChunks + kSecondChunks];
  using Products = Slices<Element, kIsFp8, key_columns(kWidth) / kTeamSize / 16, kColumns>;

  static constexpr uint32_t kDepth = 192 * 1024 / sizeof(Stage);
  static_assert(kDepth >= kLoaders, "or a loader could be lapped");
};

template <class C>
struct Shared {
  typename C::Stage stages[C::kDepth];
  union {
    float4 scores[2][kDecodeWarps][2][kWarpSize];  ///< each warp's share, for every other slice
    float4 sums[kDecodeWarps / 2][C::kColumns / 8 + 1][kWarpSize];  ///< with two Totals last
  };
  sm90::Signal<C::kDepth> loaded;
  sm90::Signal<C::kDepth> released;
  Share<C::kKeys, kThreads> share;
};

template <class C>
__device__ __forceinline__ void load_stages(const Arguments& args, Shared<C>& shared, int loader,
                                            int lane) {
  const Params& p = args.p;
  const sm90::Reuse reuse = args.split.row_groups == 1 ? sm90::Reuse::kNever : sm90::Reuse::kLikely;
  uint32_t turn = loader;
  int skip = loader;
  shared.share.for_each_piece(args, loader == 0 && lane == 0, [&](const Piece& piece) {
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
      : args_(args), shared_(shared), warp_(warp), lane_(lane), bands_(args.split.rows / 16) {}

  __device__ __forceinline__ void run(const Piece& piece) {
    // Teams go to the bands of 16 rows first. Those that have the same band share out the slices.
    const int team = warp_ / C::kTeamSize;
    const int part = warp_ % C::kTeamSize;
    const int row = (team & (bands_ - 1)) * 16 + lane_ / 4;
    const typename C::Products products(args_.p, piece.request, piece.kv_head,
                                        piece.first_row + row, part, lane_);
    Softmax softmax(args_.p, piece.request, piece.kv_head, piece.first_row + row, lane_);
    Sums sums = {};
#pragma unroll 1
    for (int tile = piece.tiles.begin; tile < piece.tiles.end; ++tile, ++turn_) {
      auto& stage = shared_.stages[turn_ % C::kDepth];
      shared_.loaded.wait(turn_);
#pragma unroll 1
      for (int i = 0; i < bands_; ++i) {
        const int key = ((team & -bands_) + i) * kSlice;
        float scores[8];
        products.score(scores, stage, key);
        if constexpr (C::kTeamSize > 1) add_up(scores);
        rescale(softmax.absorb(scores, tile * C::kKeys + key), sums);
        uint32_t weights[4];
        sm90::to_operand<Element>(scores, weights);
        products.add_values(sums, weights, stage + (C::kLatent ? 0 : C::kFirstChunks), key);
      }
      sm90::publish_tiles();  // The arrival must not pass the loads.
      shared_.released.arrive(turn_);
    }
    Total totals[] = {softmax.total(0), softmax.total(1)};
    join_teams(sums, totals, piece.first_row + row < args_.p.rows(piece.request));
    if (team >= bands_) return;
    with_results<Element>(
        args_, piece, row, totals, part == 0 && lane_ % 4 == 0, [&](const auto& results) {
          results.template store<C::Products::kOrder>(sums, part * C::kColumns, lane_);
        });
  }

 private:
  using Element = typename C::Element;
  using Sums = float[C::kColumns / 2];

  /// Over the team, in one order for all its warps.
  __device__ __forceinline__ void add_up(float (&scores)[8]) {
    auto& shares = shared_.scores[slices_++ % 2];
    shares[warp_][0][lane_] = {scores[0], scores[1], scores[2], scores[3]};
    shares[warp_][1][lane_] = {scores[4], scores[5], scores[6], scores[7]};
    sync_threads<C::kTeamSize * kWarpSize>(kTeamBarrier + warp_ / C::kTeamSize);
#pragma unroll
    for (int i = 0; i < 2 * C::kTeamSize; ++i) {
      const auto four = std::bit_cast<std::array<float, 4>>(
          shares[(warp_ & -C::kTeamSize) + i / 2][i % 2][lane_]);
#pragma unroll
      for (int j = 0; j < 4; ++j)
        scores[i % 2 * 4 + j] = four[j] + (i < 2 ? 0.0F : scores[i % 2 * 4 + j]);
    }
  }

  /// Halves the teams until each band has one. Threads whose rows do not exist take no part.
  __device__ __forceinline__ void join_teams(Sums& sums, Total (&totals)[2], bool exists) const {
    constexpr int kFours = C::kColumns / 8;
    sync_threads<kConsumers>(kConsumerBarrier);
#pragma unroll 1
    for (int half = kDecodeWarps / 2; half >= bands_ * C::kTeamSize; half /= 2) {
      auto& fours = shared_.sums[warp_ & (half - 1)];
      if (exists && (warp_ & -half) == half) {
#pragma unroll
        for (int i = 0; i < kFours; ++i)
          fours[i][lane_] = {sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]};
        fours[kFours][lane_] = {totals[0].peak, totals[0].sum, totals[1].peak, totals[1].sum};
      }
      sync_threads<kConsumers>(kConsumerBarrier);
      if (exists && warp_ < half) {
        const float4 other = fours[kFours][lane_];
        const Total::Shares shares[] = {totals[0].add({other.x, other.y}),
                                        totals[1].add({other.z, other.w})};
#pragma unroll
        for (int i = 0; i < kFours; ++i) {
          const auto four = std::bit_cast<std::array<float, 4>>(fours[i][lane_]);
#pragma unroll
          for (int j = 0; j < 4; ++j)
            sums[4 * i + j] = sums[4 * i + j] * shares[j / 2].own + four[j] * shares[j / 2].other;
        }
      }
      sync_threads<kConsumers>(kConsumerBarrier);
    }
  }

  const Arguments& args_;
  Shared<C>& shared_;
  int warp_;
  int lane_;
  int bands_;  ///< a power of two
  uint32_t turn_ = 0;
  uint32_t slices_ = 0;
};

template <class C>
__global__ void __launch_bounds__(kThreads, 1)
    decode_kernel(const __grid_constant__ Arguments args) {
  Shared<C>& shared = sm90::dynamic_shared<Shared<C>>();
  const int warp = uniform_warp();
  const int lane = threadIdx.x % kWarpSize;
  if (warp == 0) {
    shared.loaded.init(lane, kLoadArrivals);
    shared.released.init(lane, kConsumers);
  }
  if (threadIdx.x == kConsumers && args.box != 0)
    sm90::hint_map(args.keys.map), sm90::hint_map(args.second.map);
  __syncwarp();
  sm90::publish_tiles();
  await_previous_kernel();
  shared.share.find(args);

  if (warp >= kDecodeWarps) return load_stages(args, shared, warp - kDecodeWarps, lane);
  Consumer<C> consumer(args, shared, warp, lane);
  shared.share.for_each_piece(args, false, [&](const Piece& piece) { consumer.run(piece); });
}

template <class Element, Width kWidth, bool kFp8 = false>
void launch_instance(const Launch& to) {
  using C = Config<Element, kWidth, kFp8>;
  launch_hopper<decode_kernel<C>, Shared<C>>("attention: the decode kernel", kThreads, to);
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
