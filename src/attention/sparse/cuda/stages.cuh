// How a warpgroup fills a ring of stages with chosen keys, and what it tells those who take them.
//
// Plain keys are gathered by cp.async, and packed ones are decoded on their way. A key that is
// skipped becomes zeros, and its score is masked. Only this warpgroup reads indices and lengths.
#pragma once

#include <type_traits>

#include "attention/cuda/loads.cuh"
#include "attention/cuda/softmax.cuh"
#include "attention/sparse/cuda/packed.cuh"
#include "attention/sparse/cuda/scout.cuh"

namespace dropforge::sparse::cuda {

/// Each thread arrives for its stores, and again for its gathers.
constexpr int kFillArrivals = 2 * kWarpgroupSize;

/// What comes with a stage.
template <int kKeys>
struct Label {
  using Bits = std::conditional_t<kKeys == 64, uint64_t, uint32_t>;
  static_assert(kKeys == 8 * sizeof(Bits));

  Bits keys;    ///< those that are not skipped
  bool closes;  ///< its unit
};

/// Over the keys that labels name.
class Softmax {
 public:
  /// Without slack, a row's peak is its highest score.
  __device__ __forceinline__ Softmax(const Params& p, int lane)
      : scale_(p.scale * attention::kLog2E),
        slack_(p.max_logits.data == nullptr ? Totals::kSlack : 0),
        first_column_(lane % 4 * 2) {}

  template <int N, class Bits>
  __device__ __forceinline__ float2 absorb(float (&scores)[N], Bits keys) {
    static_assert(2 * N == 8 * sizeof(Bits));
    if (keys != ~Bits{}) {
      keys >>= first_column_;
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if ((keys >> (i / 4 * 8 + i % 2) & 1) == 0) scores[i] = -attention::kInfinity;
      }
    }
    return totals_.absorb(scores, scale_, slack_);
  }

  __device__ __forceinline__ attention::Total total(int row) const { return totals_.total(row); }

 private:
  using Totals = attention::cuda::Totals;

  float scale_;
  float slack_;
  int first_column_;
  Totals totals_;
};

template <class C, class Shared>
class Filler {
 public:
  /// `warp` counts in the warpgroup.
  __device__ Filler(const Plan& plan, Shared& shared, int warp, int lane)
      : plan_(plan), shared_(shared), warp_(warp), lane_(lane) {}

  /// Calls opened() once each unit's first stage is under way.
  template <class Opened>
  __device__ __forceinline__ void run(Opened opened) {
    Scout<C> scout(plan_, warp_, lane_);
    for (Batch batch = scout.next(), next; batch.tiles > 0; batch = next) {
#pragma unroll 1
      for (int tile = 0; tile < batch.tiles; ++tile, ++turn_) {
        move(plan_.params.sources[batch.source], batch.key, tile * kOwnRows);
        hand_over(batch, tile);
        if (tile > 0) continue;
        if (batch.opens) opened();
        next = scout.next();
      }
    }
  }

 private:
  static constexpr int kOwnRows = Scout<C>::kOwnRows;

  __device__ auto& stage() const { return shared_.stages[turn_ % C::kDepth]; }

  /// Fills the warp's rows of the stage with the keys of the lanes from `first_lane` on.
  __device__ __forceinline__ void move(const Source& s, Offsets key, int first_lane) const {
    if constexpr (C::kLatent && C::kSecondChunks > 0) {
      if (s.k.format.bytes == 656) return decode<656>(s.k, key, first_lane);
    } else if constexpr (C::kLatent) {
      if (s.k.format.bytes == 584) return decode<584>(s.k, key, first_lane);
      if (s.k.format.bytes == 528) return decode<528>(s.k, key, first_lane);
      if (s.k.format.bytes == 288) return decode<288>(s.k, key, first_lane);
    }
    using attention::cuda::gather_rows;
    const int row = warp_ * kOwnRows;
    shared_.released.wait_lap_before(turn_);
    gather_rows<C::kFirstChunks, C::kBytes, kOwnRows>(stage(), row, s.k.heads, key.first, lane_,
                                                      first_lane);
    if constexpr (C::kSecondChunks > 0) {
      gather_rows<C::kSecondChunks, C::kBytes, kOwnRows>(
          stage() + C::kFirstChunks, row, Scout<C>::second_half(s), key.second, lane_, first_lane);
    }
  }

  /// Eight rows at a time. The first eight are loaded while the stage is still in use.
  template <int kBytes>
  __device__ __forceinline__ void decode(const Cache& cache, Offsets key, int first_lane) const {
#pragma unroll 1
    for (int i = 0; i < kOwnRows; i += 8) {
      const int row = i + lane_ / 4;
      const Offsets token{__shfl_sync(kAllLanes, key.first, first_lane + row),
                          __shfl_sync(kAllLanes, key.second, first_lane + row)};
      const Quarter<kBytes> quarter(cache.heads.data, token, lane_ % 4);
      shared_.released.wait_lap_before(turn_);
      quarter.store(stage(), warp_ * kOwnRows + row);
    }
    sm90::publish_tiles();
  }

  __device__ __forceinline__ void hand_over(const Batch& batch, int tile) const {
    using OwnBits = std::conditional_t<kOwnRows == 16, uint16_t, uint8_t>;
    const OwnBits own = __ballot_sync(kAllLanes, batch.key.first != kZeros) >> tile * kOwnRows;
    auto& label = shared_.labels[turn_ % C::kDepth];
    if (lane_ == 0) reinterpret_cast<OwnBits*>(&label.keys)[warp_] = own;
    if (lane_ == 0 && warp_ == 0) label.closes = batch.closes && tile + 1 == batch.tiles;
    shared_.loaded.arrive(turn_);
    shared_.loaded.arrive_after_gathers(turn_);
  }

  const Plan& plan_;
  Shared& shared_;
  int warp_;
  int lane_;
  uint32_t turn_ = 0;
};

}  // namespace dropforge::sparse::cuda
