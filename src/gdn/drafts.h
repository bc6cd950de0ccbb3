// Turns the tables of drafts, which may hold anything, into steps that are safe to take. Tokens
// count from their sequence's first.
#pragma once

#include <cstdint>

#include "core/host_device.h"
#include "gdn/sequence.h"

namespace dropforge::gdn {

/// The slots that verify uses for sequence `n`, given those of slots_of or sequence_at.
DROPFORGE_HOST_DEVICE Slots verified_slots(const Params& p, int n, Slots slots) {
  if (p.drafts.accepted.data == nullptr || !slots.live) return slots;
  const std::int64_t accepted = p.drafts.accepted.at(n, 0);
  const std::int64_t index = accepted > 0 ? p.drafts.slots.at(n, accepted - 1, kNoSlot) : kNoSlot;
  const std::int64_t source = named_slot(p, p.source, index);
  return {source, slots.target, source != kNoSlot};
}

/// The slot of p.drafts.pool for the state after token `t`, if any.
DROPFORGE_HOST_DEVICE std::int64_t draft_slot(const Params& p, int n, int t) {
  const DraftsView& drafts = p.drafts;
  if (t >= drafts.row_tokens) return named_slot(p, drafts.pool, drafts.slots.at(n, t, kNoSlot));
  const std::int64_t row = drafts.rows.at(n, n);
  if (row < 0 || row >= drafts.row_count) return kNoSlot;
  return row * drafts.row_step + t * drafts.token_step;
}

/// The token that `t` follows, or -1 for the initial state.
DROPFORGE_HOST_DEVICE int parent_of(const Params& p, int n, int t) {
  const std::int64_t parent = p.drafts.parents.at(n, t, t - 1);
  return parent >= 0 && parent < t ? static_cast<int>(parent) : -1;
}

/// The tokens that lead from the initial state up to `last`, itself included, in order.
class Lineage {
 public:
  Lineage() = default;
  DROPFORGE_HOST_DEVICE Lineage(const Params& p, int n, int last) : end_(last + 1) {
    const int tree = p.drafts.parents.columns < end_ ? p.drafts.parents.columns : end_;
    if (tree > 0) skipped_ = ~std::uint64_t{0} >> (kMaxTreeTokens - tree);
    for (int t = tree - 1; t >= 0; t = parent_of(p, n, t)) skipped_ &= ~bit(t);
  }

  [[nodiscard]] DROPFORGE_HOST_DEVICE bool done() const { return next_ == end_; }

  DROPFORGE_HOST_DEVICE int next() {
    while (next_ < kMaxTreeTokens && (skipped_ & bit(next_)) != 0) ++next_;
    return next_++;
  }

 private:
  DROPFORGE_HOST_DEVICE static std::uint64_t bit(int t) { return std::uint64_t{1} << t; }

  std::uint64_t skipped_ = 0;
  int next_ = 0;
  int end_ = 0;
};

struct Step {
  int token;
  bool restarts;  ///< from the initial state
  bool is_new;    ///< or else an ancestor, run again for its state alone
};

/// Takes a sequence's tokens in order while holding a single state: where a tree branches, it goes
/// back to the initial state and through the token's ancestors.
class DraftWalk {
 public:
  DROPFORGE_HOST_DEVICE DraftWalk(int n, int length) : n_(n), length_(length) {}

  [[nodiscard]] DROPFORGE_HOST_DEVICE bool done() const {
    return begun_ == length_ && branch_.done();
  }

  DROPFORGE_HOST_DEVICE Step next(const Params& p) {
    const bool arrived = branch_.done();
    if (arrived) {
      const int t = begun_++;
      if (parent_of(p, n_, t) == t - 1) return {t, false, true};
      branch_ = Lineage(p, n_, t);
    }
    const int t = branch_.next();
    return {t, arrived, branch_.done()};
  }

  struct Hand {
    Step own;  ///< not new if there were too few
    int steps;
  };

  /// Takes up to `most` steps, of which the caller's is the one at `place`.
  DROPFORGE_HOST_DEVICE Hand deal(const Params& p, int most, int place) {
    Hand hand{};
    if (p.drafts.parents.columns == 0) {
      hand.steps = length_ - begun_ < most ? length_ - begun_ : most;
      if (place < hand.steps) hand.own = {begun_ + place, false, true};
      begun_ += hand.steps;
      return hand;
    }
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (; hand.steps < most && !done(); ++hand.steps) {
      const Step step = next(p);
      if (hand.steps == place) hand.own = step;
    }
    return hand;
  }

 private:
  int n_;
  int length_;
  int begun_ = 0;
  Lineage branch_;
};

/// What commit does for one sequence.
struct Replay {
  Slots slots;
  int tokens;  ///< the last of them is accepted, and those of its lineage are replayed
};

/// It is not live if it has nothing to write.
DROPFORGE_HOST_DEVICE Replay replay_of(const Params& p, int n) {
  const std::int64_t accepted = p.drafts.accepted.at(n, 0);
  const int recorded = p.journal.count(n);
  Slots slots = slots_of(p, n);
  slots.live = slots.live && slots.target != kNoSlot && accepted >= 0 && accepted <= recorded;
  return {slots, slots.live ? static_cast<int>(accepted) : 0};
}

}  // namespace dropforge::gdn
