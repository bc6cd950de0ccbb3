#include "bench/gdn.h"

#include <set>
#include <string>
#include <utility>
#include <vector>

#include "bench/contest.h"
#include "bench/gdn_heads.h"
#include "core/dtype.h"
#include "dropforge/gdn.h"
#include "gdn/args.h"
#include "gdn/reference.h"
#include "gdn/sequence.h"

namespace dropforge::bench {
namespace {

constexpr int kChunk = 64;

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

/// The library would take other offsets, but part of the work counted would then be skipped.
void check_offsets(const gdn::Params& p) {
  bool rising = gdn::offset_at(p, 0) == 0 && gdn::offset_at(p, p.sequences) == p.tokens;
  for (int n = 0; n < p.sequences; ++n) rising &= gdn::offset_at(p, n) <= gdn::offset_at(p, n + 1);
  if (!rising) {
    throw ArgumentError("cu_seqlens: expected offsets that rise from 0 to " +
                        std::to_string(p.tokens) + ", the number of tokens");
  }
}

/// Likewise, it would take a slot out of range for padding.
void check_slots(const gdn::Params& p) {
  std::set<std::int64_t> slots{gdn::kNoSlot};
  for (int n = 0; n < p.sequences; ++n) {
    if (!slots.insert(gdn::slots_of(p, n).target).second) {
      throw ArgumentError("state_indices: expected distinct slots below " +
                          std::to_string(p.target.slots));
    }
  }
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
  Cost cost;
  const gdn::Args a = args_of(kForm, x);
  for (const auto& tensor : {a.q, a.k, a.v, a.g, a.beta, {a.out}}) cost.bytes += bytes_of(tensor);
  const double state_size = 1.0 * p.value_heads * p.value_size * p.key_size;
  for (int n = 0; n < p.sequences; ++n) {
    const bool reads = gdn::slots_of(p, n).source != gdn::kNoSlot;
    if (reads) cost.bytes += state_size * dtype_size(p.source.dtype);
    cost.bytes += state_size * dtype_size(p.target.dtype);
  }
  // Per token and value head: S k, u k^T and S q. Chunks add the products with the inverse and
  // with P, and k.k and q.k, which value heads share unless each key has its own decay.
  double multiplies = 3.0 * p.value_heads * p.key_size * p.value_size;
  if (kForm.prefill) {
    const int products = p.g.per_key ? p.value_heads : p.key_heads;
    multiplies += 2.0 * kChunk * (p.value_heads * p.value_size + products * p.key_size);
  }
  cost.flop = 2 * multiplies * p.tokens;
  return cost;
}

template <Form kForm>
Call bind(const Arguments& x, Backend backend) {
  gdn::Args args = args_of(kForm, x);
  args.backend = backend;
  if (kForm.prefill) {
    return {gdn::prefill_workspace_bytes(args),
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

Group state_of(const gdn::Params& p, int n, int head) {
  const std::int64_t matrix = gdn::slots_of(p, n).target * p.value_heads + head;
  return {matrix * p.value_size * p.key_size, p.value_size, p.key_size, p.key_size,
          label_of(n, head)};
}

/// Of a pool, the slots that no sequence has must be kept, and the heads with tokens rewritten.
void add_pool(const gdn::Params& p, Reference& reference) {
  std::vector<bool> taken(p.target.slots);
  std::vector<Group>& rewritten = reference.rewritten["new_state"];
  for (int n = 0; n < p.sequences; ++n) {
    taken[gdn::slots_of(p, n).target] = true;
    if (length_of(p, n) == 0) continue;
    for (int head = 0; head < p.value_heads; ++head) rewritten.push_back(state_of(p, n, head));
  }
  std::vector<Group>& kept = reference.kept["new_state"];
  const std::int64_t size = std::int64_t{p.value_heads} * p.value_size * p.key_size;
  for (std::int64_t slot = 0; slot < p.target.slots; ++slot) {
    if (!taken[slot]) kept.push_back({slot * size, 1, size, 0, "slot " + std::to_string(slot)});
  }
}

/// For each head, its outputs, its last tokens alone, and its state. A long head's norm would hide
/// a fault in its tail. With `solve`, the groups get their values.
Groups groups_of(Form form, const gdn::Params& p, const Heads& heads, bool solve) {
  std::vector<Group> outs(2 * heads.size());
  std::vector<Group> states(heads.size());
  const std::int64_t size = p.value_size;
#pragma omp parallel for schedule(dynamic)
  for (std::size_t i = 0; i < heads.size(); ++i) {
    const int n = heads[i].first;
    const int head = heads[i].second;
    const int begin = gdn::offset_at(p, n);
    const int end = gdn::offset_at(p, n + 1);
    const std::string label = label_of(n, head);
    const auto tokens_from = [&](std::int64_t token, const std::string& where) {
      return Group{(token * p.value_heads + head) * size, end - token, size, p.value_heads * size,
                   where};
    };
    Group& all = outs[2 * i] = tokens_from(begin, label);
    Group& tail = outs[2 * i + 1] =
        tokens_from(end - begin > kChunk ? end - kChunk : end, label + ", last tokens");
    states[i] = state_of(p, n, head);
    if (!solve) continue;
    gdn::ReferenceHead right = gdn::reference_head(p, head, begin, end, gdn::slots_of(p, n).source);
    tail.values.assign(right.out.end() - tail.rows * size, right.out.end());
    all.values = std::move(right.out);
    states[i].values = std::move(right.state);
  }
  Groups groups;
  groups[form.out()] = std::move(outs);
  groups["new_state"] = std::move(states);
  return groups;
}

template <Form kForm>
Groups groups(const Arguments& x) {
  const gdn::Params p = params_of(kForm, x);
  return groups_of(kForm, p, every_head(p), /*solve=*/false);
}

template <Form kForm>
Reference reference(const Arguments& x, std::uint64_t seed) {
  const gdn::Params p = params_of(kForm, x);
  const Heads heads = sample_heads(p, seed);
  Reference reference{.groups = groups_of(kForm, p, heads, /*solve=*/true),
                      .groups_checked = std::ssize(heads),
                      .groups_in_all = std::int64_t{p.sequences} * p.value_heads};
  if (x.has("state_indices")) add_pool(p, reference);
  return reference;
}

template <Form kForm>
constexpr Operator kOperator{cost<kForm>,
                             bind<kForm>,
                             tensor_cores<kForm>,
                             groups<kForm>,
                             kForm.flashinfer ? nullptr : reference<kForm>,
                             kForm.flashinfer&& kForm.prefill ? settle_contest_prefill : nullptr};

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
