// What a block's warps share: the arguments, the ring of stages, and the order of their work.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/warp.cuh"
#include "gemm/params.h"
#include "gemm/schedule.h"
#include "sm90/signal.cuh"
#include "sm90/tma.cuh"
#include "sm90/wgmma.cuh"

namespace dropforge::gemm::cuda {

constexpr int kSlabRows = 64;
constexpr int kPanelRows = tiles::kSide;
constexpr int kConsumers = 2 * sm90::kWarpgroupSize;
constexpr int kConsumerBarrier = 1;
constexpr int kGroupBarrier = 2;  ///< and the next

struct Arguments {
  sm90::TileMap tokens[2];  ///< for whole tiles, and for a ragged last one
  sm90::TileMap panels;     ///< of weights that are not packed
  sm90::TileMap other;      ///< aiter's scales, or an upright product's results
  Params p;
  Schedule schedule;
  int whole_tokens;   ///< where that tile starts
  int absent_tokens;  ///< from its box
  int shift;
  bool wide_stores;

  __device__ int steps() const { return schedule.steps; }
};

/// Where a panel of weights lies: kPanelRows rows for one step.
struct Corner {
  int batch;
  int row;
  int step;
};

/// A consumer thread's place in one slab of its tile.
struct Seat {
  int slab;
  int thread;          ///< in its warpgroup
  int set = slab / 2;  ///< FP8: which of a step's sets of factors is for its rows

  /// The upper of its two rows in the tile. The other is 8 further.
  __device__ int row() const { return slab * kSlabRows + thread / kWarpSize * 16 + thread / 4 % 8; }
  /// Which panel of the tile has its weights, and which slab of that panel.
  __device__ int panel() const { return slab / 2; }
  __device__ int slab_in_panel() const { return slab % 2; }
};

/// fp32 results on their way out. The padding spreads an accumulator's tokens over the banks.
template <int kTokens, int kRows>
struct alignas(16) Sheet {
  static constexpr int kHeight = kTokens;

  float at[kTokens][kRows + 4];

  __device__ const float4& four(int token, int row) const {
    return reinterpret_cast<const float4&>(at[token][row]);
  }
};

/// Everything that is fixed for one instance of the kernel.
template <class Policy, int kShapeIndex>
struct Config {
  using Weights = Policy;
  using Element = typename Weights::Element;

  static constexpr TileShape kShape = kTileShapes[kShapeIndex];
  static constexpr int kTokens = kShape.tokens;
  static constexpr int kSlabs = kShape.slabs;
  static constexpr int kRows = kShape.rows();
  static constexpr bool kFp8 = sizeof(Element) == 1;
  static constexpr bool kMayPair = false;

  using Tokens = sm90::Rows<kTokens>[sizeof(Element)];  ///< a step of A
  using Panels = typename Weights::Panel[kSlabs];       ///< and of B
  using Sums = float[kSlabs][kTokens / 2];
  using Outbox = Sheet<kShape.is_persistent() ? 32 : 1, kSlabRows>;

  static constexpr int kHelpers = Weights::helper_warps(kTokens);
  /// Registers are traded between whole warpgroups.
  static constexpr int kThreads =
      kConsumers + (kSlabs == 2 ? sm90::kWarpgroupSize : (1 + kHelpers) * kWarpSize);
  static constexpr int kLoadedBytes = sizeof(Tokens) + sizeof(Panels);
  static constexpr int kRingBytes = (kShape.blocks_per_sm() == 2 ? 106 : 202) * 1024;
  static constexpr uint32_t kDepth = std::min(kRingBytes / kLoadedBytes, 8);
};

template <class C>
struct Shared {
  static constexpr bool kPersistent = C::kShape.is_persistent();

  union {
    struct {
      typename C::Tokens tokens[C::kDepth];
      typename C::Panels weights[C::kDepth];
    } ring;
    Sheet<C::kTokens, C::kRows> partial;  ///< once a block's last step is done
  };
  typename C::Outbox outboxes[2];  ///< a persistent block's, by warpgroup
  /// FP8: what a step's sums are to be multiplied by, for each panel and each token.
  float4 factors[C::kDepth][C::kSlabs][C::kFp8 ? std::max(C::kTokens / 4, 4) : 1];

  sm90::Signal<C::kDepth> loaded;
  sm90::Signal<C::kDepth> prepared;  ///< by the helpers, if the weights have any
  sm90::Signal<C::kDepth> released;
  sm90::Signal<C::kDepth> invited;  ///< The other block of a pair has room for this step.

  __device__ void init(int lane) {
    loaded.init(lane, 1);
    if constexpr (C::kHelpers > 0) prepared.init(lane, C::Weights::preparers(C::kTokens));
    released.init(lane, kConsumers);
    if (C::kMayPair) invited.init(lane, 1);
  }

  __device__ const auto& panel(sm90::Place<C::kDepth> turn, Seat seat) const {
    return ring.weights[turn.slot][C::kSlabs == 1 ? 0 : seat.panel()];
  }

  __device__ void await(sm90::Place<C::kDepth> turn) {
    loaded.wait(turn);
    if (C::kHelpers > 0) prepared.wait(turn);
  }
};

/// Calls body(work, turn) for each of this block's tiles. Turns count steps across tiles.
template <class C, class Body>
__device__ __forceinline__ void for_each_work(const Schedule& s, Work work, Body body) {
  uint32_t turn = 0;
  for (int job = s.first_job(blockIdx.x);; work = s.work(job, s.rank(blockIdx.x))) {
    body(work, turn);
    turn += work.last_step - work.first_step;
    if (!C::kShape.is_persistent() || (job += s.clusters) >= s.jobs) return;
  }
}

}  // namespace dropforge::gemm::cuda
