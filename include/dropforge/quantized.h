// Matrices of FP4 and FP8 codes with their scales, as checkpoints and engines hold them, and the
// conversions to and from them. Everything here runs on the CPU and CUDA, with the same bits.
#pragma once

#include <cstdint>
#include <optional>

#include "dropforge/tensor.h"

namespace dropforge::gemm {

enum class Format : std::uint8_t {
  kMxfp4,  ///< E2M1 codes, and an E8M0 scale for each 32 of a row
  kNvfp4,  ///< E2M1 codes, an E4M3 scale for each 16 of a row, and perhaps one for the tensor
  kFp8,    ///< E4M3 codes, and a float32 or E8M0 scale for each block
};

/// How an FP4 matrix of R rows, with G scales to a row, lies in memory. FP8 is row-major. Padding
/// may hold anything, and is never written.
enum class Layout : std::uint8_t {
  /// Scales are [R, G]. Any strides.
  kRowMajor,
  /// Scales are in Blackwell's 128 x 4 tiles: contiguous, of shape [R up to a multiple of 128,
  /// G up to a multiple of 4].
  kSwizzledScales,
  /// aiter's (16, 16) shuffle of MXFP4, for R a multiple of 16 and K of 64. Codes and scales are
  /// contiguous, and scales are [R or more in a multiple of 32, G up to a multiple of 8].
  kAiter,
};

/// A matrix [R, K]. A batch of L of them has a first axis L on each tensor, with any stride.
/// One-byte tensors are uint8, or have the dtype of what they hold.
struct Quantized {
  Format format = Format::kMxfp4;
  Tensor codes;   ///< FP8: [R, K]. FP4: [R, K / 2], with even k in the low nibble.
  Tensor scales;  ///< FP8: [R / block_rows, K / block_columns], both rounded up
  Layout layout = Layout::kRowMajor;
  /// NVFP4 only: float32, one element or one for each matrix of a batch.
  std::optional<Tensor> tensor_scale;
  bool divides = false;     ///< Values are divided by `tensor_scale`, as in compressed-tensors.
  int block_rows = 1;       ///< FP8 only
  int block_columns = 128;  ///< FP8 only. K or more gives a row one scale.
};

/// How a block's scale follows from its largest magnitude.
enum class Rule : std::uint8_t {
  kFree,   ///< NVFP4 and FP8: that magnitude over the largest code
  kFloor,  ///< MXFP4, as in the OCP specification
  kEven,   ///< MXFP4, as in aiter, Quark and compressed-tensors
  kCeil,   ///< MXFP4 and FP8: the least power of two that clips nothing, as in DeepGEMM
};

/// Writes `out`'s codes and scales from x, [R, K] or [L, R, K] of any floating dtype and strides.
/// Codes round to nearest, ties to even. A block that holds a NaN or an infinity decodes to NaN.
/// `out.tensor_scale` is read.
void quantize(const Tensor& x, const Quantized& out, Rule rule, Stream stream = nullptr);

/// For each matrix of x, writes the NVFP4 tensor scale that divides: 2688 over its largest finite
/// magnitude, or 1 where that is not finite. `out` is float32, with an element for each matrix.
void choose_tensor_scale(const Tensor& x, const Tensor& out, Stream stream = nullptr);

/// Writes each value, rounded to `out`'s floating dtype. Any strides.
void dequantize(const Quantized& x, const Tensor& out, Stream stream = nullptr);

}  // namespace dropforge::gemm
