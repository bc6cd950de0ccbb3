// What a block's warps share: the arguments, the ring of stages, and the order of their work.
#pragma once

#include <bit>
#include <cstdint>

#include "core/warp.cuh"
#include "gemm/params.h"
#include "gemm/schedule.h"
#include "sm90/signal.cuh"
#include "sm90/tma.cuh"
#include "sm90/wgmma.cuh"

namespace dropforge::gemm::cuda {

constexpr int kSlabRows = 64;
constexpr int kConsumers = 2 * sm90::kWarpgroupSize;
constexpr int kHelperWarps = 3;

struct Arguments {
  sm90::TileMap a;
  sm90::TileMap b_codes;  ///< of weights that are not packed
  sm90::TileMap b_scales;
  Params p;
  Schedule schedule;
  int shift;
  bool wide_stores;
};

/// A consumer thread's place in one slab of its tile.
struct Seat {
  int slab;
  int thread;  ///< in its warpgroup

  /// The upper of its two rows in the tile. The other is 8 further.
  __device__ int row() const { return slab * kSlabRows + thread / kWarpSize * 16 + thread / 4 % 8; }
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

  using Tokens = sm90::Rows<kTokens>[sizeof(Element)];  ///< a step of A
  using Stage = typename Weights::template Stage<kRows>;
  using Sums = float[kSlabs][kTokens / 2];

  static constexpr int kLoadedBytes = sizeof(Tokens) + sizeof(Stage);
  static constexpr int kRingBytes = (kShape.blocks_per_sm() == 2 ? 106 : 208) * 1024;
  static constexpr uint32_t kDepth = std::bit_floor(unsigned{kRingBytes / kLoadedBytes});
  static_assert(kDepth >= kHelperWarps, "helpers that take steps in turn must not be lapped");
};

/// fp32 results on their way out. The padding spreads an accumulator's tokens over the banks.
template <int kTokens, int kRows>
struct alignas(16) Sheet {
  float at[kTokens][kRows + 4];
};

template <class C>
struct Shared {
  static constexpr bool kPersistent = C::kShape.is_persistent();
  static constexpr int kSheetTokens = kPersistent ? 32 : 1;

  union {
    struct {
      typename C::Tokens tokens[C::kDepth];
      typename C::Stage weights[C::kDepth];
    } ring;
    Sheet<C::kTokens, C::kRows> partial;  ///< once a block's last step is done
  };
  Sheet<kSheetTokens, kSlabRows> sheets[2];  ///< a persistent block's, by warpgroup
  /// FP8: what a step's sums are to be multiplied by, for each 128 rows and each token.
  float4 factors[C::kDepth][C::kSlabs][C::kFp8 ? C::kTokens / 4 : 1];

  sm90::Signal<C::kDepth> loaded;
  sm90::Signal<C::kDepth> prepared;  ///< by the helpers, if the weights have any
  sm90::Signal<C::kDepth> released;

  __device__ void init(int lane) {
    loaded.init(lane, 1);
    if (C::Weights::kPreparers > 0) prepared.init(lane, C::Weights::kPreparers);
    released.init(lane, kConsumers);
  }

  __device__ void await(uint32_t turn) {
    loaded.wait(turn);
    if (C::Weights::kPreparers > 0) prepared.wait(turn);
  }
};

/// Calls body(work, turn) for each of this block's tiles. Turns count steps across tiles.
template <class C, class Body>
__device__ __forceinline__ void for_each_work(const Schedule& s, Body body) {
  uint32_t turn = 0;
  int tile = blockIdx.x / s.split;
  do {
    const Work work = s.work(tile, blockIdx.x % s.split);
    body(work, turn);
    turn += work.last_step - work.first_step;
  } while (C::kShape.is_persistent() && (tile += s.clusters) < s.tiles);
}

/// Weights that only one block reads need not stay in the L2.
__device__ __forceinline__ sm90::Reuse weight_reuse(const Schedule& s) {
  return s.token_tiles == 1 ? sm90::Reuse::kNever : sm90::Reuse::kLikely;
}

}  // namespace dropforge::gemm::cuda
