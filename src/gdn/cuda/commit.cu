// Commit at head size 128, at the speed of moving the state.
//
// A block holds one tile and replays four entries to a round, which its warps stage one each. The
// arithmetic is verify's, so a linear decay gives the very state that verify would have saved.

#include <algorithm>

#include "core/launch.cuh"
#include "gdn/cuda/kernels.h"
#include "gdn/cuda/tile.cuh"
#include "gdn/drafts.h"

namespace dropforge::gdn::cuda {
namespace {

/// Run by one warp. A journal promises no alignment.
__device__ void stage(const Params& p, int64_t row, int step, int head, int first_row,
                      Token& token) {
  const JournalView& journal = p.journal;
  const int lane = threadIdx.x % kWarpSize;
  const float u = journal.u.at(row, step, head)[first_row + lane];
  Quad<float> k, decay;
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    const int key = 4 * lane + j;
    k.at[j] = journal.k.at(row, step, head / journal.group)[key];
    decay.at[j] = journal.decay.at(row, step, head)[p.g.per_key ? key : 0];
  }
  if (journal.log_decay) {
    for (float& x : decay.at) x = exponentiate(x);
  }
  token.v[first_row + lane] = u;
  token.k[lane] = k;
  token.decay[lane] = decay;
}

/// Block x takes one tile of one head; block y takes sequences y, y + gridDim.y, ...
template <class Tile>
__global__ void __launch_bounds__(kTileThreads, 5)
    commit_kernel(const __grid_constant__ Params p, const int lead) {
  __shared__ Token tokens[kTileWarps];
  const int warp = uniform_warp();
  const int head = blockIdx.x / kTilesPerHead;
  const int first_row = blockIdx.x % kTilesPerHead * kTileRows;
  Tile tile(head, first_row, threadIdx.x);
  if (blockIdx.y < lead) tile.hint(p.source, guess_slot(p, blockIdx.y));
  await_previous_kernel();

  for (int n = blockIdx.y; n < p.sequences; n += gridDim.y) {
    const Replay replay = replay_of(p, n);
    tile.hold(tile.fetch(p.source, replay.slots.live ? replay.slots.source : kNoSlot));
    tile.hint(p.source, guess_slot(p, n + lead));
    if (!replay.slots.live) continue;
    for (Lineage lineage(p, n, replay.tokens - 1); !lineage.done();) {
      int own = 0;
      int steps = 0;
#pragma unroll 1
      for (; steps < kTileWarps && !lineage.done(); ++steps) {
        const int step = lineage.next();
        if (steps == warp) own = step;
      }
      if (warp < steps) stage(p, p.journal.row(n), own, head, first_row, tokens[warp]);
      __syncthreads();
#pragma unroll 1
      for (int i = 0; i < steps; ++i) tile.replay(tokens[i]);
      __syncthreads();
    }
    tile.store(p.target, replay.slots.target);
  }
}

}  // namespace

void launch_commit(const Params& p, const DeviceFacts& device, Stream stream) {
  const auto kernel = pick_tile(p.source, []<class Tile>(Tile*) { return commit_kernel<Tile>; });
  const dim3 grid(kTilesPerHead * p.value_heads, std::min(p.sequences, kMaxSpansAtOnce));
  launch("gdn: the commit kernel", kernel, {grid, kTileThreads}, device, stream, p, hint_lead(p));
}

}  // namespace dropforge::gdn::cuda
