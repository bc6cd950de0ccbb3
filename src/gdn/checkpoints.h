// Turns the tables of checkpoints, which may hold anything, into those that a sequence saves.
#pragma once

#include <cstdint>

#include "core/host_device.h"
#include "gdn/sequence.h"

namespace dropforge::gdn {

/// The state after `position` of a sequence's tokens goes to `slot` of p.checkpoints.pool.
struct Checkpoint {
  int position;
  std::int64_t slot;
};

/// Gives a live sequence's checkpoints by strictly rising position, and then {length, kNoSlot}.
class CheckpointCursor {
 public:
  DROPFORGE_HOST_DEVICE CheckpointCursor(int n, int length) : n_(n), length_(length) {}

  DROPFORGE_HOST_DEVICE Checkpoint next(const Params& p) {
    const CheckpointsView& view = p.checkpoints;
    while (column_ < view.positions.columns) {
      const std::int64_t position = view.positions.at(n_, column_, -1);
      const std::int64_t slot = named_slot(p, view.pool, view.slots.at(n_, column_, kNoSlot));
      ++column_;
      if (slot == kNoSlot || position <= saved_ || position > length_) continue;
      saved_ = static_cast<int>(position);
      return {saved_, slot};
    }
    return {length_, kNoSlot};
  }

 private:
  int n_;
  int length_;
  int column_ = 0;
  int saved_ = -1;
};

}  // namespace dropforge::gdn
