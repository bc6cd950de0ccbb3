// How a warpgroup fills a ring of stages with chosen keys, and what it tells those who take them.
//
// Keys are gathered by cp.async, or decoded on their way if the stages are not of their format. One
// that is skipped becomes zeros, and its score is masked. Only this warpgroup reads indices and
// lengths. It leaves the proxy fence to whoever takes a stage by wgmma.
#pragma once

#include <type_traits>

#include "attention/cuda/loads.cuh"
#include "attention/cuda/softmax.cuh"
#include "attention/sparse/cuda/coded.cuh"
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
      : scale_(p.scale * kLog2E),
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

  /// Calls open() for each unit. That may wait for the end of the one before, if there is one, and
  /// so follows the unit's first stage. The next batch is looked up while keys are on their way.
  template <class Open>
  __device__ __forceinline__ void run(Open open) {
    Scout<C> scout(plan_, warp_, lane_);
    Batch batch{}, next;
#pragma unroll 1
    do {
      const Source& s = plan_.params.sources[batch.source];
      const bool decodes = C::kLatent && !kIsCoded<C> && s.k.format.bytes != 0;
      int first = 0;
#pragma unroll 1
      do {
        const Range tiles{first, min(first + kAtOnce, batch.tiles)};
        const bool opens = batch.opens && first == 0;
#pragma unroll 1
        for (int tile = tiles.begin; tile < tiles.end; ++tile) {
          shared_.released.wait_lap_before(turn_ + tile);
          gather(s, batch.key, tile);
          if (!decodes) hand_over(batch, tile);
        }
        if (opens && turn_ == 0) open();
        if (first == 0) next = scout.next();
        if (decodes) decode(s.k.format, batch, tiles);
        if (opens && turn_ > 0) open();
      } while ((first += kAtOnce) < batch.tiles);
      turn_ += batch.tiles;
      batch = next;
    } while (batch.tiles > 0);
  }

 private:
  static constexpr int kOwnRows = Scout<C>::kOwnRows;
  /// A whole batch, if the ring has more than that.
  static constexpr int kAtOnce = C::kDepth > Scout<C>::kTiles ? Scout<C>::kTiles : 1;

  __device__ auto& stage(int tile) const { return shared_.stages[(turn_ + tile) % C::kDepth]; }

  /// Calls use(decoder) if the format is packed, and returns whether it is.
  static __device__ __forceinline__ bool with_decoder(const Format& format, auto use) {
    if (!C::kLatent || format.bytes == 0) return false;
    if constexpr (C::kLatent && C::kSecondChunks > 0) {
      use(Decoder<656>{});
    } else if constexpr (C::kLatent) {
      format.bytes == 584   ? use(Decoder<584>{})
      : format.bytes == 528 ? use(Decoder<528>{})
                            : use(Decoder<288>{});
    }
    return true;
  }

  /// Starts on the warp's rows of a tile.
  __device__ __forceinline__ void gather(const Source& s, Offsets key, int tile) const {
    using attention::cuda::gather_rows;
    const int row = warp_ * kOwnRows, first_lane = tile * kOwnRows;
    if constexpr (kIsCoded<C>) {
      stage(tile).gather(row, s.k.heads, key.first, lane_, first_lane);
    } else {
      const auto gather_packed = [&]<class D>(D) {
        D::template gather<kOwnRows>(stage(tile), row, s.k.heads, key, lane_, first_lane);
      };
      if (with_decoder(s.k.format, gather_packed)) return;
      gather_rows<C::kFirstChunks, C::kBytes, kOwnRows>(stage(tile), row, s.k.heads, key.first,
                                                        lane_, first_lane);
      if constexpr (C::kSecondChunks > 0) {
        gather_rows<C::kSecondChunks, C::kBytes, kOwnRows>(stage(tile) + C::kFirstChunks, row,
                                                           Scout<C>::second_half(s), key.second,
                                                           lane_, first_lane);
      }
    }
  }

  __device__ __forceinline__ void decode(const Format& format, const Batch& batch,
                                         Range tiles) const {
    if constexpr (!kIsCoded<C>) {
      sm90::commit_gathers();
      sm90::await_gathers<0>();
      __syncwarp();
#pragma unroll 1
      for (int i = tiles.begin * kOwnRows; i < tiles.end * kOwnRows; i += 8) {
        const int tile = i / kOwnRows, row = warp_ * kOwnRows + i % kOwnRows + lane_ / 4;
        with_decoder(format, [&]<class D>(D) { D::decode(stage(tile), row, lane_ % 4); });
        if ((i + 8) % kOwnRows == 0) hand_over(batch, tile);
      }
    }
  }

  __device__ __forceinline__ void hand_over(const Batch& batch, int tile) const {
    using OwnBits = std::conditional_t<kOwnRows == 16, uint16_t, uint8_t>;
    const OwnBits own = __ballot_sync(kAllLanes, batch.key.first != kZeros) >> tile * kOwnRows;
    auto& label = shared_.labels[(turn_ + tile) % C::kDepth];
    if (lane_ == 0) reinterpret_cast<OwnBits*>(&label.keys)[warp_] = own;
    if (lane_ == 0 && warp_ == 0) label.closes = batch.closes && tile + 1 == batch.tiles;
    shared_.loaded.arrive(turn_ + tile);
    shared_.loaded.arrive_after_gathers(turn_ + tile);
  }

  const Plan& plan_;
  Shared& shared_;
  int warp_;
  int lane_;
  uint32_t turn_ = 0;  ///< of the batch's first tile
};

}  // namespace dropforge::sparse::cuda
