// What a call saves follows from the arguments that its definition has.
#include "bench/gdn_verify.h"

#include <algorithm>
#include <cstdint>
#include <iterator>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "bench/gdn_heads.h"
#include "core/dtype.h"
#include "dropforge/gdn.h"
#include "gdn/args.h"
#include "gdn/drafts.h"
#include "gdn/reference.h"

namespace dropforge::bench {
namespace {

std::optional<Tensor> if_defined(const Arguments& x, const std::string& name) {
  return x.has(name) ? x.find(name) : std::nullopt;
}

bool commits(const Arguments& x) { return !x.has("q"); }

gdn::Journal journal_of(const Arguments& x) {
  return {x.tensor("journal_decay"), x.tensor("journal_k"), x.tensor("journal_u")};
}

gdn::Drafts drafts_of(const Arguments& x) {
  return {.slots = if_defined(x, "slots"),
          .accepted = if_defined(x, "accepted"),
          .states = if_defined(x, "states"),
          .parents = if_defined(x, "parents")};
}

gdn::Args verify_args(const Arguments& x) {
  gdn::Args args{.q = x.tensor("q"),
                 .k = x.tensor("k"),
                 .v = x.tensor("v"),
                 .out = x.tensor("out"),
                 .g = x.tensor("g"),
                 .beta = x.tensor("beta"),
                 .state = x.tensor("state"),
                 .scale = x.scalar("scale"),
                 .l2_norm = x.scalar("l2_norm") != 0,
                 .update_state = false};
  if (x.scalar("raw_gates") != 0) {
    args.a_log = x.tensor("a_log");
    args.dt_bias = x.find("dt_bias");
    args.decay_form = gdn::DecayForm::kRaw;
    args.beta_form = gdn::BetaForm::kSigmoid;
  }
  if (!x.has("slots")) args.final_state = if_defined(x, "new_state");
  if (x.has("journal_u")) args.journal = journal_of(x);
  return args;
}

gdn::CommitArgs commit_args(const Arguments& x) {
  return {journal_of(x), x.tensor("accepted"), x.tensor("state"), x.tensor("state_indices")};
}

std::vector<int> lineage_of(const gdn::Params& p, int n, int last, int first_token) {
  std::vector<int> tokens;
  for (gdn::Lineage lineage(p, n, last); !lineage.done();) {
    tokens.push_back(first_token + lineage.next());
  }
  return tokens;
}

/// A state that a sequence writes: that after its token `last`.
struct Written {
  int last;
  std::int64_t slot;  ///< of the output, were that one contiguous pool
};

/// A valid call on host memory.
class Drafting {
 public:
  /// The library would take nonsense for padding, but part of the work counted would be skipped.
  explicit Drafting(const Arguments& x)
      : commits_(commits(x)),
        in_place_(commits_ || x.has("slots")),
        p_(commits_ ? gdn::validate_commit(commit_args(x))
                    : gdn::validate_verify(verify_args(x), drafts_of(x))) {
    for (int n = 0; n < p_.sequences; ++n) {
      bool sound = commits_ ? gdn::replay_of(p_, n).tokens > 0 : source(n) != gdn::kNoSlot;
      for (const Written& state : written_by(n)) {
        sound = sound && state.slot != gdn::kNoSlot && slots_.insert(state.slot).second;
      }
      if (sound) continue;
      throw ArgumentError("sequence " + std::to_string(n) +
                          ": expected distinct slots in range, and a count of accepted tokens "
                          "from 1 to all");
    }
  }

  [[nodiscard]] const gdn::Params& params() const { return p_; }

  /// Every state is read once. Commit reads only the accepted entries of its journal.
  [[nodiscard]] Cost cost(const Arguments& x) const {
    const double state_size = 1.0 * p_.value_heads * p_.value_size * p_.key_size;
    Cost cost;
    cost.bytes = state_size * dtype_size(p_.source.dtype) * (p_.sequences + std::ssize(slots_));
    for (const char* name : {"q", "k", "v", "g", "beta", "out"}) {
      cost.bytes += bytes_of(if_defined(x, name));
    }
    double tokens = p_.tokens;
    for (int n = 0; commits_ && n < p_.sequences; ++n) tokens += gdn::replay_of(p_, n).tokens;
    const int entry = p_.value_heads * (1 + p_.value_size) + p_.key_heads * p_.key_size;
    if (p_.journal.capacity > 0) cost.bytes += tokens * entry * sizeof(float);
    cost.flop = (commits_ ? 2 : 6) * state_size * tokens;
    return cost;
  }

  /// With `solve`, the groups get their values.
  [[nodiscard]] Groups groups(const Heads& heads, bool solve) const {
    std::vector<Groups> parts(heads.size());
#pragma omp parallel for schedule(dynamic)
    for (std::size_t i = 0; i < heads.size(); ++i) {
      const auto [n, head] = heads[i];
      if (!commits_) add_tokens(n, head, solve, parts[i]);
      for (const Written& state : written_by(n)) {
        Group& group = parts[i][states_name()].emplace_back(state_group(n, head, state));
        if (solve) group.values = state_after(n, head, state.last);
      }
    }
    Groups all;
    for (Groups& part : parts) {
      for (auto& [name, groups] : part) std::ranges::move(groups, std::back_inserter(all[name]));
    }
    return all;
  }

  /// Of a pool, the slots that no sequence writes must be kept, and the others rewritten.
  void add_pool(Reference& reference) const {
    if (!in_place_) return;
    std::vector<Group>& rewritten = reference.rewritten[states_name()];
    for (const auto& [n, head] : every_head(p_)) {
      for (const Written& state : written_by(n)) rewritten.push_back(state_group(n, head, state));
    }
    std::vector<Group>& kept = reference.kept[states_name()];
    const std::int64_t size = std::int64_t{p_.value_heads} * p_.value_size * p_.key_size;
    for (std::int64_t slot = 0; slot < p_.source.slots; ++slot) {
      if (slots_.contains(slot)) continue;
      kept.push_back({slot * size, 1, size, 0, "slot " + std::to_string(slot)});
    }
  }

 private:
  [[nodiscard]] const char* states_name() const {
    return p_.drafts.row_tokens > 0 ? "states" : "new_state";
  }

  [[nodiscard]] std::int64_t source(int n) const {
    const gdn::Slots slots = gdn::slots_of(p_, n);
    return (commits_ ? slots : gdn::verified_slots(p_, n, slots)).source;
  }

  [[nodiscard]] std::vector<Written> written_by(int n) const {
    const int length = p_.uniform_length;
    if (commits_) return {{gdn::replay_of(p_, n).tokens - 1, gdn::slots_of(p_, n).target}};
    if (p_.target.data != nullptr) return {{length - 1, n}};
    std::vector<Written> written;
    for (int t = 0; t < length && p_.drafts.pool.data != nullptr; ++t) {
      written.push_back({t, in_place_ ? gdn::draft_slot(p_, n, t) : std::int64_t{n} * length + t});
    }
    return written;
  }

  [[nodiscard]] Group state_group(int n, int head, const Written& state) const {
    return {(state.slot * p_.value_heads + head) * p_.value_size * p_.key_size, p_.value_size,
            p_.key_size, p_.key_size, label_of(n, head) + ", token " + std::to_string(state.last)};
  }

  [[nodiscard]] gdn::ReferenceHead run_to(int n, int head, int last) const {
    return gdn::reference_path(p_, head, lineage_of(p_, n, last, n * p_.uniform_length), source(n));
  }

  [[nodiscard]] std::vector<double> state_after(int n, int head, int last) const {
    if (!commits_) return run_to(n, head, last).state;
    return gdn::reference_replay(p_, n, head, lineage_of(p_, n, last, 0), source(n));
  }

  /// A head's outputs, and its entries of any journal.
  void add_tokens(int n, int head, bool solve, Groups& groups) const {
    const std::int64_t length = p_.uniform_length;
    const auto add = [&](const char* name, std::int64_t heads, int own, int size) -> Group& {
      return groups[name].emplace_back(
          Group{(n * length * heads + own) * size, length, size, heads * size, label_of(n, head)});
    };
    std::vector<Group*> parts{&add("out", p_.value_heads, head, p_.value_size)};
    if (p_.journal.capacity > 0) {
      parts.push_back(&add("journal_decay", p_.value_heads, head, 1));
      parts.push_back(&add("journal_k", p_.key_heads, head / p_.journal.group, p_.key_size));
      parts.push_back(&add("journal_u", p_.value_heads, head, p_.value_size));
    }
    for (int t = 0; solve && t < length; ++t) {
      const gdn::ReferenceHead right = run_to(n, head, t);
      const auto append_last = [&](Group* group, const std::vector<double>& values) {
        group->values.insert(group->values.end(), values.end() - group->row_size, values.end());
      };
      append_last(parts[0], right.out);
      if (p_.journal.capacity == 0) continue;
      append_last(parts[1], right.journal.back().decay);
      append_last(parts[2], right.journal.back().k);
      append_last(parts[3], right.journal.back().u);
    }
  }

  bool commits_;
  bool in_place_;
  gdn::Params p_;
  std::set<std::int64_t> slots_;  ///< that are written
};

Cost cost(const Arguments& x) { return Drafting(x).cost(x); }

Call bind(const Arguments& x, Backend backend) {
  if (commits(x)) {
    gdn::CommitArgs args = commit_args(x);
    args.backend = backend;
    return {0, [args](Workspace /*unused*/, Stream stream) { gdn::commit(args, stream); }};
  }
  gdn::Args args = verify_args(x);
  args.backend = backend;
  return {0, [args, drafts = drafts_of(x)](Workspace /*unused*/, Stream stream) {
            gdn::verify(args, drafts, stream);
          }};
}

bool tensor_cores(const Arguments& /*unused*/, const Hardware* /*unused*/, Backend /*unused*/) {
  return false;
}

Groups groups(const Arguments& x) {
  const Drafting call(x);
  return call.groups(every_head(call.params()), /*solve=*/false);
}

Reference reference(const Arguments& x, std::uint64_t seed) {
  const Drafting call(x);
  const gdn::Params& p = call.params();
  const Heads heads = sample_heads(p, seed, /*states_per_head=*/1 + p.uniform_length);
  Reference reference{.groups = call.groups(heads, /*solve=*/true),
                      .groups_checked = std::ssize(heads),
                      .groups_in_all = std::int64_t{p.sequences} * p.value_heads};
  call.add_pool(reference);
  return reference;
}

constexpr Operator kOperator{cost, bind, tensor_cores, groups, reference, nullptr};

}  // namespace

const Operator* find_gdn_verify(std::string_view definition) {
  for (const char* name : {"gdn_decode_tokens", "gdn_verify", "gdn_verify_in_place",
                           "gdn_verify_journal", "gdn_commit"}) {
    if (definition == name) return &kOperator;
  }
  return nullptr;
}

}  // namespace dropforge::bench
