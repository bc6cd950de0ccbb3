// A validated product, as every backend takes it.
#pragma once

#include <optional>

#include "dropforge/gemm.h"
#include "gemm/matrix.h"

namespace dropforge::gemm {

/// A, as floating values or as codes.
struct Activations {
  bool is_quantized = false;
  Dense dense;
  /// Its tensor scale applies even where `dense` holds the rest of its values.
  Matrix quantized;

  [[nodiscard]] constexpr Extent extent() const {
    return is_quantized ? quantized.extent : dense.extent;
  }
  [[nodiscard]] DROPFORGE_HOST_DEVICE float factor(int l) const { return quantized.factor(l, 0); }
};

struct Params {
  Activations a;
  Matrix b;
  Dense plain_b;  ///< 16-bit weights, if it has data. Then `b` has only an extent.
  Dense out;
  Dense bias;  ///< one row; its data may be null
  bool gated = false;

  [[nodiscard]] constexpr bool has_plain_b() const { return plain_b.data != nullptr; }

  [[nodiscard]] DROPFORGE_HOST_DEVICE float bias_of(int l, int row) const {
    return bias.data == nullptr ? 0.0F : bias.value(l, 0, row);
  }
};

/// What the host knows besides.
struct Call {
  Params params;
  std::optional<Packing> packing;
  Quantize quantize = Quantize::kNone;
  Backend backend = Backend::kAuto;
  Device device;
};

}  // namespace dropforge::gemm
