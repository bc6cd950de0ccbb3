// Activations and RMSNorm along the last axis, on the CPU and CUDA. Each is one launch, computes in
// fp32 and needs no workspace.
//
// Tensors may have any floating dtype, rank, strides and alignment. Those that are "as x" have its
// shape and dtype. An output may be one of the inputs, but must not overlap one in any other way.
#pragma once

#include <optional>

#include "dropforge/activation.h"
#include "dropforge/tensor.h"

namespace dropforge::rowwise {

/// out = out_scale f(x_scale min(x, limit)) (clamp(up, -limit, limit) + up_offset)
struct ActivateArgs {
  Tensor x;
  std::optional<Tensor> up;  ///< as x. Without it the last factor is 1.
  Tensor out;                ///< as x
  Activation activation = Activation::kSilu;
  float x_scale = 1.0F;
  float out_scale = 1.0F;
  std::optional<float> limit;  ///< positive
  float up_offset = 0.0F;
};

void activate(const ActivateArgs& args, Stream stream = nullptr);

/// With s = x + residual, and n = s / sqrt(mean(s^2) + eps):
///
///   out = n (weight_offset + weight) (1 + scale) + shift
///
/// What is absent is left out, and without a weight so is its offset.
struct NormArgs {
  Tensor x;                        ///< [..., H]
  Tensor out;                      ///< as x
  std::optional<Tensor> residual;  ///< as x
  std::optional<Tensor> sum_out;   ///< as x: an output for s, only with a residual
  std::optional<Tensor> weight;    ///< [H]
  /// [..., H], of S rows that divide x's R. Row i of x takes their row i / (R / S).
  std::optional<Tensor> scale;
  std::optional<Tensor> shift;
  float eps = 1e-6F;
  float weight_offset = 0.0F;
  bool round_sum = false;         ///< s is rounded to x's dtype, as by a separate addition
  bool round_normalized = false;  ///< So is n, as in Llama.
};

void rms_norm(const NormArgs& args, Stream stream = nullptr);

}  // namespace dropforge::rowwise
