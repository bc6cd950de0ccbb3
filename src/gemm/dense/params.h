// A validated dense product, as every backend takes it.
#pragma once

#include <cstdint>

#include "core/dtype.h"
#include "core/host_device.h"
#include "core/numbers.h"
#include "dropforge/dense.h"

namespace dropforge::dense {

/// Each side is at most 2^30. A stride that is never stepped along is 0.
struct Matrix {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  int rows = 0;
  int columns = 0;
  std::int64_t row_stride = 0;
  std::int64_t column_stride = 0;

  [[nodiscard]] constexpr bool is_empty() const { return rows == 0 || columns == 0; }

  [[nodiscard]] constexpr Matrix transposed() const {
    return {data, dtype, columns, rows, column_stride, row_stride};
  }

  [[nodiscard]] constexpr std::int64_t at(int row, int column) const {
    return row * row_stride + column * column_stride;
  }

  [[nodiscard]] DROPFORGE_HOST_DEVICE float value(int row, int column) const {
    const std::int64_t i = at(row, column);
    if (dtype == DType::kFloat32) return static_cast<const float*>(data)[i];
    if (dtype == DType::kFloat8E4M3) return from_e4m3(static_cast<const std::uint8_t*>(data)[i]);
    const std::uint16_t bits = static_cast<const std::uint16_t*>(data)[i];
    return dtype == DType::kBFloat16 ? from_bfloat16(bits) : from_float16(bits);
  }
};

struct Params {
  Matrix a;
  Matrix b;
  Matrix gate;  ///< if `gated`
  Matrix out;
  Matrix bias;  ///< one row; its data may be null
  float alpha = 1;
  float beta = 0;
  bool gated = false;
  Activation activation = Activation::kSilu;

  [[nodiscard]] DROPFORGE_HOST_DEVICE float bias_of(int column) const {
    return bias.data == nullptr ? 0.0F : bias.value(0, column);
  }
};

/// What the host knows besides.
struct Call {
  Params params;
  int max_sms = 0;
  Backend backend = Backend::kAuto;
  Device device;
};

}  // namespace dropforge::dense
