"""FLA's native sparse attention, as three calls of sparse attention into one output."""

import torch
from torch import Tensor

from dropforge import sparse
from dropforge.compat._options import refuse

_PINNED = (1, 2)  # the first block, and the query's own with the one before it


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

    To choose by a tensor of `block_counts` it waits for the device, as upstream does.
    """
    refuse(cu_seqlens=isinstance(cu_seqlens, tuple))
    if k.shape[:2] != q.shape[:2]:
        raise ValueError(
            f"k: expected q's batch and tokens, {[*q.shape[:2]]}, got {[*k.shape[:2]]}"
        )
    if block_size < 1:
        raise ValueError(f"block_size: expected at least 1, got {block_size}")
    if window_size > 0 and g_swa is None:
        raise ValueError("g_swa: expected a tensor, as there is a window")
    tokens = _Tokens(q, cu_seqlens)
    out = q.new_zeros(*q.shape[:-1], v.shape[-1])

    def add(keys: sparse.Selection, gate: Tensor | None, lse: Tensor | None = None) -> None:
        gates = None if gate is None else gate.unsqueeze(-1).expand_as(out)
        sparse.attend(q, keys, scale=scale, gate=gates, accumulate=True, out=out, lse=lse)

    lengths = block_counts if isinstance(block_counts, Tensor) else None
    if g_cmp is not None:
        members, firsts = tokens.blocks(block_size)
        pooled_k, pooled_v = (sparse.pool(x, members)[None] for x in (k, v))
        complete = firsts + (tokens.positions + 1) // block_size
        lse = q.new_empty(q.shape[:-1], dtype=torch.float32)
        add(_span(pooled_k, pooled_v, firsts, complete), g_cmp, lse)
        if block_indices is None:
            begun = firsts + tokens.positions // block_size + 1
            block_indices = _choose(q, pooled_k, lse, firsts, begun, block_counts, scale)
    if block_indices is None:
        raise ValueError("block_indices: expected a tensor, as there is no g_cmp")

    ends = tokens.slots + 1
    add(
        sparse.Selection(k, block_indices, v, None, lengths, tokens.starts, ends, block_size), g_slc
    )
    if window_size > 0:
        add(_span(k, v, torch.maximum(tokens.starts, ends - window_size), ends), g_swa)
    return out


class _Tokens:
    """For each token of [B, T], its slot, and its sequence with that one's first slot."""

    def __init__(self, q: Tensor, offsets: Tensor | None) -> None:
        batch, length = q.shape[:2]
        if offsets is not None and batch != 1:
            raise ValueError(f"q: expected a batch of 1, as there are cu_seqlens, got {batch}")
        self.slots = torch.arange(batch * length, device=q.device).view(batch, length)
        self.offsets = self.slots[:, :1].flatten() if offsets is None else offsets.long()
        self.sequences = _owners(self.offsets, self.slots)
        self.starts = self.offsets[self.sequences]
        self.positions = self.slots - self.starts

    def blocks(self, size: int) -> tuple[Tensor, Tensor]:
        """Returns the slots of each block, and each token's sequence's first block.

        A spare block for each sequence leaves room for any lengths, so none is read on the host.
        """
        device, count = self.slots.device, len(self.offsets)
        firsts = self.offsets // size + torch.arange(count, device=device)
        blocks = torch.arange(self.slots.numel() // size + count, device=device)
        owners = _owners(firsts, blocks)
        starts = self.offsets[owners] + (blocks - firsts[owners]) * size
        return starts[:, None] + torch.arange(size, device=device), firsts[self.sequences]


def _owners(firsts: Tensor, places: Tensor) -> Tensor:
    return torch.searchsorted(firsts.contiguous(), places, right=True) - 1


def _span(k: Tensor, v: Tensor, starts: Tensor, ends: Tensor) -> sparse.Selection:
    """All the slots from each start to its end."""
    zero = starts.new_zeros(()).expand(*starts.shape, 1, 1)
    return sparse.Selection(k, zero, v, starts=starts, ends=ends, run=1 << 30)


def _choose(
    q: Tensor,
    pooled_k: Tensor,
    lse: Tensor,
    starts: Tensor,
    ends: Tensor,
    counts: Tensor | int,
    scale: float | None,
) -> Tensor:
    """Ranks blocks by the sum of their probabilities over each key head's query heads."""
    heads = pooled_k.shape[2]
    most = int(counts.max()) if isinstance(counts, Tensor) else counts
    chosen = q.new_empty((starts.numel(), heads, most), dtype=torch.int32)
    groups = zip(q.flatten(0, 1).chunk(heads, 1), lse.flatten(0, 1).chunk(heads, 1), strict=True)
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    for head, (group, group_lse) in enumerate(groups):
        sparse.select(
            sparse.Indexer(group, pooled_k[:, :, head : head + 1], lse=group_lse, scale=scale),
            most,
            ends.flatten(),
            starts=starts.flatten(),
            counts=counts[..., head].flatten() if isinstance(counts, Tensor) else None,
            pinned=_PINNED,
            out=chosen[:, head],
        )
    return chosen.view(*starts.shape, heads, most)
