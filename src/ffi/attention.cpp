// Exports of attention. Each takes the fields of its structs.
#include "dropforge/attention.h"

#include <optional>
#include <vector>

#include "dropforge/rope.h"
#include "ffi/call.h"
#include "ffi/options.h"

namespace dropforge::ffi {
namespace {

using tvm::ffi::Any;
using tvm::ffi::PackedArgs;

/// A layout is its name and three tensors, with None for those that it lacks.
attention::Keys read_keys(Call& call) {
  const auto only_tensor = [&](const char* name) {
    const Tensor tensor = call.tensor(name);
    call.skip_nones(2);
    return tensor;
  };
  // A braced list is evaluated from left to right.
  switch (call.choice<int>("keys", {"batched", "ragged", "page_table", "page_lists"})) {
    case 0: call.skip_nones(3); return attention::Batched{};
    case 1: return attention::Ragged{only_tensor("keys.offsets")};
    case 2: return attention::PageTable{only_tensor("keys.pages")};
    default:
      return attention::PageLists{call.tensor("keys.offsets"), call.tensor("keys.pages"),
                                  call.optional_tensor("keys.last_page_lengths")};
  }
}

std::optional<attention::Rotary> read_rotary(Call& call) {
  if (!call.skip_none()) {
    return attention::Rotary{call.tensor("rotary.q"), call.cache_tensor("rotary.k")};
  }
  if (!call.skip_none()) call.refuse("rotary.q", "a tensor, as there is rotary.k", "None");
  return std::nullopt;
}

Any attention_attend(PackedArgs packed) {
  Call call("attention.attend", packed);
  const attention::Args args{.q = call.tensor("q"),
                             .k = call.cache_tensor("k"),
                             .v = call.cache_tensor("v"),
                             .out = call.tensor("out"),
                             .lse = call.optional_tensor("lse"),
                             .keys = read_keys(call),
                             .q_offsets = call.optional_tensor("q_offsets"),
                             .q_lengths = call.optional_tensor("q_lengths"),
                             .k_lengths = call.optional_tensor("k_lengths"),
                             .new_keys = call.int32("new_keys"),
                             .max_q_length = call.int32("max_q_length"),
                             .rotary = read_rotary(call),
                             .scale = call.optional_real("scale"),
                             .window = {call.int32("window.left"), call.int32("window.right")},
                             .softcap = call.real("softcap"),
                             .sinks = call.optional_tensor("sinks"),
                             .k_scales = call.optional_tensor("k_scales"),
                             .v_scales = call.optional_tensor("v_scales"),
                             .out_scale = call.real("out_scale"),
                             .lse_form = read_lse_form(call),
                             .max_sms = call.int32("max_sms"),
                             .backend = read_backend(call)};
  const Scratch scratch(attention::workspace_bytes(args), args.q.device);
  attention::attend(args, scratch.workspace(), current_stream(args.q.device));
  return nullptr;
}

/// The partials come last, each as its two tensors.
Any attention_merge(PackedArgs packed) {
  Call call("attention.merge", packed);
  attention::MergeArgs args{.out = call.tensor("out"),
                            .lse = call.optional_tensor("lse"),
                            .sinks = call.optional_tensor("sinks"),
                            .lse_form = read_lse_form(call)};
  std::vector<attention::Partial> partials;
  while (!call.at_end()) {
    partials.push_back({call.tensor("partials.out"), call.tensor("partials.lse")});
  }
  args.partials = partials;
  attention::merge(args, current_stream(args.out.device));
  return nullptr;
}

attention::Rotation read_rotation(Call& call) {
  return {call.tensor("rotation.cos"), call.tensor("rotation.sin"),
          call.flag("rotation.interleaved")};
}

attention::Cache read_cache(Call& call) {
  attention::Cache cache{.k = call.cache_tensor("cache.k"),
                         .v = call.optional_cache_tensor("cache.v")};
  if (const std::optional<Tensor> slots = call.optional_tensor("cache.slots")) {
    if (!call.skip_none()) call.refuse("cache.page_table", "None, as there are slots", "both");
    cache.places = attention::Slots{*slots};
  } else {
    cache.places = attention::AtPositions{call.optional_tensor("cache.page_table")};
  }
  cache.k_scale = call.optional_tensor("cache.k_scale");
  cache.v_scale = call.optional_tensor("cache.v_scale");
  return cache;
}

Any attention_rope_and_append(PackedArgs packed) {
  Call call("attention.rope_and_append", packed);
  const attention::RopeArgs args{.q = call.optional_tensor("q"),
                                 .k = call.optional_tensor("k"),
                                 .v = call.optional_tensor("v"),
                                 .q_out = call.optional_tensor("q_out"),
                                 .k_out = call.optional_tensor("k_out"),
                                 .positions = call.optional_tensor("positions"),
                                 .rotation = call.optional("rotation", 3, read_rotation),
                                 .cache = call.optional("cache", 6, read_cache)};
  const Device device = args.q.value_or(args.k.value_or(Tensor{})).device;
  attention::rope_and_append(args, current_stream(device));
  return nullptr;
}

}  // namespace

DROPFORGE_FFI_EXPORT(attention_attend)
DROPFORGE_FFI_EXPORT(attention_merge)
DROPFORGE_FFI_EXPORT(attention_rope_and_append)

}  // namespace dropforge::ffi
