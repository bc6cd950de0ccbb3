// Joins the parts of the units that shares.cuh cut. The n slots of a unit each take an n-th of its
// results, so every block reads as much as one part holds, however the keys fell.

#include "attention/cuda/arguments.cuh"
#include "attention/cuda/results.cuh"
#include "attention/cuda/softmax.cuh"

namespace dropforge::attention::cuda {
namespace {

constexpr int kThreads = 512;
constexpr int kRun = 8;       ///< an item's neighbouring columns
constexpr int kInFlight = 5;  ///< parts that a thread loads at once
static_assert(kMaxParts <= kInFlight * kWarpSize);

using Run = Vector<float, kRun>;

template <class Element>
__global__ void __launch_bounds__(kThreads)
    join_kernel(const __grid_constant__ Params p, const __grid_constant__ Split split) {
  await_previous_kernel();
  const Part part = split.parts[blockIdx.x];
  if (part.parts == 0) return;
  const int runs = p.v.width / kRun;
  const int items = min(p.rows(part.request) - part.first_row, split.rows) * runs;
  const int each = ceil_div(items, part.parts);
  const int first = (blockIdx.x / 2 - part.first_block) / split.siblings * each;
  const int end = min(first + each, items);
  // Neighbouring lanes share an item's parts.
  const int lane_bits = 32 - __clz((part.parts - 1) / kInFlight);
  const int lanes = 1 << lane_bits;

  for (int base = first + (threadIdx.x / kWarpSize * kWarpSize >> lane_bits); base < end;
       base += kThreads >> lane_bits) {
    const int item = base + (threadIdx.x % kWarpSize >> lane_bits);
    const int row = min(item, end - 1) / runs;
    const int column = min(item, end - 1) % runs * kRun;
    Total totals[kInFlight];
    Run values[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int n = (threadIdx.x & (lanes - 1)) + i * lanes;
      const int at =
          (2 * (part.first_block + n * split.siblings) + (n == 0 ? 1 : 0)) * split.rows + row;
      if (n >= part.parts) continue;
      totals[i] = split.totals[at];
      values[i] = reinterpret_cast<const Run&>(split.sums[int64_t{at} * p.v.width + column]);
    }
    float peak = -kInfinity;
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) peak = fmaxf(peak, totals[i].peak);
#pragma unroll 1
    for (int bit = 1; bit < lanes; bit *= 2)
      peak = fmaxf(peak, __shfl_xor_sync(kAllLanes, peak, bit));

    float sums[kRun + 1] = {};  // with that of the weights last
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const float share = share_of(totals[i], peak);
#pragma unroll
      for (int j = 0; j < kRun; ++j) sums[j] += share * values[i].at[j];
      sums[kRun] += share * totals[i].sum;
    }
#pragma unroll 1
    for (int bit = 1; bit < lanes; bit *= 2) {
#pragma unroll
      for (int j = 0; j <= kRun; ++j) sums[j] += __shfl_xor_sync(kAllLanes, sums[j], bit);
    }
    if (item >= end || (threadIdx.x & (lanes - 1)) != 0) continue;
    const FinalRow<Element> out(p, part.request, part.kv_head, part.first_row + row,
                                {peak, sums[kRun]}, column == 0);
    out.store(column, {sums[0], sums[1], sums[2], sums[3]});
    out.store(column + 4, {sums[4], sums[5], sums[6], sums[7]});
  }
}

}  // namespace

void launch_join(const Launch& to) {
  with_element(to, [&]<class Element>() {
    launch("attention: the join kernel", join_kernel<Element>, {dim3(2 * to.plan.blocks), kThreads},
           to.card, to.stream, to.plan.params, to.plan.split);
  });
}

}  // namespace dropforge::attention::cuda
