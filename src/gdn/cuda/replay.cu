// Commit for any head size, dtype and alignment. A thread carries one element of a state through
// the accepted entries of the journal.

#include "core/elements.cuh"
#include "core/launch.cuh"
#include "gdn/cuda/addressing.cuh"
#include "gdn/cuda/gates.cuh"
#include "gdn/cuda/kernels.h"
#include "gdn/drafts.h"

namespace dropforge::gdn::cuda {
namespace {

constexpr int kThreads = 256;

/// Block x takes one head of one sequence, and block y a run of its elements.
__global__ void __launch_bounds__(kThreads) replay_kernel(const __grid_constant__ Params p) {
  const int n = blockIdx.x / p.value_heads;
  const int head = blockIdx.x % p.value_heads;
  const int element = blockIdx.y * kThreads + threadIdx.x;
  const bool keys_last = p.target.key_stride == 1;
  const int key = keys_last ? element % p.key_size : element / p.value_size;
  const int row = keys_last ? element / p.key_size : element % p.value_size;
  const auto at = [&](const Pool& pool, int64_t slot) {
    return state_offset(pool, slot, head) + row * pool.value_stride + key * pool.key_stride;
  };
  await_previous_kernel();

  const Replay replay = replay_of(p, n);
  if (!replay.slots.live || element >= p.value_size * p.key_size) return;
  float state = 0.0F;
  if (replay.slots.source != kNoSlot) {
    const DType dtype = p.source.dtype;
    state = widen(load_bits(p.source.data, dtype, at(p.source, replay.slots.source)), dtype);
  }
  const JournalView& journal = p.journal;
  const int64_t place = journal.row(n);
  for (Lineage lineage(p, n, replay.tokens - 1); !lineage.done();) {
    const int t = lineage.next();
    const float decay = journal.decay.at(place, t, head)[p.g.per_key ? key : 0];
    state =
        fmaf(journal.u.at(place, t, head)[row], journal.k.at(place, t, head / journal.group)[key],
             (journal.log_decay ? exponentiate(decay) : decay) * state);
  }
  with_elements(p.target.data, p.target.dtype,
                [&](auto* data) { data[at(p.target, replay.slots.target)] = state; });
}

}  // namespace

void launch_replay(const Params& p, const DeviceFacts& device, Stream stream) {
  const dim3 grid(p.sequences * p.value_heads, ceil_div(p.value_size * p.key_size, kThreads));
  launch("gdn: the replay kernel", replay_kernel, {grid, kThreads}, device, stream, p);
}

}  // namespace dropforge::gdn::cuda
