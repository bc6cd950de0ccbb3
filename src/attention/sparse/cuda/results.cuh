// From a row's sums of values to `out`, directly or by joining the parts of a cluster.
#pragma once

#include <utility>

#include "attention/cuda/results.cuh"
#include "attention/cuda/softmax.cuh"
#include "attention/sparse/cuda/launch.cuh"
#include "attention/sparse/cuda/scout.cuh"
#include "sm90/cluster.cuh"

namespace dropforge::sparse::cuda {

using attention::Total;
using attention::cuda::Row;

/// For a call with no gate that does not accumulate. `row` counts in the unit, and of the threads
/// that share it, one must lead.
template <class Element>
__device__ __forceinline__ Row<Element> row_of(const Params& p, const Unit& unit, int row,
                                               Total total, bool leads) {
  const int head = p.query(unit.token, unit.kv_head, unit.first_row + row).head;
  if (unit.first_row + row >= p.group_size) return {};
  if (leads) p.store_logits(total, unit.token, head);
  return {static_cast<Element*>(p.out.data) + p.out.index(unit.token, head),
          p.ending.factor(total, head) * p.out_scale, p.out.width};
}

/// By a warp, whose lanes have four neighbouring columns of each 128.
template <class Element, int kRuns>
__device__ __forceinline__ void store_row(const Params& p, const Unit& unit, int row, Total total,
                                          const float4 (&runs)[kRuns], int lane) {
  const int head = p.query(unit.token, unit.kv_head, unit.first_row + row).head;
  Row<Element> to = row_of<Element>(p, unit, row, total, lane == 0);
  const float factor = std::exchange(to.factor, 1.0F);
  const bool gated = p.gate.data != nullptr;
#pragma unroll
  for (int i = 0; i < kRuns; ++i) {
    const int column = 4 * (i * kWarpSize + lane);
    if (column >= to.width) return;
    uint32_t gates[4] = {};
#pragma unroll
    for (int j = 0; j < 4 && gated; ++j) {
      gates[j] = load_bits(p.gate.data, p.gate.dtype, p.gate.index(unit.token, head, column + j));
    }
    const uint2 held = p.accumulate ? *reinterpret_cast<const uint2*>(to.to + column) : uint2{};
    const auto finish = [&](float sum, uint32_t gate_bits, float before) {
      if (!gated) return before + sum * factor;
      const float gate = widen(gate_bits, p.gate.dtype);
      return before + unpack<Element>(pack<Element>(sum * factor, 0)).x *
                          (p.sigmoid ? __fdividef(1, 1 + __expf(-gate)) : gate);
    };
    const float2 low = unpack<Element>(held.x), high = unpack<Element>(held.y);
    to.store(column, {finish(runs[i].x, gates[0], low.x), finish(runs[i].y, gates[1], low.y),
                      finish(runs[i].z, gates[2], high.x), finish(runs[i].w, gates[3], high.y)});
  }
}

/// What a block of a cluster makes of its keys. It takes the place of the stages, once those are
/// done with.
template <int kRows, int kColumns>
struct Part {
  static constexpr int kRuns = kColumns / (4 * kWarpSize);

  float sums[kRows][kColumns + 8];  ///< The padding spreads a fragment's rows over the banks.
  float4 totals[kRows];             ///< the peak and the sum, in a size that another block can load

  /// The buffers follow one another.
  template <class First, class... Rest>
  static __device__ Part& over(First& first, Rest&... /*rest*/) {
    static_assert(sizeof(Part) <= (sizeof(First) + ... + sizeof(Rest)));
    return reinterpret_cast<Part&>(first);
  }

  __device__ float4& run(int row, int i, int lane) {
    return reinterpret_cast<float4*>(sums[row])[i * kWarpSize + lane];
  }

  /// By each block's attending warps, which take a row each at a time. All others stand by.
  template <class Element>
  __device__ __forceinline__ void join(const Plan& plan, int warp, int lane) {
    const Unit unit = plan.unit(first_unit(plan));
    const auto of_part = [&](const float4& own, int part) {
      return sm90::load_from_block(sm90::address_in_block(&own, part));
    };
    sm90::sync_cluster();
#pragma unroll 1
    for (int row = warp * plan.parts + own_part(plan); row < plan.rows_of(unit);
         row += kAttendingWarps * plan.parts) {
      const int part = lane % kMostParts;
      const float4 own =
          part < plan.parts ? of_part(totals[row], part) : float4{-attention::kInfinity};
      const float peak = lane_max<1, kMostParts>(own.x);
      const float share = attention::cuda::share_of(own.x, peak);
      float4 runs[kRuns] = {};
#pragma unroll 2
      for (int i = 0; i < plan.parts; ++i) {
        const float by = __shfl_sync(kAllLanes, share, i);
#pragma unroll
        for (int j = 0; j < kRuns; ++j) {
          const float4 x = of_part(run(row, j, lane), i);
          float4& y = runs[j];
          y = {fmaf(by, x.x, y.x), fmaf(by, x.y, y.y), fmaf(by, x.z, y.z), fmaf(by, x.w, y.w)};
        }
      }
      store_row<Element>(plan.params, unit, row, {peak, lane_sum<1, kMostParts>(share * own.y)},
                         runs, lane);
    }
    sm90::meet_cluster();
  }

  static __device__ __forceinline__ void stand_by() {
    sm90::sync_cluster();
    sm90::meet_cluster();
  }
};

}  // namespace dropforge::sparse::cuda
