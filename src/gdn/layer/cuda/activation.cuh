// The convolution's and the norm's activations, in two special-function instructions.
#pragma once

#include "dropforge/gdn_layer.h"

namespace dropforge::gdn::cuda {

__device__ __forceinline__ float sigmoid(float x) {
  constexpr float kLog2E = 1.44269504F;
  float power, inverse;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * -kLog2E));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(1.0F + power));
  return inverse;
}

__device__ __forceinline__ float activate(Activation activation, float x) {
  const float gate = activation == Activation::kNone ? 1.0F : sigmoid(x);
  return activation == Activation::kSigmoid ? gate : x * gate;
}

}  // namespace dropforge::gdn::cuda
