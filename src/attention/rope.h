// A validated call of rope_and_append, and what it does to a token, which the CPU and CUDA share.
#pragma once

#include <cmath>
#include <cstdint>

#include "attention/runs.h"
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
  int items = 0;  ///< of a token. Each is two runs: some pairs, or neighbours past the pairs.
  Divisor per_head;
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
  bool wide = false;  ///< All have wide runs.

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

  template <int N>
  DROPFORGE_HOST_DEVICE void move(const Passage& s, const Token& t, int item) const {
    const int head = item / s.per_head;
    const int first = item % s.per_head * N;  // pair
    const bool halves = first < s.pairs && !interleaved;
    const int columns[] = {halves ? first : 2 * first, halves ? first + s.pairs : 2 * first + N};
    const bool both = columns[1] < s.in.width;
    Run<N> x[] = {load_run<N>(s.in, t.place, head, columns[0]),
                  load_run<N>(s.in, t.place, head, both ? columns[1] : columns[0])};
    if (first < s.pairs && t.angle >= 0) turn<N>(x, t.angle, first, s.in.dtype);
    DROPFORGE_UNROLL
    for (int i = 0; i < 2; ++i) {
      if (i == 1 && !both) break;
      if (s.out.data != nullptr) store_run<N>(s.out, t.place, head, columns[i], x[i]);
      if (s.cache.data == nullptr || t.stored.outer == kNoPage) continue;
      if (s.scale.data != nullptr) {
        const float scale = s.scale.value({}, 0);
        DROPFORGE_UNROLL
        for (int j = 0; j < N; ++j) x[i][j] /= scale;
      }
      store_run<N>(s.cache, t.stored, head, columns[i], x[i]);
    }
  }

 private:
  /// Leaves them rounded to `dtype`.
  template <int N>
  DROPFORGE_HOST_DEVICE void turn(Run<N> (&x)[2], int angle, int first, DType dtype) const {
    const Run<N> cosines = load_run<N>(cos, {0, angle}, 0, first);
    const Run<N> sines = load_run<N>(sin, {0, angle}, 0, first);
    const auto turn_pair = [&](int i, float& a, float& b) {
      Pair y{std::fma(a, cosines[i], -b * sines[i]), std::fma(b, cosines[i], a * sines[i])};
      if (dtype != DType::kFloat32) y = from_16_bits(to_16_bits(y, dtype), dtype);
      a = y.low, b = y.high;
    };
    if (interleaved) {
      DROPFORGE_UNROLL
      for (int i = 0; i < N; ++i)
        turn_pair(i, x[2 * i / N][2 * i % N], x[(2 * i + 1) / N][(2 * i + 1) % N]);
    } else {
      DROPFORGE_UNROLL
      for (int i = 0; i < N; ++i) turn_pair(i, x[0][i], x[1][i]);
    }
  }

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
