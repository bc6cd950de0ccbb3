// Chooses a block's scale, for host code and kernels alike. No product here
// feeds a sum, so a compiler has nothing to fuse and every device gives the same bits.
#pragma once

#include <bit>
#include <cstdint>

#include "core/host_device.h"
#include "core/numbers.h"
#include "dropforge/quantized.h"

namespace dropforge::gemm {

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
