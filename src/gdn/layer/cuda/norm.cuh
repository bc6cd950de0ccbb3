// The arithmetic of the gated RMSNorm.
#pragma once

#include "gdn/layer/cuda/activation.cuh"
#include "gdn/layer/params.h"

namespace dropforge::gdn::cuda {

/// What multiplies an element besides its row's norm.
__device__ __forceinline__ float gain(const NormParams& p, float weight, float z) {
  return weight * activate(p.activation, z);
}

class RowNorm {
 public:
  __device__ RowNorm(const NormParams& p, float sum_of_squares) : zero_(sum_of_squares == 0.0F) {
    factor_ = rsqrtf(__fdividef(sum_of_squares, p.size) + p.eps);
  }

  __device__ float operator()(float x, float gain) const {
    return zero_ ? 0.0F : x * factor_ * gain;
  }

 private:
  bool zero_;
  float factor_;
};

}  // namespace dropforge::gdn::cuda
