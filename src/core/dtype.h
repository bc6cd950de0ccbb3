// Element types: their sizes and names, and conversions on the host.
#pragma once

#include <bit>
#include <cstdint>

#include "dropforge/tensor.h"

namespace dropforge {

/// Bytes per element.
constexpr int dtype_size(DType dtype) {
  switch (dtype) {
    case DType::kInt64: return 8;
    case DType::kFloat32:
    case DType::kInt32: return 4;
    case DType::kFloat16:
    case DType::kBFloat16: return 2;
    case DType::kBool:
    case DType::kUInt8:
    case DType::kFloat8E4M3:
    case DType::kFloat8E8M0: break;
  }
  return 1;
}

/// As PyTorch and the trace format spell it.
constexpr const char* dtype_name(DType dtype) {
  switch (dtype) {
    case DType::kFloat32: return "float32";
    case DType::kFloat16: return "float16";
    case DType::kBFloat16: return "bfloat16";
    case DType::kInt32: return "int32";
    case DType::kInt64: return "int64";
    case DType::kBool: return "bool";
    case DType::kUInt8: return "uint8";
    case DType::kFloat8E4M3: return "float8_e4m3fn";
    case DType::kFloat8E8M0: return "float8_e8m0fnu";
  }
  return "an unknown dtype";
}

constexpr bool is_floating(DType dtype) {
  return dtype == DType::kFloat32 || dtype == DType::kFloat16 || dtype == DType::kBFloat16;
}

// The four conversions are selects and arithmetic, so that loops over them vectorise. Narrowing
// rounds to nearest, ties to even.

constexpr float from_bfloat16(std::uint16_t bits) {
  return std::bit_cast<float>(std::uint32_t{bits} << 16);
}

constexpr std::uint16_t to_bfloat16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const bool nan = (bits & 0x7FFFFFFF) > 0x7F800000;
  return (nan ? bits | 0x400000 : bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
}

constexpr float from_float16(std::uint16_t bits) {
  const std::uint32_t magnitude = bits & 0x7FFFU;
  const std::uint32_t rebias = magnitude >= 0x7C00 ? 0x70000000 : 0x38000000;
  const auto subnormal =
      std::bit_cast<std::uint32_t>(static_cast<float>(static_cast<int>(magnitude)) * 0x1p-24F);
  const std::uint32_t small = magnitude < 0x400 ? ~0U : 0U;
  const std::uint32_t wide = (subnormal & small) | (((magnitude << 13) + rebias) & ~small);
  return std::bit_cast<float>(wide | (bits & 0x8000U) << 16);
}

constexpr std::uint16_t to_float16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const std::uint32_t magnitude = bits & 0x7FFFFFFF;
  // The last bit of 0.5 is worth 2^-24, so the addition itself rounds a subnormal.
  const std::uint32_t subnormal =
      std::bit_cast<std::uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) - 0x3F000000;
  const std::uint32_t normal = (magnitude - 0x38000000 + 0xFFF + ((magnitude >> 13) & 1)) >> 13;
  const std::uint32_t special = magnitude > 0x7F800000 ? 0x7E00 : 0x7C00;
  const std::uint32_t large = magnitude >= 0x47800000 ? special : normal;
  const std::uint32_t small = magnitude < 0x38800000 ? ~0U : 0U;
  return (subnormal & small) | (large & ~small) | ((bits >> 16) & 0x8000);
}

/// Element `i` of host memory of a floating dtype.
inline float load_float(const void* data, DType dtype, std::int64_t i) {
  if (dtype == DType::kFloat32) return static_cast<const float*>(data)[i];
  const std::uint16_t bits = static_cast<const std::uint16_t*>(data)[i];
  return dtype == DType::kBFloat16 ? from_bfloat16(bits) : from_float16(bits);
}

/// Rounds `value` into element `i` of host memory of a floating dtype.
inline void store_float(void* data, DType dtype, std::int64_t i, float value) {
  if (dtype == DType::kFloat32) {
    static_cast<float*>(data)[i] = value;
  } else {
    static_cast<std::uint16_t*>(data)[i] =
        dtype == DType::kBFloat16 ? to_bfloat16(value) : to_float16(value);
  }
}

/// The nearest value that a floating dtype holds.
constexpr float round_to(DType dtype, float value) {
  if (dtype == DType::kBFloat16) return from_bfloat16(to_bfloat16(value));
  return dtype == DType::kFloat16 ? from_float16(to_float16(value)) : value;
}

}  // namespace dropforge
