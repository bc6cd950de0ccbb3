// A validated call of sparse attention, as every backend takes it.
#pragma once

#include <array>
#include <bit>
#include <cmath>

#include "attention/params.h"
#include "attention/sparse/cache.h"
#include "attention/sparse/integers.h"
#include "attention/total.h"

namespace dropforge::sparse {

/// One cache, and each query's keys in it.
struct Source {
  Cache k, v;
  Heads k_rotary;
  Integers indices, lengths, starts, ends;
  int width = 0;  ///< of `indices`; 0 if the call has no such source
  int run = 1;
};

/// The keys of one query and key head in a source. Some of them are skipped, such as those that
/// fill each run up to a power of two.
class KeyList {
 public:
  KeyList() = default;

  DROPFORGE_HOST_DEVICE KeyList(const Source& s, Place token, int kv_head)
      : indices_(s.indices.row(token.outer, token.row, kv_head)),
        start_(s.starts.at(0, token.outer, token.row)),
        step_(s.run) {
    const int end = std::min(s.ends.at(kMostIndices, token.outer, token.row), s.k.slots());
    const int count =
        attention::clip(s.lengths.at(s.width, token.outer, token.row, kv_head), s.width);
    room_ = start_ < 0 ? 0 : std::max(end - start_, 0);
    // A run stops at the end, so a long one costs only the keys that it has.
    const int run = std::min(step_, room_);
    if (run == 0 || count == 0) return;
    shift_ = std::bit_width<unsigned>(run - 1);
    size_ = ((count - 1) << shift_) + run;
  }

  [[nodiscard]] constexpr int size() const { return size_; }
  [[nodiscard]] DROPFORGE_HOST_DEVICE const void* address(int key) const {
    return indices_.address(key >> shift_);
  }

  [[nodiscard]] constexpr bool has_wide_indices() const { return indices_.dtype == DType::kInt64; }

  /// -1 for one that is skipped.
  [[nodiscard]] DROPFORGE_HOST_DEVICE int slot(int key) const {
    return slot(key, indices_.at(key >> shift_, -1));
  }

  /// The same from the index at its address.
  [[nodiscard]] DROPFORGE_HOST_DEVICE int slot(int key, std::int64_t index) const {
    const int within = key - (key >> shift_ << shift_);
    if (index < 0 || index >= room_ || within >= step_) return -1;
    const std::int64_t offset = std::int64_t{static_cast<int>(index)} * step_ + within;
    return offset < room_ ? start_ + static_cast<int>(offset) : -1;
  }

  /// The same keys by their indices, each of which names a range of slots.
  [[nodiscard]] constexpr int runs() const { return ((size_ - 1) >> shift_) + 1; }
  [[nodiscard]] DROPFORGE_HOST_DEVICE attention::Range run(int nth) const {
    const std::int64_t index = indices_.at(nth, -1);
    if (index < 0 || index >= room_ || index * step_ >= room_) return {};
    const int offset = static_cast<int>(index) * step_;
    return {start_ + offset, start_ + offset + std::min(step_, room_ - offset)};
  }

 private:
  Indices indices_;
  int start_ = 0;
  int step_ = 1;
  int room_ = 0;  ///< slots from the start on
  int shift_ = 0;
  int size_ = 0;
};

struct Params {
  Heads q, q_rotary, out, max_logits, gate;
  std::array<Source, 2> sources;
  int group_size = 1;  ///< query heads to a key head
  float scale = 1.0F;
  float out_scale = 1.0F;
  bool sigmoid = false;
  bool accumulate = false;
  attention::Ending ending;

  [[nodiscard]] constexpr int tokens() const { return q.outer * q.rows; }
  [[nodiscard]] constexpr Place token(int i) const { return {i / q.rows, i % q.rows}; }

  /// A key head's rows are the heads of its group. These two are what dense attention's parts ask.
  [[nodiscard]] constexpr int rows(Place /*token*/) const { return group_size; }
  [[nodiscard]] constexpr attention::Query query(Place token, int kv_head, int row) const {
    return {.token = 0, .head = kv_head * group_size + row, .place = token};
  }

  /// For a total whose peak is the highest score.
  DROPFORGE_HOST_DEVICE void store_logits(attention::Total total, Place token, int head) const {
    ending.store_lse(total, token, head);
    if (max_logits.data == nullptr) return;
    static_cast<float*>(max_logits.data)[max_logits.index(token, head)] = total.peak / kLog2E;
  }

  DROPFORGE_HOST_DEVICE void store(Place token, int head, int column, float result) const {
    result *= out_scale;
    if (gate.data != nullptr) {
      const float g = gate.value(token, head, column);
      result = round_to(out.dtype, result) * (sigmoid ? 1 / (1 + std::exp(-g)) : g);
    }
    out.set(token, head, column, accumulate ? out.value(token, head, column) + result : result);
  }
};

}  // namespace dropforge::sparse
