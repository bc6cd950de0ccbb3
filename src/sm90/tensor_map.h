// Describes tensors to the TMA engine, which then moves them a box at a time.
// Pointers and strides are multiples of 16 bytes. Strides count elements, 2^32 at most.
#pragma once

#include <cuda.h>

#include <array>
#include <cstdint>

namespace dropforge::sm90 {

/// What one copy moves: by default a Tile. Each side has at most 256 elements. A row that reaches
/// outside the tensor costs a load about 2 ns more than one inside, which can double a step's time.
struct Box {
  unsigned rows = 64;
  unsigned row_bytes = 128;
  unsigned layers = 1;               ///< along the third axis
  bool swizzled = row_bytes == 128;  ///< as a Tile is. Shorter rows then still lie 128 bytes apart.
};

/// A map of a tensor with four axes, innermost first. The second is the tile's rows.
struct TileMap {
  CUtensorMap map;
};

TileMap make_tile_map(void* data, int element_bytes, const std::array<std::int64_t, 4>& sizes,
                      const std::array<std::int64_t, 3>& outer_strides, Box box = {});

/// A map of 16-bit [tokens, heads, columns] for tiles in which only the first `count` tokens exist:
/// the rest are zero on a load and dropped on a store. So the end of one sequence never reads or
/// writes the start of the next.
///
/// TMA clips only at the edge of an axis. So, as in Triton's ragged descriptors, a copy enters an
/// axis of kRows rows at row kRows - count, a second axis with the same stride adds the token at
/// which the copy ends, and a third takes the kRows rows off again by wrapping around 2^64.
/// Starting the map before the tensor would be simpler, but faults: TMA touches a map's first
/// address even for rows that it clips.
struct RaggedMap {
  static constexpr int kRows = 1 << 30;

  CUtensorMap map;
};

RaggedMap make_ragged_map(void* data, int tokens, int heads, int columns, std::int64_t token_stride,
                          std::int64_t head_stride);

}  // namespace dropforge::sm90
