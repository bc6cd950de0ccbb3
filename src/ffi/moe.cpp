// Exports of the mixture of experts. Each takes the fields of its structs, with operands as in
// operands.h.
#include "dropforge/moe.h"

#include <string>

#include "dropforge/moe_layer.h"
#include "ffi/call.h"
#include "ffi/operands.h"
#include "ffi/options.h"

namespace dropforge::ffi {
namespace {

using tvm::ffi::Any;
using tvm::ffi::PackedArgs;

/// Reads what follows `ids`.
moe::RouteArgs read_router(Call& call, const Tensor& logits, const Tensor& weights,
                           const Tensor& ids) {
  // A braced list is evaluated from left to right.
  return {.logits = logits,
          .weights = weights,
          .ids = ids,
          .score = call.choice<moe::Score>("score", {"softmax", "sigmoid", "sqrt_softplus"}),
          .bias = call.optional_tensor("bias"),
          .groups = call.int32("groups"),
          .top_groups = call.int32("top_groups"),
          .renormalize = call.flag("renormalize"),
          .scale = call.real("scale"),
          .shared_weight = call.optional_real("shared_weight"),
          .is_padding = call.optional_tensor("is_padding"),
          .shared_logits = call.optional_tensor("shared_logits")};
}

moe::RouteArgs read_route_args(Call& call) {
  const Tensor logits = call.tensor("logits");
  const Tensor weights = call.tensor("weights");
  return read_router(call, logits, weights, call.tensor("ids"));
}

moe::Alignment read_alignment(Call& call) {
  return {.experts = call.int32("experts"),
          .block_size = call.int32("block_size"),
          .slots = call.tensor("slots"),
          .block_experts = call.tensor("block_experts"),
          .total = call.tensor("total"),
          .expert_map = call.optional_tensor("expert_map"),
          .drop_absent = call.flag("drop_absent"),
          .kept = call.optional_tensor("kept")};
}

Any moe_route(PackedArgs packed) {
  Call call("moe.route", packed);
  const moe::RouteArgs args = read_route_args(call);
  moe::route(args, current_stream(args.logits.device));
  return nullptr;
}

Any moe_route_and_align(PackedArgs packed) {
  Call call("moe.route", packed);
  const moe::RouteArgs args = read_route_args(call);
  moe::route(args, read_alignment(call), current_stream(args.logits.device));
  return nullptr;
}

Any moe_align(PackedArgs packed) {
  Call call("moe.align", packed);
  const Tensor ids = call.tensor("ids");
  moe::align(ids, read_alignment(call), current_stream(ids.device));
  return nullptr;
}

moe::Experts read_experts(Call& call) {
  moe::Experts experts{.gate_up = read_bank(call, "gate_up"), .down = read_bank(call, "down")};
  experts.gate = read_gate(call);
  experts.gate_up_bias = call.optional_tensor("gate_up_bias");
  experts.down_bias = call.optional_tensor("down_bias");
  experts.quantize = read_quantize(call, needs_fp8(experts.gate_up) || needs_fp8(experts.down));
  return experts;
}

/// All but the routing, which comes last.
moe::LayerArgs read_layer_args(Call& call) {
  return {.x = read_input(call, "x"),
          .experts = read_experts(call),
          .out = call.tensor("out"),
          .expert_map = call.optional_tensor("expert_map"),
          .first_expert = call.int32("first_expert"),
          .all_experts = call.int32("all_experts"),
          .weigh_inputs = call.flag("weigh_inputs"),
          .backend = read_backend(call)};
}

Any run_layer(const moe::LayerArgs& args) {
  const Scratch scratch(moe::workspace_bytes(args), args.out.device);
  moe::layer(args, scratch.workspace(), current_stream(args.out.device));
  return nullptr;
}

Any moe_layer(PackedArgs packed) {
  Call call("moe.layer", packed);
  moe::LayerArgs args = read_layer_args(call);
  args.routing = moe::Routing{call.tensor("weights"), call.tensor("ids")};
  return run_layer(args);
}

/// Takes top_k in place of the router's outputs, which are scratch.
Any moe_routed_layer(PackedArgs packed) {
  Call call("moe.layer", packed);
  moe::LayerArgs args = read_layer_args(call);
  const Tensor logits = call.tensor("logits");
  if (logits.rank != 2) call.refuse("logits", "2 axes", std::to_string(logits.rank));
  const int top_k = call.int32("top_k");
  if (top_k < 1 || top_k > moe::kMaxChoices) {
    call.refuse("top_k", "1 to " + std::to_string(moe::kMaxChoices), std::to_string(top_k));
  }
  moe::RouteArgs router = read_router(call, logits, {}, {});
  const std::int64_t tokens = logits.shape[0];
  const std::int64_t choices = top_k + (router.shared_weight ? 1 : 0);
  const Scratch chosen(tokens * choices * (sizeof(float) + sizeof(std::int32_t)), logits.device);
  auto* const weights = static_cast<float*>(chosen.workspace().data);
  router.weights = Tensor::contiguous(weights, DType::kFloat32, {tokens, choices}, logits.device);
  router.ids = Tensor::contiguous(weights + tokens * choices, DType::kInt32, {tokens, choices},
                                  logits.device);
  args.routing = router;
  return run_layer(args);
}

Any moe_masked_layer(PackedArgs packed) {
  Call call("moe.masked_layer", packed);
  const moe::MaskedArgs args{.x = read_input(call, "x"),
                             .experts = read_experts(call),
                             .out = call.tensor("out"),
                             .counts = call.tensor("counts"),
                             .expected_rows = call.int32("expected_rows"),
                             .backend = read_backend(call)};
  const Scratch scratch(moe::workspace_bytes(args), args.out.device);
  moe::masked_layer(args, scratch.workspace(), current_stream(args.out.device));
  return nullptr;
}

}  // namespace

DROPFORGE_FFI_EXPORT(moe_route)
DROPFORGE_FFI_EXPORT(moe_route_and_align)
DROPFORGE_FFI_EXPORT(moe_align)
DROPFORGE_FFI_EXPORT(moe_layer)
DROPFORGE_FFI_EXPORT(moe_routed_layer)
DROPFORGE_FFI_EXPORT(moe_masked_layer)

}  // namespace dropforge::ffi
