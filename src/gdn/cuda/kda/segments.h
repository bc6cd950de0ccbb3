// Cuts a live sequence at its checkpoints, and the pieces into chunks.
#pragma once

#include <algorithm>

#include "gdn/checkpoints.h"
#include "gdn/cuda/kda/workspace.h"

namespace dropforge::gdn::cuda::kda {

/// The tokens between two cuts.
struct Segment {
  int begin;
  int end;

  [[nodiscard]] DROPFORGE_HOST_DEVICE int chunks() const { return ceil_div(end - begin, kChunk); }
  [[nodiscard]] DROPFORGE_HOST_DEVICE Chunk chunk(int i) const {
    const int first = begin + i * kChunk;
    return {first, std::min(end - first, int{kChunk})};
  }
};

/// Calls visit(Segment, the slot of the checkpoint at its end or kNoSlot) along sequence `n`.
template <class Visit>
DROPFORGE_HOST_DEVICE void for_each_segment(const Params& p, int n, const Sequence& span,
                                            Visit visit) {
  CheckpointCursor cursor(n, span.end - span.begin);
  for (Segment segment{span.begin, span.begin};;) {
    const Checkpoint checkpoint = cursor.next(p);
    segment = {segment.end, span.begin + checkpoint.position};
    visit(segment, checkpoint.slot);
    if (checkpoint.slot == kNoSlot) return;
  }
}

}  // namespace dropforge::gdn::cuda::kda
