// What fills the caches: the quantiser of packed tokens, and the mean of a group's keys.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "attention/sparse/cache.h"
#include "attention/sparse/integers.h"
#include "attention/sparse/piece.h"

namespace dropforge::sparse {

/// An item is kRun columns of a token. A row is filled up to a multiple of kMostItems, so that on a
/// card the items of a block are an aligned group of lanes.
struct Append {
  static constexpr int kRun = 16;
  static constexpr int kMostItems = 8;  ///< of a block

  int rows = 0;
  int columns = 0;
  Heads x;  ///< Its heads are the columns.
  Integers slots;
  Cache cache;

  template <class Real>
  DROPFORGE_HOST_DEVICE void run(int row, int item) const {
    const Format& format = cache.format;
    const int first = item * kRun;
    if (first >= format.width) return;
    const Values values = load(row, first);
    const Place at = cache.place(slots.at(-1, row));
    if (at.outer == kNoPage) return;
    const auto [codes, scales, plain] = cache.token(at);
    if (first >= format.coded) {
      return store<16>(plain + (first - format.coded), values,
                       [](Pair pair) { return to_16_bits(pair, DType::kBFloat16); });
    }

    const float scale = scale_for(std::bit_cast<float>(largest_of_block(row, first, values)));
    if (first % format.block == 0) store_scale(scale, scales, first / format.block);
    if (format.is_fp4()) {
      store<4>(codes + first / 2, values, [&](Pair pair) {
        return to_e2m1(pair.low / scale) | to_e2m1(pair.high / scale) << 4;
      });
    } else {
      store<8>(codes + first, values, [&](Pair pair) {
        return to_e4m3_pair({pair.low / scale, pair.high / scale});
      });
    }
  }

 private:
  using Values = std::array<float, kRun>;

  /// With one choice of dtype for all, so that their loads go out together.
  [[nodiscard]] DROPFORGE_HOST_DEVICE Values load(int row, int first) const {
    Values values;
    if (dtype_size(x.dtype) == 2) {
      std::array<std::uint16_t, kRun> bits;
      DROPFORGE_UNROLL
      for (int i = 0; i < kRun; ++i)
        bits[i] = static_cast<const std::uint16_t*>(x.data)[x.index({0, row}, first + i)];
      DROPFORGE_UNROLL
      for (int i = 0; i < kRun; ++i) values[i] = from_16_bits(bits[i], x.dtype).low;
    } else {
      DROPFORGE_UNROLL
      for (int i = 0; i < kRun; ++i) values[i] = x.value({0, row}, first + i);
    }
    return values;
  }

  /// As bits, in which a NaN is the largest.
  static DROPFORGE_HOST_DEVICE std::uint32_t largest_of(const Values& values) {
    std::uint32_t largest = 0;
    DROPFORGE_UNROLL
    for (const float value : values) largest = std::max(largest, magnitude_bits(value));
    return largest;
  }

  [[nodiscard]] DROPFORGE_HOST_DEVICE std::uint32_t largest_of_block([[maybe_unused]] int row,
                                                                     [[maybe_unused]] int first,
                                                                     const Values& own) const {
    const int block = cache.format.block;
    std::uint32_t largest = largest_of(own);
#ifdef __CUDA_ARCH__
    const int lanes = block / kRun;
    const unsigned group = ((1U << lanes) - 1) << (threadIdx.x % 32 & -lanes);
    for (int bit = 1; bit < lanes; bit *= 2)
      largest = max(largest, __shfl_xor_sync(group, largest, bit));
#else
    for (int i = kRun; i < block; i += kRun)
      largest = std::max(largest, largest_of(load(row, first ^ i)));
#endif
    return largest;
  }

  /// In words, which a page's alignment allows. encode(pair) gives kBits for each value.
  template <int kBits, class Encode>
  static DROPFORGE_HOST_DEVICE void store(void* to, const Values& values, Encode encode) {
    std::array<std::uint32_t, kRun * kBits / 32> words{};
    DROPFORGE_UNROLL
    for (int i = 0; i < kRun; i += 2)
      words[i * kBits / 32] |= std::uint32_t(encode(Pair{values[i], values[i + 1]}))
                               << i * kBits % 32;
    DROPFORGE_UNROLL
    for (std::size_t i = 0; i < words.size(); ++i) static_cast<std::uint32_t*>(to)[i] = words[i];
  }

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

  DROPFORGE_HOST_DEVICE void store_scale(float scale, std::uint8_t* scales, int block) const {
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
