// The activations that the row-wise operators and the gated MLP share.
#pragma once

#include <cstdint>

namespace dropforge {

enum class Activation : std::uint8_t {
  kSilu,         ///< x / (1 + e^-x)
  kRelu,         ///< max(x, 0), and NaN for NaN
  kReluSquared,  ///< its square
  kGelu,         ///< x (1 + erf(x / sqrt 2)) / 2
  kGeluTanh,     ///< x (1 + tanh(sqrt(2 / pi) (x + 0.044715 x^3))) / 2
  kSigmoid,      ///< 1 / (1 + e^-x)
};

}  // namespace dropforge
