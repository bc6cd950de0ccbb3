// From a warpgroup's sums to `out`. They hold the transpose of a tile, so they pass through a sheet
// of shared memory, from which a thread takes four neighbouring weight rows of a token.
#pragma once

#include "gemm/convert/pairs.h"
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
        args_.p.gated ? store<true>(rows, first) : store<false>(rows, first);
      }
    }
  }

 private:
  static constexpr int kHeight = C::Outbox::kHeight;
  static constexpr int kSheets = C::kTokens / kHeight;                   ///< of a slab
  static constexpr int kApart = sm90::kWarpgroupSize / (kSlabRows / 4);  ///< a thread's tokens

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

  template <bool kGated>
  __device__ __forceinline__ void store(const Rows& rows, int first) const {
    const Dense& out = args_.p.out;
#pragma unroll
    for (int i = 0; i < kHeight / kApart; ++i) {
      const int line = i * kApart + thread_ / (kSlabRows / 4);
      if (first + line >= tokens_) break;
      auto y = std::bit_cast<std::array<float, 4>>(sheet_.four(line, column()));
      const float factor = ticket_.factors[first + line];
#pragma unroll
      for (int j = 0; j < 4; ++j) y[j] = fmaf(y[j] * factor, rows.factor[j], rows.bias[j]);
      if (kGated) y = {gate(y[0], y[1]), gate(y[2], y[3])};

      const int64_t at = rows.first + ticket_.targets[first + line] * out.strides.row;
      if (!args_.wide_stores || rows.count < 4) {
        store_singly({y[0], y[1], y[2], y[3]}, at, min(rows.count, 4) >> int{kGated});
        continue;
      }
      const auto two = [&](int j) { return convert::to_16_bits({y[j], y[j + 1]}, out.dtype); };
      void* to = static_cast<uint16_t*>(out.data) + at;
      if (kGated) *static_cast<uint32_t*>(to) = two(0);
      if (!kGated) *static_cast<uint2*>(to) = {two(0), two(2)};
    }
  }

  __device__ __forceinline__ float gate(float even, float odd) const {
    return args_.g.gated(even, odd, [](float x) { return __fdividef(1.0F, 1 + __expf(-x)); });
  }

  __device__ __forceinline__ void store_singly(float4 y, int64_t at, int count) const {
    const Dense& out = args_.p.out;
#pragma unroll 1
    for (int i = 0; i < count; ++i, at += out.strides.column, y = {y.y, y.z, y.w}) {
      with_elements(out.data, out.dtype, [&](auto* to) { to[at] = y.x; });
    }
  }

  const Arguments& args_;
  typename C::Outbox& sheet_;
  const Ticket<C::kTokens>& ticket_;
  int tokens_;
  int group_;
  int thread_;
};

}  // namespace dropforge::gemm::grouped
