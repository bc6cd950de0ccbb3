"""The Triton kernels that SGLang serves Gated DeltaNet with. Both work in place, on a pool."""

from functools import partial
from typing import Any

import torch
from sglang.kernels.ops.attention.fla.chunk import chunk_gated_delta_rule
from sglang.kernels.ops.attention.fla.fused_recurrent import (
    fused_recurrent_gated_delta_rule_packed_decode,
)
from torch import Tensor

from dropforge._solutions.gdn import Call, Inputs, of_prefill, shared


def gdn_prefill(*arguments: Any) -> Call:
    x, offsets = of_prefill(arguments)
    x = x.activated()
    pool, slots = _pool(x)
    run = partial(
        chunk_gated_delta_rule,
        **{name: getattr(x, name)[None] for name in ("q", "k", "v", "g", "beta")},
        scale=x.scale,
        initial_state=pool,
        initial_state_indices=slots,
        cu_seqlens=shared(offsets),
        use_qk_l2norm_in_kernel=x.l2_norm,
    )
    return lambda: (run()[0][0], pool)


def gdn_decode(*arguments: Any) -> Call:
    x = Inputs(*arguments).raw()
    pool, slots = _pool(x)
    run = partial(
        fused_recurrent_gated_delta_rule_packed_decode,
        mixed_qkv=torch.cat([rows.flatten(1) for rows in (x.q, x.k, x.v)], dim=1),
        a=x.g,
        b=x.beta,
        A_log=x.a_log,
        dt_bias=x.dt_bias,
        scale=x.scale,
        initial_state=pool,
        out=torch.empty_like(x.v)[:, None],
        ssm_state_indices=slots,
        use_qk_l2norm_in_kernel=x.l2_norm,
    )
    return lambda: (run()[0][:, 0], pool)


def _pool(x: Inputs) -> tuple[Tensor, Tensor]:
    return x.state.clone(), torch.arange(len(x.state), dtype=torch.int32, device=x.state.device)
