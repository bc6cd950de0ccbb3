// What FlashInfer's definitions, the MLSys 2026 contest's, leave unsaid or do their own way.
#pragma once

#include "dataset/workload.h"

namespace dropforge::bench {

/// Keeps `random` inputs in the domain: keys get length 1, since longer ones make the recurrence
/// overflow, and cu_seqlens cuts the tokens at seeded places.
///
/// The reference gives an empty sequence a state of zeros, where the library would keep the old
/// one. So a workload that has one gets a has_initial_state, as an engine would pass, and no other
/// workload pays for it.
void settle_contest_prefill(dataset::Workload& workload);

/// A `random` routing bias is small, as a trained one is. With N(0, 1) it would send every token to
/// the same few experts, and perhaps none to this device's.
void settle_contest_moe(dataset::Workload& workload);

/// For its attention, `random` offsets cut the queries and the keys at seeded places, and `random`
/// pages, lengths of last pages and scales are drawn in range.
void settle_contest_attention(dataset::Workload& workload);

}  // namespace dropforge::bench
