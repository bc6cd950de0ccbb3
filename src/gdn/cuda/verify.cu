// A few tokens per sequence at head size 128, with decode's arithmetic and one read of the state.
//
// A block holds a stack of tiles and takes the sequence's steps (drafts.h) four to a round. Each
// warp prepares one step's token, all four warps take the stack through the round, and each warp
// then writes out what its own step gave. A token's state leaves from the registers as soon as it
// is there.

#include <algorithm>

#include "core/launch.cuh"
#include "gdn/cuda/kernels.h"
#include "gdn/cuda/tile.cuh"
#include "gdn/drafts.h"

namespace dropforge::gdn::cuda {
namespace {

constexpr int kStack = 2;
constexpr int kRows = kStack * kTileRows;
constexpr int kParts = kTilesPerHead / kStack;  ///< of a head

template <class Tile>
struct Stage {
  Token token;
  float out[kRows];
  float u[kRows];
  int64_t slot;  ///< of p.drafts.pool, for the state after it
  bool restarts;
  typename Tile::Scratch scratch;
};

__device__ int guess_source(const Params& p, int n) {
  if (p.drafts.accepted.data == nullptr || n >= p.sequences) return guess_slot(p, n);
  const Table& slots = p.drafts.slots;
  const int accepted = guess_index(p.drafts.accepted, n, 0);
  if (accepted < 1 || accepted > slots.columns) return kNoSlot;
  return guess_index(slots.cells, n * slots.row_stride + (accepted - 1) * slots.column_stride, 0);
}

/// Run by a warp for token `t` of the batch, which is `step` of sequence `n`. Of the blocks that
/// share a decay or a key, the first records it.
__device__ void record(const Params& p, int n, int step, int t, int head, int first_row,
                       const Token& token, const float* u) {
  const JournalView& journal = p.journal;
  if (step >= journal.count(n)) return;
  const int lane = threadIdx.x % kWarpSize;
  const int64_t row = journal.row(n);
  for (int i = lane; i < kRows; i += kWarpSize) journal.u.at(row, step, head)[first_row + i] = u[i];
  if (first_row != 0) return;
#pragma unroll 1
  for (int key = lane; key < (p.g.per_key ? kTunedHeadSize : 1); key += kWarpSize) {
    journal.decay.at(row, step, head)[key] = journal.log_decay
                                                 ? log_decay_of(p, load_key_gates(p, t, head, key))
                                                 : token.decay[key / 4].at[key % 4];
  }
  if (head % journal.group != 0) return;
  for (int key = lane; key < kTunedHeadSize; key += kWarpSize) {
    journal.k.at(row, step, head / journal.group)[key] = token.k[key / 4].at[key % 4];
  }
}

/// Block x takes one part of one head; block y takes spans y, y + gridDim.y, ...
template <class Tile>
__global__ void __launch_bounds__(kTileThreads, 4)
    verify_kernel(const __grid_constant__ Params p, const int lead) {
  __shared__ Stage<Tile> stages[kTileWarps];
  const int lane = threadIdx.x % kWarpSize;
  const int warp = uniform_warp();
  const int head = blockIdx.x / kParts;
  const int first_row = blockIdx.x % kParts * kRows;
  Tile tile(head, first_row, threadIdx.x);
  const auto write_output = [&](int t, auto value) {
    uint16_t* out = row_of<uint16_t>(p.out, t, head) + first_row;
#pragma unroll
    for (int i = 0; i < kRows; i += kWarpSize) out[i + lane] = value(i + lane);
  };
  if (blockIdx.y < lead) tile.hint(p.source, guess_source(p, blockIdx.y));
  await_previous_kernel();

  SpanCursor cursor;
  for (int n = blockIdx.y; n < span_count(p); n += gridDim.y) {
    // Every warp pays for this, so a batch without offsets is spared their look-ups.
    const Sequence sequence =
        p.offsets.data != nullptr
            ? cursor.seek(p, n, lane)
            : Sequence{n * p.uniform_length, (n + 1) * p.uniform_length, slots_of(p, n)};
    const Slots slots = verified_slots(p, n, sequence.slots);
    tile.hold(tile.fetch(p.source, slots.live ? slots.source : kNoSlot));
    tile.hint(p.source, guess_source(p, n + lead));
    if (!slots.live) {
      for (int64_t t = int64_t{sequence.begin} + warp; t < sequence.end; t += kTileWarps)
        write_output(t, [](int) { return 0; });
      continue;
    }

    for (DraftWalk walk(n, sequence.end - sequence.begin); !walk.done();) {
      const auto [own, steps] = walk.deal(p, kTileWarps, warp);
      const int t = sequence.begin + own.token;
      Stage<Tile>& mine = stages[warp];
      if (warp < steps) {
        const int64_t slot = own.is_new ? draft_slot(p, n, own.token) : kNoSlot;
        TokenReader<kRows>(p, t, head, first_row, lane).read(p, mine.token);
        if (lane == 0) mine.slot = slot, mine.restarts = own.restarts;
      }
      __syncthreads();
#pragma unroll 1
      for (int i = 0; i < steps; ++i) {
        Stage<Tile>& stage = stages[i];
        if (stage.restarts) tile.hold(tile.fetch(p.source, slots.source));
        tile.advance(stage.token, stage.scratch, 1, [&](int row, float u, float result) {
          stage.u[row - first_row] = u;
          stage.out[row - first_row] = result;
        });
        tile.template store<true>(p.drafts.pool, stage.slot);
      }
      __syncthreads();
      if (own.is_new) {
        write_output(t, [&](int i) { return narrow(mine.out[i], p.dtype); });
        if (p.journal.capacity > 0) record(p, n, own.token, t, head, first_row, mine.token, mine.u);
        __syncwarp();  // Lanes record keys that other lanes stage.
      }
    }
    tile.store(p.target, slots.target);
  }
}

}  // namespace

void launch_verify(const Params& p, const DeviceFacts& device, Stream stream) {
  const auto kernel = pick_tile(p.source, []<class Tile>(Tile*) {
    return verify_kernel<typename Tile::template Stacked<kStack>>;
  });
  const dim3 grid(kParts * p.value_heads, std::min(span_count(p), kMaxSpansAtOnce));
  launch("gdn: the verify kernel", kernel, {grid, kTileThreads}, device, stream, p, hint_lead(p));
}

}  // namespace dropforge::gdn::cuda
