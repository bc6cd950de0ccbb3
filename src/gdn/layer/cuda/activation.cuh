// The convolution's and the norm's activations, in two special-function instructions.
#pragma once

#include "core/approximate.h"
#include "dropforge/gdn_layer.h"

namespace dropforge::gdn::cuda {

__device__ __forceinline__ float activate(Activation activation, float x) {
  const float gate = activation == Activation::kNone ? 1.0F : logistic(x);
  return activation == Activation::kSigmoid ? gate : x * gate;
}

}  // namespace dropforge::gdn::cuda
