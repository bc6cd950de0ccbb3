// One token per sequence at head size 128, at the speed of moving the state.
//
// A block takes one tile. While four warps fetch it into registers, a fifth prepares the token in
// shared memory. Each element is then read once and written once.

#include "core/launch.cuh"
#include "gdn/cuda/kernels.h"
#include "gdn/cuda/tile.cuh"

namespace dropforge::gdn::cuda {
namespace {

constexpr int kThreads = kTileThreads + kWarpSize;

template <class Tile>
__global__ void __launch_bounds__(kThreads, 4)
    decode_kernel(const __grid_constant__ Params p, const int lead) {
  __shared__ Token token;
  __shared__ typename Tile::Scratch scratch;
  const int n = blockIdx.y;
  const int head = blockIdx.x / kTilesPerHead;
  const int first_row = blockIdx.x % kTilesPerHead * kTileRows;
  if (threadIdx.x >= kTileThreads) {
    const TokenReader reader(p, n, head, first_row, threadIdx.x % kWarpSize);
    reader.hint(p);
    await_previous_kernel();
    reader.read(p, token);
    sync_threads<kThreads>(0);
    return;
  }

  Tile tile(head, first_row, threadIdx.x);
  if (n < lead) tile.hint(p.source, guess_slot(p, n));
  await_previous_kernel();

  const Slots slots = slots_of(p, n);
  const auto stored = tile.fetch(p.source, slots.source);
  tile.hint(p.source, guess_slot(p, n + lead));
  uint16_t* out = row_of<uint16_t>(p.out, n, head);
  sync_threads<kThreads>(0);
  if (!slots.live) {
    if (threadIdx.x < kTileRows) out[first_row + threadIdx.x] = 0;
    return;
  }
  tile.hold(stored);
  tile.advance(token, scratch, 1,
               [&](int row, float /*u*/, float result) { out[row] = narrow(result, p.dtype); });
  tile.store(p.target, slots.target);
}

}  // namespace

void launch_decode(const Params& p, const DeviceFacts& device, Stream stream) {
  const auto kernel = pick_tile(p.source, []<class Tile>(Tile*) { return decode_kernel<Tile>; });
  const dim3 grid(kTilesPerHead * p.value_heads, p.sequences);
  launch("gdn: the decode kernel", kernel, {grid, kThreads}, device, stream, p, hint_lead(p));
}

}  // namespace dropforge::gdn::cuda
