// Matrix products with FP4 and FP8 weights, on the CPU and CUDA:
//
//   out[M, N] = A[M, K] B[N, K]^T + bias
//
// Weights are never re-rounded, and no decoded copy of them is made. Sums are kept in fp32.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <variant>

#include "dropforge/quantized.h"
#include "dropforge/tensor.h"

namespace dropforge::gemm {

/// What packed bytes hold. `pack` fills it in; store every field beside them.
struct Packing {
  static constexpr int kVersion = 1;

  int version = kVersion;
  Format format = Format::kMxfp4;
  DType activations = DType::kBFloat16;  ///< as given to `pack`
  std::int64_t batch = 1;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  int block_rows = 1;     ///< FP8 only
  int block_columns = 1;  ///< FP8 only
  bool divides = false;   ///< NVFP4 only

  // What the values turned out to be. FP4 only.
  int lowest_scale = 0;      ///< the least scale byte of an MXFP4 block that is not all zeros
  int highest_scale = 0;     ///< the greatest of any MXFP4 block, NaN aside
  bool has_nan = false;      ///< in a scale
  bool fits_float16 = true;  ///< float16 holds each code times its block's scale
  bool folded = false;       ///< in order for FP8 tensor cores, which hold each row exactly
};

/// Weights in the order that the kernels read them. The bytes are the same on every device.
struct Packed {
  Packing packing;
  Tensor bytes;  ///< a contiguous uint8 vector, aligned to 16 bytes
};

struct PackArgs {
  Quantized weights;
  /// FP4 only: the second matrix of a gated pair, with the format, shape and `divides` of the
  /// first. Row i of `weights` becomes row 2 i, and row i of this becomes row 2 i + 1.
  std::optional<Quantized> up;
  /// kBFloat16 or kFloat16 for 16-bit activations, or kFloat8E4M3 (not with NVFP4) for FP8 ones.
  /// The first two give the same bytes, but kFloat16 refuses weights that it cannot hold exactly.
  DType activations = DType::kBFloat16;
};

std::size_t packed_bytes(const PackArgs& args);

/// For load time: it looks at the values, so on CUDA it allocates a few bytes and waits for the
/// stream. `bytes` has packed_bytes elements.
Packed pack(const PackArgs& args, const Tensor& bytes, Stream stream = nullptr);

/// Writes back every code and scale, bit for bit, in any layout. With `up`, odd rows go there. A
/// tensor scale must be asked for unless it is 1, and the E8M0 form of FP8 scales suits only
/// powers of two. To check those two it waits for the stream, so it too is for load time.
void unpack(const Packed& packed, const Quantized& weights, const std::optional<Quantized>& up = {},
            Stream stream = nullptr);

/// What a call does to 16-bit activations before it multiplies.
enum class Quantize : std::uint8_t {
  kNone,
  kMxfp4,        ///< by Rule::kEven
  kFp8PerToken,  ///< by Rule::kFree, with one scale for a row
  kFp8Per128,    ///< by Rule::kFree, with one for each 128 of a row
};

/// A batch of L products has a first axis L on `a`, `b` and `out`.
struct Args {
  std::variant<Tensor, Quantized> a;  ///< [M, K]. A Tensor is bfloat16 or float16, any strides.
  /// [N, K]. Hopper's kernels take Packed weights, and two kinds as they are: FP8, and aiter's
  /// layout under Quantize::kMxfp4. Weights packed for FP8 activations take no others.
  std::variant<Packed, Quantized> b;
  Tensor out;                  ///< [M, N], any floating dtype and strides
  std::optional<Tensor> bias;  ///< [N] or [L, N], any floating dtype
  /// `out` is [M, N / 2], and its column i is silu(column 2 i) * (column 2 i + 1) of the above.
  bool gated = false;
  Quantize quantize = Quantize::kNone;
  Backend backend = Backend::kAuto;
};

/// The scratch that this call needs: none if A is used as it is, else at most 4 bytes for each of
/// its elements, 32 for each of its rows and 512 more.
std::size_t workspace_bytes(const Args& args);

void multiply(const Args& args, Workspace workspace = {}, Stream stream = nullptr);

/// A list of products on one device, whose M, N and K may all differ. They share the workspace, and
/// all are checked before the first runs.
std::size_t workspace_bytes(std::span<const Args> list);
void multiply(std::span<const Args> list, Workspace workspace = {}, Stream stream = nullptr);

}  // namespace dropforge::gemm
