"""y = 2 x on grids that `bench --explain` has to find."""

import triton
import triton.language as tl

TILE = 1024


@triton.jit
def scale(x, y, factor, tiles, tile: tl.constexpr):
    for index in range(tl.program_id(0), tiles, tl.num_programs(0)):
        at = index * tile + tl.arange(0, tile)
        tl.store(y + at, factor * tl.load(x + at))


def wide(x, y):
    tiles = len(x) // TILE
    scale[(tiles,)](x, y, 2.0, tiles, TILE)


def wide_narrow_wide(x, y):
    tiles = len(x) // TILE
    y.copy_(x)
    scale[(tiles,)](y, y, 2.0, tiles, TILE)
    scale[(2,)](y, y, 0.5, tiles, TILE, num_warps=8)
    scale[(tiles,)](y, y, 2.0, tiles, TILE)
