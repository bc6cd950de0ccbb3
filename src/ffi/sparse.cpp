// Exports of the sparse operators. Each takes the fields of its structs, with None for those of one
// that is absent.
#include "dropforge/sparse.h"

#include <optional>

#include "dropforge/nsa.h"
#include "dropforge/select.h"
#include "ffi/call.h"
#include "ffi/options.h"

namespace dropforge::ffi {
namespace {

using tvm::ffi::Any;
using tvm::ffi::PackedArgs;

// A braced list is evaluated from left to right.
sparse::Selection read_selection(Call& call) {
  return {.k = call.packable_tensor("k"),
          .indices = call.tensor("indices"),
          .v = call.optional_cache_tensor("v"),
          .k_rotary = call.optional_cache_tensor("k_rotary"),
          .lengths = call.optional_tensor("lengths"),
          .starts = call.optional_tensor("starts"),
          .ends = call.optional_tensor("ends"),
          .run = call.int32("run")};
}

sparse::Selection read_extra_keys(Call& call) {
  return call.members_of("extra_keys", read_selection);
}

std::optional<sparse::Gate> read_output_gate(Call& call) {
  const std::optional<Tensor> values = call.optional_tensor("gate");
  const bool sigmoid = call.flag("sigmoid");
  return values ? std::optional(sparse::Gate{*values, sigmoid}) : std::nullopt;
}

Any sparse_attend(PackedArgs packed) {
  Call call("sparse.attend", packed);
  const sparse::Args args{.q = call.tensor("q"),
                          .q_rotary = call.optional_tensor("q_rotary"),
                          .keys = call.members_of("keys", read_selection),
                          .extra_keys = call.optional("extra_keys", 8, read_extra_keys),
                          .out = call.tensor("out"),
                          .lse = call.optional_tensor("lse"),
                          .max_logits = call.optional_tensor("max_logits"),
                          .sinks = call.optional_tensor("sinks"),
                          .scale = call.optional_real("scale"),
                          .out_scale = call.real("out_scale"),
                          .gate = read_output_gate(call),
                          .accumulate = call.flag("accumulate"),
                          .lse_form = read_lse_form(call)};
  sparse::attend(args, current_stream(args.q.device));
  return nullptr;
}

Any sparse_append(PackedArgs packed) {
  Call call("sparse.append", packed);
  const Tensor x = call.tensor("x"), slots = call.tensor("slots");
  sparse::append(x, slots, call.packable_tensor("cache"), current_stream(x.device));
  return nullptr;
}

Any sparse_pool(PackedArgs packed) {
  Call call("sparse.pool", packed);
  const Tensor cache = call.packable_tensor("cache"), slots = call.tensor("slots");
  sparse::pool(cache, slots, call.tensor("out"), current_stream(cache.device));
  return nullptr;
}

std::optional<sparse::Paging> read_paging(Call& call, const char* name) {
  const std::optional<Tensor> table = call.optional_tensor(name);
  const std::optional<Tensor> requests = call.optional_tensor("requests");
  return table ? std::optional(sparse::Paging{*table, requests}) : std::nullopt;
}

sparse::Indexer read_indexer(Call& call) {
  return {.q = call.cache_tensor("q"),
          .k = call.packable_tensor("k"),
          .k_scales = call.optional_tensor("k_scales"),
          .weights = call.optional_tensor("weights"),
          .lse = call.optional_tensor("lse"),
          .paging = read_paging(call, "page_table"),
          .scale = call.real("scale")};
}

sparse::Ranges read_ranges(Call& call) {
  return {call.optional_tensor("starts"), call.optional_tensor("lengths"), call.int32("group")};
}

sparse::Choice read_choice(Call& call) {
  const sparse::Choice choice{.indices = call.tensor("out"),
                              .counts = call.optional_tensor("counts"),
                              .pinned_first = call.int32("pinned"),
                              .pinned_last = call.int32("pinned"),
                              .paging = read_paging(call, "slots.page_table"),
                              .page_size = call.int32("page_size")};
  if (!choice.paging && choice.page_size != 0) call.refuse("slots.page_table", "a tensor", "None");
  return choice;
}

Any sparse_score(PackedArgs packed) {
  Call call("sparse.score", packed);
  const sparse::Indexer indexer = read_indexer(call);
  const sparse::Ranges ranges = read_ranges(call);
  const sparse::Scores out{call.tensor("out"), call.flag("clean"), call.flag("from_start")};
  sparse::score(indexer, ranges, out, current_stream(indexer.q.device));
  return nullptr;
}

Any sparse_top_k(PackedArgs packed) {
  Call call("sparse.top_k", packed);
  const Tensor scores = call.tensor("scores");
  const sparse::Ranges ranges = read_ranges(call);
  sparse::top_k(scores, ranges, read_choice(call), current_stream(scores.device));
  return nullptr;
}

Any sparse_select(PackedArgs packed) {
  Call call("sparse.select", packed);
  const sparse::Indexer indexer = read_indexer(call);
  const sparse::Ranges ranges = read_ranges(call);
  const sparse::Choice out = read_choice(call);
  const Device device = indexer.q.device;
  const Scratch scratch(sparse::workspace_bytes(indexer, ranges, out), device);
  sparse::select(indexer, ranges, out, scratch.workspace(), current_stream(device));
  return nullptr;
}

Any sparse_nsa(PackedArgs packed) {
  Call call("sparse.nsa", packed);
  const sparse::NsaArgs args{.q = call.tensor("q"),
                             .k = call.tensor("k"),
                             .v = call.tensor("v"),
                             .out = call.tensor("out"),
                             .offsets = call.optional_tensor("offsets"),
                             .g_cmp = call.optional_tensor("g_cmp"),
                             .g_slc = call.optional_tensor("g_slc"),
                             .g_swa = call.optional_tensor("g_swa"),
                             .block_indices = call.optional_tensor("block_indices"),
                             .block_counts = call.optional_tensor("block_counts"),
                             .max_blocks = call.int32("max_blocks"),
                             .block_size = call.int32("block_size"),
                             .window_size = call.int32("window_size"),
                             .scale = call.optional_real("scale"),
                             .backend = read_backend(call)};
  const Scratch scratch(sparse::workspace_bytes(args), args.q.device);
  sparse::nsa(args, scratch.workspace(), current_stream(args.q.device));
  return nullptr;
}

}  // namespace

DROPFORGE_FFI_EXPORT(sparse_attend)
DROPFORGE_FFI_EXPORT(sparse_append)
DROPFORGE_FFI_EXPORT(sparse_pool)
DROPFORGE_FFI_EXPORT(sparse_score)
DROPFORGE_FFI_EXPORT(sparse_top_k)
DROPFORGE_FFI_EXPORT(sparse_select)
DROPFORGE_FFI_EXPORT(sparse_nsa)

}  // namespace dropforge::ffi
