// Exports of Gated DeltaNet. Each takes the fields of its structs in order, with the journal and
// the checkpoints after the other fields of Args, and prefill's optional workspace before those
// two. Prefill and decode may stop short of the journal.
#include "ffi/gdn.h"

#include "ffi/options.h"
#include "gdn/args.h"
#include "gdn/gdn.h"

namespace dropforge::ffi {

std::optional<gdn::Journal> read_journal(Call& call) {
  const std::optional<Tensor> decay = call.optional_tensor("journal.decay");
  if (decay) {
    return gdn::Journal{*decay,
                        call.tensor("journal.k"),
                        call.tensor("journal.u"),
                        call.optional_tensor("journal.counts"),
                        call.optional_tensor("journal.rows"),
                        call.flag("journal.log_decay")};
  }
  for (const char* name : {"journal.k", "journal.u", "journal.counts", "journal.rows"}) {
    if (!call.skip_none()) call.refuse(name, "none without journal.decay", "one");
  }
  call.flag("journal.log_decay");
  return std::nullopt;
}

gdn::Args read_gdn_args(Call& call) {
  // A braced list is evaluated from left to right.
  return {
      .q = call.optional_tensor("q"),
      .k = call.optional_tensor("k"),
      .v = call.optional_tensor("v"),
      .qkv = call.optional_tensor("qkv"),
      .out = call.tensor("out"),
      .g = call.optional_tensor("g"),
      .beta = call.optional_tensor("beta"),
      .a_log = call.optional_tensor("a_log"),
      .dt_bias = call.optional_tensor("dt_bias"),
      .offsets = call.optional_tensor("offsets"),
      .state = call.optional_tensor("state"),
      .state_indices = call.optional_tensor("state_indices"),
      .has_initial_state = call.optional_tensor("has_initial_state"),
      .final_state = call.optional_tensor("final_state"),
      .final_state_indices = call.optional_tensor("final_state_indices"),
      .decay_form = call.choice<gdn::DecayForm>("decay_form", {"log", "linear", "raw", "bounded"}),
      .lower_bound = call.real("lower_bound"),
      .beta_form = call.choice<gdn::BetaForm>("beta_form", {"linear", "sigmoid", "twice_sigmoid"}),
      .update_rule = call.choice<gdn::UpdateRule>("update_rule", {"delta", "additive"}),
      .scale = call.optional_real("scale"),
      .l2_norm = call.flag("l2_norm"),
      .l2_norm_eps = call.real("l2_norm_eps"),
      .update_state = call.flag("update_state"),
      .null_slot = call.integer("null_slot"),
      .batch_invariant = call.flag("batch_invariant"),
      .backend = read_backend(call),
  };
}

std::optional<gdn::Checkpoints> read_checkpoints(Call& call) {
  if (const std::optional<Tensor> positions = call.optional_tensor("checkpoints.positions")) {
    return gdn::Checkpoints{*positions, call.tensor("checkpoints.slots"),
                            call.optional_tensor("checkpoints.pool")};
  }
  for (const char* name : {"checkpoints.slots", "checkpoints.pool"}) {
    if (!call.skip_none()) call.refuse(name, "none without checkpoints.positions", "one");
  }
  return std::nullopt;
}

gdn::Drafts read_drafts(Call& call) {
  return {.slots = call.optional_tensor("drafts.slots"),
          .accepted = call.optional_tensor("drafts.accepted"),
          .states = call.optional_tensor("drafts.states"),
          .rows = call.optional_tensor("drafts.rows"),
          .parents = call.optional_tensor("drafts.parents")};
}

namespace {

void read_prefill_saves(Call& call, gdn::Args& args) {
  if (call.at_end()) return;
  args.journal = read_journal(call);
  args.checkpoints = read_checkpoints(call);
}

/// The call's device. If the tensors disagree, their own check says so before a workspace is
/// blamed.
Device device_of(const gdn::Args& args) {
  const std::optional<Tensor>& input = args.q ? args.q : args.qkv;
  if (!input || input->device != args.out.device) gdn::validate_prefill(args);
  return args.out.device;
}

tvm::ffi::Any gdn_prefill_workspace_bytes(tvm::ffi::PackedArgs packed) {
  Call call("gdn.prefill", packed);
  gdn::Args args = read_gdn_args(call);
  read_prefill_saves(call, args);
  return static_cast<std::int64_t>(gdn::workspace_bytes(args));
}

tvm::ffi::Any gdn_prefill(tvm::ffi::PackedArgs packed) {
  Call call("gdn.prefill", packed);
  gdn::Args args = read_gdn_args(call);
  const Device device = device_of(args);
  const std::optional<Workspace> given = call.optional_workspace("workspace", device);
  read_prefill_saves(call, args);
  const gdn::Params p = gdn::validate_prefill(args);
  const Scratch scratch(given ? 0 : gdn::workspace_bytes(p), device);
  gdn::prefill(p, given.value_or(scratch.workspace()), current_stream(device));
  return nullptr;
}

tvm::ffi::Any gdn_decode(tvm::ffi::PackedArgs packed) {
  Call call("gdn.decode", packed);
  gdn::Args args = read_gdn_args(call);
  if (!call.at_end()) args.journal = read_journal(call);
  gdn::decode(args, current_stream(args.out.device));
  return nullptr;
}

tvm::ffi::Any gdn_verify(tvm::ffi::PackedArgs packed) {
  Call call("gdn.verify", packed);
  gdn::Args args = read_gdn_args(call);
  args.journal = read_journal(call);
  gdn::verify(args, read_drafts(call), current_stream(args.out.device));
  return nullptr;
}

tvm::ffi::Any gdn_commit(tvm::ffi::PackedArgs packed) {
  Call call("gdn.commit", packed);
  const std::optional<gdn::Journal> journal = read_journal(call);
  if (!journal) call.refuse("journal.decay", "a tensor", "None");
  const gdn::CommitArgs args{
      .journal = *journal,
      .accepted = call.tensor("accepted"),
      .state = call.tensor("state"),
      .state_indices = call.optional_tensor("state_indices"),
      .has_initial_state = call.optional_tensor("has_initial_state"),
      .final_state = call.optional_tensor("final_state"),
      .final_state_indices = call.optional_tensor("final_state_indices"),
      .parents = call.optional_tensor("parents"),
      .null_slot = call.integer("null_slot"),
      .backend = read_backend(call),
  };
  gdn::commit(args, current_stream(args.state.device));
  return nullptr;
}

}  // namespace

DROPFORGE_FFI_EXPORT(gdn_prefill_workspace_bytes)
DROPFORGE_FFI_EXPORT(gdn_prefill)
DROPFORGE_FFI_EXPORT(gdn_decode)
DROPFORGE_FFI_EXPORT(gdn_verify)
DROPFORGE_FFI_EXPORT(gdn_commit)

}  // namespace dropforge::ffi
