// From accumulators to `out`. They hold the transpose of a tile, so they pass through shared
// memory.
#pragma once

#include "gemm/cuda/ring.cuh"
#include "sm90/cluster.cuh"

namespace dropforge::gemm::cuda {

/// What turns a thread's sums in one slab into results.
struct Affine {
  float factor[2];
  float bias[2];

  Affine() = default;

  template <class Weights>
  __device__ Affine(const Params& p, const Work& work, const Weights& reader) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = min(work.row + reader.seat.row() + 8 * i, p.b.extent.rows - 1);
      factor[i] = reader.factor(i) * p.b.factor(work.batch, row) * p.a.factor(work.batch);
      bias[i] = work.first_step == 0 ? p.bias_of(work.batch, row) : 0.0F;
    }
  }

  /// Writes as many tokens of `sums` as the sheet takes, from `first` on, to `row` and row + 8.
  template <int kTokens, int kRows>
  __device__ __forceinline__ void spill(Sheet<kTokens, kRows>& sheet, const float* sums, int first,
                                        int row, int lane) const {
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i) {
      sheet.at[i / 4 * 8 + lane % 4 * 2 + i % 2][row + i / 2 % 2 * 8] =
          fmaf(sums[first / 2 + i], factor[i / 2 % 2], bias[i / 2 % 2]);
    }
  }
};

template <class Element>
__device__ __forceinline__ uint2 narrow(float4 y) {
  return {dropforge::pack<Element>(y.x, y.y), dropforge::pack<Element>(y.z, y.w)};
}

/// Stores the results of one token for four weight rows, from a multiple of four.
__device__ __forceinline__ void store_four(const Arguments& args, int l, int token, int row,
                                           float4 y) {
  const Dense& out = args.p.out;
  const bool gated = args.p.gated;
  const int left = args.p.b.extent.rows - row;
  if (left <= 0 || token >= out.extent.rows) return;
  if (gated) y = {gated_product(y.x, y.y), gated_product(y.z, y.w)};
  const int64_t first = out.strides.at(l, token, gated ? row / 2 : row);

  if (args.wide_stores && left >= 4) {
    const uint2 pairs = out.dtype == DType::kBFloat16 ? narrow<bf16>(y) : narrow<fp16>(y);
    uint16_t* to = static_cast<uint16_t*>(out.data) + first;
    if (gated) {
      *reinterpret_cast<uint32_t*>(to) = pairs.x;
    } else {
      *reinterpret_cast<uint2*>(to) = pairs;
    }
    return;
  }
  const int count = min(left, 4) / (gated ? 2 : 1);
#pragma unroll 1
  for (int i = 0; i < count; ++i, y = {y.y, y.z, y.w}) {
    with_elements(out.data, out.dtype, [&](auto* to) { to[first + i * out.strides.column] = y.x; });
  }
}

template <class C>
class Epilogue {
 public:
  __device__ Epilogue(const Arguments& args, Shared<C>& shared, const Work& work, int group,
                      int thread)
      : args_(args), shared_(shared), work_(work), group_(group), thread_(thread) {}

  /// For a persistent block, whose ring is filling for the next tile: through a small sheet.
  __device__ __forceinline__ void stream(const typename C::Sums& sums,
                                         const Affine (&affine)[C::kSlabs]) const {
    constexpr int kTokens = Shared<C>::kSheetTokens;
    constexpr int kSheets = C::kTokens / kTokens;
    auto& sheet = shared_.sheets[group_];
    const int row = Seat{0, thread_}.row();
#pragma unroll 1
    for (int n = 0; n < C::kSlabs * kSheets; ++n) {
      sync_threads<sm90::kWarpgroupSize>(kGroupBarrier + group_);
#pragma unroll
      for (int i = 0; i < C::kSlabs * kSheets; ++i) {
        if (i != n) continue;
        affine[i / kSheets].spill(sheet, sums[i / kSheets], i % kSheets * kTokens, row, thread_);
      }
      sync_threads<sm90::kWarpgroupSize>(kGroupBarrier + group_);
      const int first_row = work_.row + (group_ * C::kSlabs + n / kSheets) * kSlabRows;
      const int first_token = work_.token + n % kSheets * kTokens;
      const int column = thread_ % 16 * 4;
#pragma unroll
      for (int i = 0; i < kTokens; i += 8) {
        const int token = i + thread_ / 16;
        store_four(args_, work_.batch, first_token + token, first_row + column,
                   reinterpret_cast<const float4&>(sheet.at[token][column]));
      }
    }
  }

  /// For a block's only tile. The cluster's blocks lay out their partial sums, and each then adds
  /// up a share of them in the order of their ranks. If there are several, the other warps join
  /// the cluster's two barriers.
  __device__ __forceinline__ void combine(const typename C::Sums& sums,
                                          const Affine (&affine)[C::kSlabs]) const {
    sync_threads<kConsumers>(kConsumerBarrier);
#pragma unroll
    for (int s = 0; s < C::kSlabs; ++s) {
      const int row = Seat{group_ * C::kSlabs + s, thread_}.row();
      affine[s].spill(shared_.partial, sums[s], 0, row, thread_);
    }
    const int split = args_.schedule.split;
    split == 1 ? sync_threads<kConsumers>(kConsumerBarrier) : sm90::sync_cluster();

    constexpr int kPerToken = C::kRows / 4;
    const int warp = (group_ * sm90::kWarpgroupSize + thread_) / kWarpSize;
    const int items = min(C::kTokens, args_.p.out.extent.rows - work_.token) * kPerToken;
#pragma unroll 1
    for (int i = (warp * split + blockIdx.x % split) * kWarpSize + thread_ % kWarpSize; i < items;
         i += kConsumers * split) {
      const int token = i / kPerToken;
      const int row = i % kPerToken * 4;
      const auto& own = reinterpret_cast<const float4&>(shared_.partial.at[token][row]);
      store_four(args_, work_.batch, work_.token + token, work_.row + row, add_up(own, split));
    }
    __syncwarp();
    if (split > 1) sm90::sync_cluster();
  }

 private:
  static constexpr int kConsumerBarrier = 1;
  static constexpr int kGroupBarrier = 2;

  static __device__ __forceinline__ float4 add_up(const float4& own, int split) {
    if (split == 1) return own;
    float4 parts[kMaxSplit] = {};
#pragma unroll
    for (int rank = 0; rank < kMaxSplit; ++rank) {
      if (rank < split) parts[rank] = sm90::load_from_block(own, rank);
    }
    float4 sum = {};
#pragma unroll
    for (const float4& x : parts) sum = {sum.x + x.x, sum.y + x.y, sum.z + x.z, sum.w + x.w};
    return sum;
  }

  const Arguments& args_;
  Shared<C>& shared_;
  Work work_;
  int group_;
  int thread_;
};

}  // namespace dropforge::gemm::cuda
