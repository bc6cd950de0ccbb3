// What the Gated DeltaNet definitions share in counting a call's work and choosing what to check.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "bench/compare.h"
#include "bench/hardware.h"
#include "gdn/params.h"
#include "gdn/reference.h"

namespace dropforge::bench {

using Heads = std::vector<std::pair<int, int>>;  // (sequence, value head)

int length_of(const gdn::Params& p, int n);
std::string label_of(int n, int head);
Heads every_head(const gdn::Params& p);

/// The first and last head of the first, last, longest and shortest sequence, then seeded picks
/// until the reference has enough to do.
Heads sample_heads(const gdn::Params& p, std::uint64_t seed, int states_per_head = 1);

/// The library would take other offsets, but part of the work counted would then be skipped.
void check_offsets(const gdn::Params& p);
/// Likewise, it would take a slot out of range for padding.
void check_slots(const gdn::Params& p);

/// The bytes of the states, and the recurrence's arithmetic.
Cost state_cost(const gdn::Params& p, bool prefill);

/// The slots of `pool` that no sequence has must keep their bits.
void keep_other_slots(const gdn::Params& p, const std::string& pool, std::int64_t slot_size,
                      Reference& reference);
/// That for new_state, in which the heads with tokens must also be rewritten.
void add_pool(const gdn::Params& p, Reference& reference);

using Solve = std::function<gdn::ReferenceHead(int n, int head)>;

/// For each head, its outputs, its last tokens alone, and its state. A long head's norm would hide
/// a fault in its tail. With `solve`, the groups get their values.
Groups groups_of(const gdn::Params& p, const char* out, const Heads& heads,
                 const Solve& solve = {});

}  // namespace dropforge::bench
