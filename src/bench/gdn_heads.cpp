#include "bench/gdn_heads.h"

#include <algorithm>
#include <set>

#include "bench/random.h"
#include "core/dtype.h"
#include "gdn/sequence.h"

namespace dropforge::bench {
namespace {

constexpr int kChunk = 64;

Group state_of(const gdn::Params& p, int n, int head) {
  const std::int64_t matrix = gdn::slots_of(p, n).target * p.value_heads + head;
  return {matrix * p.value_size * p.key_size, p.value_size, p.key_size, p.key_size,
          label_of(n, head)};
}

}  // namespace

int length_of(const gdn::Params& p, int n) {
  return gdn::offset_at(p, n + 1) - gdn::offset_at(p, n);
}

Heads every_head(const gdn::Params& p) {
  Heads heads;
  for (int n = 0; n < p.sequences; ++n) {
    for (int head = 0; head < p.value_heads; ++head) heads.emplace_back(n, head);
  }
  return heads;
}

Heads sample_heads(const gdn::Params& p, std::uint64_t seed, int states_per_head) {
  constexpr std::size_t kLeastHeads = 16;
  constexpr std::int64_t kTokenBudget = 1 << 16;
  constexpr int kTokensPerState = 32;  // Reading and comparing a state takes as long as these.
  if (p.sequences == 0) return {};

  std::vector<int> lengths(p.sequences);
  for (int n = 0; n < p.sequences; ++n) lengths[n] = length_of(p, n);
  const auto [shortest, longest] = std::minmax_element(lengths.begin(), lengths.end());

  std::set<std::pair<int, int>> heads;
  std::int64_t tokens = 0;
  const auto add = [&](int n, int head) {
    if (heads.emplace(n, head).second)
      tokens += lengths[n] + std::int64_t{kTokensPerState} * states_per_head;
  };
  for (const auto sequence : {lengths.begin(), lengths.end() - 1, longest, shortest}) {
    for (const int head : {0, p.value_heads - 1}) add(sequence - lengths.begin(), head);
  }
  const RandomStream random(seed, "heads");
  const std::size_t all = lengths.size() * p.value_heads;
  for (std::uint64_t i = 0; heads.size() < all; ++i) {
    if (heads.size() >= kLeastHeads && tokens >= kTokenBudget) break;
    const std::uint64_t pick = random.bits(i) % all;
    add(pick / p.value_heads, pick % p.value_heads);
  }
  return {heads.begin(), heads.end()};
}

std::string label_of(int n, int head) {
  return "sequence " + std::to_string(n) + ", head " + std::to_string(head);
}

void check_offsets(const gdn::Params& p) {
  bool rising = gdn::offset_at(p, 0) == 0 && gdn::offset_at(p, p.sequences) == p.tokens;
  for (int n = 0; n < p.sequences; ++n) rising &= gdn::offset_at(p, n) <= gdn::offset_at(p, n + 1);
  if (!rising) {
    throw ArgumentError("cu_seqlens: expected offsets that rise from 0 to " +
                        std::to_string(p.tokens) + ", the number of tokens");
  }
}

void check_slots(const gdn::Params& p) {
  std::set<std::int64_t> slots{gdn::kNoSlot};
  for (int n = 0; n < p.sequences; ++n) {
    if (!slots.insert(gdn::slots_of(p, n).target).second) {
      throw ArgumentError("state_indices: expected distinct slots below " +
                          std::to_string(p.target.slots));
    }
  }
}

Cost state_cost(const gdn::Params& p, bool prefill) {
  Cost cost;
  const double state_size = 1.0 * p.value_heads * p.value_size * p.key_size;
  for (int n = 0; n < p.sequences; ++n) {
    const bool reads = gdn::slots_of(p, n).source != gdn::kNoSlot;
    if (reads) cost.bytes += state_size * dtype_size(p.source.dtype);
    cost.bytes += state_size * dtype_size(p.target.dtype);
  }
  // Per token and value head: S k, u k^T and S q. Chunks add the products with the inverse and
  // with P, and k.k and q.k, which value heads share unless each key has its own decay.
  double multiplies = 3.0 * p.value_heads * p.key_size * p.value_size;
  if (prefill) {
    const int products = p.g.per_key ? p.value_heads : p.key_heads;
    multiplies += 2.0 * kChunk * (p.value_heads * p.value_size + products * p.key_size);
  }
  cost.flop = 2 * multiplies * p.tokens;
  return cost;
}

void keep_other_slots(const gdn::Params& p, const std::string& pool, std::int64_t slot_size,
                      Reference& reference) {
  std::vector<bool> taken(p.target.slots);
  for (int n = 0; n < p.sequences; ++n) taken[gdn::slots_of(p, n).target] = true;
  std::vector<Group>& kept = reference.kept[pool];
  for (std::int64_t slot = 0; slot < p.target.slots; ++slot) {
    if (!taken[slot])
      kept.push_back({slot * slot_size, 1, slot_size, 0, "slot " + std::to_string(slot)});
  }
  reference.rewritten[pool];
}

void add_pool(const gdn::Params& p, Reference& reference) {
  std::vector<Group>& rewritten = reference.rewritten["new_state"];
  for (int n = 0; n < p.sequences; ++n) {
    if (length_of(p, n) == 0) continue;
    for (int head = 0; head < p.value_heads; ++head) rewritten.push_back(state_of(p, n, head));
  }
  keep_other_slots(p, "new_state", std::int64_t{p.value_heads} * p.value_size * p.key_size,
                   reference);
}

Groups groups_of(const gdn::Params& p, const char* out, const Heads& heads, const Solve& solve) {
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
    gdn::ReferenceHead right = solve(n, head);
    tail.values.assign(right.out.end() - tail.rows * size, right.out.end());
    all.values = std::move(right.out);
    states[i].values = std::move(right.state);
  }
  Groups groups;
  groups[out] = std::move(outs);
  groups["new_state"] = std::move(states);
  return groups;
}

}  // namespace dropforge::bench
