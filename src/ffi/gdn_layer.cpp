// Exports of the Gated DeltaNet layer and its parts. Each takes the fields of its structs in order.
#include "dropforge/gdn_layer.h"

#include "ffi/gdn.h"
#include "gdn/layer/args.h"

namespace dropforge::ffi {
namespace {

gdn::Activation read_activation(Call& call, const char* name) {
  return call.choice<gdn::Activation>(name, {"none", "silu", "sigmoid"});
}

gdn::Conv read_conv(Call& call) {
  return {.weight = call.tensor("conv.weight"),
          .state = call.optional_tensor("conv.state"),
          .bias = call.optional_tensor("conv.bias"),
          .activation = read_activation(call, "conv.activation"),
          .windows = call.optional_tensor("conv.windows"),
          .checkpoint_pool = call.optional_tensor("conv.checkpoint_pool")};
}

gdn::Norm read_norm(Call& call) {
  return {call.tensor("norm.z"), call.tensor("norm.weight"), call.real("norm.eps"),
          read_activation(call, "norm.activation")};
}

gdn::LayerArgs read_layer_args(Call& call) {
  gdn::LayerArgs args{.recurrence = read_gdn_args(call)};
  args.recurrence.journal = read_journal(call);
  args.recurrence.checkpoints = read_checkpoints(call);
  args.conv = read_conv(call);
  args.norm = call.optional("norm", 4, read_norm);
  args.decodes = call.integer("decodes");
  args.drafts = call.optional("drafts", 5, read_drafts);
  return args;
}

tvm::ffi::Any gdn_causal_conv(tvm::ffi::PackedArgs packed) {
  Call call(gdn::kConvName, packed);
  const gdn::ConvArgs args{.x = call.tensor("x"),
                           .out = call.tensor("out"),
                           .conv = read_conv(call),
                           .offsets = call.optional_tensor("offsets"),
                           .state_indices = call.optional_tensor("state_indices"),
                           .has_initial_state = call.optional_tensor("has_initial_state"),
                           .final_state_indices = call.optional_tensor("final_state_indices"),
                           .update_state = call.flag("update_state"),
                           .null_slot = call.integer("null_slot"),
                           .checkpoints = read_checkpoints(call),
                           .drafts = call.optional("drafts", 5, read_drafts)};
  gdn::causal_conv(args, current_stream(args.x.device));
  return nullptr;
}

tvm::ffi::Any gdn_gated_rms_norm(tvm::ffi::PackedArgs packed) {
  Call call(gdn::kNormName, packed);
  const Tensor x = call.tensor("x");
  const gdn::Norm norm = read_norm(call);
  gdn::gated_rms_norm(x, norm, call.tensor("out"), current_stream(x.device));
  return nullptr;
}

tvm::ffi::Any gdn_layer_workspace_bytes(tvm::ffi::PackedArgs packed) {
  Call call(gdn::kLayerName, packed);
  return static_cast<std::int64_t>(gdn::workspace_bytes(read_layer_args(call)));
}

tvm::ffi::Any gdn_layer(tvm::ffi::PackedArgs packed) {
  Call call(gdn::kLayerName, packed);
  const gdn::LayerArgs args = read_layer_args(call);
  const Device device = args.recurrence.out.device;
  // If the tensors disagree, their own check says so before a workspace is blamed.
  const std::optional<Tensor>& qkv = args.recurrence.qkv;
  if (!qkv || qkv->device != device) gdn::workspace_bytes(args);
  const std::optional<Workspace> given = call.optional_workspace("workspace", device);
  const Scratch scratch(given ? 0 : gdn::workspace_bytes(args), device);
  gdn::layer(args, given.value_or(scratch.workspace()), current_stream(device));
  return nullptr;
}

}  // namespace

DROPFORGE_FFI_EXPORT(gdn_causal_conv)
DROPFORGE_FFI_EXPORT(gdn_gated_rms_norm)
DROPFORGE_FFI_EXPORT(gdn_layer_workspace_bytes)
DROPFORGE_FFI_EXPORT(gdn_layer)

}  // namespace dropforge::ffi
