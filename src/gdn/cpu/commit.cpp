#include "gdn/cpu/commit.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <vector>

#include "core/dtype.h"
#include "core/simd.h"
#include "gdn/drafts.h"

namespace dropforge::gdn::cpu {
namespace {

/// A head's state, [V, K].
using State = std::vector<float>;

/// Calls move(offset in the pool, element of the state) for each element.
template <class Move>
void move_state(const Params& p, const Pool& pool, std::int64_t slot, int head, State& state,
                Move move) {
  const std::int64_t corner = slot * pool.slot_stride + head * pool.head_stride;
  for (int row = 0; row < p.value_size; ++row) {
    for (int key = 0; key < p.key_size; ++key) {
      move(corner + row * pool.value_stride + key * pool.key_stride, state[row * p.key_size + key]);
    }
  }
}

void apply_entry(const Params& p, std::int64_t row, int t, int head, State& state) {
  const JournalView& journal = p.journal;
  const float* recorded = journal.decay.at(row, t, head);
  const float* k = journal.k.at(row, t, head / journal.group);
  const float* u = journal.u.at(row, t, head);
  float decay[kMaxHeadSize];
  for (int key = 0; key < p.key_size; ++key) {
    const float x = recorded[p.g.per_key ? key : 0];
    decay[key] = journal.log_decay ? std::exp(x) : x;
  }
  for (int value = 0; value < p.value_size; ++value) {
    float* line = &state[value * p.key_size];
    for (int key = 0; key < p.key_size; ++key)
      line[key] = decay[key] * line[key] + u[value] * k[key];
  }
}

void replay_head(const Params& p, int n, int head, const Replay& replay) {
  thread_local State state(kMaxHeadSize * kMaxHeadSize);
  if (replay.slots.source == kNoSlot) {
    std::fill_n(state.begin(), p.value_size * p.key_size, 0.0F);
  } else {
    move_state(p, p.source, replay.slots.source, head, state, [&](std::int64_t at, float& held) {
      held = load_float(p.source.data, p.source.dtype, at);
    });
  }
  for (Lineage lineage(p, n, replay.tokens - 1); !lineage.done();) {
    apply_entry(p, p.journal.row(n), lineage.next(), head, state);
  }
  move_state(p, p.target, replay.slots.target, head, state, [&](std::int64_t at, float held) {
    store_float(p.target.data, p.target.dtype, at, held);
  });
}

}  // namespace

void commit(const Params& p) {
#pragma omp parallel
  {
    [[maybe_unused]] const FlushDenormals flush;
#pragma omp for schedule(dynamic) nowait
    for (int pair = 0; pair < p.sequences * p.value_heads; ++pair) {
      const int n = pair / p.value_heads;
      const Replay replay = replay_of(p, n);
      if (replay.slots.live) replay_head(p, n, pair % p.value_heads, replay);
    }
  }
}

}  // namespace dropforge::gdn::cpu
