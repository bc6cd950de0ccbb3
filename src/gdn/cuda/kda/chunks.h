// Cuts a live sequence into chunks. The cuts depend on nothing but its own length and checkpoints.
#pragma once

#include <algorithm>

#include "gdn/checkpoints.h"
#include "gdn/cuda/kda/workspace.h"

namespace dropforge::gdn::cuda::kda {

/// Calls run(Chunk) and save(a checkpoint's slot) in the order of sequence `n`'s tokens.
template <class Run, class Save>
DROPFORGE_HOST_DEVICE void for_each_chunk(const Params& p, int n, const Sequence& span, Run run,
                                          Save save) {
  CheckpointCursor cursor(n, span.end - span.begin);
  for (int first = span.begin;;) {
    const Checkpoint checkpoint = cursor.next(p);
    while (const int count = std::min(span.begin + checkpoint.position - first, int{kChunk})) {
      run(Chunk{first, count});
      first += count;
    }
    if (checkpoint.slot == kNoSlot) return;
    save(checkpoint.slot);
  }
}

}  // namespace dropforge::gdn::cuda::kda
