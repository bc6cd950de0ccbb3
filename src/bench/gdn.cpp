#include "bench/gdn.h"

#include <string>

#include "bench/contest.h"
#include "bench/gdn_heads.h"
#include "dropforge/gdn.h"
#include "gdn/args.h"
#include "gdn/reference.h"
#include "gdn/sequence.h"

namespace dropforge::bench {
namespace {

struct Form {
  bool prefill;
  bool flashinfer;  ///< with its names, and gates that are always raw

  [[nodiscard]] const char* out() const { return flashinfer ? "output" : "out"; }
};

gdn::Args args_of(Form form, const Arguments& x) {
  gdn::Args args{
      .q = x.tensor("q"), .k = x.tensor("k"), .v = x.tensor("v"), .out = x.tensor(form.out())};
  args.g = x.find(form.flashinfer ? "a" : "g");
  args.beta = x.find(form.flashinfer ? "b" : "beta");
  args.state = x.find("state");
  if (x.has("state_indices")) {
    args.state_indices = x.tensor("state_indices");
  } else {
    args.final_state = x.tensor("new_state");
  }
  if (x.has("has_initial_state")) args.has_initial_state = x.find("has_initial_state");
  if (form.prefill) args.offsets = x.tensor("cu_seqlens");
  if (form.flashinfer || x.scalar("raw_gates") != 0) {
    args.a_log = x.tensor(form.flashinfer ? "A_log" : "a_log");
    args.dt_bias = x.find("dt_bias");
    args.decay_form = gdn::DecayForm::kRaw;
    args.beta_form = gdn::BetaForm::kSigmoid;
    if (x.has("lower_bound") && x.scalar("lower_bound") != 0) {
      args.decay_form = gdn::DecayForm::kBounded;
      args.lower_bound = x.scalar("lower_bound");
    }
  }
  if (!form.flashinfer || x.scalar("scale") != 0) args.scale = x.scalar("scale");
  args.l2_norm = !form.flashinfer && x.scalar("l2_norm") != 0;
  return args;
}

gdn::Params params_of(Form form, const Arguments& x) {
  const gdn::Args args = args_of(form, x);
  const gdn::Params p = form.prefill ? gdn::validate_prefill(args) : gdn::validate_decode(args);
  check_offsets(p);
  check_slots(p);
  return p;
}

template <Form kForm>
Cost cost(const Arguments& x) {
  const gdn::Params p = params_of(kForm, x);
  Cost cost = state_cost(p, kForm.prefill);
  const gdn::Args a = args_of(kForm, x);
  for (const auto& tensor : {a.q, a.k, a.v, a.g, a.beta, {a.out}}) cost.bytes += bytes_of(tensor);
  return cost;
}

template <Form kForm>
Call bind(const Arguments& x, Backend backend) {
  gdn::Args args = args_of(kForm, x);
  args.backend = backend;
  if (kForm.prefill) {
    return {gdn::workspace_bytes(args),
            [args](Workspace workspace, Stream stream) { gdn::prefill(args, workspace, stream); }};
  }
  return {0, [args](Workspace /*unused*/, Stream stream) { gdn::decode(args, stream); }};
}

template <Form kForm>
bool tensor_cores(const Arguments& x, const Hardware* hardware, Backend backend) {
  const gdn::Params p = params_of(kForm, x);
  if (!kForm.prefill || p.dtype == DType::kFloat32) return false;
  return hardware == nullptr || (hardware->compute_capability == 90 && backend == Backend::kAuto &&
                                 p.key_size == 128 && p.value_size == 128);
}

template <Form kForm>
Groups groups(const Arguments& x) {
  const gdn::Params p = params_of(kForm, x);
  return groups_of(p, kForm.out(), every_head(p));
}

template <Form kForm>
Reference reference(const Arguments& x, std::uint64_t seed) {
  const gdn::Params p = params_of(kForm, x);
  const Heads heads = sample_heads(p, seed);
  const auto solve = [&](int n, int head) {
    return gdn::reference_head(p, head, gdn::offset_at(p, n), gdn::offset_at(p, n + 1),
                               gdn::slots_of(p, n).source);
  };
  Reference reference{.groups = groups_of(p, kForm.out(), heads, solve),
                      .groups_checked = std::ssize(heads),
                      .groups_in_all = std::int64_t{p.sequences} * p.value_heads};
  if (x.has("state_indices")) add_pool(p, reference);
  return reference;
}

/// WebGPU lacks only the bounded gate.
bool on_webgpu(const dataset::Workload& workload) {
  return !workload.scalars.contains("lower_bound") || workload.scalar("lower_bound") == 0 ||
         workload.scalar("raw_gates") == 0;
}

template <Form kForm>
constexpr Operator kOperator{
    .cost = cost<kForm>,
    .bind = bind<kForm>,
    .tensor_cores = tensor_cores<kForm>,
    .groups = groups<kForm>,
    .reference = kForm.flashinfer ? nullptr : reference<kForm>,
    .settle = (kForm.flashinfer && kForm.prefill) ? settle_contest_prefill : nullptr,
    .on_webgpu = on_webgpu};

}  // namespace

const Operator* find_gdn(std::string_view definition) {
  if (definition == "gdn_prefill" || definition == "gdn_prefill_in_place" ||
      definition == "kda_prefill") {
    return &kOperator<Form{.prefill = true, .flashinfer = false}>;
  }
  if (definition == "gdn_decode" || definition == "gdn_decode_in_place" ||
      definition == "kda_decode") {
    return &kOperator<Form{.prefill = false, .flashinfer = false}>;
  }
  if (!definition.ends_with("_k_last")) return nullptr;
  if (definition.starts_with("gdn_prefill_qk")) {
    return &kOperator<Form{.prefill = true, .flashinfer = true}>;
  }
  if (definition.starts_with("gdn_decode_qk")) {
    return &kOperator<Form{.prefill = false, .flashinfer = true}>;
  }
  return nullptr;
}

}  // namespace dropforge::bench
