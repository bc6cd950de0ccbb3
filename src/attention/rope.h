// A validated call of rope_and_append, and what it does to a token, which the CPU and CUDA share.
#pragma once

#include <cmath>
#include <cstdint>

#include "attention/heads.h"
#include "core/indices.h"
#include "core/integers.h"

namespace dropforge::attention {

/// Integers by [outer, row]. Its data may be null.
struct Grid {
  Indices values;  ///< Its own stride is 1.
  std::int64_t outer_stride = 0;
  std::int64_t row_stride = 0;

  [[nodiscard]] DROPFORGE_HOST_DEVICE std::int64_t at(int outer, std::int64_t row,
                                                      std::int64_t absent) const {
    return values.at(outer * outer_stride + row * row_stride, absent);
  }
};

/// q, k or v, and where it goes. Any data may be null.
struct Passage {
  Heads in, out, cache, scale;
  int pairs = 0;  ///< that are turned
  Divisor per_head;

  /// An item is two columns: a pair, or neighbours past the pairs.
  [[nodiscard]] constexpr int items() const { return in.heads * ((in.width + 1) / 2); }
};

struct RopeParams {
  Passage q, k, v;
  int outer = 0;
  int rows = 0;
  Heads cos, sin;  ///< by [row, column]
  bool interleaved = false;
  Grid positions;
  bool positions_rise = false;  ///< along a row of tokens, from its first
  Grid slots;
  Grid pages;
  int table_size = 1;

  struct Token {
    Place place;
    int angle;     ///< its row of `cos`, or -1
    Place stored;  ///< Its page may be kNoPage.
  };

  [[nodiscard]] DROPFORGE_HOST_DEVICE Token token(std::int64_t index) const {
    constexpr std::int64_t kFar = std::int64_t{1} << 60;
    const Place at{static_cast<int>(index / rows), static_cast<int>(index % rows)};
    const std::int64_t first = positions.at(at.outer, at.row, -1);
    const std::int64_t slot = slots.at(at.outer, at.row, -1);
    const std::int64_t position =
        first < 0 || first > kFar ? -1 : first + (positions_rise ? at.row : 0);
    return {at, position < cos.rows ? static_cast<int>(position) : -1,
            stored_at(at.outer, slots.values.data != nullptr ? slot : position)};
  }

  DROPFORGE_HOST_DEVICE void move(const Passage& s, const Token& t, int item) const {
    const int head = item / s.per_head;
    const int i = item % s.per_head;
    const bool halves = i < s.pairs && !interleaved;
    const int columns[2] = {halves ? i : 2 * i, halves ? i + s.pairs : 2 * i + 1};
    const bool both = columns[1] < s.in.width;
    float x[2] = {s.in.value(t.place, head, columns[0]),
                  both ? s.in.value(t.place, head, columns[1]) : 0.0F};
    if (i < s.pairs && t.angle >= 0) {
      const float cosine = cos.value({0, t.angle}, 0, i);
      const float sine = sin.value({0, t.angle}, 0, i);
      const float a = x[0];
      x[0] = round_to(s.in.dtype, std::fma(a, cosine, -x[1] * sine));
      x[1] = round_to(s.in.dtype, std::fma(x[1], cosine, a * sine));
    }
    const bool stores = s.cache.data != nullptr && t.stored.outer != kNoPage;
    const float scale = s.scale.value_or(1.0F, {}, 0);
    DROPFORGE_UNROLL
    for (int j = 0; j < 2; ++j) {
      if (j == 1 && !both) break;
      if (s.out.data != nullptr) s.out.set(t.place, head, columns[j], x[j]);
      if (stores) s.cache.set(t.stored, head, columns[j], x[j] / scale);
    }
  }

 private:
  /// `index` is a slot or a position.
  [[nodiscard]] DROPFORGE_HOST_DEVICE Place stored_at(int request, std::int64_t index) const {
    if (k.cache.data == nullptr || index < 0) return {kNoPage};
    std::int64_t page = index / k.cache.rows;
    if (slots.values.data == nullptr)
      page = page < table_size ? pages.at(request, page, request) : kNoPage;
    if (page < 0 || page >= k.cache.outer) return {kNoPage};
    return {static_cast<int>(page), static_cast<int>(index % k.cache.rows)};
  }
};

}  // namespace dropforge::attention
