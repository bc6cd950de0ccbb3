"""Sparse attention: an indexer's scores, the exact top-k, and attention over the chosen keys.

A cache is [pages, P, Hkv, D], and a token's slot there is page * P + row. One of uint8 is packed,
as [pages, P, 1, bytes], and its 656, 584, 528, 288 or 132 bytes name its format. Indices and
lengths are int32 or int64, and are read on the device.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from dropforge import Backend, _errors, _native, _sparse_ops
from dropforge.attention import LseForm

__all__ = [
    "Indexer",
    "Selection",
    "Slots",
    "append",
    "attend",
    "nsa",
    "pool",
    "score",
    "select",
    "top_k",
]

_NATURAL = LseForm()


class Selection(NamedTuple):
    """Some keys of one cache for each query. "Tokens" stands for q's axes before its heads.

    The index i names the slots start + i * run + j, for each j below `run`. A negative index is
    skipped, and so is a slot outside the cache or not below `end`.
    """

    k: Tensor  # floats, float8_e4m3fn or packed
    indices: Tensor  # [tokens, Hkv or 1, n]
    v: Tensor | None = None  # By default, k's first columns.
    k_rotary: Tensor | None = None  # more columns of k, for the scores only
    lengths: Tensor | None = None  # [tokens, Hkv or 1]: only so many indices count
    starts: Tensor | None = None  # [tokens]
    ends: Tensor | None = None  # [tokens]
    run: int = 1


class Indexer(NamedTuple):
    """A key scores the sum over heads of weights * relu(scale * k_scales * (q . k))."""

    q: Tensor  # [T, H, D], floats or float8_e4m3fn
    k: Tensor  # a cache of one head
    k_scales: Tensor | None = None  # [pages, P]
    weights: Tensor | None = None  # [T, H]
    lse: Tensor | None = None  # [T, H]: with it, exp(s - lse) replaces relu(s)
    page_table: Tensor | None = None  # [B, most pages]. Without it, key j is slot j.
    requests: Tensor | None = None  # [T]: each row's row of the table; by default t // (T // B)
    scale: float = 1.0


class Slots(NamedTuple):
    """Turns chosen indices into slots, or into -1 where the table has no page."""

    page_table: Tensor  # [B, most pages]
    page_size: int
    requests: Tensor | None = None  # as an Indexer's


def attend(
    q: Tensor,
    keys: Selection,
    extra_keys: Selection | None = None,
    *,
    q_rotary: Tensor | None = None,
    scale: float | None = None,
    out_scale: float = 1.0,
    sinks: Tensor | None = None,
    gate: Tensor | None = None,
    sigmoid: bool = False,
    accumulate: bool = False,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    max_logits: Tensor | None = None,
    lse_form: LseForm = _NATURAL,
) -> Tensor:
    """Returns attention over both selections in one softmax. A row with no key is zero.

    Args:
        q: [T, Hq, D] or [B, L, Hq, D]. Head h meets key head h // (Hq // Hkv).
        scale: By default 1 / sqrt(D), with any rotary columns.
        sinks: [Hq]: one more logit, whose value is zero.
        gate: With out's shape, which it may be expanded to. It, or with `sigmoid` its sigmoid,
            multiplies the result once that is rounded to out's dtype.
        accumulate: Adds the result to what `out` holds.
        out: As q, with the values' width. Without `keys.v` that is by default D, up to 512.
        lse, max_logits: float32 outputs, with q's axes but the last.
    """
    try:
        if out is None:
            if accumulate:
                raise ValueError("sparse.attend: out: expected a tensor to accumulate in, got None")
            width = min(q.shape[-1], 512) if keys.v is None else keys.v.shape[-1]
            out = q.new_empty(*q.shape[:-1], width)
        _sparse_ops.attend[_native.route(out)](
            q,
            q_rotary,
            *keys,
            extra_keys is not None,
            *((None,) * 8 if extra_keys is None else extra_keys),
            out,
            lse,
            max_logits,
            sinks,
            scale,
            out_scale,
            gate,
            sigmoid,
            accumulate,
            *lse_form,
        )
    except Exception:
        _errors.blame(attend)
        raise
    return out


def append(x: Tensor, slots: Tensor, cache: Tensor) -> None:
    """Quantises x, [T, columns], into the slots [T] of a packed cache. -1 is not written."""
    try:
        _sparse_ops.append[_native.route(cache)](x, slots, cache)
    except Exception:
        _errors.blame(append)
        raise


def pool(cache: Tensor, slots: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Returns [G, Hkv, D]: the mean of the cache's slots[g], of [G, n], but for those out of range.

    For a cache that is FP8 or packed, give `out`.
    """
    try:
        if out is None:
            out = cache.new_empty(*slots.shape[:1], *cache.shape[2:])
        _sparse_ops.pool[_native.route(out)](cache, slots, out)
    except Exception:
        _errors.blame(pool)
        raise
    return out


def score(
    indexer: Indexer,
    lengths: Tensor | None = None,
    *,
    starts: Tensor | None = None,
    group: int = 1,
    clean: bool = True,
    from_start: bool = False,
    out: Tensor,
) -> Tensor:
    """Writes the scores of each row's keys to `out`, a float32 [T, N], and returns that.

    Args:
        lengths, starts, group: As for `top_k`.
        clean: Whether other columns get minus infinity. If not, they are not written.
        from_start: Column 0 is the row's first key, and not key 0.
    """
    try:
        _sparse_ops.score[_native.route(out)](
            *indexer, starts, lengths, group, out, clean, from_start
        )
    except Exception:
        _errors.blame(score)
        raise
    return out


def top_k(
    scores: Tensor,
    k: int,
    lengths: Tensor | None = None,
    *,
    starts: Tensor | None = None,
    group: int = 1,
    counts: Tensor | None = None,
    pinned: tuple[int, int] = (0, 0),
    slots: Slots | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Returns the int32 indices of each row's k highest scores, in rising order, and then -1.

    Ties go to the lower index, and NaN beats every number.

    Args:
        scores: [T, N].
        lengths, starts: [T]. Row t has only the columns below lengths[t], and from starts[t] on.
            Indices count from the row's start.
        group: A column stands for this many tokens, in which `lengths` and `starts` then count. The
            result is [T, k * group + group - 1]: the tokens of the best complete groups, and then
            those of the incomplete one.
        counts: [T]. A row takes only this many.
        pinned: So many of a row's first and last columns beat all others.
    """
    try:
        out = _indices("sparse.top_k", scores, k, group, out)
        _sparse_ops.top_k[_native.route(out)](
            scores, starts, lengths, group, out, counts, *pinned, *_translation(slots)
        )
    except Exception:
        _errors.blame(top_k)
        raise
    return out


def select(
    indexer: Indexer,
    k: int,
    lengths: Tensor | None = None,
    *,
    starts: Tensor | None = None,
    group: int = 1,
    counts: Tensor | None = None,
    pinned: tuple[int, int] = (0, 0),
    slots: Slots | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Returns `top_k` of the indexer's scores, of which 128 MiB or one row exist at a time."""
    try:
        out = _indices("sparse.select", indexer.q, k, group, out)
        _sparse_ops.select[_native.route(out)](
            *indexer, starts, lengths, group, out, counts, *pinned, *_translation(slots)
        )
    except Exception:
        _errors.blame(select)
        raise
    return out


def nsa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g_cmp: Tensor | None = None,
    g_slc: Tensor | None = None,
    g_swa: Tensor | None = None,
    *,
    offsets: Tensor | None = None,
    block_indices: Tensor | None = None,
    block_counts: Tensor | None = None,
    max_blocks: int = 16,
    block_size: int = 64,
    window_size: int = 0,
    scale: float | None = None,
    out: Tensor | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """Returns native sparse attention: g_cmp * compressed + g_slc * selected + g_swa * window.

    Args:
        q: [B, L, Hq, D], or with `offsets` [T, Hq, D]. "Tokens" stands for its axes before Hq.
        k, v: [tokens, Hkv, D] of q's dtype. v has its own width, which the result takes.
        g_cmp, g_slc, g_swa: [tokens, Hq]. Without the first there is no compressed branch, the
            second is by default 1, and a window needs the third.
        offsets: [B + 1]. A token that no sequence has gives zeros.
        block_indices: [tokens, Hkv or 1, n], counted in the token's sequence; -1 is skipped.
            Without them, `max_blocks` are chosen by the compressed branch's probabilities.
        block_counts: [tokens, Hkv or 1]: only so many blocks count.
        window_size: With the token itself, or 0 for no window.
        scale: Positive; by default 1 / sqrt(D).
        backend: Of the compressed branch and the window alone.
    """
    try:
        if out is None:
            out = q.new_empty((*q.shape[:-1], *v.shape[-1:]))
        _sparse_ops.nsa[_native.route(out)](
            q,
            k,
            v,
            out,
            offsets,
            g_cmp,
            g_slc,
            g_swa,
            block_indices,
            block_counts,
            max_blocks,
            block_size,
            window_size,
            scale,
            backend,
        )
    except Exception:
        _errors.blame(nsa)
        raise
    return out


def _indices(operator: str, rows: Tensor, k: int, group: int, out: Tensor | None) -> Tensor:
    if k < 0 or group < 1:
        name, least, value = ("k", 0, k) if k < 0 else ("group", 1, group)
        raise ValueError(f"{operator}: {name}: expected at least {least}, got {value}")
    shape = (*rows.shape[:1], (k + 1) * group - 1)
    if out is None:
        return rows.new_empty(shape, dtype=torch.int32)
    if out.shape != shape:
        raise ValueError(f"{operator}: out: expected shape {[*shape]}, got {[*out.shape]}")
    return out


def _translation(slots: Slots | None) -> tuple[Tensor | None, Tensor | None, int]:
    return (None, None, 0) if slots is None else (slots.page_table, slots.requests, slots.page_size)
