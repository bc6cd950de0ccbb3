// From accumulators to `out`. They hold the transpose of a tile, so they pass through shared
// memory.
#pragma once

#include "gemm/cuda/ring.cuh"
#include "gemm/cuda/stores.cuh"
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

/// A thread's place in `out`: four weight rows from a multiple of four, for a tile's tokens.
class Outlet {
 public:
  __device__ Outlet(const Arguments& args, const Work& work, int row, int tokens)
      : args_(args),
        first_(args.p.out.strides.at(work.batch, work.token, args.p.gated ? row / 2 : row)),
        rows_(args.p.b.extent.rows - row),
        tokens_(rows_ > 0 ? min(args.p.out.extent.rows - work.token, tokens) : 0) {}

  /// Result i is for the tile's token `token + i * apart`. Taking several at once keeps the choices
  /// out of the way of the stores.
  template <int kCount>
  __device__ __forceinline__ void store(float4 (&results)[kCount], int token, int apart) const {
    const Dense& out = args_.p.out;
    const bool gated = args_.p.gated;
    if (gated) {
#pragma unroll
      for (float4& y : results) y = {gate(y.x, y.y), gate(y.z, y.w)};
    }
    if (!args_.wide_stores || rows_ < 4) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) store_singly(results[i], token + i * apart);
      return;
    }
    uint2 pairs[kCount];
    narrow(pairs, results, out.dtype);
    uint16_t* to = static_cast<uint16_t*>(out.data) + first_ + token * out.strides.row;
#pragma unroll
    for (int i = 0; i < kCount; ++i, to += apart * out.strides.row) {
      const bool exists = token + i * apart < tokens_;
      if (exists && gated) *reinterpret_cast<uint32_t*>(to) = pairs[i].x;
      if (exists && !gated) *reinterpret_cast<uint2*>(to) = pairs[i];
    }
  }

 private:
  static __device__ __forceinline__ float gate(float x, float up) {
    return __fdividef(x, 1 + __expf(-x)) * up;
  }

  __device__ __forceinline__ void store_singly(float4 y, int token) const {
    const Dense& out = args_.p.out;
    const int count = token < tokens_ ? min(rows_, 4) >> int{args_.p.gated} : 0;
    cuda::store_singly(out, first_ + token * out.strides.row, y, count);
  }

  const Arguments& args_;
  int64_t first_;
  int rows_;    ///< from its first to the last of B
  int tokens_;  ///< of the tile, up to the last that it stores
};

template <class C>
class Epilogue {
 public:
  __device__ Epilogue(const Arguments& args, Shared<C>& shared, const Work& work, int group,
                      int thread)
      : args_(args), shared_(shared), work_(work), group_(group), thread_(thread) {}

  /// For a persistent block, whose ring is filling for the next tile: through a small sheet.
  __device__ __forceinline__ void stream(const typename C::Sums& sums,
                                         const Affine (&affine)[C::kSlabs]) const {
    constexpr int kTokens = C::Outbox::kHeight;
    constexpr int kSheets = C::kTokens / kTokens;
    auto& sheet = shared_.outboxes[group_];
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
      const int column = thread_ % 16 * 4;
      float4 results[kTokens / 8];
#pragma unroll
      for (int i = 0; i < kTokens / 8; ++i) results[i] = sheet.four(8 * i + thread_ / 16, column);
      const int slab = group_ * C::kSlabs + n / kSheets;
      Outlet(args_, work_, work_.row + slab * kSlabRows + column, C::kTokens)
          .store(results, n % kSheets * kTokens + thread_ / 16, 8);
    }
  }

  /// For a block's only tile. The cluster's blocks lay out their partial sums, and each then adds
  /// up a share of the tokens, in the order of their ranks.
  __device__ __forceinline__ void combine(const typename C::Sums& sums,
                                          const Affine (&affine)[C::kSlabs]) const {
    sync_threads<kConsumers>(kConsumerBarrier);
#pragma unroll
    for (int s = 0; s < C::kSlabs; ++s) {
      const int row = Seat{group_ * C::kSlabs + s, thread_}.row();
      affine[s].spill(shared_.partial, sums[s], 0, row, thread_);
    }
    constexpr int kPerToken = C::kRows / 4;
    const Schedule& schedule = args_.schedule;
    const int split = schedule.cluster.split;
    const int thread = group_ * sm90::kWarpgroupSize + thread_;
    const int column = thread % kPerToken * 4;
    const int tokens = min(C::kTokens, args_.p.out.extent.rows - work_.token);
    const int rank = schedule.rank(blockIdx.x);
    const int end = schedule.share(tokens, rank + 1);
    const Outlet outlet(args_, work_, work_.row + column, end);
    int token = schedule.share(tokens, rank) + thread / kPerToken;
    split == 1 ? sync_threads<kConsumers>(kConsumerBarrier) : sm90::sync_cluster();

#pragma unroll 1
    for (; token < end; token += kTokensAtOnce * kApart) {
      const float4* own = &shared_.partial.four(token, column);
      float4 results[kTokensAtOnce] = {};
      if (split == 1) {
#pragma unroll
        for (int i = 0; i < kTokensAtOnce; ++i) results[i] = own[i * kFoursApart];
      } else {
        add_up(results, own, end - token);
      }
      outlet.store(results, token, kApart);
    }
  }

 private:
  static constexpr int kApart = kConsumers / (C::kRows / 4);  ///< a thread's tokens
  static constexpr int kFoursApart = kApart * sizeof(Shared<C>::partial.at[0]) / sizeof(float4);
  // Loads in flight. A small tile has few tokens for each thread, and is split among more blocks.
  static constexpr int kTokensAtOnce = std::clamp(C::kTokens / kApart / 2, 1, 8);
  static constexpr int kRanksAtOnce = std::max(kMaxSplit / kTokensAtOnce, 2);

  /// Sums for tokens that are `left` or more past the first mean nothing.
  __device__ __forceinline__ void add_up(float4 (&sums)[kTokensAtOnce], const float4* own,
                                         int left) const {
    const int split = args_.schedule.cluster.split;
    float4 parts[kRanksAtOnce][kTokensAtOnce] = {};
#pragma unroll 1
    for (int first = 0; first < split; first += kRanksAtOnce) {
#pragma unroll
      for (int r = 0; r < kRanksAtOnce && first + r < split; ++r) {
        const uint32_t there = sm90::address_in_block(own, first + r);
#pragma unroll
        for (int i = 0; i < kTokensAtOnce; ++i) {
          if (i * kApart < left) parts[r][i] = sm90::load_from_block(there + i * kFoursApart * 16);
        }
      }
#pragma unroll
      for (int r = 0; r < kRanksAtOnce && first + r < split; ++r) {
#pragma unroll
        for (int i = 0; i < kTokensAtOnce; ++i) {
          const float4 x = parts[r][i];
          sums[i] = {sums[i].x + x.x, sums[i].y + x.y, sums[i].z + x.z, sums[i].w + x.w};
        }
      }
    }
  }

  const Arguments& args_;
  Shared<C>& shared_;
  Work work_;
  int group_;
  int thread_;
};

}  // namespace dropforge::gemm::cuda
