"""The functions behind vLLM 0.35's Gated DeltaNet layers, and its mixture of experts.

Slot 0 is vLLM's null block: a row that names it touches no state, and its output becomes zero.
"""

from enum import Enum
from typing import Any

import torch
from torch import Tensor

from dropforge import _native, _slow_banks, gdn, grouped, moe
from dropforge.compat import _packed
from dropforge.compat._options import refuse
from dropforge.gemm import Quantize, Quantized

__all__ = [
    "causal_conv1d_fn",
    "causal_conv1d_update",
    "fused_experts",
    "fused_recurrent_gated_delta_rule_packed_decode",
    "fused_sigmoid_gating_delta_rule_update",
    "grouped_topk",
    "moe_align_block_size",
]

_NULL_BLOCK = 0
_WHOLE = 1 << 30  # A block this large covers its axis.
_GATES = {
    "silu": moe.Gate("gate_first"),
    "swigluoai": moe.Gate("interleaved", 1.702, 7.0, 1.0),
    "swigluoai_uninterleave": moe.Gate("gate_first"),
}


def fused_sigmoid_gating_delta_rule_update(
    A_log: Tensor,  # noqa: N803
    a: Tensor,
    b: Tensor,
    dt_bias: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: float = 1.0,
    threshold: float = 20.0,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    inplace_final_state: bool = True,
    cu_seqlens: Tensor | None = None,
    ssm_state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    is_kda: bool = False,
    beta_scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Returns the output [B, T, HV, V] and the pool.

    Sequence n starts from the slot in column `num_accepted_tokens[n] - 1` of its row of
    `ssm_state_indices`, or else in column 0. The state after token t goes to the slot in column t.
    """
    refuse(
        beta=beta != 1,
        threshold=threshold != 20,
        inplace_final_state=not inplace_final_state,
        beta_scale=beta_scale not in (1, 2),
    )
    if initial_state is None or ssm_state_indices is None:
        name = "initial_state" if initial_state is None else "ssm_state_indices"
        raise ValueError(f"{name}: expected a tensor, got None")
    if cu_seqlens is not None and len(q) != 1:
        raise ValueError(f"q: expected a batch size of 1 with cu_seqlens, got {len(q)}")
    count = len(q) if cu_seqlens is None else len(cu_seqlens) - 1
    slots = ssm_state_indices[:count]
    if slots.dim() == 1:
        if q.shape[0] * q.shape[1] > count:
            raise ValueError("ssm_state_indices: expected a slot for each token, got one a row")
        slots = slots[:, None]
    accepted = None if num_accepted_tokens is None else num_accepted_tokens[:count]
    heads = v.shape[:-1]
    gates = (*heads, k.shape[-1]) if is_kda else heads
    out = gdn.verify(
        q,
        k,
        v,
        g=a.reshape(gates),
        beta=b.reshape(heads),
        a_log=A_log.flatten(),
        dt_bias=dt_bias.reshape(gates[2:]),
        offsets=cu_seqlens,
        state=initial_state,
        state_indices=slots[:, 0] if accepted is None else None,
        decay_form="raw",
        beta_form="sigmoid" if beta_scale == 1 else "twice_sigmoid",
        scale=scale,
        l2_norm=use_qk_l2norm_in_kernel,
        update_state=False,
        null_slot=_NULL_BLOCK,
        drafts=gdn.Drafts(slots=slots, accepted=accepted),
    )
    return out, initial_state


def fused_recurrent_gated_delta_rule_packed_decode(
    mixed_qkv: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,  # noqa: N803
    dt_bias: Tensor,
    scale: float,
    initial_state: Tensor,
    out: Tensor,
    ssm_state_indices: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
) -> tuple[Tensor, Tensor]:
    """Advances each row's slot by one token, and returns `out` [B, 1, HV, V] and the pool."""
    if out.dim() != 4 or out.shape[1] != 1:
        raise ValueError(f"out: expected [B, 1, HV, V], got {[*out.shape]}")
    gdn.decode(
        qkv=mixed_qkv,
        out=out[:, 0],
        g=a,
        beta=b,
        a_log=A_log,
        dt_bias=dt_bias,
        state=initial_state,
        state_indices=ssm_state_indices,
        decay_form="raw",
        beta_form="sigmoid",
        scale=scale,
        l2_norm=use_qk_l2norm_in_kernel,
        null_slot=_NULL_BLOCK,
    )
    return out, initial_state


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    conv_states: Tensor,
    query_start_loc: Tensor,
    cache_indices: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    activation: bool | str | None = "silu",
    pad_slot_id: int = -1,
    null_block_id: int | None = _NULL_BLOCK,
    metadata: object = None,
    validate_data: bool = False,
) -> Tensor:
    """Convolves the sequences packed in x [C, T] into a new tensor of the same layout.

    Without `has_initial_state` none has a history. `metadata` only lays out vLLM's launch, and
    arguments are always validated.
    """
    refuse(pad_slot_id=pad_slot_id >= 0 and pad_slot_id != null_block_id)
    if has_initial_state is None:
        has_initial_state = x.new_zeros(len(query_start_loc) - 1, dtype=torch.bool)
    return gdn.causal_conv(
        x.T,
        gdn.Conv(weight, conv_states, bias, _activation(activation)),
        out=torch.empty_like(x).T,
        offsets=query_start_loc,
        state_indices=cache_indices,
        has_initial_state=has_initial_state,
        null_slot=_null_slot(cache_indices, null_block_id),
    ).T


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: bool | str | None = None,
    conv_state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    query_start_loc: Tensor | None = None,
    max_query_len: int = -1,
    null_block_id: int | None = _NULL_BLOCK,
    validate_data: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Convolves a few tokens of each sequence into `out`, which is x itself by default.

    x is [B, C] or [B, C, S], or [T, C] with `query_start_loc`. `max_query_len` is not needed.
    """
    if out is None:
        out = x
    if query_start_loc is None:
        count = len(x)
        source, target = (t[:, None] if t.dim() == 2 else t.mT for t in (x, out))
    elif conv_state_indices is None:
        raise ValueError("conv_state_indices: expected a tensor with query_start_loc, got None")
    else:
        count = len(conv_state_indices)
        source, target, query_start_loc = x, out, query_start_loc[: count + 1]
    accepted = None if num_accepted_tokens is None else num_accepted_tokens[:count]
    gdn.causal_conv(
        source,
        gdn.Conv(weight, conv_state, bias, _activation(activation)),
        out=target,
        offsets=query_start_loc,
        state_indices=conv_state_indices,
        null_slot=_null_slot(conv_state_indices, null_block_id),
        drafts=None if accepted is None else gdn.Drafts(accepted=accepted),
    )
    return out


def _activation(name: bool | str | None) -> gdn.Activation:
    if name not in (None, False, True, "silu", "swish"):
        raise ValueError(f"activation: expected None, 'silu' or 'swish', got {name!r}")
    return "silu" if name else "none"


def _null_slot(indices: Tensor | None, null_block_id: int | None) -> int:
    return -1 if indices is None or null_block_id is None else null_block_id


def grouped_topk(
    hidden_states: Tensor,
    gating_output: Tensor,
    topk: int,
    renormalize: bool,
    num_expert_group: int = 0,
    topk_group: int = 0,
    scoring_func: moe.Score = "softmax",
    routed_scaling_factor: float = 1.0,
    e_score_correction_bias: Tensor | None = None,
    is_padding: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns float32 weights and int32 ids, [T, topk]. Zero groups count as one."""
    if len(hidden_states) != len(gating_output):
        raise ValueError(
            f"hidden_states: expected {len(gating_output)} tokens, got {len(hidden_states)}"
        )
    weights, ids, _ = moe.route(
        gating_output,
        topk,
        score=scoring_func,
        bias=e_score_correction_bias,
        groups=num_expert_group or 1,
        top_groups=topk_group if num_expert_group else 1,
        renormalize=renormalize,
        scale=routed_scaling_factor,
        is_padding=is_padding,
    )
    return weights, ids


def moe_align_block_size(
    topk_ids: Tensor,
    block_size: int,
    num_experts: int,
    expert_map: Tensor | None = None,
    pad_sorted_ids: bool = False,
    ignore_invalid_experts: bool = False,
    return_scatter_idx: bool = False,
) -> tuple[Tensor, ...]:
    """Returns sorted_token_ids, expert_ids, num_tokens_post_padded and perhaps scatter_idx."""
    if return_scatter_idx and expert_map is not None and not ignore_invalid_experts:
        raise ValueError("return_scatter_idx: with expert_map it needs ignore_invalid_experts")
    ids = topk_ids[:, None] if topk_ids.dim() == 1 else topk_ids
    local = None if expert_map is None else expert_map[:num_experts]  # Shared experts may follow.
    blocks = moe.Blocks(block_size, local, ignore_invalid_experts, whole=pad_sorted_ids)
    if not return_scatter_idx:
        return moe.align(ids, num_experts, blocks)
    kept = ids.new_empty(ids.numel(), dtype=torch.int32)
    return *moe.align(ids, num_experts, blocks, kept=kept), kept[:, None]


def fused_experts(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    activation: Enum | str = "silu",
    apply_router_weight_on_input: bool = False,
    global_num_experts: int = -1,
    expert_map: Tensor | None = None,
    quant_config: Any = None,
) -> Tensor:
    """Returns a new tensor like hidden_states, [T, H]. w1 is [E, 2 I, H], and w2 is [E, H, I].

    Args:
        activation: A MoEActivation or its value: "silu", "swigluoai" or "swigluoai_uninterleave".
        quant_config: A FusedMoEQuantConfig for unquantised weights with biases, for FP8 weights and
            activations, or for MXFP4 weights. The first call with the last keeps a packed copy.
    """
    config, all_experts = quant_config, max(global_num_experts, 0)
    gate = _gate(activation, config)
    if config is None:
        experts = moe.Experts(w1, w2, gate)
    elif _weight_format(config) == "mxfp4":
        out = torch.empty_like(hidden_states)
        _mxfp4_experts[_native.route(out)](
            hidden_states, w1, config.w1_scale, config.w1_bias, w2, config.w2_scale, config.w2_bias,
            *gate, topk_weights, topk_ids, expert_map, all_experts, apply_router_weight_on_input,
            out,
        )  # fmt: skip
        return out
    elif config.quant_dtype is None:
        experts = moe.Experts(w1, w2, gate, config.w1_bias, config.w2_bias)
    else:
        gate_up = _fp8_bank("w1", w1, config.w1_scale, config, gate.order != "interleaved")
        down = _fp8_bank("w2", w2, config.w2_scale, config, False)
        quantize: Quantize = "fp8_per_token" if config.block_shape is None else "fp8_per_128"
        experts = moe.Experts(gate_up, down, gate, config.w1_bias, config.w2_bias, quantize)
    return moe.layer(
        hidden_states,
        experts,
        (topk_weights, topk_ids),
        expert_map=expert_map,
        all_experts=all_experts,
        weigh_inputs=apply_router_weight_on_input,
    )


def _gate(activation: Enum | str, config: Any) -> moe.Gate:
    name = activation if isinstance(activation, str) else activation.value
    if name not in _GATES:
        raise ValueError(f"activation: expected one of {[*_GATES]}, got {name!r}")
    gate = _GATES[name]
    if config is not None:
        gate = moe.Gate(
            gate.order,
            gate.alpha if config.gemm1_alpha is None else config.gemm1_alpha,
            gate.limit if config.gemm1_clamp_limit is None else config.gemm1_clamp_limit,
            gate.offset if config.gemm1_beta is None else config.gemm1_beta,
        )
    if name == "swigluoai_uninterleave" and gate.limit is None:
        raise ValueError(f"gemm1_clamp_limit: expected a number with {name}, got None")
    return gate


def _weight_format(config: Any) -> object:
    """Refuses the schemes that are not honoured."""
    inputs, weights = config.quant_dtype, config.weight_quant_dtype
    fp8 = inputs == torch.float8_e4m3fn and weights == torch.float8_e4m3fn
    if not fp8 and (inputs is not None or weights not in (None, "mxfp4")):
        raise ValueError(
            "quant_dtype, weight_quant_dtype: expected None for both, float8_e4m3fn for both, or "
            f"None and 'mxfp4', got {inputs} and {weights}"
        )
    refuse(
        a1_scale=config.a1_scale is not None,
        a2_scale=config.a2_scale is not None,
        w1_zp=config.w1_zp is not None,
        w2_zp=config.w2_zp is not None,
        block_shape=fp8 and config.block_shape is not None and config.block_shape[1] != 128,
    )
    for name, scales in (("w1_scale", config.w1_scale), ("w2_scale", config.w2_scale)):
        if weights is not None and not isinstance(scales, Tensor):
            raise ValueError(f"{name}: expected a tensor, got {type(scales).__name__}")
    return weights


def _fp8_bank(name: str, codes: Tensor, scales: Tensor, config: Any, halves: bool) -> Quantized:
    if codes.dim() != 3:
        raise ValueError(f"{name}: expected 3 axes, got {[*codes.shape]}")
    if config.block_shape is not None:
        if slow := _slow_banks.fp8_blocks(codes.shape, config.block_shape, halves):
            raise ValueError(f"block_shape: expected one for tensor cores, but {name} has {slow}")
        return Quantized("fp8", codes, scales, "row_major", None, False, *config.block_shape)
    # vLLM's own methods pass a scale for each channel without setting per_out_ch_quant.
    per_channel = config.per_out_ch_quant or scales.numel() != len(codes)
    rows = codes.shape[1] if per_channel else 1
    if scales.numel() != len(codes) * rows:
        counts = rows if config.per_out_ch_quant else f"1 or {rows}"
        raise ValueError(f"{name}_scale: expected {counts} for each expert, got {[*scales.shape]}")
    block_rows = 1 if per_channel else _WHOLE
    scales = scales.reshape(len(codes), rows, 1)
    return Quantized("fp8", codes, scales, "row_major", None, False, block_rows, _WHOLE)


def _run_mxfp4_experts(
    x: Tensor,
    w1: Tensor,
    w1_scale: Tensor,
    w1_bias: Tensor | None,
    w2: Tensor,
    w2_scale: Tensor,
    w2_bias: Tensor | None,
    order: grouped.Order,
    alpha: float,
    limit: float | None,
    offset: float,
    weights: Tensor,
    ids: Tensor,
    expert_map: Tensor | None,
    all_experts: int,
    weigh_inputs: bool,
    out: Tensor,
) -> None:
    gate = moe.Gate(order, alpha, limit, offset)

    def pack() -> moe.Experts:
        banks = Quantized("mxfp4", w1, w1_scale), Quantized("mxfp4", w2, w2_scale)
        return moe.Experts(*banks, gate, w1_bias).pack()

    packed = _packed.once(pack, order, w1, w1_scale, w2, w2_scale, w1_bias)
    gate_up, down, (packed_order, *_), bias, *_ = packed
    experts = moe.Experts(
        gate_up, down, moe.Gate(packed_order, alpha, limit, offset), bias, w2_bias
    )
    moe.layer(
        x,
        experts,
        (weights, ids),
        expert_map=expert_map,
        all_experts=all_experts,
        weigh_inputs=weigh_inputs,
        out=out,
    )


_mxfp4_experts = _native.python_operator(
    "vllm_mxfp4_experts",
    {
        "x": "Tensor",
        "w1": "Tensor",
        "w1_scale": "Tensor",
        "w1_bias": "Tensor?",
        "w2": "Tensor",
        "w2_scale": "Tensor",
        "w2_bias": "Tensor?",
        "order": "str",
        "alpha": "float",
        "limit": "float?",
        "offset": "float",
        "weights": "Tensor",
        "ids": "Tensor",
        "expert_map": "Tensor?",
        "all_experts": "int",
        "weigh_inputs": "bool",
        "out": "Tensor(a!)",
    },
    _run_mxfp4_experts,
)
