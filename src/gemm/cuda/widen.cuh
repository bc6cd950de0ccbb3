// Widens FP4 codes in registers, eight to a word.
//
// A code's sign in bit 15 and its other bits in 8 to 6 are a bfloat16 of 2^-126 times its value:
// subnormal for 0.5, and so exact for every code. A multiplication then brings in the scale.
#pragma once

#include <array>
#include <bit>
#include <cstdint>

#include "core/elements.cuh"
#include "gemm/tiles.h"

namespace dropforge::gemm::cuda {

using Pairs = std::array<uint32_t, 4>;

constexpr uint32_t kBothHalves = 0x00010001;
constexpr uint32_t kCodeBits = 0x81C0 * kBothHalves;

/// A packed word. Three pairs are rotations of that pattern; no fourth rotation fits between them.
/// So the last pair takes the gaps, and one multiplication shifts its bits by three distances.
constexpr Pairs spread_packed(uint32_t word) {
  const uint32_t gaps = word & 0x001B * kBothHalves;
  return {word & kCodeBits, std::rotr(word, 3) & kCodeBits, std::rotr(word, 6) & kCodeBits,
          gaps * (1 << 3 | 1 << 8 | 1 << 14) & kCodeBits};
}

/// A word of nibbles as checkpoints have them. Pair i is nibbles i and i + 4.
constexpr Pairs spread_nibbles(uint32_t word) {
  const auto low = [](uint32_t x) { return (x & 0x0F * kBothHalves) * (1 << 6 | 1 << 12); };
  const auto high = [](uint32_t x) { return (x & 0xF0 * kBothHalves) * (1 << 2 | 1 << 8); };
  return {low(word) & kCodeBits, high(word) & kCodeBits, low(word >> 8) & kCodeBits,
          high(word >> 8) & kCodeBits};
}

/// Tries each code in each slot, among neighbours of each code.
constexpr bool spreads_every_code() {
  for (int trial = 0; trial < tiles::kWordSlots * 16 * 16; ++trial) {
    uint32_t packed = 0;
    uint32_t nibbles = 0;
    Pairs expected{};
    for (int slot = 0; slot < tiles::kWordSlots; ++slot) {
      const uint32_t code = (slot == trial / 256 ? trial : trial / 16) % 16;
      packed |= tiles::deposit(false, slot, code);
      nibbles |= code << 4 * (slot / 2 + slot % 2 * 4);
      expected[slot / 2] |= ((code & 8) << 12 | (code & 7) << 6) << slot % 2 * 16;
    }
    if (spread_packed(packed) != expected || spread_nibbles(nibbles) != expected) return false;
  }
  return true;
}

/// Picks four of the eight bytes by the low four nibbles of `selectors`. A nibble's top bit asks
/// for the byte's sign in all its bits, which __byte_perm would mask.
__device__ __forceinline__ uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t selectors) {
  uint32_t picked;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(picked) : "r"(low), "r"(high), "r"(selectors));
  return picked;
}

__device__ __forceinline__ __nv_bfloat162 as_pair(uint32_t bits) {
  return reinterpret_cast<const __nv_bfloat162&>(bits);
}

__device__ __forceinline__ uint32_t bits_of(__nv_bfloat162 pair) {
  return reinterpret_cast<const uint32_t&>(pair);
}

/// 2^exponent in both halves, for a normal one.
__device__ __forceinline__ __nv_bfloat162 power_of_two(int exponent) {
  return as_pair((exponent + 127) * (kBothHalves << 7));
}

/// Fills a step's fragment from a packed word. The halves of `scales` are for rows g and g + 8.
template <class Element>
__device__ __forceinline__ void widen(uint32_t* fragment, uint32_t word, __nv_bfloat162 scales) {
  const Pairs pairs = spread_packed(word);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const __nv_bfloat162 scale = i % 2 == 0 ? __low2bfloat162(scales) : __high2bfloat162(scales);
    fragment[i] = bits_of(__hmul2(as_pair(pairs[i]), scale));
    if constexpr (std::is_same_v<Element, fp16>) {
      const float2 values = dropforge::unpack<bf16>(fragment[i]);
      fragment[i] = dropforge::pack<fp16>(values.x, values.y);
    }
  }
}

/// Fills two FP8 registers from a folded word, with 2^exponent times each code, for an exponent
/// from -5 to 6. Zeros come out right with any. The codes select from a table of the magnitudes.
__device__ __forceinline__ void widen_folded(uint32_t& first, uint32_t& second, uint32_t word,
                                             uint32_t exponent) {
  constexpr uint32_t kSigns = 0x80808080;
  const uint32_t low = 0x3C383000 + exponent * 0x08080800;   // 0, 0.5, 1, 1.5
  const uint32_t high = 0x4C484440 + exponent * 0x08080808;  // 2, 3, 4, 6
  const uint32_t magnitudes = word & 0x77777777;
  first = pick_bytes(low, high, magnitudes) | (word & kSigns);
  second = pick_bytes(low, high, magnitudes >> 16) | (word << 4 & kSigns);
}

}  // namespace dropforge::gemm::cuda
