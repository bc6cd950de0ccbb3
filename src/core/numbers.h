// E2M1, E4M3 and E8M0 codes to and from floats, with the same bits in host code and kernels.
#pragma once

#include <bit>
#include <cstdint>

#include "core/host_device.h"

namespace dropforge {

constexpr float kNan = std::bit_cast<float>(0x7FC00000U);
constexpr int kNanE8M0 = 0xFF;
constexpr int kNanE4M3 = 0x7F;  ///< with either sign

DROPFORGE_HOST_DEVICE float from_e2m1(std::uint32_t code) {
  constexpr std::uint32_t kHalves = 0xC8643210;  // a nibble for each magnitude
  const auto halves = static_cast<float>(kHalves >> 4 * (code & 7) & 15);
  return halves * ((code & 8) != 0 ? -0.5F : 0.5F);
}

DROPFORGE_HOST_DEVICE float from_e4m3(std::uint32_t code) {
  const std::uint32_t bits = code & 0x7F;
  if (bits == kNanE4M3) return kNan;
  const float magnitude = bits < 8 ? static_cast<float>(bits) * 0x1p-9F
                                   : std::bit_cast<float>((bits << 20) + ((127 - 7) << 23));
  return (code & 0x80) != 0 ? -magnitude : magnitude;
}

DROPFORGE_HOST_DEVICE float from_e8m0(std::uint32_t byte) {
  if (byte == kNanE8M0) return kNan;
  return byte == 0 ? 0x1p-127F : std::bit_cast<float>(byte << 23);
}

constexpr float kLargestE2M1 = 6.0F;
constexpr float kLargestE4M3 = 448.0F;
constexpr std::uint32_t kInfinityBits = 0x7F800000;

/// These are in the order of the magnitudes, with NaN above infinity.
constexpr std::uint32_t magnitude_bits(float x) {
  return std::bit_cast<std::uint32_t>(x) & 0x7FFFFFFF;
}

/// The code of the magnitude nearest to x's, ties to even, among floats with kMantissa bits whose
/// normal numbers run from 2^kLeast to `largest`.
template <int kMantissa, int kLeast>
DROPFORGE_HOST_DEVICE std::uint32_t round_magnitude(float x, float largest) {
  constexpr std::uint32_t kLeastExponent = 127 + kLeast;
  const std::uint32_t limit = magnitude_bits(largest);
  const std::uint32_t bits = magnitude_bits(x) < limit ? magnitude_bits(x) : limit;
  const std::uint32_t exponent = bits >> 23 > kLeastExponent ? bits >> 23 : kLeastExponent;
  // The last bit of this power of two is worth one step of the result, so the addition rounds.
  const std::uint32_t anchor = (exponent + 23 - kMantissa) << 23;
  const float sum = std::bit_cast<float>(anchor) + std::bit_cast<float>(bits);
  return std::bit_cast<std::uint32_t>(sum) - anchor + ((exponent - kLeastExponent) << kMantissa);
}

/// Saturates, and keeps the sign of what rounds to zero.
DROPFORGE_HOST_DEVICE std::uint32_t to_e2m1(float x) {
  return std::bit_cast<std::uint32_t>(x) >> 31 << 3 | round_magnitude<1, 0>(x, kLargestE2M1);
}

/// As to_e2m1. Every NaN becomes the positive one.
DROPFORGE_HOST_DEVICE std::uint32_t to_e4m3(float x) {
  if (magnitude_bits(x) > kInfinityBits) return kNanE4M3;
  return std::bit_cast<std::uint32_t>(x) >> 31 << 7 | round_magnitude<3, -6>(x, kLargestE4M3);
}

/// Exact for the values of from_e8m0.
constexpr std::uint8_t to_e8m0(float x) { return magnitude_bits(x) >> 23; }

}  // namespace dropforge
