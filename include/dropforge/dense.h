// Matrix products with weights that have no scales, and the gated MLP, on the CPU and CUDA:
//
//   out[M, N] = alpha A[M, K] B[N, K]^T + bias + beta out
//
// Sums are kept in fp32. `out` must not overlap an operand.
#pragma once

#include <cstddef>
#include <optional>

#include "dropforge/activation.h"
#include "dropforge/tensor.h"

namespace dropforge::dense {

/// Makes a product activation(alpha A weights^T) * (alpha A B^T), in one pass over A. Both
/// projections and the activation are rounded to `out`'s dtype, as if each had been stored.
struct Gate {
  Tensor weights;  ///< with B's shape and dtype
  Activation activation = Activation::kSilu;
};

struct Args {
  Tensor a;                    ///< [M, K], any strides: bfloat16, float16, float8_e4m3fn or float32
  Tensor b;                    ///< [N, K] of A's dtype, any strides. A transpose is a view.
  Tensor out;                  ///< [M, N], any floating dtype and strides
  std::optional<Tensor> bias;  ///< [N], any floating dtype
  float alpha = 1;
  float beta = 0;            ///< With 0, `out` is never read.
  std::optional<Gate> gate;  ///< It takes no bias and no beta.
  /// The most SMs that the call may occupy, or 0 for all. It changes no bit of the result.
  int max_sms = 0;
  Backend backend = Backend::kAuto;
};

/// Room for a copy of each operand that Hopper's tensor cores cannot read where it lies, such as
/// rows of odd length; so usually 0. With less, nothing is copied, and a far slower kernel runs
/// that adds in another order.
std::size_t workspace_bytes(const Args& args);

void multiply(const Args& args, Workspace workspace = {}, Stream stream = nullptr);

/// out = (activation(x gate^T) * (x up^T)) down^T, as a gated product in x's dtype and a plain one.
struct MlpArgs {
  Tensor x;     ///< [M, K], any floating dtype. The weights have the same, and all any strides.
  Tensor gate;  ///< [I, K]
  Tensor up;    ///< [I, K]
  Tensor down;  ///< [N, I]
  Tensor out;   ///< [M, N], any floating dtype
  Activation activation = Activation::kSilu;
  int max_sms = 0;  ///< as in Args
  Backend backend = Backend::kAuto;
};

/// Room for the gated product, [M, I], and then for copies as above.
std::size_t workspace_bytes(const MlpArgs& args);

void mlp(const MlpArgs& args, Workspace workspace, Stream stream = nullptr);

}  // namespace dropforge::dense
