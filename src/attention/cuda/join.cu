// Joins the parts of the units that shares.cuh cut. The n slots of a unit each take an n-th of its
// results, so every block reads as much as one part holds, however the keys fell.

#include "attention/cuda/arguments.cuh"
#include "attention/cuda/results.cuh"
#include "attention/cuda/softmax.cuh"

namespace dropforge::attention::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kRun = 8;        ///< an item's neighbouring columns
constexpr int kInFlight = 10;  ///< parts that a thread loads at once
/// Lanes with the same item share its parts. Neighbours have different ones, to read whole sectors.
static_assert(kMaxParts <= kInFlight * kWarpSize / 2);

/// Of numbers below 2^16, which a float divides faster than the integer unit.
__device__ __forceinline__ int small_quotient(int x, int y) {
  return static_cast<int>(__fdividef(x + 0.5F, y));
}

template <class Element>
__global__ void __launch_bounds__(kThreads)
    join_kernel(const __grid_constant__ Params p, const __grid_constant__ Split split) {
  // The parts were described before this kernel could start. One block must outlast the last
  // kernel.
  forget_stale_reads();
  const Part part = split.parts[blockIdx.x];
  if (part.tiles.size() == 0) {
    if (blockIdx.x == 0) await_previous_kernel();
    return;
  }
  const int block = blockIdx.x / 2;
  const int first_share = unsigned(part.tiles.begin) / part.share_size;
  const int parts = unsigned(part.tiles.end - 1) / part.share_size - first_share + 1;
  const int runs = p.v.width / kRun;
  const int items = min(p.rows(part.request) - part.first_row, split.rows) * runs;
  const int each = 2 * small_quotient(items + 2 * parts - 1, 2 * parts);
  const int first = (block / split.by_siblings - first_share) * each;
  const int end = min(first + each, items);
  const int first_row =
      2 * (first_share * split.siblings + block % split.by_siblings) * split.rows;  // of its slots
  const int lane = threadIdx.x % kWarpSize;
  const int item_bits = __clz((parts - 1) / kInFlight) - 27;  // of a lane's number
  const int apart = kWarpSize >> item_bits;                   // a thread's parts
  await_previous_kernel();

  for (int base = first + (threadIdx.x / kWarpSize << item_bits); base < end;
       base += kThreads / kWarpSize << item_bits) {
    const int item = base + (lane & ((1 << item_bits) - 1));
    const int row = small_quotient(min(item, end - 1), runs);
    const int column = (min(item, end - 1) - row * runs) * kRun;
    float logs[kInFlight];
    Vector<uint32_t, kRun / 2> values[kInFlight];
    float peak = -kInfinity;
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      // A unit's first part is its block's last. Past the unit's last part, that is read again.
      const int n = (lane >> item_bits) + i * apart;
      const unsigned at =
          first_row + (n == 0 ? 1 : 2 * min(n, parts - 1) * split.siblings) * split.rows + row;
      logs[i] = n < parts ? split.logs[at] : -kInfinity;
      values[i] = reinterpret_cast<const Vector<uint32_t, kRun / 2>*>(
          split.outs)[at * runs + column / kRun];
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) peak = fmaxf(peak, logs[i]);
#pragma unroll 1
    for (int bit = 1 << item_bits; bit < kWarpSize; bit *= 2)
      peak = fmaxf(peak, __shfl_xor_sync(kAllLanes, peak, bit));

    float sums[kRun + 1] = {};  // with that of the shares last
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const float share = share_of(logs[i], peak);
#pragma unroll
      for (int j = 0; j < kRun / 2; ++j) {
        const float2 pair = unpack<Element>(values[i].at[j]);
        sums[2 * j] += share * pair.x;
        sums[2 * j + 1] += share * pair.y;
      }
      sums[kRun] += share;
    }
#pragma unroll 1
    for (int bit = 1 << item_bits; bit < kWarpSize; bit *= 2) {
#pragma unroll
      for (int j = 0; j <= kRun; ++j) sums[j] += __shfl_xor_sync(kAllLanes, sums[j], bit);
    }
    if (item >= end || lane >> item_bits != 0) continue;
    const auto out = Row<Element>::whole(p, part.request, part.kv_head, part.first_row + row,
                                         {peak, sums[kRun]}, 1.0F, column == 0);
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
