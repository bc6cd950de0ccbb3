// The family's tensors, as every backend reads them.
#pragma once

#include <cstdint>

#include "core/dtype.h"
#include "core/host_device.h"
#include "core/numbers.h"

namespace dropforge::attention {

/// Where a token lies: its batch or page, and its row there.
struct Place {
  int outer = 0;
  int row = 0;
};

constexpr int kNoPage = -1;

/// [outer, rows, heads, width]. An axis that the caller's tensor lacks has size 1, and a stride
/// that is never stepped along is 0.
struct Heads {
  void* data = nullptr;  ///< null when the argument is absent
  DType dtype = DType::kFloat32;
  int outer = 0;
  int rows = 0;
  int heads = 0;
  int width = 0;
  std::int64_t outer_stride = 0;
  std::int64_t row_stride = 0;
  std::int64_t head_stride = 0;
  std::int64_t column_stride = 0;

  [[nodiscard]] constexpr std::int64_t index(Place at, int head, int column = 0) const {
    return at.outer * outer_stride + at.row * row_stride + head * head_stride +
           column * column_stride;
  }

  [[nodiscard]] DROPFORGE_HOST_DEVICE float value(Place at, int head, int column = 0) const {
    const std::int64_t i = index(at, head, column);
    if (dtype == DType::kFloat32) return static_cast<const float*>(data)[i];
    if (dtype == DType::kFloat8E4M3) return from_e4m3(static_cast<const std::uint8_t*>(data)[i]);
    const std::uint16_t bits = static_cast<const std::uint16_t*>(data)[i];
    return dtype == DType::kBFloat16 ? from_bfloat16(bits) : from_float16(bits);
  }

  [[nodiscard]] DROPFORGE_HOST_DEVICE float value_or(float absent, Place at, int head) const {
    return data == nullptr ? absent : value(at, head);
  }

  DROPFORGE_HOST_DEVICE void set(Place at, int head, int column, float x) const {
    const std::int64_t i = index(at, head, column);
    if (dtype == DType::kFloat32) {
      static_cast<float*>(data)[i] = x;
    } else if (dtype == DType::kFloat8E4M3) {
      static_cast<std::uint8_t*>(data)[i] = to_e4m3(x);
    } else {
      static_cast<std::uint16_t*>(data)[i] =
          dtype == DType::kBFloat16 ? to_bfloat16(x) : to_float16(x);
    }
  }

  /// Whether each head of each token is whole pieces of 16 bytes.
  [[nodiscard]] bool is_in_pieces() const {
    const std::int64_t sizes = outer_stride | row_stride | head_stride | width;
    return column_stride == 1 &&
           (reinterpret_cast<std::intptr_t>(data) | sizes * dtype_size(dtype)) % 16 == 0;
  }
};

}  // namespace dropforge::attention
