"""DeepGEMM's scores for DeepSeek's indexer."""

import torch
from torch import Tensor

from dropforge import sparse
from dropforge.compat._options import refuse


def fp8_mqa_logits(
    q: Tensor,
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
) -> Tensor:
    """Returns float32 [T, S]; or [T, max_seqlen_k], where each row begins with its first key."""
    keys, scales = kv
    return sparse.score(
        sparse.Indexer(q, keys[None, :, None], scales[None], weights),
        cu_seq_len_k_end,
        starts=cu_seq_len_k_start,
        clean=clean_logits,
        from_start=max_seqlen_k > 0,
        out=weights.new_empty((len(q), max_seqlen_k or len(keys)), dtype=torch.float32),
    )


def get_paged_mqa_logits_metadata(
    context_lens: Tensor, block_kv: int, num_sms: int, indices: Tensor | None = None
) -> Tensor:
    """Zeros in the shape that engines keep a buffer for. No call reads them."""
    return context_lens.new_zeros((num_sms + 1, 2), dtype=torch.int32)


def fp8_paged_mqa_logits(
    q: Tensor,
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Tensor | None,
    max_context_len: int,
    clean_logits: bool = False,
    indices: Tensor | None = None,
) -> Tensor:
    """Returns float32 [B * next_n, max_context_len].

    `context_lens` is [B, next_n]; or as in older releases [B], for each request's last query.
    """
    refuse(indices=indices is not None)
    if context_lens.ndim == 1:
        context_lens = context_lens[:, None] + torch.arange(1 - q.shape[1], 1, device=q.device)
    rows = q.flatten(0, 1)
    return sparse.score(
        sparse.Indexer(rows, kv_cache, weights=weights, page_table=block_table),
        context_lens.flatten(),
        clean=clean_logits,
        out=weights.new_empty((len(rows), max_context_len), dtype=torch.float32),
    )
