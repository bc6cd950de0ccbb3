// What a problem's call should give, by the header's rules and apart from the library's own code.
#include <algorithm>
#include <cmath>

#include "gdn/problem.h"

namespace dropforge::test {
namespace {

Integers row_of(const Array& table, int n) {
  if (!table) return {};
  return table.view({table.shape[1]}, {table.strides[1]}, n * table.strides[0]).integers();
}

gdn::Rows host_rows(const Array& a) { return {a.host_data(), a.strides[0], a.strides[1]}; }

gdn::Gate token_gate(const Array& a) {
  if (!a) return {};
  return {a.host_data(), a.strides[0], a.strides[1], a.dtype, a.rank == 3};
}

gdn::Gate head_gate(const Array& a) {
  if (!a) return {};
  return {a.host_data(), 0, a.strides[0], a.dtype, a.rank == 2};
}

}  // namespace

std::vector<LiveSequence> Problem::live_sequences() const {
  Integers ends = offsets.integers();
  for (int n = 0; !offsets && n <= sequences; ++n) ends.push_back(n > 0 ? n * spec.lengths[0] : 0);
  const Integers sources = state_indices.integers();
  const Integers resumes = has_initial_state.integers();
  const Integers targets = final_state_indices.integers();
  const auto inside = [&](std::int64_t offset) { return offset >= 0 && offset <= tokens; };
  const auto named = [&](const Array& pool, std::int64_t slot) -> std::int64_t {
    return slot >= 0 && slot < pool.shape[0] && slot != spec.null_slot ? slot : -1;
  };

  std::vector<LiveSequence> live;
  std::int64_t highest = 0;
  for (int n = 0; n < sequences; ++n) {
    if (inside(ends[n])) highest = std::max(highest, ends[n]);
    if (!inside(ends[n]) || !inside(ends[n + 1])) continue;
    if (ends[n] < highest || ends[n + 1] < highest) continue;
    std::int64_t slot = state_indices ? named(state, sources[n]) : n;
    if (draft_accepted) {
      const std::int64_t accepted = draft_accepted.integers()[n];
      if (accepted < 1 || accepted > draft_slots.shape[1]) continue;
      slot = named(state, row_of(draft_slots, n)[accepted - 1]);
    }
    if (slot < 0) continue;

    const bool reads = state && (!has_initial_state || resumes[n] != 0);
    std::int64_t written = final_state                                     ? n
                           : state && spec.update_state && !draft_accepted ? slot
                                                                           : -1;
    if (final_state_indices) written = named(written_pool(), targets[n]);
    live.push_back(
        {n, static_cast<int>(ends[n]), static_cast<int>(ends[n + 1]), reads ? slot : -1, written});
  }
  return live;
}

std::vector<int> Problem::path_to(const LiveSequence& sequence, int last) const {
  const Integers parents = row_of(draft_parents, sequence.number);
  std::vector<int> path;
  for (std::int64_t t = last; t >= 0;) {
    path.push_back(static_cast<int>(sequence.begin + t));
    const std::int64_t parent = t < std::ssize(parents) ? parents[t] : t - 1;
    t = parent < t ? parent : -1;
  }
  std::ranges::reverse(path);
  return path;
}

std::vector<SavedState> Problem::saved_states(const LiveSequence& sequence) const {
  const int n = sequence.number;
  const int length = sequence.end - sequence.begin;
  const auto is_slot = [&](std::int64_t slot) {
    return slot >= 0 && slot < saved_pool().shape[0] && slot != spec.null_slot;
  };
  std::vector<SavedState> saved;

  const Integers positions = row_of(checkpoint_positions, n);
  for (std::size_t i = 0; i < positions.size(); ++i) {
    const std::int64_t slot = row_of(checkpoint_slots, n)[i];
    const std::int64_t least = saved.empty() ? 0 : std::ssize(saved.back().tokens) + 1;
    if (!is_slot(slot) || positions[i] < least || positions[i] > length) continue;
    saved.push_back({path_to(sequence, static_cast<int>(positions[i]) - 1), slot});
  }

  const Integers slots = row_of(draft_slots, n);
  for (int t = 0; t < std::min<int>(length, std::ssize(slots)); ++t) {
    const bool overwritten = !final_state && slots[t] == sequence.target;
    if (is_slot(slots[t]) && !overwritten) saved.push_back({path_to(sequence, t), slots[t]});
  }

  const int places = spec.drafts.row_tokens + 1;
  const std::int64_t row = draft_rows ? draft_rows.integers()[n] : n;
  if (!draft_states || row < 0 || row >= draft_states.shape[0] / places) return saved;
  for (int t = 0; t < std::min(length, spec.drafts.row_tokens); ++t) {
    saved.push_back({path_to(sequence, t), row * places + t});
  }
  return saved;
}

std::pair<int, std::int64_t> Problem::journal_place(int n) const {
  const int capacity = spec.journal->capacity;
  const std::int64_t asked = journal_counts ? journal_counts.integers()[n] : capacity;
  const std::int64_t row = journal_rows ? journal_rows.integers()[n] : n;
  if (row < 0 || row >= journal_u.shape[0]) return {0, row};
  return {static_cast<int>(std::clamp<std::int64_t>(asked, 0, capacity)), row};
}

gdn::Params Problem::host_params() const {
  // Built here and not by validate_prefill, so that a stride which that misreads is caught.
  gdn::Params p{.q = host_rows(q),
                .k = host_rows(k),
                .v = host_rows(v),
                .g = token_gate(g),
                .beta = token_gate(beta),
                .a_log = head_gate(a_log),
                .dt_bias = head_gate(dt_bias),
                .key_heads = spec.heads.key,
                .value_heads = spec.heads.value,
                .key_size = spec.heads.key_size,
                .value_size = spec.heads.value_size,
                .scale = spec.scale.value_or(std::pow(spec.heads.key_size, -0.5)),
                .l2_norm_eps = spec.l2_norm_eps,
                .lower_bound = spec.gates.lower_bound,
                .l2_norm = spec.l2_norm,
                .decay_form = spec.gates.decay.value_or(DecayForm::kLog),
                .beta_form = spec.gates.beta.value_or(BetaForm::kLinear),
                .dtype = spec.dtype,
                .update_rule = spec.update_rule,
                .journal = {.capacity = spec.journal ? spec.journal->capacity : 0}};
  if (state) {
    const auto [slot, next_head, value, key] = state.strides;
    p.source = {state.host_data(), state.shape[0], slot, next_head, value, key, {}, state.dtype};
  }
  return p;
}

gdn::ReferenceHead Problem::reference(const LiveSequence& sequence, int head) const {
  const gdn::Params p = host_params();
  gdn::ReferenceHead all =
      gdn::reference_head(p, head, sequence.begin, sequence.end, sequence.source);
  // In a tree, each token is the last of a sequence of its own.
  for (int t = 0; draft_parents && t < sequence.end - sequence.begin; ++t) {
    const gdn::ReferenceHead own =
        gdn::reference_path(p, head, path_to(sequence, t), sequence.source);
    std::copy(own.out.end() - p.value_size, own.out.end(), all.out.begin() + t * p.value_size);
    if (t < p.journal.capacity) all.journal[t] = own.journal.back();
    all.state = own.state;
  }
  return all;
}

}  // namespace dropforge::test
