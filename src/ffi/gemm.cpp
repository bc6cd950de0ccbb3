// Exports of the FP4 and FP8 products and conversions. Each takes the fields of its structs in
// order, except that Packed is its bytes and then the text of packing.h.
#include "dropforge/gemm.h"

#include <array>

#include "ffi/call.h"
#include "ffi/operands.h"
#include "ffi/packing.h"

namespace dropforge::ffi {
namespace {

using gemm::Format;
using gemm::Quantized;
using tvm::ffi::Any;
using tvm::ffi::PackedArgs;

/// None stands for all of its fields.
std::optional<Quantized> read_optional_quantized(Call& call, const char* name) {
  if (call.skip_none()) return std::nullopt;
  return read_quantized(call, name);
}

Tensor read_dense(Call& call, const char* name) { return call.tensor(name); }

gemm::PackArgs read_pack_args(Call& call) {
  constexpr std::array kActivations{DType::kBFloat16, DType::kFloat16, DType::kFloat8E4M3};
  return {.weights = read_quantized(call, "weights"),
          .up = read_optional_quantized(call, "up"),
          .activations = kActivations[call.choice<std::size_t>(
              "activations", {"bfloat16", "float16", "float8_e4m3fn"})]};
}

/// torch.compile specialises on a packing, so a model's layers should share one. Any range that
/// covers the scales is safe, and the kernels treat all those that end by this byte alike.
gemm::Packing with_common_range(gemm::Packing packing) {
  constexpr int kHighestCommonScale = 128;
  if (packing.format == Format::kMxfp4 && packing.highest_scale <= kHighestCommonScale) {
    packing.lowest_scale = 0;
    packing.highest_scale = kHighestCommonScale;
  }
  return packing;
}

Any gemm_quantize(PackedArgs packed) {
  Call call("gemm.quantize", packed);
  const Tensor x = call.tensor("x");
  const Quantized out = read_quantized(call, "out");
  const auto rule = call.choice<gemm::Rule>("rule", {"free", "floor", "even", "ceil"});
  gemm::quantize(x, out, rule, current_stream(x.device));
  return nullptr;
}

Any gemm_choose_tensor_scale(PackedArgs packed) {
  Call call("gemm.choose_tensor_scale", packed);
  const Tensor x = call.tensor("x");
  gemm::choose_tensor_scale(x, call.tensor("out"), current_stream(x.device));
  return nullptr;
}

Any gemm_dequantize(PackedArgs packed) {
  Call call("gemm.dequantize", packed);
  const Quantized x = read_quantized(call, "x");
  const Tensor out = call.tensor("out");
  gemm::dequantize(x, out, current_stream(out.device));
  return nullptr;
}

Any gemm_packed_bytes(PackedArgs packed) {
  Call call("gemm.pack", packed);
  return static_cast<std::int64_t>(gemm::packed_bytes(read_pack_args(call)));
}

Any gemm_pack(PackedArgs packed) {
  Call call("gemm.pack", packed);
  const gemm::PackArgs args = read_pack_args(call);
  const Tensor bytes = call.narrow_tensor("bytes");
  const gemm::Packed result = gemm::pack(args, bytes, current_stream(bytes.device));
  const bool batched = args.weights.codes.rank == 3;
  return tvm::ffi::String(spell_packing(with_common_range(result.packing), batched));
}

Any gemm_check_packing(PackedArgs packed) {
  Call call("gemm.Packed", packed);
  read_packing(call, "packing");
  return nullptr;
}

Any gemm_unpack(PackedArgs packed) {
  Call call("gemm.unpack", packed);
  const gemm::Packed from = read_packed(call, "packed");
  const Quantized weights = read_quantized(call, "weights");
  const std::optional<Quantized> up = read_optional_quantized(call, "up");
  gemm::unpack(from, weights, up, current_stream(from.bytes.device));
  return nullptr;
}

Any multiply(PackedArgs packed, auto read_a, auto read_b) {
  Call call("gemm.multiply", packed);
  gemm::Args args{.a = read_a(call, "a"),
                  .b = read_b(call, "b"),
                  .out = call.tensor("out"),
                  .bias = call.optional_tensor("bias"),
                  .gated = call.flag("gated")};
  read_product_options(call, args);
  const Scratch scratch(gemm::workspace_bytes(args), args.out.device);
  gemm::multiply(args, scratch.workspace(), current_stream(args.out.device));
  return nullptr;
}

// An export for each kind of A and B, so that a call passes only the fields that it has.
Any gemm_dense_by_packed(PackedArgs args) { return multiply(args, read_dense, read_packed); }
Any gemm_dense_by_quantized(PackedArgs args) { return multiply(args, read_dense, read_quantized); }
Any gemm_quantized_by_packed(PackedArgs args) {
  return multiply(args, read_quantized, read_packed);
}
Any gemm_quantized_by_quantized(PackedArgs args) {
  return multiply(args, read_quantized, read_quantized);
}

}  // namespace

DROPFORGE_FFI_EXPORT(gemm_quantize)
DROPFORGE_FFI_EXPORT(gemm_choose_tensor_scale)
DROPFORGE_FFI_EXPORT(gemm_dequantize)
DROPFORGE_FFI_EXPORT(gemm_packed_bytes)
DROPFORGE_FFI_EXPORT(gemm_pack)
DROPFORGE_FFI_EXPORT(gemm_check_packing)
DROPFORGE_FFI_EXPORT(gemm_unpack)
DROPFORGE_FFI_EXPORT(gemm_dense_by_packed)
DROPFORGE_FFI_EXPORT(gemm_dense_by_quantized)
DROPFORGE_FFI_EXPORT(gemm_quantized_by_packed)
DROPFORGE_FFI_EXPORT(gemm_quantized_by_quantized)

}  // namespace dropforge::ffi
