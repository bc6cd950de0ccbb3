// Turns offsets and slot indices, which may hold anything, into sequences that are safe to run.
#pragma once

#include <cstdint>

#include "core/host_device.h"
#include "gdn/params.h"

namespace dropforge::gdn {

constexpr std::int64_t kNoSlot = -1;

struct Slots {
  std::int64_t source;  ///< kNoSlot: start from zero
  std::int64_t target;  ///< kNoSlot: drop the final state
  bool live;            ///< false for padding
};

/// Sequences own disjoint runs of tokens, in order. Padding owns the rows that it must zero.
struct Sequence {
  int begin;
  int end;
  Slots slots;
};

DROPFORGE_HOST_DEVICE std::int64_t slot_in(const Params& p, const Pool& pool, int n) {
  const std::int64_t slot = pool.indices.at(n, n);
  const bool null = pool.indices.data != nullptr && slot == p.null_slot;
  return slot >= 0 && slot < pool.slots && !null ? slot : kNoSlot;
}

/// The slot that an index from the caller names, if any.
DROPFORGE_HOST_DEVICE std::int64_t named_slot(const Params& p, const Pool& pool,
                                              std::int64_t index) {
  return index >= 0 && index < pool.slots && index != p.null_slot ? index : kNoSlot;
}

DROPFORGE_HOST_DEVICE Slots slots_of(const Params& p, int n) {
  const std::int64_t source = slot_in(p, p.source, n);
  const std::int64_t target = slot_in(p, p.target, n);
  const bool resumes = p.has_initial_state.at(n, 1) != 0;
  const bool indexed = p.source.indices.data != nullptr;
  return {resumes ? source : kNoSlot, target, source != kNoSlot || !indexed};
}

/// Offset `n` of the N + 1, or -1 if it lies outside the tokens.
DROPFORGE_HOST_DEVICE int offset_at(const Params& p, int n) {
  const std::int64_t offset = p.offsets.at(n, std::int64_t{n} * p.uniform_length);
  return offset >= 0 && offset <= p.tokens ? static_cast<int>(offset) : -1;
}

/// Besides its N sequences a batch has two gaps, which count as padding: the rows after the last
/// sequence and the rows before the first. Together these N + 2 spans cover every token once.
constexpr int kGaps = 2;

/// Only offsets can leave gaps.
DROPFORGE_HOST_DEVICE int span_count(const Params& p) {
  return p.sequences + (p.offsets.data != nullptr ? kGaps : 0);
}

/// What a span's own offsets and indices claim.
struct Bounds {
  int first;
  int last;
  Slots slots;
  bool leading;  ///< the gap before the first sequence
};

DROPFORGE_HOST_DEVICE Bounds bounds_of(const Params& p, int n) {
  constexpr Slots kPadding{kNoSlot, kNoSlot, false};
  if (n < p.sequences) return {offset_at(p, n), offset_at(p, n + 1), slots_of(p, n), false};
  if (n == p.sequences) return {0, p.tokens, kPadding, false};
  return {0, offset_at(p, 0), kPadding, true};
}

DROPFORGE_HOST_DEVICE Sequence resolve(Bounds bounds, int begin) {
  if (bounds.leading) begin = 0;
  bounds.slots.live = bounds.slots.live && bounds.first == begin && bounds.last >= begin;
  return {begin, bounds.last > begin ? bounds.last : begin, bounds.slots};
}

/// Span `n`, given `begin`: the largest of 0 and offset_at(0..min(n, N)). A sequence's `end` is
/// the next span's `begin`.
DROPFORGE_HOST_DEVICE Sequence sequence_at(const Params& p, int n, int begin) {
  return resolve(bounds_of(p, n), begin);
}

}  // namespace dropforge::gdn
