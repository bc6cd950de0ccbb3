// What fills the caches: the quantiser of packed tokens, and the mean of a group's keys.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>

#include "attention/sparse/cache.h"
#include "attention/sparse/integers.h"
#include "attention/sparse/piece.h"

namespace dropforge::sparse {

/// An item is kRun columns of a token. Each finds its block's scale for itself.
struct Append {
  static constexpr int kRun = 16;

  int rows = 0;
  int columns = 0;
  Heads x;  ///< Its heads are the columns.
  Integers slots;
  Cache cache;

  template <class Real>
  DROPFORGE_HOST_DEVICE void run(int row, int item) const {
    const Place at = cache.place(slots.at(-1, row));
    if (at.outer == kNoPage) return;
    const Format& format = cache.format;
    const auto [codes, scales, plain] = cache.token(at);
    const auto value = [&](int column) { return x.value({0, row}, column); };
    const int first = item * kRun;
    if (first >= format.coded) {
      for (int i = first; i < first + kRun; ++i) plain[i - format.coded] = to_bfloat16(value(i));
      return;
    }

    const int block = first / format.block;
    std::uint32_t largest = 0;
    for (int i = 0; i < format.block; ++i) {
      largest = std::max(largest, magnitude_bits(value(block * format.block + i)));
    }
    const float scale = scale_for(std::bit_cast<float>(largest));
    if (first % format.block == 0) store(scale, scales, block);
    for (int i = first; i < first + kRun; i += 2) {
      const float low = value(i) / scale, high = value(i + 1) / scale;
      if (format.is_fp4()) {
        codes[i / 2] = to_e2m1(low) | to_e2m1(high) << 4;
      } else {
        codes[i] = to_e4m3(low);
        codes[i + 1] = to_e4m3(high);
      }
    }
  }

 private:
  /// NaN for a block that is not all finite, so that it reads back as such.
  [[nodiscard]] DROPFORGE_HOST_DEVICE float scale_for(float largest) const {
    if (magnitude_bits(largest) >= kInfinityBits) return kNan;
    if (cache.format.is_fp4()) {
      return from_e4m3(to_e4m3(std::fmax(largest / kLargestE2M1, 0x1p-9F)));
    }
    if (cache.format.scale == Format::Scale::kFloat)
      return std::fmax(largest, 1e-4F) / kLargestE4M3;
    // Adding a full mantissa carries into the exponent of all but a power of two.
    const std::uint32_t bits = magnitude_bits(std::fmax(largest / kLargestE4M3, 1e-4F));
    return std::bit_cast<float>((bits + 0x7FFFFF) & kInfinityBits);
  }

  DROPFORGE_HOST_DEVICE void store(float scale, std::uint8_t* scales, int block) const {
    const Format& format = cache.format;
    if (format.is_fp4()) {
      scales[block] = to_e4m3(scale);
    } else if (format.scale == Format::Scale::kE8M0) {
      scales[block] = to_e8m0(scale);
      if (block == 0 && format.coded < format.width) scales[format.scale_bytes - 1] = 0;  // padding
    } else {
      reinterpret_cast<float*>(scales)[block] = scale;
    }
  }
};

/// An item is one column of one head of a group, or if it is `wide` a Piece of them.
struct Pool {
  int rows = 0;
  int columns = 0;
  int members = 0;
  bool wide = false;
  Cache cache;
  Integers slots;
  Heads out;

  template <class Real>
  DROPFORGE_HOST_DEVICE void run(int group, int item) const {
    const int first = wide ? item * Piece::kColumns : item;
    const int head = first / out.width, column = first % out.width;
    wide ? pool_piece<Real>(group, head, column) : pool_column<Real>(group, head, column);
  }

 private:
  [[nodiscard]] DROPFORGE_HOST_DEVICE Place member(int group, int i) const {
    const int slot = slots.at(-1, group, std::min(i, members - 1));
    return cache.place(i < members ? slot : -1);
  }

  template <class Real>
  DROPFORGE_HOST_DEVICE void pool_column(int group, int head, int column) const {
    Real sum = 0;
    int count = 0;
    for (int i = 0; i < members; ++i) {
      const Place at = member(group, i);
      if (at.outer == kNoPage) continue;
      sum += cache.value(at, head, column);
      ++count;
    }
    out.set({0, group}, head, column, sum / std::max(count, 1));
  }

  /// Long groups make few items, so each keeps several members' loads in flight.
  template <class Real>
  DROPFORGE_HOST_DEVICE void pool_piece(int group, int head, int column) const {
    constexpr int kAtOnce = 8;
    std::array<Real, Piece::kColumns> sums{};
    int count = 0;
    for (int first = 0; first < members; first += kAtOnce) {
      std::array<Place, kAtOnce> places;
      std::array<Piece, kAtOnce> pieces;
      DROPFORGE_UNROLL
      for (int i = 0; i < kAtOnce; ++i) places[i] = member(group, first + i);
      DROPFORGE_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        if (places[i].outer == kNoPage) continue;
        pieces[i] = Piece::load(cache.heads, places[i], head, column);
        ++count;
      }
      DROPFORGE_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        const Piece::Floats values = pieces[i].widen(cache.heads.dtype);
        DROPFORGE_UNROLL
        for (int j = 0; j < Piece::kColumns; ++j) sums[j] += values[j];
      }
    }
    Piece::Floats means;
    DROPFORGE_UNROLL
    for (int j = 0; j < Piece::kColumns; ++j) means[j] = sums[j] / std::max(count, 1);
    attention::store_run<Piece::kColumns>(out, {0, group}, head, column, means);
  }
};

}  // namespace dropforge::sparse
