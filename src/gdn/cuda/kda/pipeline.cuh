// What the per-key chain kernel's warps share: its arguments, its shared memory and their signals.
#pragma once

#include "gdn/cuda/chunked/state_tiles.cuh"
#include "gdn/cuda/kda/kernels.h"
#include "sm90/signal.cuh"
#include "sm90/wgmma.cuh"

namespace dropforge::gdn::cuda::kda {

using sm90::Reuse;
using sm90::Tile;

constexpr int kGroupWarps = sm90::kWarpgroupSize / kWarpSize;
constexpr int kChainWarps = 2 * kGroupWarps;

struct Arguments {
  sm90::RaggedMap rows, corners, v, out;
  sm90::TileMap source, target, checkpoints;
  Call call;
};

/// What the loader asks of the other warps. Only it knows about jobs.
struct Step {
  enum class Kind : uint8_t { kChunk, kStart, kCheckpoint, kFinish, kStop };

  Kind kind;
  /// The warpgroup, and so the tile of 64 value rows, that a half leaves out; or -1.
  int8_t skipped;
  int slot;  ///< of the state; a start from kNoSlot is from zero
  sm90::TokenRun run;
};

/// A chunk's operands that meet the state. They are done with first, so two stages are enough.
struct Front {
  Tile recall[2], read[2];
};

/// The rest of them.
struct Back {
  Tile write[2];
  Tile triangles, corners;
  Tile v[2];  ///< v on the way in, the output on the way out
  float decay[kTunedHeadSize];
  Step step;
};

struct Shared {
  static constexpr uint32_t kFronts = 2;
  static constexpr uint32_t kBacks = 3;

  /// Every step takes a front, and one that moves a state takes the tiles of both.
  Front fronts[kFronts];
  /// Only chunks take a back, and the stop.
  Back backs[kBacks];
  Step steps[kFronts];
  sm90::Signal<kFronts> front_loaded, front_free;
  sm90::Signal<4> back_loaded, back_done, back_free;

  __device__ void init(int lane) {
    front_loaded.init(lane, 1);
    front_free.init(lane, kChainWarps * kWarpSize);
    back_loaded.init(lane, 1);
    back_done.init(lane, kChainWarps * kWarpSize);
    back_free.init(lane, kWarpSize);
  }

  __device__ Tile* state_tiles() { return reinterpret_cast<Tile*>(fronts); }
};

static_assert(sizeof(Shared::fronts) == sizeof(float) * kTunedHeadSize * kTunedHeadSize);

}  // namespace dropforge::gdn::cuda::kda
