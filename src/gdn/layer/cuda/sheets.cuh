// Elements of the convolution's tensors, whose dtypes are run-time values.
//
// Accesses are predicated by size, not branched around, so several in a row cost few instructions
// and share one trip to memory.
#pragma once

#include "core/elements.cuh"
#include "gdn/layer/params.h"

namespace dropforge::gdn::cuda {

/// An element of 4 or 2 bytes, or zero for one of none.
__device__ __forceinline__ uint32_t load_bits(const void* address, int bytes) {
  uint32_t bits = 0;
  asm volatile(
      "{.reg .pred p4, p2; setp.eq.s32 p4, %2, 4; setp.eq.s32 p2, %2, 2;"
      "@p4 ld.global.u32 %0, [%1]; @p2 ld.global.u16 %0, [%1];}"
      : "+r"(bits)
      : "l"(address), "r"(bytes));
  return bits;
}

__device__ __forceinline__ uint32_t load_bits(const Sheets& sheet, int channel, int column = 0) {
  return load_bits(sheet.at(channel, column), sheet.element_bytes);
}

__device__ __forceinline__ float load(const Sheets& sheet, int channel, int column = 0) {
  return widen(load_bits(sheet, channel, column), sheet.dtype);
}

/// Nothing, for an element of no bytes.
__device__ __forceinline__ void store(void* address, int bytes, DType dtype, float value) {
  const uint32_t narrow =
      dtype == DType::kBFloat16 ? pack<bf16>(value, 0.0F) : pack<fp16>(value, 0.0F);
  asm volatile(
      "{.reg .pred p4, p2; setp.eq.s32 p4, %1, 4; setp.eq.s32 p2, %1, 2;"
      "@p4 st.global.f32 [%0], %2; @p2 st.global.u16 [%0], %3;}" ::"l"(address),
      "r"(bytes), "f"(value), "r"(narrow));
}

__device__ __forceinline__ void store(const Sheets& sheet, int channel, int column, float value) {
  store(sheet.at(channel, column), sheet.element_bytes, sheet.dtype, value);
}

}  // namespace dropforge::gdn::cuda
