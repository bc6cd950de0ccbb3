// 64 value rows of a state in a warpgroup's accumulators, and their way to and from a pool.
#pragma once

#include "core/elements.cuh"
#include "core/warp.cuh"
#include "gdn/workspace.h"
#include "sm90/tma.cuh"

namespace dropforge::gdn::cuda::chain {

using sm90::Tile;

/// Calls visit(tile in shared memory, tile in the pool) over a state, without the 64 value rows
/// numbered `skipped`. The tiles hold the pool's 128 lines as strips of 128 bytes, each two high.
template <class Visit>
__device__ __forceinline__ void for_each_state_tile(const Pool& pool, const sm90::TileMap& map,
                                                    int64_t slot, int head, int skipped,
                                                    Tile* tiles, Visit visit) {
  const int width = pool.dtype == DType::kFloat32 ? Tile::kSide / 2 : Tile::kSide;
#pragma unroll 1
  for (int column = 0, i = 0; column < kTunedHeadSize; column += width) {
    for (int line = 0; line < kTunedHeadSize; line += Tile::kSide, ++i) {
      const int value_tile = (pool.key_stride == 1 ? line : column) / Tile::kSide;
      if (value_tile != skipped) visit(tiles[i], sm90::TileAt(map, column, line, head, int(slot)));
    }
  }
}

using State = float[64];

/// Where a thread's registers lie in the [V, K] state.
struct StatePlace {
  uint32_t tile;    ///< which 64 rows
  uint32_t thread;  ///< within the warpgroup

  __device__ uint32_t row(int i) const {
    return tile * Tile::kSide + thread / kWarpSize * 16 + thread % kWarpSize / 4 + i / 2 % 2 * 8;
  }
  __device__ uint32_t key(int i) const { return i / 4 * 8 + thread % 4 * 2 + i % 2; }
};

/// Calls move(stored elements, their registers) over a thread's part of a state that lies in
/// tiles as for_each_state_tile puts it.
template <class Move>
__device__ __forceinline__ void move_state(const Pool& pool, Tile* tiles, StatePlace place,
                                           State& state, Move move) {
  with_elements(tiles, pool.dtype, [&]<class Stored>(Stored*) {
    constexpr uint32_t kPerRow = Tile::kRowBytes / sizeof(Stored);
    const auto element = [&](uint32_t line, uint32_t column) {
      // A tile's two halves of 64 lines lie end to end, and Tile counts columns in 16 bits.
      return tiles[column / kPerRow * 2].bytes +
             Tile::offset(line, column % kPerRow * (sizeof(Stored) / 2));
    };
    if (pool.key_stride == 1) {
#pragma unroll
      for (int i = 0; i < 64; i += 2) {
        move(*reinterpret_cast<Vector<Stored, 2>*>(element(place.row(i % 4), place.key(i))),
             state + i);
      }
    } else {
#pragma unroll
      for (int i = 0; i < 64; ++i) {
        char* stored = element(place.key(i % 4), place.row(i % 4)) + i / 4 * 8 * Tile::kRowBytes;
        move(*reinterpret_cast<Vector<Stored, 1>*>(stored), state + i);
      }
    }
  });
}

__device__ __forceinline__ void read_state(const Pool& pool, Tile* tiles, StatePlace place,
                                           State& state) {
  move_state(pool, tiles, place, state,
             []<class Stored, int N>(const Vector<Stored, N> stored, float* held) {
               for (int i = 0; i < N; ++i) held[i] = stored.at[i];
             });
}

__device__ __forceinline__ void write_state(const Pool& pool, Tile* tiles, StatePlace place,
                                            State& state) {
  move_state(pool, tiles, place, state,
             []<class Stored, int N>(Vector<Stored, N>& stored, const float* held) {
               Vector<Stored, N> rounded;
               for (int i = 0; i < N; ++i) rounded.at[i] = held[i];
               stored = rounded;
             });
}

}  // namespace dropforge::gdn::cuda::chain
