// 32 value rows of a head's state at head size 128, in the registers of four warps.
//
// A token decays the tile to D, and then one pass and one reduction give both its correction and
// its output: u = beta (v - D k), and (D + u k^T) q = D q + u (k . q). Each layout of the pool has
// its own share for a thread, so that neighbouring lanes always touch neighbouring memory.
#pragma once

#include <type_traits>

#include "gdn/cuda/token.cuh"
#include "sm90/tile.cuh"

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

  /// Where the thread's first quad lies in a head,
  __device__ int64_t corner(const Pool& pool, int first_row) const {
    return (first_row + line) * pool.value_stride + 4 * part;
  }
  /// and how far from it quad i does, of the tile `below` rows further down.
  __device__ static int64_t step(const Pool& pool, int below, int i) {
    return (below + i / kQuadsPerRow * kTileLines) * pool.value_stride +
           i % kQuadsPerRow * 4 * kLanesPerLine;
  }
  /// The thread's row r, within the tile.
  __device__ int row(int r) const { return line + r * kTileLines; }
  /// Which of its rows element j of quad i lies in.
  __device__ static constexpr int row_number(int i, int /*j*/) { return i / kQuadsPerRow; }
  /// The values of a vector over the keys that go with quad i.
  __device__ Quad<float> keys(const Quad<float>* x, int i) const {
    return x[part + i % kQuadsPerRow * kLanesPerLine];
  }
  /// Whether it is the one of a row's threads that reports.
  __device__ bool leads() const { return part == 0; }

  __device__ void sum_rows(float2 (&sums)[kRows], Scratch& /*unused*/, int /*barrier*/) const {
    for (float2& x : sums) x = {lane_sum<1, kLanesPerLine>(x.x), lane_sum<1, kLanesPerLine>(x.y)};
  }
};

/// A thread's part of a [K, V] tile: four rows, at every 16th key. A row's sums cross the warps.
struct ValueLast {
  static constexpr int kRows = 4;
  struct Scratch {
    float2 partial[kTileWarps][kTileRows];
  };

  int line;
  int part;

  __device__ int64_t corner(const Pool& pool, int first_row) const {
    return line * pool.key_stride + first_row + row(0);
  }
  __device__ static int64_t step(const Pool& pool, int below, int i) {
    return i * kTileLines * pool.key_stride + below;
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

/// A plain assignment can be split into its words.
__device__ __forceinline__ void store_whole(uint4* address, uint4 x) {
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(x.x), "r"(x.y),
               "r"(x.z), "r"(x.w)
               : "memory");
}

__device__ __forceinline__ void store_whole(uint2* address, uint2 x) {
  asm volatile("st.global.v2.b32 [%0], {%1, %2};" ::"l"(address), "r"(x.x), "r"(x.y) : "memory");
}

/// One thread's part of kStack tiles, one below the other, for pools of `State` elements. A taller
/// stack reads less of the token for each element. Rows count from the head's first.
template <class State, class Layout, int kStack = 1>
class Tile {
 public:
  static constexpr int kRows = kStack * kTileRows;
  template <int kOther>
  using Stacked = Tile<State, Layout, kOther>;
  using Scratch = typename Layout::Scratch[kStack];
  using Bits = std::conditional_t<sizeof(State) == 4, uint4, uint2>;  ///< of a quad
  /// As loaded. It is widened later, so that the loads can stay in flight.
  struct Stored {
    Bits quads[kStack][kTileQuads];
  };
  /// The same for all threads, in shared memory. Each touches only its own, so none need meet.
  struct Stash {
    Bits quads[kStack][kTileQuads][kTileLines][kLanesPerLine];
  };

  /// `thread` counts among the tile's kTileThreads.
  __device__ Tile(int head, int first_row, int thread)
      : head_(head),
        first_row_(first_row),
        layout_{thread / kLanesPerLine, thread % kLanesPerLine} {}

  /// Asks the L2 for the tile. `slot` may be anything.
  __device__ void hint(const Pool& pool, int64_t slot) const {
    if (slot < 0 || slot >= pool.slots) return;
    for_addresses(pool, slot, [](Bits* address, int, int) { hint_l2(address); });
  }

  /// Zeros for kNoSlot.
  __device__ Stored fetch(const Pool& pool, int64_t slot) const {
    Stored stored = {};
    if (slot != kNoSlot) {
      for_addresses(pool, slot,
                    [&](Bits* address, int s, int i) { stored.quads[s][i] = *address; });
    }
    return stored;
  }

  /// Starts a fetch that takes no registers,
  __device__ void order(const Pool& pool, int64_t slot, Stash& stash) const {
    if (slot == kNoSlot) return for_quads([&](int s, int i) { quad_in(stash, s, i) = {}; });
    for_addresses(pool, slot, [&](Bits* address, int s, int i) {
      sm90::gather(quad_in(stash, s, i), address);
    });
  }

  /// and ends it.
  __device__ Stored collect(Stash& stash) const {
    sm90::commit_gathers();
    sm90::await_gathers<0>();
    Stored stored;
    for_quads([&](int s, int i) { stored.quads[s][i] = quad_in(stash, s, i); });
    return stored;
  }

  __device__ void hold(const Stored& stored) {
    for_quads([&](int s, int i) {
      state_[s][i] = convert<float>(reinterpret_cast<const Quad<State>&>(stored.quads[s][i]));
    });
  }

  /// Nothing for kNoSlot. What is `kStreamed` is the first to leave the L2.
  template <bool kStreamed = false>
  __device__ void store(const Pool& pool, int64_t slot) const {
    if (slot == kNoSlot) return;
    for_addresses(pool, slot, [&](Bits* address, int s, int i) {
      const Quad<State> quad = convert<State>(state_[s][i]);
      const Bits bits = reinterpret_cast<const Bits&>(quad);
      kStreamed ? __stcs(address, bits) : store_whole(address, bits);
    });
  }

  /// Takes a token, and calls report(row, u, output) in one thread of each row. The tile's threads
  /// may meet at `barrier`, and need another barrier before they use the same scratch again.
  template <class Report>
  __device__ void advance(const Token& token, Scratch& scratch, int barrier, Report report) {
    float2 sums[kStack][Layout::kRows] = {};  // D k and D q
    decay(token);
    for_elements(token.k,
                 [&](float x, float k, int s, int r) { sums[s][r].x = fmaf(x, k, sums[s][r].x); });
    for_elements(token.q,
                 [&](float x, float q, int s, int r) { sums[s][r].y = fmaf(x, q, sums[s][r].y); });
#pragma unroll
    for (int s = 0; s < kStack; ++s) layout_.sum_rows(sums[s], scratch[s], barrier);
    Corrections u;
    for_rows([&](int s, int r) { u[s][r] = token.beta * (token.v[row(s, r)] - sums[s][r].x); });
    const float k_dot_q = token.k_dot_q;
    correct(token, u);
    if (!layout_.leads()) return;
    for_rows(
        [&](int s, int r) { report(row(s, r), u[s][r], fmaf(u[s][r], k_dot_q, sums[s][r].y)); });
  }

  /// Takes a token of which only the decay and k are set, with its u in place of v.
  __device__ void replay(const Token& token) {
    Corrections u;
    for_rows([&](int s, int r) { u[s][r] = token.v[row(s, r)]; });
    decay(token);
    correct(token, u);
  }

 private:
  using Corrections = float[kStack][Layout::kRows];

  /// Calls body(tile of the stack, i) for each i below kCount.
  template <int kCount, class Body>
  __device__ static void unrolled(Body body) {
#pragma unroll
    for (int i = 0; i < kCount * kStack; ++i) body(i % kStack, i / kStack);
  }
  template <class Body>
  __device__ static void for_quads(Body body) {
    unrolled<kTileQuads>(body);
  }
  template <class Body>
  __device__ static void for_rows(Body body) {
    unrolled<Layout::kRows>(body);
  }

  /// Calls body(element, its key's value in `vector`, its tile of the stack, its row's number).
  template <class Body>
  __device__ void for_elements(const Quad<float>* vector, Body body) {
    for_quads([&](int s, int i) {
      const Quad<float> keys = layout_.keys(vector, i);
#pragma unroll
      for (int j = 0; j < 4; ++j) body(state_[s][i].at[j], keys.at[j], s, Layout::row_number(i, j));
    });
  }

  __device__ int row(int s, int r) const { return first_row_ + s * kTileRows + layout_.row(r); }

  __device__ Bits& quad_in(Stash& stash, int s, int i) const {
    return stash.quads[s][i][layout_.line][layout_.part];
  }

  /// Calls body(where a quad lies in the pool, its tile of the stack, its number).
  template <class Body>
  __device__ void for_addresses(const Pool& pool, int64_t slot, Body body) const {
    State* corner = static_cast<State*>(pool.data) + state_offset(pool, slot, head_) +
                    layout_.corner(pool, first_row_);
    asm("" : "+l"(corner));  // Or else the sum is worked out again for each quad.
    __builtin_assume(__isGlobal(corner));
    for_quads([&](int s, int i) {
      body(reinterpret_cast<Bits*>(corner + Layout::step(pool, s * kTileRows, i)), s, i);
    });
  }

  __device__ void decay(const Token& token) {
    for_elements(token.decay, [](float& x, float decay, int, int) { x *= decay; });
  }

  __device__ void correct(const Token& token, const Corrections& u) {
    for_elements(token.k, [&](float& x, float k, int s, int r) { x = fmaf(u[s][r], k, x); });
  }

  int head_;
  int first_row_;
  Layout layout_;
  Quad<float> state_[kStack][kTileQuads];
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
