"""FlashAttention's forward functions.

The order of the arguments and the results are FlashAttention 3's, and FlashAttention 2's other
arguments are taken by name. `num_splits`, `pack_gqa`, `scheduler_metadata`, `deterministic` and
`max_seqlen_k` do not affect a result, and are ignored.
"""

from typing import Any

import torch
from torch import Tensor

from dropforge import attention
from dropforge.compat._options import refuse

__all__ = ["flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache"]

_Descales = tuple[Tensor | None, Tensor | None, Tensor | None]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    *,
    dropout_p: float = 0.0,
    alibi_slopes: Tensor | None = None,
) -> Any:
    """Returns the output, or with `return_attn_probs` that and the LSE as [B, Hq, Lq]."""
    descales = q_descale, k_descale, v_descale
    _check(q, k, v, qv, descales, attention_chunk, alibi_slopes, dropout_p)
    window = _window(window_size, causal)
    return _attend(
        q, k, v, qv, descales, softmax_scale, window, softcap, sm_margin, return_attn_probs
    )


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    *,
    dropout_p: float = 0.0,
    alibi_slopes: Tensor | None = None,
    block_table: Tensor | None = None,
) -> Any:
    """Returns the output, or with `return_attn_probs` that and the LSE as [Hq, T]."""
    descales = q_descale, k_descale, v_descale
    _check(q, k, v, qv, descales, attention_chunk, alibi_slopes, dropout_p)
    if block_table is not None and seqused_k is None:
        seqused_k = cu_seqlens_k.diff()
    window = _window(window_size, causal)
    return _attend(
        *(q, k, v, qv, descales, softmax_scale, window, softcap, sm_margin, return_attn_probs),
        attention.Ragged(cu_seqlens_k) if block_table is None else attention.PageTable(block_table),
        q_offsets=cu_seqlens_q,
        q_lengths=seqused_q,
        k_lengths=seqused_k,
        max_q_length=max_seqlen_q,
    )


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
    *,
    block_table: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
) -> Any:
    """Appends any k and v at `cache_seqlens`, which it leaves as they are, and then attends.

    Returns the output, or with `return_softmax_lse` that and the LSE.
    """
    descales = q_descale, k_descale, v_descale
    _check(q, k_cache, v_cache, qv, descales, attention_chunk, alibi_slopes)
    refuse(
        cache_leftpad=cache_leftpad is not None,
        cu_seqlens_k_new=cu_seqlens_k_new is not None,
        rotary_seqlens=rotary_seqlens is not None,
    )
    table = _table(page_table, block_table, cache_batch_idx)
    if isinstance(cache_seqlens, int):
        count = q.shape[0] if cu_seqlens_q is None else cu_seqlens_q.shape[0] - 1
        cache_seqlens = q.new_full((count,), cache_seqlens, dtype=torch.int32)
    window = _window(window_size, causal)

    rotation = None
    if rotary_cos is not None or rotary_sin is not None:
        if rotary_cos is None or rotary_sin is None or k is None:
            raise ValueError("rotary_cos and rotary_sin: expected both, with k and v, or neither")
        rotation = attention.Rotation(rotary_cos, rotary_sin, rotary_interleaved)
    if k is not None or v is not None:
        if k is None or v is None or cache_seqlens is None:
            raise ValueError("k and v: expected both, with cache_seqlens, or neither")
        if cu_seqlens_q is not None:
            raise ValueError("cu_seqlens_q: Dropforge does not support this option with k and v")
        cache = attention.Cache(k_cache, v_cache, page_table=table)
        if k_cache.dtype == torch.float8_e4m3fn:
            cache = cache._replace(
                k_scale=_one_scale("k_descale", k_descale),
                v_scale=_one_scale("v_descale", v_descale),
            )
        q = _append(q, k, v, cache, cache_seqlens, rotation, q_rises=window != (-1, -1))

    return _attend(
        *(q, k_cache, v_cache, qv, descales, softmax_scale, window, softcap, sm_margin),
        return_softmax_lse,
        None if table is None else attention.PageTable(table),
        q_offsets=cu_seqlens_q,
        k_lengths=cache_seqlens,
        new_keys=0 if k is None else k.shape[1],
        max_q_length=max_seqlen_q or 0,
    )


def _check(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    qv: Tensor | None,
    descales: _Descales,
    attention_chunk: int,
    alibi_slopes: Tensor | None,
    dropout_p: float = 0.0,
) -> None:
    fp8 = k.dtype == torch.float8_e4m3fn
    refuse(
        dropout_p=dropout_p != 0,
        alibi_slopes=alibi_slopes is not None,
        attention_chunk=attention_chunk != 0,
        q_descale=fp8 and descales[0] is not None,
        qv=fp8 and qv is not None,
    )
    if torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad):
        raise ValueError("requires_grad: Dropforge has no backward pass; use torch.no_grad()")


def _window(window_size: tuple[int, int], causal: bool) -> tuple[int, int]:
    return window_size[0], 0 if causal else window_size[1]


def _table(
    page_table: Tensor | None, block_table: Tensor | None, cache_batch_idx: Tensor | None
) -> Tensor | None:
    """A cache that is not paged has one page for each request."""
    rows = None if cache_batch_idx is None else cache_batch_idx.unsqueeze(-1)
    given = [table for table in (page_table, block_table, rows) if table is not None]
    if len(given) > 1:
        raise ValueError("page_table, block_table and cache_batch_idx: expected at most one")
    return given[0] if given else None


def _one_scale(name: str, descale: Tensor | None) -> Tensor | None:
    if descale is None:
        return None
    if any(descale.stride(i) != 0 and size > 1 for i, size in enumerate(descale.shape)):
        raise ValueError(f"{name}: to append to an FP8 cache, expected one scale, expanded")
    return descale[(slice(1),) * descale.ndim]


def _append(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cache: attention.Cache,
    lengths: Tensor,
    rotation: attention.Rotation | None,
    q_rises: bool,
) -> Tensor:
    """Returns q, turned. Unless `q_rises`, all of a request's queries have its first position."""
    if rotation is None:
        attention.rope_and_append(None, k, v, positions=lengths, cache=cache)
        return q
    turned = torch.empty_like(q)
    if q.shape[1] == k.shape[1] and (q_rises or q.shape[1] == 1):
        attention.rope_and_append(
            q, k, v, positions=lengths, rotation=rotation, cache=cache, q_out=turned
        )
    else:
        positions = lengths if q_rises else lengths.unsqueeze(-1).expand(-1, q.shape[1])
        attention.rope_and_append(q, positions=positions, rotation=rotation, q_out=turned)
        attention.rope_and_append(None, k, v, positions=lengths, rotation=rotation, cache=cache)
    return turned


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    qv: Tensor | None,
    descales: _Descales,
    scale: float | None,
    window: tuple[int, int],
    softcap: float,
    sm_margin: int,
    return_lse: bool,
    keys: attention.Ragged | attention.PageTable | None = None,
    **options: Any,
) -> Any:
    if qv is not None:  # MLA: qv meets the values, and q and k are the rotary part.
        options["rotary"] = q, k
        q, k = qv, v
    if k.dtype == torch.float8_e4m3fn:  # Upstream reads no descale of 16-bit inputs.
        _, options["k_scales"], options["v_scales"] = descales
    if sm_margin and q.is_cuda:
        sms = torch.cuda.get_device_properties(q.device).multi_processor_count
        options["max_sms"] = max(sms - sm_margin, 1)
    if return_lse:
        lse = q.new_empty((*q.shape[:-3], q.shape[-2], q.shape[-3]), dtype=torch.float32)
        options["lse"] = lse.mT
    out = attention.attend(q, k, v, keys, scale=scale, window=window, softcap=softcap, **options)
    return (out, lse) if return_lse else out
