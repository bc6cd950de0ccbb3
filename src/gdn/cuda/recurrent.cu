// The recurrence token by token in fp32, for any head size, dtype and alignment.
//
// Rows of the [V, K] state never interact, so a block keeps 32 of them in registers, eight lanes
// to a row. It alternates between two steps: its warps stage a run of tokens in shared memory,
// widened, normalised and gated, and then every row walks through that run.
//
// Calls that are not plain (params.h) have instances of their own, which go leg by leg and stage
// a decay for every key, and so take shorter runs.

#include <algorithm>

#include "core/launch.cuh"
#include "gdn/cuda/addressing.cuh"
#include "gdn/cuda/gates.cuh"
#include "gdn/cuda/kernels.h"
#include "gdn/legs.h"

namespace dropforge::gdn::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kLanesPerRow = 8;
constexpr int kRows = kThreads / kLanesPerRow;
static_assert(kRows == kWarpSize, "a warp stages one token's values, a lane to a row");

/// A run of tokens. kKeys is K rounded up; the keys past K are zero.
template <int kKeys, bool kPlain>
struct Run {
  static constexpr int kTokens = (kPlain ? 4096 : 2048) / kKeys;

  alignas(16) float q[kTokens][kKeys];
  alignas(16) float k[kTokens][kKeys];
  float v[kTokens][kRows];  ///< v on the way in, the output on the way out
  alignas(16) float decay[kTokens][kPlain ? 1 : kKeys];
  float beta[kTokens];
};

/// A row's lane holds keys lane, lane + 8, ..., which keeps its accesses to the pool in whole
/// sectors. Staging q and k in this order lets it read four of its keys at once.
__device__ int staged_position(int key) { return key / 32 * 32 + key % 8 * 4 + key % 32 / 8; }

template <class Element, int kKeys, bool kPlain>
__device__ void stage(const Params& p, int head, int first_row, int begin, int count,
                      Run<kKeys, kPlain>& run) {
  constexpr int kPerLane = kKeys / kWarpSize;
  constexpr int kPerWarp = Run<kKeys, kPlain>::kTokens / kWarps;
  const int lane = threadIdx.x % kWarpSize;
  const int warp = threadIdx.x / kWarpSize;
  const int key_head = head / (p.value_heads / p.key_heads);
  const bool has_gates = threadIdx.x < count;
  const GateBits bits = has_gates ? load_gates(p, begin + threadIdx.x, head) : GateBits{};

  Element q[kPerWarp][kPerLane] = {}, k[kPerWarp][kPerLane] = {}, v[kPerWarp] = {};
#pragma unroll
  for (int i = 0; i < kPerWarp; ++i) {
    const int t = warp + i * kWarps;
    if (t >= count) break;
#pragma unroll
    for (int j = 0; j < kPerLane; ++j) {
      const int key = lane + j * kWarpSize;
      if (key >= p.key_size) continue;
      q[i][j] = row_of<Element>(p.q, begin + t, key_head)[key];
      k[i][j] = row_of<Element>(p.k, begin + t, key_head)[key];
    }
    const int row = first_row + lane;
    if (row < p.value_size) v[i] = row_of<Element>(p.v, begin + t, head)[row];
  }

  const auto normalise = [&](const Element(&row)[kPerLane], float* staged) {
    float squares = 0.0F;
    for (const float x : row) squares += x * x;
    const float factor = norm_factor(p, lane_sum(squares));
#pragma unroll
    for (int j = 0; j < kPerLane; ++j) {
      staged[staged_position(lane + j * kWarpSize)] = static_cast<float>(row[j]) * factor;
    }
  };
#pragma unroll
  for (int i = 0; i < kPerWarp; ++i) {
    const int t = warp + i * kWarps;
    if (t >= count) break;
    normalise(q[i], run.q[t]);
    normalise(k[i], run.k[t]);
    run.v[t][lane] = v[i];
  }
  if (has_gates) {
    if constexpr (kPlain) run.decay[threadIdx.x][0] = decay_of(p, bits);
    run.beta[threadIdx.x] = beta_of(p, bits);
  }
  if constexpr (!kPlain) {
    for (int i = threadIdx.x; i < count * kKeys; i += kThreads) {
      const int t = i / kKeys;
      const int key = i % kKeys;
      run.decay[t][staged_position(key)] =
          key < p.key_size ? decay_of(p, load_key_gates(p, begin + t, head, key)) : 0.0F;
    }
  }
}

/// The part of a run that goes in the journal: its first `count` tokens, from entry `step`.
struct Recording {
  int64_t row;
  int step;
  int count;
};

/// Of the blocks that share a decay or a key, the first records it.
template <int kKeys>
__device__ void record_inputs(const Params& p, int head, int first_row, int begin,
                              Recording recording, const Run<kKeys, false>& run) {
  static_assert(kKeys <= kThreads);
  const int group = p.journal.group;
  const int key = threadIdx.x;
  if (first_row != 0 || key >= p.key_size) return;
  const auto [row, step, count] = recording;
  for (int t = 0; t < count; ++t) {
    if (key == 0 || p.g.per_key) {
      p.journal.decay.at(row, step + t, head)[key] =
          p.journal.log_decay ? log_decay_of(p, load_key_gates(p, begin + t, head, key))
                              : run.decay[t][staged_position(key)];
    }
    if (head % group != 0) continue;
    p.journal.k.at(row, step + t, head / group)[key] = run.k[t][staged_position(key)];
  }
}

/// Calls on_update(t, u) in the first lane of each row.
template <int kKeys, bool kPlain, class OnUpdate>
__device__ void advance(const Params& p, float (&state)[kKeys / kLanesPerRow], int count,
                        Run<kKeys, kPlain>& run, OnUpdate on_update) {
  using Quad = Vector<float, 4>;
  constexpr int kQuads = kKeys / kLanesPerRow / 4;
  const int row = threadIdx.x / kLanesPerRow;
  const int part = threadIdx.x % kLanesPerRow;
  const auto row_sum = [](const float(&x)[4]) {
    return lane_sum<1, kLanesPerRow>((x[0] + x[1]) + (x[2] + x[3]));
  };
  for (int t = 0; t < count; ++t) {
    Quad k[kQuads];
    float recalled[4] = {}, out[4] = {};
#pragma unroll
    for (int j = 0; j < kQuads; ++j) {
      if constexpr (!kPlain) {
        const Quad decay = reinterpret_cast<const Quad*>(run.decay[t])[j * kLanesPerRow + part];
#pragma unroll
        for (int i = 0; i < 4; ++i) state[4 * j + i] *= decay.at[i];
      }
      k[j] = reinterpret_cast<const Quad*>(run.k[t])[j * kLanesPerRow + part];
#pragma unroll
      for (int i = 0; i < 4; ++i) recalled[i] += state[4 * j + i] * k[j].at[i];
    }
    const float decay = kPlain ? run.decay[t][0] : 1.0F;
    const bool recalls = kPlain || p.update_rule == UpdateRule::kDelta;
    const float u = run.beta[t] * (run.v[t][row] - (recalls ? decay * row_sum(recalled) : 0.0F));
    if (part == 0) on_update(t, u);
#pragma unroll
    for (int j = 0; j < kQuads; ++j) {
      const Quad q = reinterpret_cast<const Quad*>(run.q[t])[j * kLanesPerRow + part];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        state[4 * j + i] = decay * state[4 * j + i] + u * k[j].at[i];
        out[i] += state[4 * j + i] * q.at[i];
      }
    }
    const float result = p.scale * row_sum(out);
    __syncwarp();  // The row's other lanes have read v.
    if (part == 0) run.v[t][row] = result;
  }
}

/// Writes value(t) for tokens begin + t. A thread writes the places that it stages.
template <class Value>
__device__ void write_output(const Params& p, int head, int first_row, int begin, int count,
                             Value value) {
  const int row = first_row + threadIdx.x % kWarpSize;
  if (row >= p.value_size) return;
  with_elements(p.out.data, p.dtype, [&]<class Element>(Element*) {
    for (int t = threadIdx.x / kWarpSize; t < count; t += kWarps) {
      row_of<Element>(p.out, begin + t, head)[row] = value(t);
    }
  });
}

/// Calls move(element in the pool, register) for each of this thread's elements of the state.
template <int kCount, class Move>
__device__ void move_state(const Params& p, const Pool& pool, int64_t slot, int head, int first_row,
                           float (&state)[kCount], Move move) {
  const int row = first_row + threadIdx.x / kLanesPerRow;
  if (slot == kNoSlot || row >= p.value_size) return;
  with_elements(pool.data, pool.dtype, [&](auto* data) {
    data += state_offset(pool, slot, head) + row * pool.value_stride;
#pragma unroll
    for (int j = 0; j < kCount; ++j) {
      const int key = threadIdx.x % kLanesPerRow + j * kLanesPerRow;
      if (key < p.key_size) move(data[key * pool.key_stride], state[j]);
    }
  });
}

/// Block x takes one tile of rows of one head; block y takes spans y, y + gridDim.y, ...
template <int kKeys, bool kPlain>
__global__ void __launch_bounds__(kThreads, 2)
    recurrent_kernel(const __grid_constant__ Params p, const int spans) {
  __shared__ Run<kKeys, kPlain> run;
  const int lane = threadIdx.x % kWarpSize;
  const int tiles = ceil_div(p.value_size, kRows);
  const int head = blockIdx.x / tiles;
  const int first_row = blockIdx.x % tiles * kRows;
  await_previous_kernel();

  SpanCursor cursor;
  for (int n = blockIdx.y; n < spans; n += gridDim.y) {
    Sequence sequence = cursor.seek(p, n, lane);
    if constexpr (!kPlain) sequence.slots = verified_slots(p, n, sequence.slots);
    if (!sequence.slots.live) {
      write_output(p, head, first_row, sequence.begin, sequence.end - sequence.begin,
                   [](int) { return 0.0F; });
      continue;
    }
    float state[kKeys / kLanesPerRow];
    const auto restart = [&] {
      for (float& held : state) held = 0.0F;
      move_state(p, p.source, sequence.slots.source, head, first_row, state,
                 [](auto& stored, float& held) { held = stored; });
    };
    const auto save = [&](const Pool& pool, int64_t slot) {
      move_state(p, pool, slot, head, first_row, state,
                 [](auto& stored, float& held) { stored = held; });
    };
    const auto take = [&](int begin, int end) {
      for (int token = begin, count; token < end; token += count) {
        count = min(end - token, run.kTokens);
        with_elements(p.q.data, p.dtype, [&]<class Element>(Element*) {
          stage<Element>(p, head, first_row, token, count, run);
        });
        __syncthreads();
        Recording recording{0, token - sequence.begin, 0};
        if constexpr (!kPlain) {
          recording.row = p.journal.row(n);
          recording.count = min(count, p.journal.count(n) - recording.step);
          record_inputs(p, head, first_row, token, recording, run);
        }
        advance(p, state, count, run, [&](int t, float u) {
          const int row = first_row + threadIdx.x / kLanesPerRow;
          if (kPlain || t >= recording.count || row >= p.value_size) return;
          p.journal.u.at(recording.row, recording.step + t, head)[row] = u;
        });
        __syncthreads();
        write_output(p, head, first_row, token, count, [&](int t) { return run.v[t][lane]; });
      }
    };

    restart();
    if constexpr (kPlain) {
      take(sequence.begin, sequence.end);
    } else {
      for (Legs legs(p, n, sequence); !legs.done();) {
        const Leg leg = legs.next(p);
        if (leg.restarts) restart();
        take(leg.begin, leg.end);
        save(saved_pool(p), leg.slot);
      }
    }
    save(p.target, sequence.slots.target);
  }
}

template <bool kPlain>
auto instance_for(int key_size) {
  return key_size <= 64    ? recurrent_kernel<64, kPlain>
         : key_size <= 128 ? recurrent_kernel<128, kPlain>
                           : recurrent_kernel<kMaxHeadSize, kPlain>;
}

}  // namespace

void launch_recurrent(const Params& p, const DeviceFacts& device, Stream stream) {
  const int spans = span_count(p);
  const dim3 grid(p.value_heads * ceil_div(p.value_size, kRows), std::min(spans, kMaxSpansAtOnce));
  // The instances round apart, and a batch mate's checkpoints are enough to rule out the plain one.
  const bool plain = is_plain(p) && !p.batch_invariant;
  const auto kernel = plain ? instance_for<true>(p.key_size) : instance_for<false>(p.key_size);
  launch("gdn: the recurrent kernel", kernel, {grid, kThreads}, device, stream, p, spans);
}

}  // namespace dropforge::gdn::cuda
