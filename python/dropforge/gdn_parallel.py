"""Context-parallel prefill: a packed batch is cut into one run of tokens, or segment, per rank.

Tokens act on a state as an affine map, S -> S A + E. From zero they leave E, and from the identity
with v = 0 they leave A. Each rank finds the map of the sequence that runs on past its segment, the
ranks gather the maps, and each composes those before it into the state that it starts from.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dropforge import _errors, gdn

__all__ = ["prefill"]

_OPTIONS = frozenset(
    {
        "a_log",
        "backend",
        "beta_form",
        "decay_form",
        "dt_bias",
        "l2_norm",
        "l2_norm_eps",
        "lower_bound",
        "scale",
        "update_rule",
    }
)


@_errors.blaming
def prefill(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    segments: Sequence[int],
    offsets: Sequence[int] | None = None,
    g: Tensor | None = None,
    beta: Tensor | None = None,
    state: Tensor | None = None,
    state_indices: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    group: dist.ProcessGroup | None = None,
    **options: Any,
) -> Tensor:
    """Runs this rank's segment, and returns its output [T, HV, V]. Every rank must call it.

    Args:
        q, k, v, g, beta: This rank's T tokens, as for `gdn.prefill`.
        segments: One more integer than there are ranks, from 0 and the same on all: rank r holds
            tokens segments[r]:segments[r + 1] of the batch, which may be none.
        offsets: N + 1 integers with the same ends, and the same on all ranks: sequence n is tokens
            offsets[n]:offsets[n + 1]. By default the batch is one sequence.
        state, state_indices, has_initial_state: This rank's pool and its entries for all N
            sequences, as for `gdn.prefill`. A sequence's slot is read only on the rank that has its
            first token, and written only on the rank that has its last. An empty sequence goes
            with the token after it, or else to the last rank.
        group: By default, all ranks.
        options: `a_log`, `dt_bias`, `decay_form`, `lower_bound`, `beta_form`, `scale`, `l2_norm`,
            `l2_norm_eps`, `backend` and `update_rule`, as for `gdn.prefill`.
    """
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    if rank < 0:
        raise _error("group", "one that holds this rank", "another")
    if unknown := options.keys() - _OPTIONS:
        raise TypeError(f"gdn_parallel.prefill: unexpected arguments: {', '.join(sorted(unknown))}")
    segments = _bounds("segments", segments)
    if len(segments) != ranks + 1:
        raise _error("segments", f"{ranks + 1} entries for {ranks} ranks", len(segments))
    offsets = _bounds("offsets", (0, segments[-1]) if offsets is None else offsets)
    if offsets[-1] != segments[-1]:
        raise _error("offsets", f"to end at {segments[-1]}, as segments does", offsets[-1])
    start, stop = segments[rank : rank + 2]
    count = len(offsets) - 1
    _check_rows(stop - start, q=q, k=k, v=v, g=g, beta=beta)
    _check_rows(count, state_indices=state_indices, has_initial_state=has_initial_state)
    if k.dim() != 3 or v.dim() != 3:
        raise _error("k, v", "[T, heads, size]", f"{[*k.shape]} and {[*v.shape]}")
    if state is not None and state_indices is None:
        if len(state) < count:
            raise _error("state", f"a slot for each of {count} sequences", len(state))
        state_indices = torch.arange(count, device=state.device)

    out = v.new_empty(v.shape)
    tokens = {"q": q, "k": k, "v": v, "g": g, "beta": beta, "out": out}
    sequences = {"state_indices": state_indices, "has_initial_state": has_initial_state}

    def run(begin: int, end: int, **args: Any) -> None:
        gdn.prefill(**_rows(tokens, begin - start, end - start) | options | args)

    # Sequences first:last lie wholly here. The one before may have entered, and the next may leave.
    first = bisect_left(offsets, start)
    last = bisect_right(offsets, stop) - 1
    if stop == offsets[last] and rank < ranks - 1:
        last = bisect_left(offsets, stop)
    enters, leaves = offsets[first] > start, offsets[last] < stop

    _, heads, value_size = v.shape
    key_size = k.shape[-1]
    summary = v.new_zeros((1, heads, key_size + value_size, key_size), dtype=torch.float32)
    a, e = summary[:, :, :key_size], summary[:, :, key_size:]
    if leaves and last >= first:  # It starts here, from a known state, so its map is a constant.
        run(offsets[last], stop, state=state, final_state=e, **_rows(sequences, last, last + 1))
    elif leaves:
        a.diagonal(dim1=2, dim2=3).fill_(1)
        zeros = v.new_zeros((stop - start, heads, key_size))
        run(start, stop, v=zeros, out=torch.empty_like(zeros), state=a)
        run(start, stop, final_state=e)

    summaries = summary.new_empty((ranks, *summary.shape))
    exchange = None
    if not set(segments) <= set(offsets):
        exchange = dist.all_gather(list(summaries), summary, group, async_op=True)
    if first < last:
        local = [offset - offsets[first] for offset in offsets[first : last + 1]]
        run(
            offsets[first],
            offsets[last],
            offsets=torch.tensor(local).to(v.device, non_blocking=True),
            state=state,
            **_rows(sequences, first, last),
        )
    if exchange is not None:
        exchange.wait()

    if enters:
        origin = bisect_right(segments, offsets[first - 1]) - 1
        ending = {}
        if offsets[first] <= stop and state is not None and state_indices is not None:
            ending = {"final_state": state, "final_state_indices": state_indices[first - 1 : first]}
        run(start, min(offsets[first], stop), state=_compose(summaries[origin:rank]), **ending)
    return out


def _compose(summaries: Tensor) -> Tensor:
    """The state after maps stacked as [A; E], the first of them a constant.

    In fp64, which neither TF32 nor autocast touches, so that more ranks add no error here.
    """
    key_size = summaries.shape[-1]
    state = summaries[0, ..., key_size:, :].double()
    for summary in summaries[1:].double():
        state = state @ summary[..., :key_size, :] + summary[..., key_size:, :]
    return state.float()


def _rows(tensors: dict[str, Tensor | None], begin: int, end: int) -> dict[str, Any]:
    return {name: x[begin:end] for name, x in tensors.items() if x is not None}


def _bounds(name: str, values: Sequence[int]) -> list[int]:
    bounds = [int(value) for value in values]
    if not bounds or bounds[0] != 0 or any(a > b for a, b in pairwise(bounds)):
        raise _error(name, "integers that start at 0 and never fall", bounds)
    return bounds


def _check_rows(rows: int, **tensors: Tensor | None) -> None:
    for name, x in tensors.items():
        if x is not None and x.shape[:1] != (rows,):
            raise _error(name, f"{rows} rows on this rank", [*x.shape])


def _error(name: str, expected: str, got: object) -> ValueError:
    return ValueError(f"gdn_parallel.prefill: {name}: expected {expected}, got {got}")
