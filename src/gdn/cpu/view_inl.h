// A tile's part of each argument, in fp32. Highway includes this once per instruction set.
#if defined(DROPFORGE_GDN_CPU_VIEW_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef DROPFORGE_GDN_CPU_VIEW_INL_H
#undef DROPFORGE_GDN_CPU_VIEW_INL_H
#else
#define DROPFORGE_GDN_CPU_VIEW_INL_H
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>

#include "core/dtype.h"
#include "gdn/cpu/gates.h"
#include "gdn/cpu/tile.h"

HWY_BEFORE_NAMESPACE();
namespace dropforge::gdn::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::ScalableTag<float> kTag;
using Vector = hn::Vec<hn::ScalableTag<float>>;
constexpr int kLanes = sizeof(Vector) / sizeof(float);

HWY_INLINE Vector load(const float* from) { return hn::LoadU(kTag, from); }
HWY_INLINE void store(Vector x, float* to) { hn::StoreU(x, kTag, to); }
HWY_INLINE Vector splat(float x) { return hn::Set(kTag, x); }
HWY_INLINE float total(Vector x) { return hn::GetLane(hn::SumOfLanes(kTag, x)); }

/// Elements of the caller's memory, `stride` apart.
struct Line {
  void* data;
  DType dtype;
  std::int64_t stride;
  int size;
};

HWY_INLINE Line line_at(void* base, DType dtype, std::int64_t at, std::int64_t stride, int size) {
  return {static_cast<std::byte*>(base) + at * dtype_size(dtype), dtype, stride, size};
}

HWY_INLINE void read(const Line line, float* HWY_RESTRICT to) {
  const auto* floats = static_cast<const float*>(line.data);
  const auto* halves = static_cast<const std::uint16_t*>(line.data);
  if (line.dtype == DType::kFloat32) {
    for (int i = 0; i < line.size; ++i) to[i] = floats[i * line.stride];
  } else if (line.dtype == DType::kBFloat16) {
    for (int i = 0; i < line.size; ++i) to[i] = from_bfloat16(halves[i * line.stride]);
  } else {
    for (int i = 0; i < line.size; ++i) to[i] = from_float16(halves[i * line.stride]);
  }
}

HWY_INLINE void write(const float* HWY_RESTRICT from, const Line line) {
  auto* floats = static_cast<float*>(line.data);
  auto* halves = static_cast<std::uint16_t*>(line.data);
  if (line.dtype == DType::kFloat32) {
    for (int i = 0; i < line.size; ++i) floats[i * line.stride] = from[i];
  } else if (line.dtype == DType::kBFloat16) {
    for (int i = 0; i < line.size; ++i) halves[i * line.stride] = to_bfloat16(from[i]);
  } else {
    for (int i = 0; i < line.size; ++i) halves[i * line.stride] = to_float16(from[i]);
  }
}

/// Both rows are zero from `size` up to a whole vector.
HWY_INLINE float dot(const float* a, const float* b, int size) {
  Vector sum = hn::Zero(kTag);
  for (int i = 0; i < size; i += kLanes) sum = hn::MulAdd(load(a + i), load(b + i), sum);
  return total(sum);
}

/// A token as the recurrence takes it: q and k normalised, and q scaled. The rest stays zero.
struct Token {
  HWY_ALIGN float q[kMaxHeadSize] = {};
  HWY_ALIGN float k[kMaxHeadSize] = {};
  HWY_ALIGN float decay[kMaxHeadSize] = {};
  HWY_ALIGN float v[kMaxTileRows] = {};  ///< becomes u
  HWY_ALIGN float out[kMaxTileRows] = {};
  float beta = 0.0F;
};

/// Finds a tile's part of each argument.
class TileView {
 public:
  TileView(const Params& p, const Tile& tile)
      : p_(p),
        tile_(tile),
        key_head_(tile.head / (p.value_heads / p.key_heads)),
        recorded_(p.journal.count(tile.number)),
        gates_(p, tile.head) {}

  void fetch(int t, Token& token) const {
    const int size = p_.key_size;
    if (p_.g.per_key) {
      for (int key = 0; key < size; ++key) token.decay[key] = gates_.decay(t, key);
    } else {
      std::fill_n(token.decay, size, gates_.decay(t, 0));
    }
    token.beta = gates_.beta(t);
    read(keys(p_.q, t), token.q);
    read(keys(p_.k, t), token.k);
    read(values(p_.v, t), token.v);
    normalise(token.q, p_.scale);
    normalise(token.k, 1.0F);
  }

  /// The rows that fetch and deliver will touch.
  [[nodiscard]] std::array<Line, 4> lines(int t) const {
    return {keys(p_.q, t), keys(p_.k, t), values(p_.v, t), values(p_.out, t)};
  }

  void deliver(int t, const Token& token) const {
    write(token.out, values(p_.out, t));
    if (const int step = t - tile_.sequence.begin; step < recorded_) record(step, token);
  }

  /// One of the tile's value rows, in a pool whose keys are contiguous.
  [[nodiscard]] Line state_row(const Pool& pool, std::int64_t slot, int row) const {
    const std::int64_t at = corner(pool, slot) + row * pool.value_stride;
    return line_at(pool.data, pool.dtype, at, 1, p_.key_size);
  }

  /// One key of each of the tile's value rows.
  [[nodiscard]] Line state_column(const Pool& pool, std::int64_t slot, int key) const {
    const std::int64_t at = corner(pool, slot) + key * pool.key_stride;
    return line_at(pool.data, pool.dtype, at, pool.value_stride, tile_.rows);
  }

 private:
  /// Of the tiles that share a decay or a key, the first records it.
  void record(int step, const Token& token) const {
    const JournalView& journal = p_.journal;
    const std::int64_t row = journal.row(tile_.number);
    std::copy_n(token.v, tile_.rows, journal.u.at(row, step, tile_.head) + tile_.first);
    if (tile_.first != 0) return;
    float* const decay = journal.decay.at(row, step, tile_.head);
    for (int key = 0; key < (p_.g.per_key ? p_.key_size : 1); ++key) {
      decay[key] =
          journal.log_decay ? gates_.log_decay(tile_.sequence.begin + step, key) : token.decay[key];
    }
    if (tile_.head % journal.group != 0) return;
    std::copy_n(token.k, p_.key_size, journal.k.at(row, step, tile_.head / journal.group));
  }

  [[nodiscard]] std::int64_t corner(const Pool& pool, std::int64_t slot) const {
    return slot * pool.slot_stride + tile_.head * pool.head_stride +
           tile_.first * pool.value_stride;
  }

  [[nodiscard]] Line keys(const Rows& rows, int t) const {
    const std::int64_t at = t * rows.token_stride + key_head_ * rows.head_stride;
    return line_at(rows.data, p_.dtype, at, 1, p_.key_size);
  }

  [[nodiscard]] Line values(const Rows& rows, int t) const {
    const std::int64_t at = t * rows.token_stride + tile_.head * rows.head_stride + tile_.first;
    return line_at(rows.data, p_.dtype, at, 1, tile_.rows);
  }

  void normalise(float* row, float factor) const {
    const int size = p_.key_size;
    if (p_.l2_norm) factor /= std::sqrt(dot(row, row, size) + p_.l2_norm_eps);
    if (factor == 1.0F) return;
    for (int i = 0; i < size; ++i) row[i] *= factor;
  }

  const Params& p_;
  const Tile& tile_;
  int key_head_;
  int recorded_;
  HeadGates gates_;
};

}  // namespace dropforge::gdn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
