"""TileGym's paged MLA decode."""

import torch
from torch import Tensor

from dropforge import attention


def decode_mla_kv_paged(
    q: Tensor,
    q_rope: Tensor,
    kv_cache: Tensor,
    k_rope: Tensor,
    actual_seq_lens: Tensor,
    block_tables: Tensor,
    k_scale: float,
    v_scale: float,
    max_seq_len: int = -1,
    outputs: Tensor | None = None,
    force_split_kv: bool = False,
    force_persistent: bool = False,
) -> Tensor:
    """Returns the output, as q. `max_seq_len` and the two flags only tune, and are ignored.

    Args:
        q, q_rope: [B, Hq, 512] and [B, Hq, 64].
        kv_cache, k_rope: [pages, P, 512] and [pages, P, 64].
        k_scale: The whole scale of the scores.
        v_scale: Multiplies the output.
    """
    out = torch.empty_like(q) if outputs is None else outputs
    latent = kv_cache.unsqueeze(2)
    attention.attend(
        q.unsqueeze(1),
        latent,
        latent,
        attention.PageTable(block_tables),
        k_lengths=actual_seq_lens,
        rotary=(q_rope.unsqueeze(1), k_rope.unsqueeze(2)),
        scale=k_scale,
        out_scale=v_scale,
        out=out.unsqueeze(1),
    )
    return out
