// Eight warps that attend for a few rows by mma.sync, in teams. Each team has 16 rows, its own
// slices of the keys, and its own softmax.
//
// A team is one warp for each 128 columns of the values. Its warps each score their own columns of
// a slice and add up the scores, so none holds more than 64 sums. Teams meet only when the keys
// end.
#pragma once

#include <array>
#include <bit>

#include "attention/cuda/loads.cuh"
#include "attention/cuda/slices.cuh"
#include "attention/plan.h"

namespace dropforge::attention::cuda {

constexpr int kTeamThreads = kDecodeWarps * kWarpSize;

/// A latent has up to 512 values, and any further columns of its keys are rotary.
template <class Type, int kKeyColumns, int kValues, bool kIsFp8>
struct TeamConfig {
  using Element = Type;

  static constexpr bool kLatent = kValues == kLatentWidth;
  static constexpr int kBytes = kIsFp8 ? 1 : 2;
  static constexpr int kValueColumns = kValues;
  static constexpr int kKeys = decode_tile(kValues, kBytes).keys;
  static constexpr int kTeams = decode_teams(kValues);
  static constexpr int kTeamSize = kDecodeWarps / kTeams;
  /// A stage has the keys and then the values, or the latent and then its rotary columns.
  static constexpr int kFirstChunks = kValues * kBytes / kChunkBytes;
  static constexpr int kSecondChunks = kLatent ? (kKeyColumns - kValues) / 64 : kFirstChunks;

  using Stage = sm90::Rows<kKeys>[kFirstChunks + kSecondChunks];
  using Products = Slices<Element, kIsFp8, kKeyColumns, kValues, kTeamSize>;

  static constexpr uint32_t kDepth = 192 * 1024 / sizeof(Stage);
};

template <class C>
struct TeamShared {
  typename C::Stage stages[C::kDepth];
  union {
    /// Each warp's share, for every other slice.
    float4 scores[2][kDecodeWarps][kSlice / 8][kWarpSize];
    /// Half of each team's rows, when the keys end. The padding spreads them over the banks.
    float sums[C::kTeams][8][C::kValueColumns + 8];
  };
  Total totals[C::kTeams][8];
  sm90::Signal<C::kDepth> loaded;
  sm90::Signal<C::kDepth> released;
  sm90::Signal<2> scored[kDecodeWarps / 2];  ///< by team, if one has several warps

  /// By every warp. `arrivals` are those that fill a stage.
  __device__ __forceinline__ void init(int warp, int lane, int arrivals) {
    if (warp == 0) {
      loaded.init(lane, arrivals);
      released.init(lane, kTeamThreads);
    }
    if (C::kTeamSize > 1 && warp < C::kTeams) scored[warp].init(lane, C::kTeamSize * kWarpSize);
  }
};

/// A warp's part in that. Teams go to the bands of 16 rows first, and those that have the same band
/// take slices in turn.
template <class C>
class Teammate {
 public:
  using Products = typename C::Products;
  /// A row's sums. A lane has four neighbouring columns of each 128.
  static constexpr int kRuns = ceil_div(C::kValueColumns, 4 * kWarpSize);
  using Runs = float4[kRuns];

  /// `bands` is a power of two.
  __device__ Teammate(TeamShared<C>& shared, int warp, int lane, int bands)
      : shared_(shared), warp_(warp), lane_(lane), bands_(bands) {}

  __device__ int member() const { return warp_ % C::kTeamSize; }
  /// The thread's upper one.
  __device__ int row(int first_row) const {
    return first_row + (team() & (bands_ - 1)) * 16 + lane_ / 4;
  }
  /// The teams of a band.
  __device__ int peers() const { return C::kTeams >> (__ffs(bands_) - 1); }
  __device__ int first_key() const { return (team() >> (__ffs(bands_) - 1)) * kSlice; }

  /// Adds up a slice's scores over the team, in one order for all its warps.
  __device__ __forceinline__ void score(float (&scores)[kSlice / 2], const Products& products,
                                        typename C::Stage& stage, int key) {
    products.score(scores, stage, key);
    if constexpr (C::kTeamSize > 1) add_up(scores);
  }

  /// Joins the teams. For each of the block's rows that exists, one warp calls
  /// store(row, total, runs), with the row counted from `first_row`.
  template <class Softmax, class Params, class Request, class Store>
  __device__ __forceinline__ void finish(const Products& products, const Softmax& softmax,
                                         const Params& p, const Request& r, int first_row,
                                         Store store) const {
#pragma unroll 1
    for (int half = 0; half < 2 && first_row + 8 * half < p.rows(r); ++half) {
      meet();
      half == 0 ? spill<0>(products, softmax) : spill<1>(products, softmax);
      meet();
      join_rows(8 * half + warp_, min(p.rows(r) - first_row, 16 * bands_), peers(), store);
    }
    if constexpr (C::kTeamSize > 1) meet();
  }

 private:
  static constexpr int kBarrier = 1;

  __device__ int team() const { return warp_ / C::kTeamSize; }
  static __device__ void meet() { sync_threads<kTeamThreads>(kBarrier); }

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
  template <int kHalf, class Softmax>
  __device__ __forceinline__ void spill(const Products& products, const Softmax& softmax) const {
    const Total total = softmax.total(kHalf);
    products.template spill<kHalf>(shared_.sums[team()][lane_ / 4]);
    if (warp_ % C::kTeamSize == 0 && lane_ % 4 == 0) shared_.totals[team()][lane_ / 4] = total;
  }

  /// A warp takes one of those in each band, over the band's teams.
  template <class Store>
  __device__ __forceinline__ void join_rows(int first, int rows, int peers, Store store) const {
#pragma unroll 1
    for (int row = first, band = 0; row < rows; row += 16, ++band) {
      const int peer = lane_ % C::kTeams;
      const Total own = peer < peers ? shared_.totals[peer * bands_ + band][warp_] : Total{};
      const float peak = lane_max<1, C::kTeams>(own.peak);
      const float share = share_of(own.peak, peak);
      const Total total{peak, lane_sum<1, C::kTeams>(share * own.sum)};
      Runs sums = {};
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
      store(row, total, sums);
    }
  }

  TeamShared<C>& shared_;
  int warp_;
  int lane_;
  int bands_;
  uint32_t slices_ = 0;
};

}  // namespace dropforge::attention::cuda
