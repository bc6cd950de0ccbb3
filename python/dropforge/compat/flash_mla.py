"""FlashMLA's dense and sparse decode, and its sparse prefill."""

import math

import torch
from torch import Tensor

from dropforge import attention, sparse
from dropforge.compat._options import refuse

__all__ = [
    "FlashMLASchedMeta",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
    "get_mla_metadata",
]

_LSE_FORM = attention.LseForm(empty=math.inf)


class FlashMLASchedMeta:
    """It holds nothing, since the kernels share out the keys for themselves on every call."""


def get_mla_metadata(*args: object, **kwargs: object) -> tuple[FlashMLASchedMeta, None]:
    """Ignores the arguments that older releases took. Its result suits any later call."""
    return FlashMLASchedMeta(), None


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta,
    num_splits: None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the output, and the LSE as [B, Hq, Lq], which is +inf for a row that sees no key."""
    if not 0 < head_dim_v <= q.shape[-1]:
        raise ValueError(f"head_dim_v: expected 1 to {q.shape[-1]}, got {head_dim_v}")
    lse = q.new_empty((q.shape[0], q.shape[2], q.shape[1]), dtype=torch.float32)

    def selection(cache: Tensor, slots: Tensor, lengths: Tensor | None) -> sparse.Selection:
        return sparse.Selection(
            cache.view(torch.uint8) if is_fp8_kvcache else cache,
            slots.unsqueeze(-2),
            lengths=None if lengths is None else lengths[:, None, None].expand(-1, q.shape[1], 1),
        )

    if indices is not None:
        refuse(causal=causal)
        extra = None
        if extra_k_cache is not None and extra_indices_in_kvcache is not None:
            extra = selection(extra_k_cache, extra_indices_in_kvcache, extra_topk_length)
        elif not (extra_k_cache is extra_indices_in_kvcache is extra_topk_length is None):
            raise ValueError("extra_k_cache: expected it and extra_indices_in_kvcache together")
        out = sparse.attend(
            q,
            selection(k_cache, indices, topk_length),
            extra,
            scale=softmax_scale,
            sinks=attn_sink,
            out=q.new_empty(*q.shape[:-1], head_dim_v),
            lse=lse.mT,
            lse_form=_LSE_FORM,
        )
        return out, lse

    # These need indices, as upstream.
    refuse(
        is_fp8_kvcache=is_fp8_kvcache,
        attn_sink=attn_sink is not None,
        extra_k_cache=extra_k_cache is not None,
        extra_indices_in_kvcache=extra_indices_in_kvcache is not None,
        topk_length=topk_length is not None,
        extra_topk_length=extra_topk_length is not None,
    )
    if block_table is None or cache_seqlens is None:
        name = "block_table" if block_table is None else "cache_seqlens"
        raise ValueError(f"{name}: expected a tensor, got None")
    out = attention.attend(
        q,
        k_cache,
        k_cache[..., :head_dim_v],
        attention.PageTable(block_table),
        k_lengths=cache_seqlens,
        scale=softmax_scale,
        window=attention.CAUSAL if causal else (-1, -1),
        lse=lse.mT,
        lse_form=_LSE_FORM,
    )
    return out, lse


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the output, and as [T, Hq] the highest score and the LSE, both without the sink."""
    max_logits, lse = (q.new_empty(q.shape[:2], dtype=torch.float32) for _ in range(2))
    lengths = None if topk_length is None else topk_length[:, None]
    out = sparse.attend(
        q,
        sparse.Selection(kv[None], indices, lengths=lengths),
        scale=sm_scale,
        sinks=attn_sink,
        out=q.new_empty(*q.shape[:2], d_v),
        lse=lse,
        max_logits=max_logits,
        lse_form=_LSE_FORM,
    )
    return out, max_logits, lse
