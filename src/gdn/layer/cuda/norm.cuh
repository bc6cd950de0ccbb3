// The arithmetic of the gated RMSNorm.
#pragma once

#include "core/elements.cuh"
#include "gdn/layer/cuda/activation.cuh"
#include "gdn/layer/params.h"

namespace dropforge::gdn::cuda {

/// What multiplies an element besides its row's norm.
__device__ __forceinline__ float gain(const NormParams& p, float weight, float z) {
  return weight * activate(p.activation, z);
}

/// Eight neighbours of a row of 16-bit elements.
using RowPiece = Vector<uint32_t, 4>;

/// A row's sum of squares is lane_sum of these, in every kernel that takes it in pieces.
template <class Element>
__device__ __forceinline__ float squares_of(const RowPiece& piece) {
  float squares = 0.0F;
  for (const uint32_t bits : piece.at) {
    const float2 pair = unpack<Element>(bits);
    squares = fmaf(pair.x, pair.x, fmaf(pair.y, pair.y, squares));
  }
  return squares;
}

class RowNorm {
 public:
  __device__ RowNorm(const NormParams& p, float sum_of_squares) : zero_(sum_of_squares == 0.0F) {
    factor_ = rsqrtf(fmaf(sum_of_squares, __fdividef(1.0F, p.size), p.eps));
  }

  __device__ float operator()(float x, float gain) const {
    return zero_ ? 0.0F : x * factor_ * gain;
  }

 private:
  bool zero_;
  float factor_;
};

}  // namespace dropforge::gdn::cuda
