// The share of a piece that belongs to one quad of threads: two rows of 64 FP4 codes, 8 rows apart,
// which become 16 words in a row. All that is known of their order comes from tiles.h.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <utility>

#include "core/host_device.h"
#include "gemm/convert/stored.h"
#include "gemm/convert/task.h"
#include "gemm/tiles.h"

namespace dropforge::gemm::convert {

constexpr int kQuadWords = 16;
constexpr int kQuadRowStep = 8;

struct QuadRows {
  std::uint64_t stretches[2][tiles::kPieceSide / kStretch];
};

struct alignas(16) QuadWords {
  std::uint32_t at[kQuadWords];
};

template <bool kFolded>
class Quad {
 public:
  static DROPFORGE_HOST_DEVICE QuadWords pack(const QuadRows& rows) {
    QuadWords words{};
    for_each<4 * kQuadWords>([&](auto i) {
      constexpr Source kAt = source_of(i.value);
      const std::uint32_t byte = rows.stretches[kAt.row][kAt.stretch] >> kAt.shift & 0xFF;
      words.at[i.value / 4] |= byte << i.value % 4 * 8;
    });
    permute_bits<true>(words);
    return words;
  }

  static DROPFORGE_HOST_DEVICE QuadRows unpack(QuadWords words) {
    permute_bits<false>(words);
    QuadRows rows{};
    for_each<4 * kQuadWords>([&](auto i) {
      constexpr Source kAt = source_of(i.value);
      const std::uint64_t byte = words.at[i.value / 4] >> i.value % 4 * 8 & 0xFF;
      rows.stretches[kAt.row][kAt.stretch] |= byte << kAt.shift;
    });
    return rows;
  }

 private:
  struct Source {
    int row;
    int stretch;
    int shift;
  };

  /// Where byte i of the words comes from. In both orders two slots are one stored byte.
  static constexpr Source source_of(int i) {
    const tiles::Element at = tiles::element_in(kFolded, {i / 4, i % 4 * 2});
    return {at.row / kQuadRowStep, at.column / kStretch, at.column % kStretch * 4};
  }

  /// Of a word with slot s in nibble s, the bits that rotate left by `distance` into their places.
  static constexpr std::uint32_t movers(int distance) {
    std::uint32_t mask = 0;
    for (int bit = 0; bit < 32; ++bit) {
      if ((bit + distance) % 32 == tiles::bit_at(kFolded, bit / 4, bit % 4)) mask |= 1U << bit;
    }
    return mask;
  }

  template <bool kForwards>
  static DROPFORGE_HOST_DEVICE void permute_bits(QuadWords& words) {
    DROPFORGE_UNROLL
    for (std::uint32_t& word : words.at) {
      std::uint32_t moved = 0;
      for_each<32>([&](auto distance) {
        constexpr std::uint32_t kMask = movers(distance.value);
        moved |= kForwards ? std::rotl(word & kMask, distance.value)
                           : std::rotr(word, distance.value) & kMask;
      });
      word = moved;
    }
  }

  /// Calls `body` with each number below kCount, as a constant.
  template <int kCount, class Body>
  static DROPFORGE_HOST_DEVICE void for_each(Body body) {
    [&]<int... kI>(std::integer_sequence<int, kI...>) {
      (body(std::integral_constant<int, kI>{}), ...);
    }
    (std::make_integer_sequence<int, kCount>{});
  }
};

}  // namespace dropforge::gemm::convert
