// A validated call of sparse attention, as every backend takes it.
#pragma once

#include <array>
#include <cmath>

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

/// The keys of one query and key head in a source. Some of them are skipped.
class KeyList {
 public:
  DROPFORGE_HOST_DEVICE KeyList(const Source& s, Place token, int kv_head)
      : s_(s),
        token_(token),
        kv_head_(kv_head),
        start_(s.starts.at(0, token.outer, token.row)),
        end_(s.ends.at(kMostIndices, token.outer, token.row)),
        // A run stops at the end, so a long one costs only the keys that it has.
        run_(std::max(std::min(s.run, end_ - start_), 0)),
        count_(std::min(std::max(s.lengths.at(s.width, token.outer, token.row, kv_head), 0),
                        s.width)) {}

  [[nodiscard]] constexpr int size() const { return start_ < 0 ? 0 : count_ * run_; }

  /// kNoPage for one that is skipped.
  [[nodiscard]] DROPFORGE_HOST_DEVICE Place operator[](int key) const {
    const int index = s_.indices.at(-1, token_.outer, token_.row, kv_head_, key / run_);
    const std::int64_t slot = start_ + std::int64_t{index} * s_.run + key % run_;
    return s_.k.place(index >= 0 && slot < end_ ? slot : -1);
  }

 private:
  const Source& s_;
  Place token_;
  int kv_head_, start_, end_, run_, count_;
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
