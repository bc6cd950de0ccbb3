// Checkpoints and drafts in one form, for the kernels that take any call.
#pragma once

#include <cstdint>

#include "core/host_device.h"
#include "gdn/checkpoints.h"
#include "gdn/drafts.h"

namespace dropforge::gdn {

/// Tokens [begin, end) of the batch, run in order.
struct Leg {
  int begin;
  int end;
  bool restarts;      ///< from the initial state
  std::int64_t slot;  ///< of saved_pool, for the state at its end; or kNoSlot
};

DROPFORGE_HOST_DEVICE const Pool& saved_pool(const Params& p) {
  return has_checkpoints(p) ? p.checkpoints.pool : p.drafts.pool;
}

/// Cuts a live sequence into legs. That of a plain call is a single one.
class Legs {
 public:
  DROPFORGE_HOST_DEVICE Legs(const Params& p, int n, const Sequence& sequence)
      : n_(n),
        first_(sequence.begin),
        reached_(sequence.begin),
        done_(has_drafts(p) && sequence.begin == sequence.end),
        checkpoints_(n, sequence.end - sequence.begin),
        walk_(n, sequence.end - sequence.begin) {}

  [[nodiscard]] DROPFORGE_HOST_DEVICE bool done() const { return done_; }

  DROPFORGE_HOST_DEVICE Leg next(const Params& p) {
    if (has_drafts(p)) {
      const auto [t, restarts, is_new] = walk_.next(p);
      done_ = walk_.done();
      return {first_ + t, first_ + t + 1, restarts, is_new ? draft_slot(p, n_, t) : kNoSlot};
    }
    const auto [position, slot] = checkpoints_.next(p);
    const int begin = reached_;
    reached_ = first_ + position;
    done_ = slot == kNoSlot;
    return {begin, reached_, false, slot};
  }

 private:
  int n_;
  int first_;
  int reached_;
  bool done_;
  CheckpointCursor checkpoints_;
  DraftWalk walk_;
};

}  // namespace dropforge::gdn
