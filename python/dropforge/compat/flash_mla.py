"""FlashMLA's dense decode."""

import math

import torch
from torch import Tensor

from dropforge import attention
from dropforge.compat._options import refuse

__all__ = ["FlashMLASchedMeta", "flash_mla_with_kvcache", "get_mla_metadata"]

_LSE_FORM = attention.LseForm(empty=math.inf)


class FlashMLASchedMeta:
    """It holds nothing, since the kernels share out the keys for themselves on every call."""


def get_mla_metadata(*args: object, **kwargs: object) -> tuple[FlashMLASchedMeta, None]:
    """Ignores the arguments that older releases took. Its result suits any later call."""
    return FlashMLASchedMeta(), None


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor,
    cache_seqlens: Tensor,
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
    refuse(
        indices=indices is not None,
        is_fp8_kvcache=is_fp8_kvcache,
        attn_sink=attn_sink is not None,
        extra_k_cache=extra_k_cache is not None,
        extra_indices_in_kvcache=extra_indices_in_kvcache is not None,
        topk_length=topk_length is not None,
        extra_topk_length=extra_topk_length is not None,
    )
    if cache_seqlens is None:
        raise ValueError("cache_seqlens: expected a tensor, got None")
    if not 0 < head_dim_v <= k_cache.shape[-1]:
        raise ValueError(f"head_dim_v: expected 1 to {k_cache.shape[-1]}, got {head_dim_v}")
    lse = q.new_empty((q.shape[0], q.shape[2], q.shape[1]), dtype=torch.float32)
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
