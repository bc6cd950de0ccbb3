"""Softmax attention, the merge of partial results, and RoPE fused with the append to a cache.

Lengths, offsets and tables are int32 or int64, and are read on the device, so a CUDA graph follows
them. Tensors may have any strides. Nothing here has a gradient.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dropforge import Backend, _attention_ops, _errors, _native

__all__ = [
    "CAUSAL",
    "Cache",
    "LseForm",
    "PageLists",
    "PageTable",
    "Ragged",
    "Rotation",
    "attend",
    "merge",
    "rope_and_append",
]

CAUSAL = (-1, 0)


class Ragged(NamedTuple):
    """k is [Tk, Hkv, D]."""

    offsets: Tensor  # [B + 1]


class PageTable(NamedTuple):
    """k is [pages, P, Hkv, D]. For a cache with its heads first, pass `k.transpose(1, 2)`."""

    pages: Tensor  # [B, most pages]: key t is row t % P of page pages[b, t // P].


class PageLists(NamedTuple):
    """The same cache with FlashInfer's table."""

    offsets: Tensor  # [B + 1], into `pages`
    pages: Tensor
    last_page_lengths: Tensor | None = None  # [B]. Without them the last page is full.


class LseForm(NamedTuple):
    """How the logarithm of a row's sum of exp(score) is stored. It never includes a sink."""

    base_2: bool = False
    empty: float = -math.inf  # for a row that sees no key


class Rotation(NamedTuple):
    """Turns the first 2 R columns of each head. To turn others, pass a view of them."""

    cos: Tensor  # [positions, R]
    sin: Tensor
    interleaved: bool = False  # Pair i is columns 2 i and 2 i + 1, and not i and i + R.


class Cache(NamedTuple):
    """Where tokens are appended. One whose place is out of range, such as -1, is not written.

    Attributes:
        k, v: [pages, P, Hkv, D], of any floating dtype or float8_e4m3fn.
        slots: page * P + row, with the tokens' axes. Without them a token's place is its position.
        page_table: [B, most pages], for places by position. Without it request b has the page b.
        k_scale, v_scale: One element each, which divides what is stored. FP8 saturates at 448.
    """

    k: Tensor
    v: Tensor | None = None
    slots: Tensor | None = None
    page_table: Tensor | None = None
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None


_NATURAL = LseForm()


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keys: Ragged | PageTable | PageLists | None = None,
    *,
    q_offsets: Tensor | None = None,
    q_lengths: Tensor | None = None,
    k_lengths: Tensor | None = None,
    new_keys: int = 0,
    max_q_length: int = 0,
    rotary: tuple[Tensor, Tensor] | None = None,
    scale: float | None = None,
    window: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    sinks: Tensor | None = None,
    k_scales: Tensor | None = None,
    v_scales: Tensor | None = None,
    out_scale: float = 1.0,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    lse_form: LseForm = _NATURAL,
    max_sms: int = 0,
    backend: Backend = "auto",
) -> Tensor:
    """Returns attention's output, which is as q with v's width. A row that sees no key is zero.

    Args:
        q: [B, Lq, Hq, D], or with `q_offsets` [T, Hq, D]. Head h meets key head h // (Hq // Hkv).
        k: [B, Lk, Hkv, D] unless `keys` says otherwise, in q's dtype or float8_e4m3fn.
        v: As k, with its own width. For MLA it is k itself, or `k[..., :512]`.
        q_offsets: [B + 1].
        q_lengths, k_lengths: [B]: a request has only this many of its queries and keys. Rows that
            no request has are not written.
        new_keys: Every request has this many more keys than `k_lengths` says.
        max_q_length: With `q_offsets`, the most queries of any request. It only chooses the
            kernel: without it, decode cannot be told from prefill unless T itself is small.
        rotary: More columns of q and of k, for the scores only: MLA's rotary part.
        scale: By default 1 / sqrt(D), with any rotary columns.
        window: Query i has the position p = i + Lk - Lq, and sees the keys from p - window[0] to
            p + window[1]. -1 removes a bound.
        softcap: If positive, a score s becomes softcap * tanh(s / softcap).
        sinks: [Hq]: one more logit, whose value is zero.
        k_scales, v_scales: [B, Hkv], which multiply an FP8 cache. Expand a single scale.
        out_scale: Multiplies the output.
        lse: A float32 output, with q's axes but the last.
        max_sms: Hopper's kernels keep to this many SMs; 0 means all.
    """
    try:
        if out is None:
            out = _new_output(q, v)
        q_rotary, k_rotary = (None, None) if rotary is None else rotary
        left, right = window
        base_2, empty = lse_form
        _attention_ops.attend[_native.route(out)](
            q,
            k,
            v,
            out,
            lse,
            *_layout(keys),
            q_offsets,
            q_lengths,
            k_lengths,
            new_keys,
            max_q_length,
            q_rotary,
            k_rotary,
            scale,
            left,
            right,
            softcap,
            sinks,
            k_scales,
            v_scales,
            out_scale,
            base_2,
            empty,
            max_sms,
            backend,
        )
    except Exception:
        _errors.blame(attend)
        raise
    return out


def merge(
    partials: Sequence[tuple[Tensor, Tensor]],
    *,
    sinks: Tensor | None = None,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    lse_form: LseForm = _NATURAL,
) -> Tensor:
    """Returns attention over all the keys of the partial results.

    Args:
        partials: 1 to 32 pairs of `attend`'s output and its LSE, without a sink. An infinite LSE of
            either sign marks a row that saw no key.
        out, lse: Outputs, which may be a partial's own.
        lse_form: The partials have its base too.
    """
    try:
        if not partials:
            raise ValueError("attention.merge: partials: expected at least one, got none")
        if out is None:
            out = torch.empty_like(partials[0][0], memory_format=torch.contiguous_format)
        tensors = [x for part, part_lse in partials for x in (part, part_lse)]
        _attention_ops.merge[_native.route(out)](out, lse, sinks, *lse_form, tensors)
    except Exception:
        _errors.blame(merge)
        raise
    return out


def rope_and_append(
    q: Tensor | None,
    k: Tensor | None = None,
    v: Tensor | None = None,
    *,
    positions: Tensor | None = None,
    rotation: Rotation | None = None,
    cache: Cache | None = None,
    q_out: Tensor | None = None,
    k_out: Tensor | None = None,
) -> None:
    """Turns q and k, and appends k and v to a cache, in one launch. Each part is optional.

    Args:
        q, k, v: [T, heads, D] or [B, L, heads, D].
        positions: With the tokens' axes; or [B], for the first of each request's rising positions.
            A token whose position has no row in `rotation.cos` is not turned.
        q_out, k_out: Where the turned q and k go. Each may be its input. The cache gets k's values
            after they are rounded to k's dtype, so it holds what separate steps would store.
    """
    try:
        leader = k if q is None else q
        if leader is None:
            raise ValueError("attention.rope_and_append: k: expected a tensor, as there is no q")
        _attention_ops.rope_and_append[_native.route(leader)](
            q,
            k,
            v,
            q_out,
            k_out,
            positions,
            rotation is not None,
            *((None,) * 3 if rotation is None else rotation),
            cache is not None,
            *((None,) * 6 if cache is None else cache),
        )
    except Exception:
        _errors.blame(rope_and_append)
        raise


def _new_output(q: Tensor, v: Tensor) -> Tensor:
    if q.ndim and v.ndim and q.shape[-1] != v.shape[-1]:
        return q.new_empty(*q.shape[:-1], v.shape[-1])
    return torch.empty_like(q, memory_format=torch.contiguous_format)  # in half the time


def _layout(
    keys: Ragged | PageTable | PageLists | None,
) -> tuple[str, Tensor | None, Tensor | None, Tensor | None]:
    if keys is None:
        return "batched", None, None, None
    if isinstance(keys, PageTable):
        return "page_table", keys.pages, None, None
    if isinstance(keys, Ragged):
        return "ragged", keys.offsets, None, None
    return "page_lists", keys.offsets, keys.pages, keys.last_page_lengths
