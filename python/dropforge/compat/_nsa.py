"""FLA's native sparse attention."""

import torch
from torch import Tensor

from dropforge import _native, sparse
from dropforge.compat._options import refuse


def parallel_nsa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g_cmp: Tensor | None = None,
    g_slc: Tensor | None = None,
    g_swa: Tensor | None = None,
    block_indices: Tensor | None = None,
    block_counts: Tensor | int = 16,
    block_size: int = 64,
    window_size: int = 0,
    scale: float | None = None,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    """Returns [B, T, Hq, V]. Hq may be any multiple of Hkv.

    To choose by a tensor of `block_counts` it waits for the device, as upstream does. Under a trace
    or in a graph it cannot, and makes room for all blocks.
    """
    refuse(cu_seqlens=isinstance(cu_seqlens, tuple))

    def given(name: str, x: Tensor) -> Tensor:
        if cu_seqlens is not None and x.shape[:1] != (1,):
            raise ValueError(
                f"{name}: expected a batch of 1, as there are cu_seqlens, got shape {[*x.shape]}"
            )
        return x if cu_seqlens is None else x[0]

    def optional(name: str, x: Tensor | None) -> Tensor | None:
        return None if x is None else given(name, x)

    counts = None
    if isinstance(block_counts, Tensor):
        counts = block_counts
        block_counts = _most(counts) if block_indices is None else 0
    elif block_counts < 0:
        raise ValueError(f"block_counts: expected at least 0, got {block_counts}")
    out = sparse.nsa(
        given("q", q),
        given("k", k),
        given("v", v),
        optional("g_cmp", g_cmp),
        optional("g_slc", g_slc),
        optional("g_swa", g_swa),
        offsets=cu_seqlens,
        block_indices=optional("block_indices", block_indices),
        block_counts=optional("block_counts", counts),
        max_blocks=block_counts,
        block_size=block_size,
        window_size=max(window_size, 0),
        scale=scale,
    )
    return out if cu_seqlens is None else out[None]


def _most(counts: Tensor) -> int:
    every_block = 1 << 30
    if _native.is_traced(counts) or (counts.is_cuda and torch.cuda.is_current_stream_capturing()):
        return every_block
    return min(max(int(counts.max()), 0), every_block) if counts.numel() > 0 else 0
