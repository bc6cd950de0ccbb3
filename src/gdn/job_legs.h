// Cuts a job of the chunked kernel into legs at its sequence's checkpoints.
//
// The state stays in registers from one leg to the next. A checkpoint inside a chunk splits that
// chunk in two, and each part is a leg that solves itself. All other chunks stay where they were,
// so they can still be solved ahead.
#pragma once

#include <algorithm>

#include "gdn/checkpoints.h"
#include "gdn/schedule.h"

namespace dropforge::gdn {

class JobLegs {
 public:
  DROPFORGE_HOST_DEVICE JobLegs(const Params& p, const Job& job)
      : rest_(job), cursor_(job.sequence, 0), origin_(job.begin) {
    if (!job.has_output()) return;
    origin_ = offset_at(p, job.sequence);
    cursor_ = {job.sequence, offset_at(p, job.sequence + 1) - origin_};
    // A checkpoint between two segments belongs to the earlier.
    const int taken = job.begin > origin_ ? job.begin - origin_ : -1;
    do {
      stop_ = cursor_.next(p);
    } while (stop_.slot != kNoSlot && stop_.position <= taken);
  }

  [[nodiscard]] DROPFORGE_HOST_DEVICE bool remain() const { return remain_; }

  DROPFORGE_HOST_DEVICE Job next(const Params& p) {
    const int stop = origin_ + stop_.position;
    const bool stops = stop_.slot != kNoSlot && stop <= rest_.end;
    const int skipped = (rest_.begin - origin_) % kChunk;  // of the leg's first chunk
    const int left = rest_.end - rest_.begin;
    int length = stops ? stop - rest_.begin : left;
    if (skipped != 0) {
      length = std::min(length, kChunk - skipped);
    } else if (length != left && length > kChunk) {
      length -= length % kChunk;
    }
    // A chunk that solves itself would hold a stage that the folds need, so they go first, alone.
    if (rest_.folds > 0 && length < kChunk && length != left) length = 0;

    Job leg = rest_;
    leg.end = leg.begin + length;
    leg.saves = stops && leg.end == stop;
    if (skipped != 0 || (length != left && length % kChunk != 0)) leg.place = kNoPlace;
    remain_ = leg.saves || length != left;
    if (!remain_) return leg;

    leg.target = leg.saves ? stop_.slot : kNoSlot;
    leg.lane = kNoLane;
    if (leg.saves) stop_ = cursor_.next(p);
    if (rest_.place != kNoPlace) rest_.place += (skipped + length) / kChunk;
    rest_.begin = leg.end;
    rest_.source = kNoSlot;
    rest_.first_lane = kNoLane;
    rest_.folds = 0;
    rest_.continues = true;
    return leg;
  }

 private:
  Job rest_;
  CheckpointCursor cursor_;
  Checkpoint stop_{0, kNoSlot};  ///< the coming one
  int origin_;                   ///< where a chunk starts
  bool remain_ = true;
};

}  // namespace dropforge::gdn
