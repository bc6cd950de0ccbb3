// Radix selection by the blocks of a cluster, among merits that each has a stretch of, in the order
// of their ranks.
//
// A pass sorts the merits of a window into bins, and the bin that the cut falls in is the next
// window. Each block counts its own. One warp of each then adds up the cluster's counts, first of
// 32 bands of bins and then of one band's bins, so a pass costs one cluster barrier and 96 words
// from each block. The same words tell it how many winners the blocks before it have.
#pragma once

#include "attention/sparse/top_k/runs.cuh"
#include "attention/sparse/top_k/team.cuh"
#include "core/warp.cuh"

namespace dropforge::sparse::cuda {

constexpr int kDigitBits = 11;
constexpr int kBins = 1 << kDigitBits;

/// The merits from `low` to `low + span`. All above them win, and `room` of them.
struct Window {
  uint32_t low;
  uint32_t span;
  int shift;  ///< A bin is 2^shift merits, but the last has all the rest.
  int room;

  static __device__ Window whole(int wanted) { return {0, ~0U, 32 - kDigitBits, wanted}; }

  /// For a cut that is at least `low`, and likely to be so near it that two passes find it.
  static __device__ Window from(uint32_t low, int wanted) {
    return {low, ~low, kDigitBits, wanted};
  }

  [[nodiscard]] __device__ Window of_bin(int bin, int room_there) const {
    const uint32_t skipped = uint32_t(bin) << shift;
    const uint32_t rest = bin == kBins - 1 ? span - skipped : (1U << shift) - 1;
    return {low + skipped, rest, max(32 - __clz(rest) - kDigitBits, 0), room_there};
  }
};

/// A block's winners are its merits above `bar`, and the first `ties` of those that equal it.
struct Cut {
  uint32_t bar;
  int ties;
  int first_place;  ///< the number of winners in the blocks before it
};

class Selector {
  struct Tally {
    int all;
    int earlier;  ///< in the blocks before this one
  };

  /// Where a search of some counters ends.
  struct alignas(16) Found {
    int index;
    int room;
    Tally there;
    int earlier_above;
  };

 public:
  /// Passes take turns at the two sets of counts, since other blocks may still be reading the last.
  struct Shared {
    alignas(16) int bins[2][kBins + kWarpSize];  ///< and one for each lane that nobody reads
    int bands[2][kWarpSize];
    int of_warp[2][kWarpSize];
    Found found;
  };

  __device__ Selector(Shared& shared, Team team)
      : shared_(shared), team_(team), warp_(uniform_warp()), lane_(threadIdx.x % kWarpSize) {
    clear_bins();
    __syncthreads();
  }

  __device__ void count(const Window& window, uint32_t merit) const {
    const uint32_t offset = merit - window.low;
    // An atomic under a condition would be a branch, so a merit outside is counted too.
    const int bin = offset <= window.span ? min(offset >> window.shift, kBins - 1) : kBins + lane_;
    atomicAdd(&shared_.bins[turn_][bin], 1);
  }

  __device__ void count(const Window& window, const Merits& merits) const {
#pragma unroll
    for (const uint32_t merit : merits) count(window, merit);
  }

  /// The block's merits are at(0) to at(runs - 1), and have been counted in `window`. Up to `spare`
  /// too many may win, if that saves a pass.
  template <class At>
  __device__ __forceinline__ Cut find_cut(Window window, int spare, int runs, At at) {
    for (int earlier_above = 0;;) {
      const Found found = end_pass(window.room);
      const auto [all, earlier] = found.there;
      window = window.of_bin(found.index, found.room);
      earlier_above += found.earlier_above;
      if (all <= window.room + spare) return {window.low - 1, 0, earlier_above + earlier};
      if (window.span == 0) {
        return {window.low, max(window.room - earlier, 0),
                earlier_above + min(earlier, window.room)};
      }
#pragma unroll 1
      for (int run = threadIdx.x; run < runs; run += blockDim.x) {
        const Merits merits = at(run);
        uint32_t nearest = ~0U;
#pragma unroll
        for (const uint32_t merit : merits) nearest = min(nearest, merit - window.low);
        if (nearest <= window.span) count(window, merits);
      }
    }
  }

  /// Calls use(place, i) for each of the block's winners, where i counts its merits and `place` its
  /// winners. Returns how many there are.
  template <class At, class Use>
  __device__ __forceinline__ int for_each_winner(Cut cut, int runs, At at, Use use) const {
    int winners = 0;
#pragma unroll 1
    for (int first = 0, turn = 0; first < runs; first += blockDim.x, turn ^= 1) {
      const int run = first + threadIdx.x;
      unsigned above = 0, tied = 0;
      if (run < runs) {
        const Merits merits = at(run);
        above = bits_where(merits, [&](uint32_t merit) { return merit > cut.bar; });
        if (cut.ties > 0)
          tied = bits_where(merits, [&](uint32_t merit) { return merit == cut.bar; });
      }
      // One sum carries both counts, in 16 bits each.
      const auto [all, earlier] = sum_over_block(__popc(above) | __popc(tied) << 16, turn);
      const int earlier_ties = min(earlier >> 16, cut.ties), all_ties = min(all >> 16, cut.ties);
      if (earlier_ties == cut.ties) tied = 0;
      while (tied != 0 && earlier_ties + __popc(tied) > cut.ties) tied ^= 0x80000000 >> __clz(tied);

      int place = winners + (earlier & 0xFFFF) + earlier_ties;
#pragma unroll 1
      for (unsigned left = above | tied; left != 0; left &= left - 1) {
        use(place++, run * kRun + __ffs(left) - 1);
      }
      winners += (all & 0xFFFF) + all_ties;
      cut.ties -= all_ties;
    }
    return winners;
  }

 private:
  static constexpr int kBandBins = kBins / kWarpSize;
  static constexpr int kBlocksAtOnce = 4;  ///< whose counts are in flight together

  static __device__ int warps() { return blockDim.x / kWarpSize; }

  template <class Test>
  static __device__ unsigned bits_where(const Merits& merits, Test test) {
    unsigned bits = 0;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      if (test(merits[i])) bits |= 1 << i;
    }
    return bits;
  }

  /// Here `earlier` is over the threads before this one. Calls in a row alternate in `turn`.
  __device__ Tally sum_over_block(int x, int turn) const {
    const int in_warp = lane_prefix_sum(x, lane_);
    if (lane_ == kWarpSize - 1) shared_.of_warp[turn][warp_] = in_warp;
    __syncthreads();
    const int of_warp = lane_ < warps() ? shared_.of_warp[turn][lane_] : 0;
    return {__reduce_add_sync(kAllLanes, of_warp),
            __reduce_add_sync(kAllLanes, lane_ < warp_ ? of_warp : 0) + in_warp - x};
  }

  __device__ void clear_bins() const {
    auto* fours = reinterpret_cast<int4*>(shared_.bins[turn_]);
#pragma unroll 1
    for (int i = threadIdx.x; i < kBins / 4; i += blockDim.x) fours[i] = {};
  }

  /// Finds the bin of the `room`th highest merit that was counted, and begins the next pass.
  __device__ __forceinline__ Found end_pass(int room) {
    const int* bins = shared_.bins[turn_];
    int* bands = shared_.bands[turn_];
    __syncthreads();
#pragma unroll 1
    for (int band = warp_; band < kWarpSize; band += warps()) {
      const int2 two = reinterpret_cast<const int2*>(bins + band * kBandBins)[lane_];
      const int sum = __reduce_add_sync(kAllLanes, two.x + two.y);
      if (lane_ == 0) bands[band] = sum;
    }
    team_.sync();
    turn_ ^= 1;
    clear_bins();
    if (warp_ == warps() - 1) {
      const Found band = search<kWarpSize>(bands, room);
      Found bin = search<kBandBins>(bins + band.index * kBandBins, band.room);
      bin.index += band.index * kBandBins;
      bin.earlier_above += band.earlier_above;
      if (lane_ == 0) shared_.found = bin;
    }
    __syncthreads();
    return shared_.found;
  }

  /// By one warp, over the team's sums of kCount counters, from the last one down.
  template <int kCount>
  __device__ __forceinline__ Found search(const int* counters, int room) const {
    constexpr int kEach = kCount / kWarpSize;
    const int highest = kCount - 1 - kEach * lane_;
    Tally tallies[kEach] = {};
#pragma unroll 1
    for (int first = 0; first < team_.blocks; first += kBlocksAtOnce) {
#pragma unroll
      for (int j = 0; j < kBlocksAtOnce * kEach; ++j) {
        const int block = first + j / kEach, i = j % kEach;
        const int count = team_.read(counters[highest - i], min(block, team_.blocks - 1));
        if (block < team_.blocks) tallies[i].all += count;
        if (block < team_.rank) tallies[i].earlier += count;
      }
    }

    int own = 0;
#pragma unroll
    for (const Tally& tally : tallies) own += tally.all;
    room -= lane_prefix_sum(own, lane_) - own;
    const int finder = __ffs(__ballot_sync(kAllLanes, room <= own)) - 1;
    Found found{};
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (room > 0) found = {highest - i, room, tallies[i], found.earlier_above};
      room -= tallies[i].all;
      if (room > 0) found.earlier_above += tallies[i].earlier;
    }
    const auto share = [&](int x) { return __shfl_sync(kAllLanes, x, finder); };
    return {share(found.index),
            share(found.room),
            {share(found.there.all), share(found.there.earlier)},
            __reduce_add_sync(kAllLanes, found.earlier_above)};
  }

  Shared& shared_;
  Team team_;
  int warp_;
  int lane_;
  int turn_ = 0;
};

}  // namespace dropforge::sparse::cuda
