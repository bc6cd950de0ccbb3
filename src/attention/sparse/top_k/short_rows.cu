// The exact top-k of short rows. A warp holds a row's merits in registers, key i in lane i % 32,
// and finds the cut by bisection.

#include "attention/sparse/top_k/rank.h"
#include "core/elements.cuh"
#include "core/launch.cuh"
#include "core/warp.cuh"

namespace dropforge::sparse::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kLeastEach = 4;

/// A row of at most kEach keys to a lane.
template <int kEach>
class ShortRow {
 public:
  __device__ ShortRow(const RankedRow& row, int lane) : wanted_(row.wanted()), lane_(lane) {
    const auto exists = [&](int i) { return i * kWarpSize < row.size() - lane; };
    float scores[kEach];
    with_elements(row.scores().data, row.scores().dtype, [&]<class Element>(Element* data) {
      const Element* from = data + row.offset(lane);
      const int64_t step = kWarpSize * row.scores().head_stride;
      Element loaded[kEach] = {};
#pragma unroll
      for (int i = 0; i < kEach; ++i, from += step) {
        if (exists(i)) loaded[i] = *from;
      }
#pragma unroll
      for (int i = 0; i < kEach; ++i) scores[i] = loaded[i];
    });
#pragma unroll
    for (int i = 0; i < kEach; ++i) merits_[i] = exists(i) ? merit_of(scores[i]) : kNoMerit;
  }

  /// In rising order. Losers go past the list's end, which spares a branch.
  __device__ void list_winners(uint16_t* list) {
    const uint32_t least = least_winner();
    int place = 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const bool wins = merits_[i] >= least;
      const int own = number(wins, place);
      list[wins ? own : kShortRow + lane_] = i * kWarpSize + lane_;
    }
  }

 private:
  /// Numbers the lanes where `holds` from `next` on, and moves that past them.
  __device__ int number(bool holds, int& next) const {
    const unsigned lanes = __ballot_sync(kAllLanes, holds);
    const int own = next + __popc(lanes & ((1U << lane_) - 1));
    next += __popc(lanes);
    return own;
  }

  __device__ int count_from(uint32_t least) const {
    int count = 0;
#pragma unroll
    for (const uint32_t merit : merits_) {
      // The compiler's own form takes a third instruction.
      asm("{.reg .pred p; setp.ge.u32 p, %1, %2; @p add.s32 %0, %0, 1;}"
          : "+r"(count)
          : "r"(merit), "r"(least));
    }
    return __reduce_add_sync(kAllLanes, count);
  }

  /// A merit that exactly the winners reach, once the ties that lose have been struck out.
  __device__ uint32_t least_winner() {
    uint32_t best = kNoMerit;
#pragma unroll
    for (const uint32_t merit : merits_) best = max(best, merit);
    // Enough merits reach `low`, and only `above` exceed `high`. The lanes' own bests give a start
    // that spares most of the steps through the exponent.
    uint32_t low = wanted_ <= kWarpSize ? __reduce_min_sync(kAllLanes, best) : kNoMerit;
    uint32_t high = __reduce_max_sync(kAllLanes, best);
    int above = 0;
    while (low < high) {
      const uint32_t middle = high - (high - low) / 2;
      const int count = count_from(middle);
      if (count == wanted_) return middle;
      if (count > wanted_) {
        low = middle;
      } else {
        high = middle - 1;
        above = count;
      }
    }
#pragma unroll
    for (uint32_t& merit : merits_) {
      if (number(merit == low, above) >= wanted_ && merit == low) merit = kNoMerit;
    }
    return low;
  }

  uint32_t merits_[kEach];
  int wanted_;
  int lane_;
};

/// With the fewest registers that hold the row, whose length only the device knows.
template <int kEach = kLeastEach>
__device__ __forceinline__ void list_winners(const RankedRow& row, int lane, uint16_t* list) {
  if constexpr (kEach * kWarpSize < kShortRow) {
    if (row.size() > kEach * kWarpSize) return list_winners<2 * kEach>(row, lane, list);
  }
  ShortRow<kEach>(row, lane).list_winners(list);
}

__global__ void __launch_bounds__(kWarps* kWarpSize)
    short_rows_kernel(const __grid_constant__ Ranking p) {
  __shared__ uint16_t lists[kWarps][kShortRow + kWarpSize];
  const int warp = uniform_warp(), lane = threadIdx.x % kWarpSize;
  const int index = blockIdx.x * kWarps + warp;
  await_previous_kernel();
  if (index >= p.rows) return;
  const RankedRow row(p, index);
  if (row.wanted() > 0) list_winners(row, lane, lists[warp]);
  __syncwarp();
#pragma unroll 1
  for (int place = lane; place < row.wanted(); place += kWarpSize) {
    row.choose(place, lists[warp][place]);
  }
  row.finish(lane, kWarpSize);
}

}  // namespace

void launch_short_rows(const Ranking& p, const DeviceFacts& card, Stream stream) {
  launch("sparse: the top-k kernel for short rows", short_rows_kernel,
         {dim3(ceil_div(p.rows, kWarps)), kWarps * kWarpSize}, card, stream, p);
}

}  // namespace dropforge::sparse::cuda
