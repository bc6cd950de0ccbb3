// Rounds to E2M1 and E4M3 and chooses scales, for host code and kernels alike. No product here
// feeds a sum, so a compiler has nothing to fuse and every device gives the same bits.
#pragma once

#include <bit>
#include <cstdint>

#include "core/host_device.h"
#include "dropforge/quantized.h"
#include "gemm/numbers.h"

namespace dropforge::gemm {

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

/// What a block stores, and what its values are multiplied by before they round. A multiplier of 0
/// means that every code is 0.
struct BlockScale {
  std::uint32_t bits;
  float multiplier;
};

// `peak` is the greatest magnitude_bits in the block.

DROPFORGE_HOST_DEVICE BlockScale mxfp4_scale(std::uint32_t peak, Rule rule) {
  if (peak >= kInfinityBits) return {kNanE8M0, 0.0F};
  const std::uint32_t bias = rule == Rule::kFloor ? 0 : rule == Rule::kEven ? 0x200000 : 0x3FFFFF;
  const std::uint32_t exponent = (peak + bias) >> 23;
  const std::uint32_t byte = exponent > 2 ? exponent - 2 : 0;
  return {byte, std::bit_cast<float>((254 - byte) << 23)};
}

/// `divisor` and `factor` are the tensor scale in its two forms.
DROPFORGE_HOST_DEVICE BlockScale nvfp4_scale(std::uint32_t peak, float divisor, float factor) {
  constexpr float kLargestFloat = 0x1.FFFFFEp127F;
  if (peak >= kInfinityBits) return {kNanE4M3, 0.0F};
  const std::uint32_t byte = to_e4m3(divisor * (std::bit_cast<float>(peak) * (1 / kLargestE2M1)));
  if ((byte & 0x7F) == 0 || byte == kNanE4M3) return {byte, 0.0F};
  const float multiplier = 1.0F / (from_e4m3(byte) * factor);
  return {byte, multiplier < kLargestFloat ? multiplier : kLargestFloat};  // 0 times it must be 0.
}

/// `bits` are those of a float32.
DROPFORGE_HOST_DEVICE BlockScale fp8_scale(std::uint32_t peak, Rule rule) {
  constexpr float kLeastPeak = 1e-4F;
  if (peak >= kInfinityBits) return {magnitude_bits(kNan), 0.0F};
  const auto largest = std::bit_cast<float>(peak);
  std::uint32_t bits = magnitude_bits((largest > kLeastPeak ? largest : kLeastPeak) / kLargestE4M3);
  if (rule == Rule::kCeil) bits = (bits + 0x7FFFFF) & kInfinityBits;
  return {bits, 1.0F / std::bit_cast<float>(bits)};
}

}  // namespace dropforge::gemm
