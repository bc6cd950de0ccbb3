// Activations in fp32, for host code and kernels. Each is good to a few units in the last place.
#pragma once

#include <cmath>

#include "core/host_device.h"
#include "dropforge/activation.h"

namespace dropforge {

constexpr float kLog2OfE = 1.44269504F;

/// 2^x. A card takes one instruction, which flushes subnormal results.
DROPFORGE_HOST_DEVICE float power_of_two(float x) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return std::exp2(x);
#endif
}

/// 1 / (1 + e^(-slope x))
DROPFORGE_HOST_DEVICE float logistic(float x, float slope = 1.0F) {
  float sum = 1.0F + power_of_two(x * (slope * -kLog2OfE));
#ifdef __CUDA_ARCH__
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(sum));
  return sum;
#else
  return 1.0F / sum;
#endif
}

template <Activation kActivation>
DROPFORGE_HOST_DEVICE float activate(float x) {
  if constexpr (kActivation == Activation::kSilu) {
    return x * logistic(x);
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

DROPFORGE_HOST_DEVICE float activate(Activation activation, float x) {
  switch (activation) {
    case Activation::kSilu: return activate<Activation::kSilu>(x);
    case Activation::kRelu: return activate<Activation::kRelu>(x);
    case Activation::kReluSquared: return activate<Activation::kReluSquared>(x);
    case Activation::kGelu: return activate<Activation::kGelu>(x);
    case Activation::kGeluTanh: break;
  }
  return activate<Activation::kGeluTanh>(x);
}

}  // namespace dropforge
