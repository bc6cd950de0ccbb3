"""The Gated DeltaNet, KDA and NSA functions of flash-linear-attention 0.6, for inference.

States are read and written where they lie, in either layout. As in FLA, any other input whose
strides the kernels cannot walk is copied first.
"""

import warnings
from typing import Any

from torch import Tensor

from dropforge import gdn
from dropforge.compat._fla import Result, run
from dropforge.compat._nsa import parallel_nsa
from dropforge.compat._options import refuse

__all__ = [
    "chunk_gated_delta_rule",
    "chunk_kda",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_kda",
    "parallel_nsa",
]

# What transformers hands to every layer of a model. None of it concerns the recurrence.
_MODEL_KEYWORDS = frozenset(
    {
        "cache_position",
        "cu_seq_lens_k",
        "is_causal",
        "max_length_k",
        "max_length_q",
        "num_items_in_batch",
        "output_attentions",
        "output_hidden_states",
        "output_router_logits",
        "position_ids",
        "return_dict",
        "seq_idx",
        "use_cache",
    }
)


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: object = None,
    return_intermediate_states: bool = False,
    disable_recompute: bool = False,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    **kwargs: Any,
) -> Result:
    """Returns the output [B, T, HV, V], and the fp32 final state if it is asked for.

    `return_intermediate_states` adds the state before each chunk of `chunk_size` tokens.
    `cu_seqlens_cpu`, `chunk_indices`, `disable_recompute` and `use_graph` steer FLA's kernels and
    do not change those results.
    """
    # FLA drops these two without a word. Its per-key decay in chunks is chunk_kda.
    refuse(gk=kwargs.get("gk") is not None, gv=kwargs.get("gv") is not None)
    refuse(cp_context=cp_context is not None)
    if "head_first" in kwargs:
        raise DeprecationWarning("head_first has been removed; inputs are [B, T, H, ...]")
    chunk_size = _chunk_size(kwargs, (16, 32, 64))
    _check_graph(use_graph, cu_seqlens, max_num_seqs)
    return run(
        q,
        k,
        v,
        beta,
        **_head_decay(
            g, kwargs.get("use_gate_in_kernel", False), kwargs.get("A_log"), kwargs.get("dt_bias")
        ),
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        l2_norm=use_qk_l2norm_in_kernel,
        beta_form=_beta_form(use_beta_sigmoid_in_kernel, allow_neg_eigval),
        v_first=_v_first(state_v_first, kwargs),
        cu_seqlens=cu_seqlens,
        states_every=chunk_size if return_intermediate_states else None,
        use_graph=use_graph,
    )


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,  # noqa: N803
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> Result:
    """As `chunk_gated_delta_rule`, with fp32 arithmetic throughout. `gk` decays each key apart."""
    refuse(gv=gv is not None)
    v_first = _v_first(state_v_first, kwargs)
    if unknown := [name for name in kwargs if name not in _MODEL_KEYWORDS]:
        raise TypeError(f"unexpected keyword arguments: {', '.join(unknown)}")
    if beta is None and use_beta_sigmoid_in_kernel:
        beta = v.new_ones(v.shape[:-1])  # FLA's default passes through the sigmoid too
    decay = _head_decay(g, use_gate_in_kernel, A_log, dt_bias)
    if gk is not None:
        if use_gate_in_kernel:
            raise ValueError("gk: Dropforge does not support it with use_gate_in_kernel=True")
        _check_per_key("gk", gk)
        decay = {"g": gk if g is None else gk + g.float()[..., None]}
    return run(
        q,
        k,
        v,
        beta,
        **decay,
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        l2_norm=use_qk_l2norm_in_kernel,
        beta_form=_beta_form(use_beta_sigmoid_in_kernel, allow_neg_eigval),
        v_first=v_first,
        cu_seqlens=cu_seqlens,
        in_fp32=True,
    )


def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: object = None,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    **kwargs: Any,
) -> Result:
    """As `chunk_gated_delta_rule`, with `g` [B, T, HV, K]. `safe_gate` only steers FLA."""
    refuse(cp_context=cp_context is not None)
    chunk_size = _chunk_size(kwargs, (32, 64))
    _check_graph(use_graph, cu_seqlens, max_num_seqs)
    if safe_gate and use_gate_in_kernel and (lower_bound is None or not -5 <= lower_bound < 0):
        raise ValueError(f"lower_bound: expected one in [-5, 0) with safe_gate, got {lower_bound}")
    return run(
        q,
        k,
        v,
        beta,
        **_key_decay(
            g, use_gate_in_kernel, kwargs.get("A_log"), kwargs.get("dt_bias"), lower_bound
        ),
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        l2_norm=use_qk_l2norm_in_kernel,
        beta_form=_beta_form(use_beta_sigmoid_in_kernel, allow_neg_eigval),
        v_first=_v_first(state_v_first, kwargs),
        cu_seqlens=cu_seqlens,
        states_every=chunk_size if return_intermediate_states else None,
        use_graph=use_graph,
    )


def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None = None,  # noqa: N803
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> Result:
    """As `chunk_kda`, with fp32 arithmetic throughout."""
    return run(
        q,
        k,
        v,
        beta,
        **_key_decay(g, use_gate_in_kernel, A_log, dt_bias, lower_bound),
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        l2_norm=use_qk_l2norm_in_kernel,
        beta_form=_beta_form(use_beta_sigmoid_in_kernel, allow_neg_eigval),
        v_first=_v_first(state_v_first, kwargs),
        cu_seqlens=cu_seqlens,
        in_fp32=True,
    )


def _head_decay(
    g: Tensor | None, raw: bool, a_log: Tensor | None, dt_bias: Tensor | None
) -> dict[str, Any]:
    if g is not None and g.dim() != 3:
        raise ValueError(f"g: expected [B, T, HV], got {[*g.shape]}")
    if not raw:
        return {"g": g}
    if a_log is None:
        raise ValueError("A_log: expected a tensor with use_gate_in_kernel=True, got None")
    return {"g": g, "a_log": a_log, "dt_bias": dt_bias, "decay_form": "raw"}


def _key_decay(
    g: Tensor, raw: bool, a_log: Tensor | None, dt_bias: Tensor | None, lower_bound: float | None
) -> dict[str, Any]:
    _check_per_key("g", g)
    if not raw:
        return {"g": g}
    heads, key_size = g.shape[2:]
    if dt_bias is not None:
        if dt_bias.numel() != heads * key_size:
            raise ValueError(f"dt_bias: expected [{heads * key_size}], got {[*dt_bias.shape]}")
        dt_bias = dt_bias.reshape(heads, key_size).contiguous()
    # Kimi Linear keeps A_log as [1, 1, HV, 1], and FLA reads it flat.
    decay = {
        "g": g,
        "a_log": g.new_zeros(heads) if a_log is None else a_log.flatten(),
        "dt_bias": dt_bias,
    }
    if lower_bound is None:
        return decay | {"decay_form": "raw"}
    return decay | {"decay_form": "bounded", "lower_bound": lower_bound}


def _check_per_key(name: str, g: Tensor) -> None:
    if g.dim() != 4:
        raise ValueError(f"{name}: expected [B, T, HV, K], got {[*g.shape]}")


def _chunk_size(kwargs: dict[str, Any], allowed: tuple[int, ...]) -> int:
    size: int = kwargs.get("chunk_size", 64)
    if size not in allowed:
        raise ValueError(f"chunk_size: expected one of {allowed}, got {size}")
    return size


def _check_graph(use_graph: bool, cu_seqlens: Tensor | None, max_num_seqs: int | None) -> None:
    if use_graph and cu_seqlens is not None and max_num_seqs not in (None, len(cu_seqlens) - 1):
        raise ValueError(
            f"cu_seqlens: expected max_num_seqs={max_num_seqs} sequences, got {len(cu_seqlens) - 1}"
        )


def _beta_form(sigmoid: bool, allow_neg_eigval: bool) -> gdn.BetaForm:
    if sigmoid:
        return "twice_sigmoid" if allow_neg_eigval else "sigmoid"
    if allow_neg_eigval:
        raise ValueError("allow_neg_eigval=True needs use_beta_sigmoid_in_kernel=True")
    return "linear"


def _v_first(state_v_first: bool, kwargs: dict[str, Any]) -> bool:
    """Takes the option's old name out of `kwargs`."""
    if "transpose_state_layout" not in kwargs:
        return state_v_first
    if state_v_first:
        raise ValueError("expected state_v_first or transpose_state_layout, got both")
    warnings.warn("transpose_state_layout is now state_v_first", DeprecationWarning, stacklevel=3)
    return bool(kwargs.pop("transpose_state_layout"))
