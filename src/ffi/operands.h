// Reading the arguments that the products and the layer of experts have in common.
#pragma once

#include <variant>

#include "dropforge/grouped.h"
#include "ffi/call.h"
#include "ffi/options.h"

namespace dropforge::ffi {

gemm::Quantized read_quantized(Call& call, const char* name);

/// Its bytes, and then the text of packing.h.
gemm::Packed read_packed(Call& call, const char* name);

/// An operand of any form is nine arguments, so that one schema of PyTorch's fits them all:
///
///   "quantized", and the fields of gemm::Quantized
///   "packed", the packing's text, the bytes, and None for the rest
///   "dense", None, the tensor, and None for the rest
gemm::Bank read_bank(Call& call, const char* name);
std::variant<Tensor, gemm::Quantized> read_input(Call& call, const char* name);
std::variant<gemm::Packed, gemm::Quantized> read_weights(Call& call, const char* name);

/// Its fields in order. The limit may be None.
gemm::Gate read_gate(Call& call);

/// None means FP8 for each 128 if `to_fp8`, and otherwise no rounding.
gemm::Quantize read_quantize(Call& call, bool to_fp8);

// Whether Hopper's kernels take these weights only with FP8 activations.
inline bool needs_fp8(const Tensor& /*b*/) { return false; }
inline bool needs_fp8(const gemm::Quantized& b) { return b.format == gemm::Format::kFp8; }
inline bool needs_fp8(const gemm::Packed& b) {
  return b.packing.format == gemm::Format::kFp8 || b.packing.activations == DType::kFloat8E4M3;
}
template <typename... Forms>
bool needs_fp8(const std::variant<Forms...>& b) {
  return std::visit([](const auto& form) { return needs_fp8(form); }, b);
}

/// Completes the arguments of a product, plain or grouped, and must come after `a` and `b`.
void read_product_options(Call& call, auto& args) {
  const bool dense = std::holds_alternative<Tensor>(args.a);
  args.quantize = read_quantize(call, dense && needs_fp8(args.b));
  args.backend = read_backend(call);
}

}  // namespace dropforge::ffi
