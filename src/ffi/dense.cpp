// Exports of the dense product and the gated MLP. Each takes the fields of its struct in order.
#include "dropforge/dense.h"

#include <optional>

#include "ffi/call.h"
#include "ffi/options.h"

namespace dropforge::ffi {
namespace {

using tvm::ffi::Any;
using tvm::ffi::PackedArgs;

/// The activation is there even if the weights are None.
std::optional<dense::Gate> read_dense_gate(Call& call) {
  const std::optional<Tensor> weights = call.optional_cache_tensor("gate");
  const Activation activation = read_activation(call);
  if (!weights) return std::nullopt;
  return dense::Gate{*weights, activation};
}

Any dense_multiply(PackedArgs packed) {
  Call call("dense.multiply", packed);
  const dense::Args args{.a = call.cache_tensor("a"),
                         .b = call.cache_tensor("b"),
                         .out = call.tensor("out"),
                         .bias = call.optional_tensor("bias"),
                         .alpha = call.real("alpha"),
                         .beta = call.real("beta"),
                         .gate = read_dense_gate(call),
                         .max_sms = call.int32("max_sms"),
                         .backend = read_backend(call)};
  const Scratch scratch(dense::workspace_bytes(args), args.out.device);
  dense::multiply(args, scratch.workspace(), current_stream(args.out.device));
  return nullptr;
}

Any dense_mlp(PackedArgs packed) {
  Call call("dense.mlp", packed);
  const dense::MlpArgs args{.x = call.tensor("x"),
                            .gate = call.tensor("gate"),
                            .up = call.tensor("up"),
                            .down = call.tensor("down"),
                            .out = call.tensor("out"),
                            .activation = read_activation(call),
                            .max_sms = call.int32("max_sms"),
                            .backend = read_backend(call)};
  const Scratch scratch(dense::workspace_bytes(args), args.out.device);
  dense::mlp(args, scratch.workspace(), current_stream(args.out.device));
  return nullptr;
}

}  // namespace

DROPFORGE_FFI_EXPORT(dense_multiply)
DROPFORGE_FFI_EXPORT(dense_mlp)

}  // namespace dropforge::ffi
