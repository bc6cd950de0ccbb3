// Activations in fp32, for host code and kernels. Each is good to a few units in the last place.
#pragma once

#include <cmath>

#include "core/approximate.h"
#include "dropforge/activation.h"

namespace dropforge {

template <Activation kActivation>
DROPFORGE_HOST_DEVICE float activate(float x) {
  if constexpr (kActivation == Activation::kSilu) {
    return x * logistic(x);
  } else if constexpr (kActivation == Activation::kSigmoid) {
    return logistic(x);
  } else if constexpr (kActivation == Activation::kRelu) {
    return x < 0.0F ? 0.0F : x;
  } else if constexpr (kActivation == Activation::kReluSquared) {
    return x < 0.0F ? 0.0F : x * x;
  } else if constexpr (kActivation == Activation::kGelu) {
    return 0.5F * x * (1.0F + erff(x * 0.70710678F));
  } else {
    // (1 + tanh u) / 2 is the logistic function of 2 u, in which nothing cancels.
    return x * logistic(x + 0.044715F * x * x * x, 2 * 0.79788456F);
  }
}

/// In place, with one choice for all of them.
template <class Floats>
DROPFORGE_HOST_DEVICE void activate_all(Floats& xs, Activation activation) {
  const auto by = [&]<Activation kActivation>() {
    DROPFORGE_UNROLL
    for (float& x : xs) x = activate<kActivation>(x);
  };
  switch (activation) {
    case Activation::kSilu: return by.template operator()<Activation::kSilu>();
    case Activation::kRelu: return by.template operator()<Activation::kRelu>();
    case Activation::kReluSquared: return by.template operator()<Activation::kReluSquared>();
    case Activation::kGelu: return by.template operator()<Activation::kGelu>();
    case Activation::kGeluTanh: return by.template operator()<Activation::kGeluTanh>();
    case Activation::kSigmoid: return by.template operator()<Activation::kSigmoid>();
  }
}

}  // namespace dropforge
