// The gates of the branches that dense attention computes, in one pass over the result:
//
//   out = gate out + other_gate other
#pragma once

#include <array>

#include "attention/requests.h"
#include "attention/sparse/piece.h"

namespace dropforge::sparse::native {

using attention::Heads;
using attention::Place;

/// An item is one column of a token's head, or if it is `wide` kPieces of its Pieces. Those lie
/// apart, so that neighbouring items fill whole sectors.
struct Mix {
  static constexpr int kPieces = 4;

  int rows = 0;
  int columns = 0;
  bool wide = false;
  int head_items = 1;
  Divisor by_head_items;
  Divisor by_length;
  Heads out, gate;
  Heads other, other_gate;  ///< absent if there is only one such branch
  /// TokenMap's. Dense attention does not write padding, which becomes zeros here.
  const attention::Range* keys = nullptr;

  template <class Real>
  DROPFORGE_HOST_DEVICE void run(int token, int item) const {
    const Place at{token / by_length, token % by_length};
    const int head = item / by_head_items, part = item % by_head_items;
    if (wide) return mix_pieces(token, at, head, part);
    const float more = other.data == nullptr ? 0 : other.value(at, head, part);
    out.set(at, head, part, weights(token, at, head)(out.value(at, head, part), more));
  }

 private:
  struct Weights {
    bool padding;
    float own, other;

    constexpr float operator()(float x, float y) const { return padding ? 0 : own * x + other * y; }
  };

  [[nodiscard]] DROPFORGE_HOST_DEVICE Weights weights(int token, Place at, int head) const {
    return {keys[token].end == 0, gate.value(at, head), other_gate.value_or(0, at, head)};
  }

  DROPFORGE_HOST_DEVICE void mix_pieces(int token, Place at, int head, int part) const {
    const auto column = [&](int i) { return (part + i * head_items) * Piece::kColumns; };
    std::array<Piece, kPieces> owns, others;
    DROPFORGE_UNROLL
    for (int i = 0; i < kPieces; ++i) {
      if (column(i) >= out.width) continue;
      owns[i] = Piece::load(out, at, head, column(i));
      if (other.data != nullptr) others[i] = Piece::load(other, at, head, column(i));
    }
    const Weights mixed = weights(token, at, head);
    DROPFORGE_UNROLL
    for (int i = 0; i < kPieces; ++i) {
      if (column(i) >= out.width) continue;
      Piece::Floats sums = owns[i].widen(out.dtype);
      const Piece::Floats more = others[i].widen(out.dtype);
      DROPFORGE_UNROLL
      for (int j = 0; j < Piece::kColumns; ++j) sums[j] = mixed(sums[j], more[j]);
      attention::store_run<Piece::kColumns>(out, at, head, column(i), sums);
    }
  }
};

}  // namespace dropforge::sparse::native
