// What the Gated DeltaNet definitions share in counting a call's work and choosing what to check.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "gdn/params.h"

namespace dropforge::bench {

using Heads = std::vector<std::pair<int, int>>;  // (sequence, value head)

double bytes_of(const std::optional<Tensor>& tensor);
int length_of(const gdn::Params& p, int n);
std::string label_of(int n, int head);
Heads every_head(const gdn::Params& p);

/// The first and last head of the first, last, longest and shortest sequence, then seeded picks
/// until the reference has enough to do.
Heads sample_heads(const gdn::Params& p, std::uint64_t seed, int states_per_head = 1);

}  // namespace dropforge::bench
