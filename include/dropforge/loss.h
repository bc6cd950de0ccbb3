// Cross entropy, on the CPU and CUDA. With z a row's logits after the scale and the cap, L the
// logarithm of the sum of e^z, y its label, w the class weights and e the smoothing:
//
//   loss = (1 - e) w[y] (L - z[y]) + e / V sum_j w[j] (L - z[j]) + z_loss,   z_loss = z_scale L^2
//
// The logits are only read, and nothing is counted on the host. Tensors may have any strides.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <variant>

#include "dropforge/tensor.h"

namespace dropforge::rowwise {

/// Logits that are made a few rows at a time: hidden weight^T + bias, rounded to hidden's dtype.
struct Projection {
  Tensor hidden;               ///< [T, H]
  Tensor weight;               ///< [V, H], of the same dtype
  std::optional<Tensor> bias;  ///< [V]
  int chunk_rows = 1024;
};

enum class Reduction : std::uint8_t {
  kNone,
  kSum,
  /// Divides the z-loss by the number of rows that are not ignored, and the rest by the sum of
  /// their w[y]. Where that is 0, so is the result.
  kMean,
};

struct LossArgs {
  std::variant<Tensor, Projection> logits;  ///< [..., V], any floating dtype
  /// int32 or int64, with the logits' axes but the last. A row whose label is `ignore_index` is not
  /// read, and its loss is 0. Nor is one whose label is out of range, but its loss is NaN.
  Tensor labels;
  /// These three have any floating dtype, and no axes; or the labels' under Reduction::kNone.
  Tensor loss;
  std::optional<Tensor> z_loss;
  std::optional<Tensor> accuracy;  ///< whether the prediction is the label; reduced, the share
  /// int64, with the labels' axes: the first class with the highest z, or -1 for a row not read.
  std::optional<Tensor> predictions;
  std::optional<Tensor> class_weights;  ///< [V], any floating dtype
  Reduction reduction = Reduction::kMean;
  std::int64_t ignore_index = -100;
  float smoothing = 0.0F;
  float z_scale = 0.0F;
  float logit_scale = 1.0F;
  float softcap = 0.0F;  ///< If positive, a scaled logit x becomes softcap tanh(x / softcap).
};

/// 16 bytes for each row that is reduced, and a Projection's chunk of logits.
std::size_t workspace_bytes(const LossArgs& args);

void cross_entropy(const LossArgs& args, Workspace workspace = {}, Stream stream = nullptr);

}  // namespace dropforge::rowwise
