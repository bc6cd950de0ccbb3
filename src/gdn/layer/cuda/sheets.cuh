// Single elements of the convolution's tensors, whose dtypes are run-time values.
#pragma once

#include "core/elements.cuh"
#include "gdn/layer/params.h"

namespace dropforge::gdn::cuda {

/// Zero if the tensor is absent.
__device__ __forceinline__ uint32_t load_bits(const Sheets& sheet, int channel, int column = 0) {
  if (sheet.data == nullptr) return 0;
  return dropforge::load_bits(sheet.data, sheet.dtype, sheet.at(channel, column));
}

__device__ __forceinline__ float load(const Sheets& sheet, int channel, int column = 0) {
  return widen(load_bits(sheet, channel, column), sheet.dtype);
}

__device__ __forceinline__ void store(const Sheets& sheet, int channel, int column, float value) {
  const int64_t at = sheet.at(channel, column);
  const uint32_t narrow =
      sheet.dtype == DType::kBFloat16 ? pack<bf16>(value, 0.0F) : pack<fp16>(value, 0.0F);
  if (sheet.dtype == DType::kFloat32) {
    static_cast<float*>(sheet.data)[at] = value;
  } else {
    static_cast<uint16_t*>(sheet.data)[at] = narrow;
  }
}

}  // namespace dropforge::gdn::cuda
