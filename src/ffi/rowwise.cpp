// Exports of the row-wise operators. Each takes the fields of its struct.
#include "dropforge/rowwise.h"

#include <optional>
#include <variant>

#include "dropforge/loss.h"
#include "ffi/call.h"
#include "ffi/options.h"

namespace dropforge::ffi {
namespace {

using tvm::ffi::Any;
using tvm::ffi::PackedArgs;

Any rowwise_activate(PackedArgs packed) {
  Call call("rowwise.activate", packed);
  const rowwise::ActivateArgs args{.x = call.tensor("x"),
                                   .up = call.optional_tensor("up"),
                                   .out = call.tensor("out"),
                                   .activation = read_activation(call),
                                   .x_scale = call.real("x_scale"),
                                   .out_scale = call.real("out_scale"),
                                   .limit = call.optional_real("limit"),
                                   .up_offset = call.real("up_offset")};
  rowwise::activate(args, current_stream(args.x.device));
  return nullptr;
}

Any rowwise_rms_norm(PackedArgs packed) {
  Call call("rowwise.rms_norm", packed);
  const rowwise::NormArgs args{.x = call.tensor("x"),
                               .out = call.tensor("out"),
                               .residual = call.optional_tensor("residual"),
                               .sum_out = call.optional_tensor("sum_out"),
                               .weight = call.optional_tensor("weight"),
                               .scale = call.optional_tensor("scale"),
                               .shift = call.optional_tensor("shift"),
                               .eps = call.real("eps"),
                               .weight_offset = call.real("weight_offset"),
                               .round_sum = call.flag("round_sum"),
                               .round_normalized = call.flag("round_normalized")};
  rowwise::rms_norm(args, current_stream(args.x.device));
  return nullptr;
}

/// The logits and three Nones, or a Projection's fields.
std::variant<Tensor, rowwise::Projection> read_logits(Call& call) {
  const Tensor first = call.tensor("logits");
  const std::optional<Tensor> weight = call.optional_tensor("weight");
  const std::optional<Tensor> bias = call.optional_tensor("bias");
  if (weight) return rowwise::Projection{first, *weight, bias, call.int32("chunk_rows")};
  if (bias || !call.skip_none()) call.refuse("weight", "a tensor", "None");
  return first;
}

Any rowwise_cross_entropy(PackedArgs packed) {
  Call call("rowwise.cross_entropy", packed);
  const rowwise::LossArgs args{
      .logits = read_logits(call),
      .labels = call.tensor("labels"),
      .loss = call.tensor("loss"),
      .z_loss = call.optional_tensor("z_loss"),
      .accuracy = call.optional_tensor("accuracy"),
      .predictions = call.optional_tensor("predictions"),
      .class_weights = call.optional_tensor("class_weights"),
      .reduction = call.choice<rowwise::Reduction>("reduction", {"none", "sum", "mean"}),
      .ignore_index = call.integer("ignore_index"),
      .smoothing = call.real("smoothing"),
      .z_scale = call.real("z_scale"),
      .logit_scale = call.real("logit_scale"),
      .softcap = call.real("softcap")};
  const Device device = args.labels.device;
  const Scratch scratch(rowwise::workspace_bytes(args), device);
  rowwise::cross_entropy(args, scratch.workspace(), current_stream(device));
  return nullptr;
}

}  // namespace

DROPFORGE_FFI_EXPORT(rowwise_activate)
DROPFORGE_FFI_EXPORT(rowwise_rms_norm)
DROPFORGE_FFI_EXPORT(rowwise_cross_entropy)

}  // namespace dropforge::ffi
