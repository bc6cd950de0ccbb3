// Attention for a few rows to a key head, which is bound by reading the cache.
//
//   warps 0 to 7   in teams: each has 16 rows, its own slices of the keys, and its own softmax
//   warps 8 to 11  fill a ring of stages, in turn
//
// A team is one warp for each 128 columns of the values. Its warps each score their own columns of
// a slice and add up the scores, so none holds more than 64 sums. Teams meet only when a piece
// ends.

#include <array>
#include <bit>

#include "attention/cuda/shares.cuh"
#include "attention/cuda/slices.cuh"
#include "attention/cuda/softmax.cuh"

namespace dropforge::attention::cuda {
namespace {

constexpr int kLoaders = 4;
constexpr int kConsumers = kDecodeWarps * kWarpSize;
constexpr int kThreads = kConsumers + kLoaders * kWarpSize;
constexpr int kHintedTiles = 2;
constexpr int kConsumerBarrier = 1;

template <class Type, Width kWidth, bool kIsFp8>
struct Config {
  using Element = Type;

  static constexpr bool kLatent = kWidth == Width::kLatent;
  static constexpr int kBytes = kIsFp8 ? 1 : 2;
  static constexpr int kKeys = tile_of(Kernel::kDecode, kWidth, kBytes).keys;
  static constexpr int kValueColumns = value_columns(kWidth);
  static constexpr int kTeams = decode_teams(kWidth);
  static constexpr int kTeamSize = kDecodeWarps / kTeams;
  /// A stage has the keys and then the values, or the latent and then its rotary columns.
  static constexpr int kFirstChunks = value_columns(kWidth) * kBytes / kChunkBytes;
  static constexpr int kSecondChunks = kLatent ? 1 : kFirstChunks;

  using Stage = sm90::Rows<kKeys>[kFirstChunks + kSecondChunks];
  using Products = Slices<Element, kIsFp8, key_columns(kWidth), kValueColumns, kTeamSize>;

  static constexpr uint32_t kDepth = 192 * 1024 / sizeof(Stage);
  static_assert(kDepth >= kLoaders, "or a loader could be lapped");
};

template <class C>
struct Shared {
  typename C::Stage stages[C::kDepth];
  union {
    float4 scores[2][kDecodeWarps][kSlice / 8]
                 [kWarpSize];  ///< each warp's share, for every other slice
    /// Half of each team's rows, when a piece ends. The padding spreads them over the banks.
    float sums[C::kTeams][8][C::kValueColumns + 8];
  };
  Total totals[C::kTeams][8];
  sm90::Signal<C::kDepth> loaded;
  sm90::Signal<C::kDepth> released;
  sm90::Signal<2> scored[kDecodeWarps / 2];  ///< by team, if one has several warps
  Share<C::kKeys, kThreads> share;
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
      : args_(args), shared_(shared), warp_(warp), lane_(lane), bands_(args.split.rows / 16) {}

  __device__ __forceinline__ void run(const Piece& piece) {
    // Teams go to the bands of 16 rows first. Those that have the same band take slices in turn.
    const int row = piece.first_row + (team() & (bands_ - 1)) * 16 + lane_ / 4;
    const int peers = C::kTeams >> (__ffs(bands_) - 1);
    Products products(args_.p, piece.request, piece.kv_head, row, warp_ % C::kTeamSize, lane_);
    Softmax softmax(args_.p, piece.request, piece.kv_head, row, lane_);
    int key = (team() >> (__ffs(bands_) - 1)) * kSlice;
#pragma unroll 1
    for (int tile = piece.tiles.begin; tile < piece.tiles.end; ++tile, ++turn_, key -= C::kKeys) {
      auto& stage = shared_.stages[turn_ % C::kDepth];
      shared_.loaded.wait(turn_);
#pragma unroll 1
      for (; key < C::kKeys; key += peers * kSlice) {
        float scores[kSlice / 2];
        products.score(scores, stage, key);
        if constexpr (C::kTeamSize > 1) add_up(scores);
        const float2 factors = softmax.absorb(scores, tile * C::kKeys + key);
        products.add_values(scores, factors, stage + (C::kLatent ? 0 : C::kFirstChunks), key);
      }
      shared_.released.arrive(turn_);
    }
#pragma unroll 1
    for (int half = 0; half < 2 && piece.first_row + 8 * half < args_.p.rows(piece.request);
         ++half) {
      meet();
      half == 0 ? spill<0>(products, softmax) : spill<1>(products, softmax);
      meet();
      join_rows(piece, 8 * half + warp_, peers);
    }
    if constexpr (C::kTeamSize > 1) meet();
  }

 private:
  using Products = typename C::Products;

  __device__ int team() const { return warp_ / C::kTeamSize; }
  static __device__ void meet() { sync_threads<kConsumers>(kConsumerBarrier); }

  /// Over the team, in one order for all its warps.
  __device__ __forceinline__ void add_up(float (&scores)[kSlice / 2]) {
    constexpr int kFours = kSlice / 8;
    auto& shares = shared_.scores[slices_ % 2];
#pragma unroll
    for (int i = 0; i < kFours; ++i) {
      shares[warp_][i][lane_] = {scores[4 * i], scores[4 * i + 1], scores[4 * i + 2],
                                 scores[4 * i + 3]};
    }
    shared_.scored[team()].arrive(slices_);
    shared_.scored[team()].wait(slices_++);
#pragma unroll
    for (int i = 0; i < kFours * C::kTeamSize; ++i) {
      const auto four = std::bit_cast<std::array<float, 4>>(
          shares[team() * C::kTeamSize + i / kFours][i % kFours][lane_]);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        float& score = scores[i % kFours * 4 + j];
        score = i < kFours ? four[j] : score + four[j];
      }
    }
  }

  /// The upper or the lower eight rows of each band.
  template <int kHalf>
  __device__ __forceinline__ void spill(const Products& products, const Softmax& softmax) const {
    const Total total = softmax.total(kHalf);
    products.template spill<kHalf>(shared_.sums[team()][lane_ / 4]);
    if (warp_ % C::kTeamSize == 0 && lane_ % 4 == 0) shared_.totals[team()][lane_ / 4] = total;
  }

  /// A warp takes one of those in each band, over the band's teams.
  __device__ __forceinline__ void join_rows(const Piece& piece, int first, int peers) const {
    constexpr int kRuns = ceil_div(C::kValueColumns, 4 * kWarpSize);
    const int rows = min(args_.p.rows(piece.request) - piece.first_row, 16 * bands_);
#pragma unroll 1
    for (int row = first, band = 0; row < rows; row += 16, ++band) {
      const int peer = lane_ % C::kTeams;
      const Total own = peer < peers ? shared_.totals[peer * bands_ + band][warp_] : Total{};
      const float peak = lane_max<1, C::kTeams>(own.peak);
      const float share = share_of(own.peak, peak);
      const Total total{peak, lane_sum<1, C::kTeams>(share * own.sum)};
      float4 sums[kRuns] = {};
#pragma unroll
      for (int i = 0; i < C::kTeams; ++i) {
        const float by = __shfl_sync(kAllLanes, share, i);
        const auto* from =
            reinterpret_cast<const float4*>(shared_.sums[min(i, peers - 1) * bands_ + band][warp_]);
#pragma unroll
        for (int j = 0; j < kRuns; ++j) {
          const float4 x = from[(j * kWarpSize + lane_) % (C::kValueColumns / 4)];
          float4& y = sums[j];
          y = {fmaf(by, x.x, y.x), fmaf(by, x.y, y.y), fmaf(by, x.z, y.z), fmaf(by, x.w, y.w)};
        }
      }
      const auto to = row_of<typename C::Element>(args_, piece, row, total, lane_ == 0);
#pragma unroll
      for (int j = 0; j < kRuns; ++j) to.store(4 * (j * kWarpSize + lane_), sums[j]);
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
  if (C::kTeamSize > 1 && warp < C::kTeams)
    shared.scored[warp].init(lane, C::kTeamSize * kWarpSize);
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
  shared.share.for_each_piece(args, threadIdx.x == kConsumers - 1,
                              [&](const Piece& piece) { consumer.run(piece); });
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
