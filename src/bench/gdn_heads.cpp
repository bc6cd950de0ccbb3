#include "bench/gdn_heads.h"

#include <algorithm>
#include <set>

#include "bench/random.h"
#include "core/dtype.h"
#include "gdn/sequence.h"

namespace dropforge::bench {

double bytes_of(const std::optional<Tensor>& tensor) {
  if (!tensor) return 0;
  double bytes = dtype_size(tensor->dtype);
  for (int axis = 0; axis < tensor->rank; ++axis) bytes *= tensor->shape[axis];
  return bytes;
}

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

}  // namespace dropforge::bench
