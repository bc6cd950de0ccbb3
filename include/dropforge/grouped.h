// The products of a mixture of experts, on the CPU and CUDA. Each row of A meets one of E matrices:
//
//   out[row] = A[row] B[expert of that row]^T + bias[expert of that row]
//
// Which rows an expert has is read on the device, so a captured call follows the routing. A row of
// `out` that no expert has is not written, and no row of A can affect another's result.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>
#include <variant>

#include "dropforge/gemm.h"

namespace dropforge::gemm {

constexpr int kMaxGroups = 1025;
constexpr int kMaxChosen = 2048;

// Indices are int32 or int64, with any strides. Whatever is out of range counts as padding.

/// DeepGEMM's layout for prefill. A is [M, K], and each expert starts at a multiple of `alignment`.
struct Contiguous {
  Tensor row_experts;  ///< [M]. A row whose expert is not that of its block's first is padding.
  int alignment = 128;
};

/// The same rows by their ends: expert e has those from ends[e - 1], rounded up, to ends[e].
struct PrefixSums {
  Tensor ends;  ///< [E]
  int alignment = 128;
};

/// What DeepEP hands over. A is [E, M, K] and `out` is [E, M, N].
struct Masked {
  Tensor counts;  ///< [E]: how many of its M rows each expert has
};

/// A is [M, K], without gaps.
struct Offsets {
  Tensor offsets;  ///< [E + 1]: expert e has the rows from offsets[e] to offsets[e + 1].
};

/// What moe::align writes. `out` is [M * top_k, N], and its row `slot` is of A's slot / top_k.
struct Gathered {
  Tensor slots;
  Tensor block_experts;
  Tensor total;
  int block_size = 0;
  int top_k = 1;
  int first_expert = 0;  ///< what `block_experts` calls B's first matrix
};

/// The fastest block size for Gathered, if an expert has about this many rows.
int suitable_block_size(int expected_rows);

/// Each token's experts, as a router gives them.
struct Choices {
  Tensor ids;  ///< [T, top-k]. Its element (token, j) is the slot token * top-k + j.
  /// For expert parallelism, either a vector that gives each id its matrix of B, or -1,
  std::optional<Tensor> expert_map;
  int first_expert = 0;  ///< or the id of B's first matrix.
};

/// With Choices the kernel sorts for itself, up to kMaxChosen slots. `out` has a row for each slot,
/// and A for each token or for each slot.
using Groups = std::variant<Contiguous, PrefixSums, Masked, Offsets, Gathered, Choices>;

/// Joins two of B's rows in one column of `out`:
///
///   g sigmoid(alpha g) (clamp(up, -limit, limit) + offset),  where g = min(gate, limit)
///
/// The defaults are SwiGLU. gpt-oss has 1.702, 7 and 1, and DeepSeek-V4 a limit of 10.
struct Gate {
  /// Of B's rows, and of the bias. Hopper's kernel takes packed FP4 only interleaved, which is how
  /// `pack` lays out a pair.
  enum class Order : std::uint8_t { kInterleaved, kGateFirst, kUpFirst };

  Order order = Order::kInterleaved;
  float alpha = 1.0F;
  float limit = std::numeric_limits<float>::infinity();
  float offset = 0.0F;
};

/// [E, N, K]. A Tensor has the dtype of A, which is then not quantised.
using Bank = std::variant<Packed, Quantized, Tensor>;

struct GroupedArgs {
  std::variant<Tensor, Quantized> a;  ///< A Tensor is bfloat16 or float16.
  Bank b;
  Tensor out;  ///< any floating dtype and strides. With a gate it has N / 2 columns.
  Groups groups;
  std::optional<Tensor> bias;  ///< [E, N] or [N], any floating dtype
  std::optional<Gate> gate;
  /// [M, top-k] floats, with Gathered or Choices: what A's row is multiplied by for each slot.
  std::optional<Tensor> input_weights;
  Quantize quantize = Quantize::kNone;
  /// For an expert that has any. It affects only speed; 0 takes the rows to be spread over all E.
  int expected_rows = 0;
  /// A promise that lets the kernel start early: the stream's previous launch is another grouped
  /// product's, which wrote none of this call's inputs but `a`.
  bool chained = false;
  Backend backend = Backend::kAuto;
};

/// As for a plain product: it depends on A, and not on E.
std::size_t workspace_bytes(const GroupedArgs& args);

void multiply(const GroupedArgs& args, Workspace workspace = {}, Stream stream = nullptr);

}  // namespace dropforge::gemm
