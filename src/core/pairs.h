// Converts two numbers at once, with the first in the low bits. A card does each in an instruction
// or two. The portable forms give the same bits: a NaN that they write is 0x7FFF or 0x7F.
#pragma once

#include <cstdint>

#include "core/dtype.h"
#include "core/host_device.h"
#include "core/numbers.h"

#ifdef __CUDACC__
#include <cuda_fp8.h>

#include "core/elements.cuh"
#endif

namespace dropforge {

struct Pair {
  float low;
  float high;
};

DROPFORGE_HOST_DEVICE Pair from_16_bits(std::uint32_t bits, DType dtype) {
  if (dtype == DType::kBFloat16) return {from_bfloat16(bits), from_bfloat16(bits >> 16)};
#ifdef __CUDA_ARCH__
  const float2 pair = unpack<fp16>(bits);
  return {pair.x, pair.y};
#else
  return {from_float16(bits), from_float16(bits >> 16)};
#endif
}

DROPFORGE_HOST_DEVICE std::uint32_t to_16_bits(Pair x, DType dtype) {
#ifdef __CUDA_ARCH__
  return dtype == DType::kBFloat16 ? pack<bf16>(x.low, x.high) : pack<fp16>(x.low, x.high);
#else
  const auto narrow = [&](float value) -> std::uint32_t {
    if (magnitude_bits(value) > kInfinityBits) return 0x7FFF;
    return dtype == DType::kBFloat16 ? to_bfloat16(value) : to_float16(value);
  };
  return narrow(x.low) | narrow(x.high) << 16;
#endif
}

DROPFORGE_HOST_DEVICE Pair from_e4m3_pair(std::uint16_t codes) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
  const float2 pair = __half22float2(__nv_cvt_fp8x2_to_halfraw2(codes, __NV_E4M3));
  return {pair.x, pair.y};
#else
  return {from_e4m3(codes & 0xFF), from_e4m3(codes >> 8)};
#endif
}

DROPFORGE_HOST_DEVICE std::uint32_t to_e4m3_pair(Pair x) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
  return __nv_cvt_float2_to_fp8x2({x.low, x.high}, __NV_SATFINITE, __NV_E4M3);
#else
  return to_e4m3(x.low) | to_e4m3(x.high) << 8;
#endif
}

}  // namespace dropforge
