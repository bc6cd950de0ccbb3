// Deals the scores out among blocks, from ranges that the host never sees.
//
// Bands of rows are dealt to crews of blocks, so that no block has more rows to look at than
// threads. For a few hundred rows, the grid is one crew. In a band, neighbours whose keys
// overlap make one pass over those keys. A crew's passes lie end to end, and each of its blocks
// takes an equal share. No score depends on another, so any tile may be a share's last.
#pragma once

#include "attention/sparse/indexer/plan.h"
#include "core/warp.cuh"

namespace dropforge::sparse::indexer {

/// Where a row's scores go.
struct alignas(16) Row {
  float* scores = nullptr;  ///< at key 0, which may have no column
  Range keys;               ///< only those that have one

  static __device__ __forceinline__ Row of(const Scoring& p, int row) {
    const Range keys = p.ranges.of(row, p.keys);
    const int origin = p.from_start ? keys.begin : 0;
    return {static_cast<float*>(p.out.data) + ((row - p.first_row) * p.out.row_stride - origin),
            Range::within(origin + min(p.columns, p.keys - origin), keys.begin, keys.end)};
  }
};

/// What a block has of a pass.
struct Pass {
  const Row* rows;
  int first_row;
  int row_count;
  int panels;
  int request;  ///< -1 if the table lacks it
  Range tiles;
};

/// It lies in shared memory. A seat is the place of one of the crew's rows.
class Schedule {
 public:
  /// By the whole block, of kCrewRows threads.
  __device__ __forceinline__ void make(const Plan& plan) {
    const int seat = threadIdx.x;
    const int row = row_at(plan, seat);
    look_up(plan.p, row, seat);
    if (seat == 0) seats_ = {};
    __syncthreads();

    const bool leads = seat % plan.by_band_rows == 0 || !follows(seat);
    Range keys = rows_[seat].keys;
    int count = 1;
    for (; leads && (seat + count) % plan.by_band_rows != 0 && follows(seat + count); ++count) {
      const Range more = rows_[seat + count].keys;
      keys = {min(keys.begin, more.begin), max(keys.end, more.end)};
    }
    const Range tiles{keys.begin / kTileKeys, (keys.end + kTileKeys - 1) / kTileKeys};
    const int tile_cost = kLoadCost + panels_for(plan, count);
    const int cost = leads && keys.size() > 0 ? kOpeningCost + tiles.size() * tile_cost : 0;

    const auto [from, to] = share_from(cost, plan);
    Entry entry{.first_row = row, .row_count = count};
    if (max(from, int64_t{0}) < min(to, int64_t{cost})) {
      const auto tile_at = [&](int spent) {
        return tiles.begin + int(unsigned(max(spent - kOpeningCost, 0)) / tile_cost);
      };
      entry.tiles = {from < 0 ? tiles.begin : tile_at(from), to > cost ? tiles.end : tile_at(to)};
      if (from >= 0) seats_.begin = seat;
      if (to <= cost) seats_.end = seat + 1;
    }
    entries_[seat] = entry;
    __syncthreads();
  }

  /// Calls body(pass) for each of the block's. By whole warps.
  template <class Body>
  __device__ __forceinline__ void for_each_pass(const Plan& plan, Body body) const {
#pragma unroll 1
    for (int seat = uniform(seats_.begin); seat < uniform(seats_.end);) {
      const Entry entry = entries_[seat];
      const int count = uniform(entry.row_count);
      const Range tiles{uniform(entry.tiles.begin), uniform(entry.tiles.end)};
      if (tiles.size() > 0) {
        body(Pass{rows_ + seat, entry.first_row, count, panels_for(plan, count), requests_[seat],
                  tiles});
      }
      seat += count;
    }
  }

 private:
  // In units of one panel's product with a tile.
  static constexpr int kLoadCost = 2;     ///< of a tile
  static constexpr int kOpeningCost = 4;  ///< of a pass
  static constexpr int kWarps = kCrewRows / kWarpSize;

  struct alignas(16) Entry {
    Range tiles;
    int first_row;
    int row_count;
  };

  struct Share {
    int64_t from, to;
  };

  static __device__ int uniform(int x) { return __shfl_sync(kAllLanes, x, 0); }

  static __device__ int panels_for(const Plan& plan, int rows) {
    return ((rows - 1) >> plan.row_bits) + 1;
  }

  /// A spare seat gets a row that the call lacks. Dealing from the last band, and to and fro, evens
  /// out causal rows.
  static __device__ __forceinline__ int row_at(const Plan& plan, int seat) {
    const int round = seat / plan.by_band_rows;
    if ((round + 1) * plan.band_rows > kCrewRows) return -1;
    const int crew = blockIdx.x;
    const int dealt = round * plan.crews + (round % 2 == 0 ? crew : plan.crews - 1 - crew);
    const int last = (plan.p.first_row + plan.p.rows - 1) / plan.by_band_rows;
    return (last - dealt) * plan.band_rows + seat % plan.by_band_rows;
  }

  __device__ __forceinline__ void look_up(const Scoring& p, int row, int seat) {
    const bool exists = row >= p.first_row && row < p.first_row + p.rows;
    const int request = exists ? p.pages.requests.at(row / p.pages.rows_each, row) : -1;
    rows_[seat] = exists ? Row::of(p, row) : Row{};
    requests_[seat] = request < p.pages.count ? request : -1;
  }

  /// Whether a row can join the pass of the one before it.
  __device__ __forceinline__ bool follows(int seat) const {
    if (seat == kCrewRows || requests_[seat] != requests_[seat - 1]) return false;
    const Range a = rows_[seat - 1].keys, b = rows_[seat].keys;
    return max(a.begin, b.begin) < min(a.end, b.end);
  }

  /// The block's share of all threads' costs, counted from where this thread's begins.
  __device__ __forceinline__ Share share_from(int cost, const Plan& plan) {
    const int warp = threadIdx.x / kWarpSize;
    const int lane = threadIdx.x % kWarpSize;
    const int64_t through = lane_prefix_sum<int64_t>(cost, lane);
    if (lane == kWarpSize - 1) warp_costs_[warp] = through;
    __syncthreads();
    const int64_t warps = lane_prefix_sum(lane < kWarps ? warp_costs_[lane] : 0, lane);
    const int64_t total = __shfl_sync(kAllLanes, warps, kWarps - 1);
    const int64_t start = __shfl_sync(kAllLanes, warps, warp) - warp_costs_[warp] + through - cost;
    // A fixed-point fraction spares every block two long divisions before its first load.
    const auto cut = [&](int member) {
      constexpr int kPoint = 20;
      return (total * ((member << kPoint) / plan.by_members) >> kPoint) - start;
    };
    return {cut(blockIdx.y), cut(blockIdx.y + 1)};
  }

  Row rows_[kCrewRows];
  Entry entries_[kCrewRows];  ///< Only those of a pass's first row count.
  int requests_[kCrewRows];
  int64_t warp_costs_[kWarps];
  Range seats_;  ///< from the share's first pass to its last
};

}  // namespace dropforge::sparse::indexer
