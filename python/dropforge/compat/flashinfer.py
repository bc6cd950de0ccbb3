"""FlashInfer 0.7's Gated DeltaNet (prefill, both decodes and MTP), activations and RMSNorms.

A row whose state index is negative touches no state, and its output becomes zero. `backend` and
the other options that only choose among FlashInfer's kernels are accepted, and change nothing.
"""

from collections.abc import Sequence
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from dropforge import gdn
from dropforge.compat._flashinfer_rows import (
    fused_add_rmsnorm,
    gelu_and_mul,
    gelu_tanh_and_mul,
    gemma_fused_add_rmsnorm,
    gemma_rmsnorm,
    rmsnorm,
    silu_and_mul,
)
from dropforge.compat._options import refuse

__all__ = [
    "chunk_gated_delta_rule",
    "fused_add_rmsnorm",
    "gated_delta_rule_decode",
    "gated_delta_rule_decode_pretranspose",
    "gated_delta_rule_mtp",
    "gelu_and_mul",
    "gelu_tanh_and_mul",
    "gemma_fused_add_rmsnorm",
    "gemma_rmsnorm",
    "rmsnorm",
    "silu_and_mul",
]


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    output: Tensor | None = None,
    output_state: Tensor | None = None,
    state_checkpoints: Tensor | None = None,
    checkpoint_cu_starts: Tensor | None = None,
    checkpoint_every_n_tokens: int = 0,
    use_cp: Literal["auto"] | bool = "auto",
    state_indices: Tensor | None = None,
    _cp_chunk_len: int | None = None,
    backend: str = "auto",
    max_seqlen: int | None = None,
    *,
    gate_domain: Literal["linear", "log"] = "linear",
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,  # noqa: N803
    dt_bias: Tensor | None = None,
    beta_is_logit: bool = False,
    cu_seqlens_cpu: Sequence[int] | Tensor | None = None,
    output_state_indices: Tensor | None = None,
    checkpoint_state_indices: Tensor | None = None,
    prefix_lens: Tensor | None = None,
    use_affine_split: bool = False,
    _affine_split_count: int | None = None,
    batch_invariant: bool = False,
    train_states: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Returns the output [T, HV, V], with the final states if they are asked for.

    FlashInfer's `batch_invariant` keeps a sequence's open chunk beside the pool, so it is refused.
    """
    refuse(batch_invariant=batch_invariant, train_states=train_states is not None)
    if cu_seqlens is None:
        raise ValueError("cu_seqlens: expected a tensor, got None")
    if gate_domain not in ("linear", "log"):
        raise ValueError(f"gate_domain: expected 'linear' or 'log', got {gate_domain!r}")
    if q.dim() != 3 or v.dim() != 3 or q.shape[1] > v.shape[1]:
        raise ValueError(
            "q, v: expected [T, heads, size] with no more query than value heads, "
            f"got {[*q.shape]} and {[*v.shape]}"
        )
    count = len(cu_seqlens) - 1
    reads, has_initial_state = state_indices, None
    writes = state_indices if output_state_indices is None else output_state_indices
    if output_state_indices is not None:  # Here a read index of -1 means a zero state.
        if state_indices is None:
            raise ValueError("state_indices: expected a tensor with output_state_indices, got None")
        reads, has_initial_state = state_indices.clamp(min=0), state_indices >= 0
    if initial_state is None:
        reads = has_initial_state = None

    if output_state is None:
        if output_final_state and state_indices is not None:
            raise ValueError("output_state: expected a pool with state_indices, got None")
        if output_final_state:
            output_state = q.new_empty((count, *v.shape[1:], q.shape[2]), dtype=torch.float32)
        writes = None
    elif output_state is not initial_state or output_state_indices is not None:
        # An empty sequence leaves the caller's tensor as it was.
        rows = torch.arange(count, device=q.device) if writes is None else writes
        writes = torch.where(cu_seqlens[1:] > cu_seqlens[:-1], rows, -1)

    out = gdn.prefill(
        q,
        k,
        v,
        out=output,
        g=g,
        beta=beta,
        a_log=A_log if use_gate_in_kernel else None,
        dt_bias=dt_bias if use_gate_in_kernel else None,
        offsets=cu_seqlens,
        state=initial_state,
        state_indices=reads,
        has_initial_state=has_initial_state,
        final_state=output_state,
        final_state_indices=writes,
        decay_form="raw" if use_gate_in_kernel else gate_domain,
        beta_form="sigmoid" if beta_is_logit else "linear",
        scale=scale or None,
        l2_norm=use_qk_l2norm_in_kernel,
        update_state=False,
        checkpoints=_checkpoints(
            count,
            len(q),
            checkpoint_every_n_tokens,
            state_checkpoints,
            checkpoint_cu_starts,
            checkpoint_state_indices,
            prefix_lens,
        ),
    )
    return (out, output_state) if output_final_state and output_state is not None else out


def _checkpoints(
    count: int,
    tokens: int,
    spacing: int,
    pool: Tensor | None,
    starts: Tensor | None,
    indices: Tensor | None,
    prefix_lens: Tensor | None,
) -> gdn.Checkpoints | None:
    """Tables wide enough for one sequence of all the tokens. The operator skips what is beyond."""
    if spacing == 0 and pool is None and starts is None and indices is None and prefix_lens is None:
        return None
    if spacing <= 0 or pool is None or starts is None:
        raise ValueError(
            "checkpoint_every_n_tokens: expected a positive number with state_checkpoints and "
            f"checkpoint_cu_starts, or else none of them, got {spacing}"
        )
    if len(pool if indices is None else indices) == 0:
        return None
    columns = torch.arange(tokens // spacing + 1, device=starts.device)
    positions = ((columns + 1) * spacing).expand(count, -1)
    if prefix_lens is not None:
        positions = positions - prefix_lens[:, None] % spacing
    slots = starts[:count, None] + columns
    if indices is not None:
        slots = indices[slots.clamp(0, len(indices) - 1)]
    return gdn.Checkpoints(positions, slots, pool)


def gated_delta_rule_decode_pretranspose(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    state: Tensor | None,
    A_log: Tensor,  # noqa: N803
    a: Tensor,
    dt_bias: Tensor,
    b: Tensor,
    scale: float | None = None,
    output: Tensor | None = None,
    use_qk_l2norm: bool = True,
    initial_state: Tensor | None = None,
    initial_state_indices: Tensor | None = None,
    output_state_indices: Tensor | None = None,
    intermediate_states_buffer: Tensor | None = None,
    disable_state_update: bool = False,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Returns the output [B, T, HV, V] and the states, which are updated in place.

    Those are `state` [B, HV, V, K], or the pool `initial_state` with its indices.
    """
    pool = state if initial_state is None else initial_state
    if pool is None:
        raise ValueError("state: expected a tensor, or else initial_state, got None")
    if (initial_state is None) != (initial_state_indices is None):
        raise ValueError("initial_state, initial_state_indices: expected both or neither, got one")
    if initial_state is None and output_state_indices is not None:
        raise ValueError("output_state_indices: expected None without initial_state, got a tensor")
    run = gdn.decode
    if q.shape[1] > 1 or intermediate_states_buffer is not None:
        run = partial(gdn.verify, drafts=gdn.Drafts(states=intermediate_states_buffer))
    out = run(
        q,
        k,
        v,
        out=output,
        g=a,
        beta=b,
        a_log=A_log,
        dt_bias=dt_bias,
        state=pool,
        state_indices=initial_state_indices,
        final_state_indices=None if disable_state_update else output_state_indices,
        decay_form="raw",
        beta_form="sigmoid",
        scale=scale,
        l2_norm=use_qk_l2norm,
        update_state=not disable_state_update,
    )
    return out, pool


def gated_delta_rule_decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    state: Tensor,
    A_log: Tensor,  # noqa: N803
    a: Tensor,
    dt_bias: Tensor,
    b: Tensor,
    scale: float | None = None,
    output: Tensor | None = None,
    use_qk_l2norm: bool = True,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """As `gated_delta_rule_decode_pretranspose`, on a `state` [B, HV, K, V]."""
    out, _ = gated_delta_rule_decode_pretranspose(
        q, k, v, state.mT, A_log, a, dt_bias, b, scale, output, use_qk_l2norm
    )
    return out, state


def gated_delta_rule_mtp(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    initial_state: Tensor,
    initial_state_indices: Tensor,
    A_log: Tensor,  # noqa: N803
    a: Tensor,
    dt_bias: Tensor,
    b: Tensor,
    scale: float | None = None,
    output: Tensor | None = None,
    intermediate_states_buffer: Tensor | None = None,
    ssm_state_indices: Tensor | None = None,
    disable_state_update: bool | None = None,
    use_qk_l2norm: bool = True,
    output_state_indices: Tensor | None = None,
    cache_replayssm: bool = False,
    replayssm_rawv: Tensor | None = None,
    replayssm_rawk: Tensor | None = None,
    replayssm_g: Tensor | None = None,
    replayssm_beta: Tensor | None = None,
    verify_parents: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Verifies T drafts of each sequence, and returns the output [B, T, HV, V] and the pool.

    The state after each goes to `intermediate_states_buffer`, or to the slots `ssm_state_indices`
    in place of the final one. The pool is written only with `disable_state_update=False`.
    """
    refuse(
        cache_replayssm=cache_replayssm,
        replayssm_rawv=replayssm_rawv is not None,
        replayssm_rawk=replayssm_rawk is not None,
        replayssm_g=replayssm_g is not None,
        replayssm_beta=replayssm_beta is not None,
    )
    writes_pool = disable_state_update is not None and not disable_state_update
    if ssm_state_indices is not None and not writes_pool:
        raise ValueError("ssm_state_indices: expected disable_state_update=False with it")
    writes_final = writes_pool and ssm_state_indices is None
    out = gdn.verify(
        q,
        k,
        v,
        out=output,
        g=a,
        beta=b,
        a_log=A_log,
        dt_bias=dt_bias,
        state=initial_state,
        state_indices=initial_state_indices,
        final_state_indices=output_state_indices if writes_final else None,
        decay_form="raw",
        beta_form="sigmoid",
        scale=scale,
        l2_norm=use_qk_l2norm,
        update_state=writes_final,
        drafts=gdn.Drafts(
            slots=ssm_state_indices, states=intermediate_states_buffer, parents=verify_parents
        ),
    )
    return out, initial_state
