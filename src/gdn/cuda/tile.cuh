// 32 value rows of a head's state at head size 128, in the registers of four warps.
//
// A token decays the tile to D, and then one pass and one reduction give both its correction and
// its output: u = beta (v - D k), and (D + u k^T) q = D q + u (k . q). Each layout of the pool has
// its own share for a thread, so that neighbouring lanes always touch neighbouring memory.
#pragma once

#include "gdn/cuda/token.cuh"

namespace dropforge::gdn::cuda {

constexpr int kTileRows = 32;
constexpr int kTilesPerHead = kTunedHeadSize / kTileRows;
constexpr int kTileWarps = 4;
constexpr int kTileThreads = kTileWarps * kWarpSize;

// In either layout, 8 lanes cover 32 neighbours of a line and the warps cover 16 lines at once.
constexpr int kLanesPerLine = 8;
constexpr int kTileLines = kTileThreads / kLanesPerLine;
constexpr int kTileQuads = kTileRows * kTunedHeadSize / 4 / kTileThreads;

/// A thread's part of a [V, K] tile: a quarter of every 32 keys, in two rows.
struct KeyLast {
  static constexpr int kRows = kTileRows / kTileLines;
  static constexpr int kQuadsPerRow = kTileQuads / kRows;
  struct Scratch {};

  int line;
  int part;

  __device__ int64_t offset(const Pool& pool, int first_row, int i) const {
    return (first_row + row(i / kQuadsPerRow)) * pool.value_stride + 4 * quad(i);
  }
  /// The thread's row r, within the tile.
  __device__ int row(int r) const { return line + r * kTileLines; }
  /// Which of its rows element j of quad i lies in.
  __device__ static constexpr int row_number(int i, int /*j*/) { return i / kQuadsPerRow; }
  /// The values of a vector over the keys that go with quad i.
  __device__ Quad<float> keys(const Quad<float>* x, int i) const { return x[quad(i)]; }
  /// Whether it is the one of a row's threads that reports.
  __device__ bool leads() const { return part == 0; }

  __device__ void sum_rows(float2 (&sums)[kRows], Scratch& /*unused*/, int /*barrier*/) const {
    for (float2& x : sums) x = {lane_sum<1, kLanesPerLine>(x.x), lane_sum<1, kLanesPerLine>(x.y)};
  }

 private:
  __device__ int quad(int i) const { return part + i % kQuadsPerRow * kLanesPerLine; }
};

/// A thread's part of a [K, V] tile: four rows, at every 16th key. A row's sums cross the warps.
struct ValueLast {
  static constexpr int kRows = 4;
  struct Scratch {
    float2 partial[kTileWarps][kTileRows];
  };

  int line;
  int part;

  __device__ int64_t offset(const Pool& pool, int first_row, int i) const {
    return (line + i * kTileLines) * pool.key_stride + first_row + row(0);
  }
  __device__ int row(int r) const { return kRows * part + r; }
  __device__ static constexpr int row_number(int /*i*/, int j) { return j; }
  __device__ Quad<float> keys(const Quad<float>* x, int i) const {
    const float value = reinterpret_cast<const float*>(x)[line + i * kTileLines];
    return {{value, value, value, value}};
  }
  __device__ bool leads() const { return line == 0; }

  __device__ void sum_rows(float2 (&sums)[kRows], Scratch& scratch, int barrier) const {
    constexpr int kLinesPerWarp = kWarpSize / kLanesPerLine;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const float2 x{lane_sum<kLanesPerLine>(sums[r].x), lane_sum<kLanesPerLine>(sums[r].y)};
      if (line % kLinesPerWarp == 0) scratch.partial[line / kLinesPerWarp][row(r)] = x;
    }
    sync_threads<kTileThreads>(barrier);
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      sums[r] = {0.0F, 0.0F};
      for (const auto& x : scratch.partial)
        sums[r] = {sums[r].x + x[row(r)].x, sums[r].y + x[row(r)].y};
    }
  }
};

/// One thread's part of a tile, for pools of `State` elements. Rows count from the head's first.
template <class State, class Layout>
class Tile {
 public:
  using Scratch = typename Layout::Scratch;
  /// As loaded. It is widened later, so that the loads can stay in flight.
  struct Stored {
    Quad<State> quads[kTileQuads];
  };

  /// `thread` counts among the tile's kTileThreads.
  __device__ Tile(int head, int first_row, int thread)
      : head_(head),
        first_row_(first_row),
        layout_{thread / kLanesPerLine, thread % kLanesPerLine} {}

  /// Asks the L2 for the tile. `slot` may be anything.
  __device__ void hint(const Pool& pool, int64_t slot) const {
    if (slot < 0 || slot >= pool.slots) return;
#pragma unroll
    for (int i = 0; i < kTileQuads; ++i) hint_l2(address(pool, slot, i));
  }

  /// Zeros for kNoSlot.
  __device__ Stored fetch(const Pool& pool, int64_t slot) const {
    Stored stored = {};
    if (slot != kNoSlot) {
#pragma unroll
      for (int i = 0; i < kTileQuads; ++i) stored.quads[i] = *address(pool, slot, i);
    }
    return stored;
  }

  __device__ void hold(const Stored& stored) {
#pragma unroll
    for (int i = 0; i < kTileQuads; ++i) state_[i] = convert<float>(stored.quads[i]);
  }

  /// Nothing for kNoSlot.
  __device__ void store(const Pool& pool, int64_t slot) const {
    if (slot == kNoSlot) return;
#pragma unroll
    for (int i = 0; i < kTileQuads; ++i) *address(pool, slot, i) = convert<State>(state_[i]);
  }

  /// Takes a token, and calls report(row, u, output) in one thread of each row. The tile's threads
  /// may meet at `barrier`, and need another barrier before they use the same scratch again.
  template <class Report>
  __device__ void advance(const Token& token, Scratch& scratch, int barrier, Report report) {
    decay(token);
    float2 sums[Layout::kRows] = {};  // D k and D q
    for_each(token.k, [&](float x, float k, int r) { sums[r].x = fmaf(x, k, sums[r].x); });
    for_each(token.q, [&](float x, float q, int r) { sums[r].y = fmaf(x, q, sums[r].y); });
    layout_.sum_rows(sums, scratch, barrier);
    float u[Layout::kRows];
#pragma unroll
    for (int r = 0; r < Layout::kRows; ++r) u[r] = token.beta * (token.v[row(r)] - sums[r].x);
    const float k_dot_q = token.k_dot_q;
    correct(token, u);
#pragma unroll
    for (int r = 0; r < Layout::kRows; ++r) {
      if (layout_.leads()) report(row(r), u[r], fmaf(u[r], k_dot_q, sums[r].y));
    }
  }

  /// Takes a token of which only the decay and k are set, with its u in place of v.
  __device__ void replay(const Token& token) {
    float u[Layout::kRows];
#pragma unroll
    for (int r = 0; r < Layout::kRows; ++r) u[r] = token.v[row(r)];
    decay(token);
    correct(token, u);
  }

 private:
  __device__ int row(int r) const { return first_row_ + layout_.row(r); }

  __device__ Quad<State>* address(const Pool& pool, int64_t slot, int i) const {
    State* state = static_cast<State*>(pool.data) + state_offset(pool, slot, head_);
    return reinterpret_cast<Quad<State>*>(state + layout_.offset(pool, first_row_, i));
  }

  /// Calls body(element, its key's value in `vector`, its row's number).
  template <class Body>
  __device__ void for_each(const Quad<float>* vector, Body body) {
#pragma unroll
    for (int i = 0; i < kTileQuads; ++i) {
      const Quad<float> keys = layout_.keys(vector, i);
#pragma unroll
      for (int j = 0; j < 4; ++j) body(state_[i].at[j], keys.at[j], Layout::row_number(i, j));
    }
  }

  __device__ void decay(const Token& token) {
    for_each(token.decay, [](float& x, float decay, int) { x *= decay; });
  }

  __device__ void correct(const Token& token, const float (&u)[Layout::kRows]) {
    for_each(token.k, [&](float& x, float k, int r) { x = fmaf(u[r], k, x); });
  }

  int head_;
  int first_row_;
  Layout layout_;
  Quad<float> state_[kTileQuads];
};

/// Calls `pick` with a null pointer to the type of tile that suits a pool.
template <class Pick>
auto pick_tile(const Pool& pool, Pick pick) {
  const auto by_layout = [&]<class State>(State*) {
    return pool.key_stride == 1 ? pick(static_cast<Tile<State, KeyLast>*>(nullptr))
                                : pick(static_cast<Tile<State, ValueLast>*>(nullptr));
  };
  if (pool.dtype == DType::kFloat32) return by_layout(static_cast<float*>(nullptr));
  if (pool.dtype == DType::kBFloat16) return by_layout(static_cast<bf16*>(nullptr));
  return by_layout(static_cast<fp16*>(nullptr));
}

// Registers alone hold too few bytes in flight. So a block asks the L2 for the tile of one that
// starts a little later, and the first blocks for their own.

constexpr int kTilesAhead = 384;  ///< 6 MiB of fp32; at 16 MiB hints fall out of the L2 unused

/// How many sequences later that is.
inline int hint_lead(const Params& p) {
  return ceil_div(kTilesAhead, kTilesPerHead * p.value_heads);
}

/// The low word of an index that the previous kernel may yet change: good for a hint only. It
/// passes the L1 by, so that no stale copy is left there for the read that counts.
__device__ __forceinline__ int guess_index(const Indices& indices, int64_t i, int absent) {
  if (indices.data == nullptr) return absent;
  const int words = indices.dtype == DType::kInt64 ? 2 : 1;
  return __ldcg(static_cast<const int*>(indices.data) + i * indices.stride * words);
}

/// The slot that sequence `n` will probably read. There need be no such sequence.
__device__ __forceinline__ int guess_slot(const Params& p, int n) {
  return n < p.sequences ? guess_index(p.source.indices, n, n) : kNoSlot;
}

}  // namespace dropforge::gdn::cuda
