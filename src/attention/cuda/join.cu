// Joins the parts of the units that shares.cuh cut. The n slots of a unit each take an n-th of its
// results, so every block reads as much as one part holds, however the keys fell.

#include "attention/cuda/arguments.cuh"
#include "core/warp.cuh"

namespace dropforge::attention::cuda {
namespace {

constexpr int kThreads = 512;
constexpr int kRun = 8;       ///< an item's neighbouring columns
constexpr int kInFlight = 5;  ///< parts that a thread loads at once

using Run = Vector<float, kRun>;

struct Sums {
  Total total;
  Run values{};

  __device__ __forceinline__ void add(const Sums& other) {
    const auto [own, theirs] = total.add(other.total);
#pragma unroll
    for (int i = 0; i < kRun; ++i) values.at[i] = values.at[i] * own + other.values.at[i] * theirs;
  }

  __device__ __forceinline__ Sums of_lane_apart(int bit) const {
    const auto swap = [&](float x) { return __shfl_xor_sync(kAllLanes, x, bit); };
    Sums other{{swap(total.peak), swap(total.sum)}};
#pragma unroll
    for (int i = 0; i < kRun; ++i) other.values.at[i] = swap(values.at[i]);
    return other;
  }
};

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
  const int lane_bits = min(32 - __clz((part.parts - 1) / kInFlight), 5);
  const int lanes = 1 << lane_bits;

  for (int base = first + (threadIdx.x / kWarpSize * kWarpSize >> lane_bits); base < end;
       base += kThreads >> lane_bits) {
    const int item = base + (threadIdx.x % kWarpSize >> lane_bits);
    const int row = min(item, end - 1) / runs;
    const int column = min(item, end - 1) % runs * kRun;
    Sums sums;
    for (int i = threadIdx.x % lanes; i < part.parts; i += kInFlight * lanes) {
      Sums loaded[kInFlight];
#pragma unroll
      for (int j = 0; j < kInFlight; ++j) {
        const int n = i + j * lanes;
        if (n >= part.parts) continue;
        const int at =
            (2 * (part.first_block + n * split.siblings) + (n == 0 ? 1 : 0)) * split.rows + row;
        loaded[j] = {split.totals[at],
                     reinterpret_cast<const Run&>(split.sums[int64_t{at} * p.v.width + column])};
      }
#pragma unroll
      for (const Sums& other : loaded) sums.add(other);
    }
    for (int bit = 1; bit < lanes; bit *= 2) sums.add(sums.of_lane_apart(bit));
    if (item >= end || threadIdx.x % lanes != 0) continue;

    const Query query = p.query(part.request, part.kv_head, part.first_row + row);
    const float factor =
        p.ending.factor(sums.total, query.head) * p.value_scale(part.request, part.kv_head);
    const auto two = [&](int i) {
      return pack<Element>(sums.values.at[i] * factor, sums.values.at[i + 1] * factor);
    };
    reinterpret_cast<uint4&>(
        static_cast<Element*>(p.out.data)[p.out.index(query.place, query.head, column)]) = {
        two(0), two(2), two(4), two(6)};
    if (column == 0) p.ending.store_lse(sums.total, query.place, query.head);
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
