// A validated product, as every backend takes it.
#pragma once

#include <cmath>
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
  Dense out;
  Dense bias;  ///< one row; its data may be null
  bool gated = false;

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

template <class Real>
DROPFORGE_HOST_DEVICE Real gated_product(Real gate, Real up) {
  return gate / (1 + std::exp(-gate)) * up;
}

}  // namespace dropforge::gemm
