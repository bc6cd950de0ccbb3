// Walks a block's units and their lists, and finds where the keys lie.
//
// A warpgroup looks up a batch of tiles at a time, a key to a thread, and each warp has a quarter
// of every tile's rows. A block of a cluster has its part of the tiles of each source.
#pragma once

#include <bit>

#include "attention/cuda/loads.cuh"
#include "attention/sparse/plan.h"
#include "core/launch.cuh"
#include "core/warp.cuh"
#include "sm90/wgmma.cuh"

namespace dropforge::sparse::cuda {

using attention::Range;
using attention::cuda::kZeros;
using sm90::kWarpgroupSize;

/// The block's first unit. Its others follow at steps of plan.clusters.
__device__ __forceinline__ int first_unit(const Plan& plan) {
  return blockIdx.x >> (__ffs(plan.parts) - 1);
}

__device__ __forceinline__ int own_part(const Plan& plan) { return blockIdx.x & (plan.parts - 1); }

constexpr int kLine = 128;

/// By a warp: asks the L2 for a unit's rows of a tensor that has q's axes.
__device__ __forceinline__ void hint_rows(const Plan& plan, const Unit& unit, const Heads& t,
                                          int lane) {
  const int bytes = t.dtype == DType::kFloat32 ? 4 : 2;
#pragma unroll 1
  for (int row = lane / 2; row < plan.rows_of(unit); row += kWarpSize / 2) {
    const int head = plan.params.query(unit.token, unit.kv_head, unit.first_row + row).head;
    const char* start = static_cast<const char*>(t.data) + t.index(unit.token, head) * bytes;
    const int end = (t.column_stride == 1 ? t.width : min(t.width, 1)) * bytes;
#pragma unroll 1
    for (int i = lane % 2 * kLine; i < end; i += 2 * kLine) hint_l2(start + i);
  }
}

/// Where a key's two halves start: its keys and its values, or its latent and its rotary columns,
/// in pieces of 16 bytes. Of a packed one, they are its row in those, and its scales in kScaleUnit.
struct Offsets {
  uint32_t first = kZeros;  ///< kZeros for a key that is skipped
  uint32_t second = kZeros;
};

struct Batch {
  Offsets key;    ///< the thread's
  int tiles = 0;  ///< 0 after the block's last unit
  int source;
  bool opens;  ///< its unit
  bool closes;
};

/// C is a stage's layout, as in a TeamConfig.
template <class C>
class Scout {
 public:
  static constexpr int kTiles = kWarpgroupSize / C::kKeys;  ///< of a batch
  static constexpr int kOwnRows = C::kKeys / 4;

  __device__ Scout(const Plan& plan, int warp, int lane)
      : plan_(plan), warp_(warp), lane_(lane), unit_(first_unit(plan)) {}

  static __device__ const Heads& second_half(const Source& s) {
    return C::kLatent ? s.k_rotary : s.v.heads;
  }

  /// Passes over batches that have no key, but leaves a tile to close each unit.
  __device__ __forceinline__ Batch next() {
    if (unit_ >= plan_.units) return {};
    for (const bool opens = source_ == 0 && tiles_.size() == 0;;) {
      if (tiles_.size() == 0) open_list();
      const int tiles = min(tiles_.size(), kTiles);
      const int slot = keys_.slot(own_key(), std::bit_cast<int64_t>(index_));
      tiles_.begin += tiles;
      fetch_index();
      const Offsets offsets = slot < 0 ? Offsets{} : locate(slot);
      const bool any = any_thread<kWarpgroupSize>(kBarrier, slot >= 0);
      const int source = source_;
      const bool closes = tiles_.size() == 0 && leave_list();
      if (any || closes) return {offsets, any ? tiles : 1, source, opens, closes};
    }
  }

 private:
  static constexpr int kBarrier = 2;

  __device__ int thread() const { return warp_ * kWarpSize + lane_; }
  __device__ int own_tile() const { return tiles_.begin + lane_ / kOwnRows; }
  __device__ unsigned own_key() const {
    return own_tile() * unsigned{C::kKeys} + warp_ * kOwnRows + lane_ % kOwnRows;
  }

  /// A batch ahead, since it queues behind the gathers. To extend its sign would be to wait for it,
  /// and without that a negative index is still out of range.
  __device__ __forceinline__ void fetch_index() {
    index_ = {~0U, 0};
    if (own_tile() >= tiles_.end || own_key() >= keys_.size()) return;
    const auto* words = static_cast<const uint32_t*>(keys_.address(own_key()));
    index_.x = __ldca(words);
    if (keys_.has_wide_indices()) index_.y = __ldca(words + 1);
  }

  __device__ __forceinline__ void open_list() {
    const Params& p = plan_.params;
    const Unit unit = plan_.unit(unit_);
    kv_head_ = unit.kv_head;
    keys_ = KeyList(p.sources[source_], unit.token, unit.kv_head);
    const int tiles = (keys_.size() + (C::kKeys - 1U)) / C::kKeys;
    const auto cut = [&](int part) { return tiles * part >> (__ffs(plan_.parts) - 1); };
    tiles_ = {cut(own_part(plan_)), cut(own_part(plan_) + 1)};
    fetch_index();

    const unsigned key = tiles_.begin * unsigned{C::kKeys} + thread() * (kLine / sizeof(int32_t));
    if (key < keys_.size()) hint_l2(keys_.address(key));
    if (source_ != 0) return;
    // What the unit's start and end read: a warp for each tensor.
    const Heads& t = warp_ == 0 ? p.q : warp_ == 1 ? p.q_rotary : warp_ == 2 ? p.gate : p.out;
    if (warp_ != 3 || p.accumulate) hint_rows(plan_, unit, t, lane_);
  }

  /// Returns whether it was its unit's last.
  __device__ __forceinline__ bool leave_list() {
    if (++source_ < plan_.sources) return false;
    source_ = 0;
    unit_ += plan_.clusters;
    return true;
  }

  __device__ __forceinline__ Offsets locate(int slot) const {
    using attention::cuda::pieces_before;
    const Source& s = plan_.params.sources[source_];
    const Place at{slot / s.k.page_size, slot % s.k.page_size};
    if (C::kLatent && s.k.format.bytes != 0) {
      const PackedToken token = s.k.token(at);
      const auto* start = static_cast<const uint8_t*>(s.k.heads.data);
      if constexpr (C::kDepth <= kTiles) {  // or the ring itself is far enough ahead
        hint(token.codes, s.k.format.row_bytes());
        if (s.k.format.scales_apart) hint_l2(token.scales);
      }
      return {uint32_t(size_t(token.codes - start) / 16),
              uint32_t(size_t(token.scales - start) / kScaleUnit)};
    }
    return {pieces_before<C::kBytes>(s.k.heads, at, kv_head_),
            pieces_before<C::kBytes>(second_half(s), at, kv_head_)};
  }

  /// For each line of a packed row.
  static __device__ __forceinline__ void hint(const void* row, int bytes) {
    constexpr int kLongest = kFormats[0].bytes;
    const int skew = reinterpret_cast<uintptr_t>(row) % kLine;
#pragma unroll
    for (int i = 0; i < kLongest + kLine; i += kLine) {
      if (i < skew + bytes) hint_l2(static_cast<const char*>(row) - skew + i);
    }
  }

  const Plan& plan_;
  int warp_;
  int lane_;
  int unit_;
  int source_ = 0;
  int kv_head_ = 0;
  KeyList keys_;
  Range tiles_;  ///< of those, which the block still has to look up
  uint2 index_;  ///< of the thread's key in the next batch
};

}  // namespace dropforge::sparse::cuda
