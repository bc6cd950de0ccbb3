// The values of E2M1, E4M3 and E8M0 codes, for host code and kernels alike.
#pragma once

#include <bit>
#include <cstdint>

#include "core/host_device.h"

namespace dropforge::gemm {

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

}  // namespace dropforge::gemm
