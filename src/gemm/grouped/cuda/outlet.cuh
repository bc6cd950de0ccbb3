// From a warpgroup's sums to `out`. They hold the transpose of a tile, so they pass through a sheet
// of shared memory, from which a thread takes four neighbouring weight rows of a token.
#pragma once

#include "gemm/cuda/stores.cuh"
#include "gemm/grouped/cuda/ring.cuh"

namespace dropforge::gemm::grouped {

template <class C>
class Outlet {
 public:
  __device__ Outlet(const Arguments& args, Shared<C>& shared, const Ticket<C::kTokens>& ticket,
                    int tokens, int group, int thread)
      : args_(args),
        sheet_(shared.outboxes[group]),
        ticket_(ticket),
        tokens_(tokens),
        group_(group),
        thread_(thread) {}

  __device__ __forceinline__ void run(const typename C::Sums& sums) const {
#pragma unroll 1
    for (int slab = 0; slab < C::kSlabs; ++slab) {
      const Rows rows = rows_from(ticket_.row + (group_ * C::kSlabs + slab) * kSlabRows + column());
#pragma unroll 1
      for (int first = 0; first < tokens_; first += kHeight) {
        meet();
        spill(sums, slab * kSheets + first / kHeight);
        meet();
        store(rows, first);
      }
    }
  }

 private:
  static constexpr int kHeight = C::Outbox::kHeight;
  static constexpr int kSheets = C::kTokens / kHeight;                   ///< of a slab
  static constexpr int kApart = sm90::kWarpgroupSize / (kSlabRows / 4);  ///< a thread's tokens
  static constexpr int kAtOnce = kHeight / kApart;

  /// A thread's four.
  struct Rows {
    int count;      ///< from its first to the last of B
    int64_t first;  ///< in `out`, for row 0
    float factor[4];
    float bias[4];
  };

  __device__ int column() const { return thread_ % (kSlabRows / 4) * 4; }
  __device__ void meet() const { sync_threads<sm90::kWarpgroupSize>(cuda::kGroupBarrier + group_); }

  __device__ __forceinline__ Rows rows_from(int first) const {
    const Params& p = args_.p;
    const int n = p.b.extent.rows;
    const int expert = ticket_.expert;
    Rows rows{n - first, p.out.strides.at(args_.g.batch(expert), 0, first >> int{p.gated})};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = args_.g.weight_row(min(first + i, n - 1), n);
      rows.factor[i] = C::kDirect ? args_.b_row_scales.at(expert, row, 0) : p.b.factor(expert, row);
      rows.bias[i] = p.bias_of(expert, row);
    }
    return rows;
  }

  /// Fills the sheet for the n-th time. The pin keeps the compiler from merging these branches into
  /// an index, which would move the sums to local memory.
  template <int kIndex = 0>
  __device__ __forceinline__ void spill(const typename C::Sums& sums, int n) const {
    if constexpr (kIndex + 1 < C::kSlabs * kSheets) {
      if (n > kIndex) return spill<kIndex + 1>(sums, n);
    }
    float y[kHeight / 2];
#pragma unroll
    for (int i = 0; i < kHeight / 2; ++i) {
      y[i] = sums[kIndex / kSheets][kIndex % kSheets * kHeight / 2 + i];
    }
    const int row = Seat{0, thread_}.row();
#pragma unroll
    for (int i = 0; i < kHeight / 2; ++i) {
      sheet_.at[i / 4 * 8 + thread_ % 4 * 2 + i % 2][row + i / 2 % 2 * 8] = y[i];
    }
    sm90::pin(y);
  }

  /// Each choice is made once for all of a thread's tokens, so that their loads and stores overlap.
  __device__ __forceinline__ void store(const Rows& rows, int first) const {
    const Dense& out = args_.p.out;
    const bool gated = args_.p.gated;
    const int line = thread_ / (kSlabRows / 4);
    const int left = tokens_ - first - line;
    float4 results[kAtOnce];
    int targets[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const float4 x = sheet_.four(line + i * kApart, column());
      const float factor = ticket_.factors[first + line + i * kApart];
      const auto linear = [&](float sum, int j) {
        return fmaf(sum * factor, rows.factor[j], rows.bias[j]);
      };
      results[i] = {linear(x.x, 0), linear(x.y, 1), linear(x.z, 2), linear(x.w, 3)};
      targets[i] = ticket_.targets[first + line + i * kApart];
    }
    if (gated) {
#pragma unroll
      for (float4& y : results) y = {gate(y.x, y.y), gate(y.z, y.w)};
    }
    const auto place = [&](int i) { return rows.first + uint32_t(targets[i]) * out.strides.row; };
    if (!args_.wide_stores || rows.count < 4) {
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        cuda::store_singly(out, place(i), results[i],
                           i * kApart < left ? min(rows.count, 4) >> int{gated} : 0);
      }
      return;
    }
    uint2 pairs[kAtOnce];
    cuda::narrow(pairs, results, out.dtype);
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      void* to = static_cast<uint16_t*>(out.data) + place(i);
      if (i * kApart < left && gated) *static_cast<uint32_t*>(to) = pairs[i].x;
      if (i * kApart < left && !gated) *static_cast<uint2*>(to) = pairs[i];
    }
  }

  __device__ __forceinline__ float gate(float even, float odd) const {
    return args_.g.gated(even, odd, [](float x) { return __fdividef(1.0F, 1 + __expf(-x)); });
  }

  const Arguments& args_;
  typename C::Outbox& sheet_;
  const Ticket<C::kTokens>& ticket_;
  int tokens_;
  int group_;
  int thread_;
};

}  // namespace dropforge::gemm::grouped
