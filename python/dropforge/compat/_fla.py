"""A call in flash-linear-attention's layouts: a batch axis, and new tensors for the results."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dropforge import gdn

# The output, the final state or None, and the intermediate states if they were asked for.
Result = tuple[Any, ...]


def run(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor | None,
    g: Tensor | None,
    *,
    initial_state: Tensor | None,
    output_final_state: bool,
    v_first: bool,
    cu_seqlens: Tensor | None,
    a_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    in_fp32: bool = False,
    states_every: int | None = None,
    use_graph: bool = False,
    **options: Any,
) -> Result:
    """`options` are those of `gdn.prefill`."""
    if torch.is_grad_enabled():
        _refuse_gradients(
            q=q, k=k, v=v, g=g, beta=beta, A_log=a_log, dt_bias=dt_bias, initial_state=initial_state
        )
    if q.dim() != 4 or v.dim() != 4:
        raise ValueError(f"q, v: expected [B, T, heads, size], got {[*q.shape]} and {[*v.shape]}")
    batch, length, _, key_size = q.shape
    if cu_seqlens is not None and batch != 1:
        raise ValueError(f"q: expected a batch size of 1 with cu_seqlens, got {batch}")
    count = batch if cu_seqlens is None else cu_seqlens.shape[0] - 1
    if initial_state is not None and initial_state.shape[0] != count:
        raise ValueError(
            f"initial_state: expected {count} states, one a sequence, got {initial_state.shape[0]}"
        )

    def as_pool(states: Tensor | None) -> Tensor | None:
        return states if v_first or states is None else states.mT

    _, _, heads, value_size = v.shape
    shape = (heads, value_size, key_size) if v_first else (heads, key_size, value_size)
    final_state = q.new_empty((count, *shape), dtype=torch.float32) if output_final_state else None
    intermediate: tuple[Tensor, ...] = ()
    if states_every is not None:
        positions, slots, chunks = _chunk_starts(q, cu_seqlens, states_every, use_graph)
        intermediate = (k.new_empty((batch, chunks, *shape)),)
        pool = as_pool(intermediate[0].flatten(0, 1))
        options["checkpoints"] = gdn.Checkpoints(positions, slots, pool)
    operator: Callable[..., Tensor] = gdn.decode
    if cu_seqlens is not None or length != 1 or states_every is not None:
        operator = gdn.verify if in_fp32 else gdn.prefill
        options["offsets"] = cu_seqlens
    out = operator(
        _rows(q),
        _rows(k),
        _rows(v),
        g=None if g is None else _rows(g) if g.dim() == 4 else _tokens(g),
        beta=None if beta is None else _tokens(beta),
        a_log=a_log,
        dt_bias=dt_bias,
        state=as_pool(initial_state),
        final_state=as_pool(final_state),
        update_state=False,
        **options,
    )
    return out, final_state, *intermediate


def _chunk_starts(
    q: Tensor, cu_seqlens: Tensor | None, size: int, use_graph: bool
) -> tuple[Tensor, Tensor, int]:
    """The position and slot of each sequence's chunks, and the chunks in a row of the batch.

    As in FLA, packed sequences' chunks are counted on the host, unless `use_graph` asks for room
    for the most that there can be.
    """
    batch, length = q.shape[:2]
    most = (length + size - 1) // size
    chunk = torch.arange(most, device=q.device)
    if cu_seqlens is None:
        slots = torch.arange(batch * most, device=q.device).view(batch, most)
        return (chunk * size).repeat(batch, 1), slots, most
    counts = (cu_seqlens.diff()[:, None] + size - 1) // size
    slots = torch.where(chunk < counts, counts.cumsum(0) - counts + chunk, -1)
    total = most + len(counts) - 1 if use_graph else int(counts.sum())
    return (chunk * size).repeat(len(counts), 1), slots, total


def _tokens(x: Tensor) -> Tensor:
    """`x`, or a copy if one stride cannot walk its first two axes."""
    if x.is_contiguous() or 1 in x.shape[:2] or x.stride(0) == x.shape[1] * x.stride(1):
        return x
    return x.contiguous()


def _rows(x: Tensor) -> Tensor:
    return _tokens(x) if x.stride(-1) == 1 else x.contiguous()


def _refuse_gradients(**tensors: Tensor | None) -> None:
    for name, x in tensors.items():
        if x is not None and x.requires_grad:
            raise ValueError(
                f"{name}: Dropforge computes no gradients, and this tensor requires them; "
                "call it under torch.no_grad() or torch.inference_mode()"
            )
