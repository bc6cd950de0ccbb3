"""The Gated DeltaNet layers of transformers' Qwen3-Next and Qwen3.5 on the fused layer."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from dropforge import gdn
from dropforge.engines._transformers_modules import (
    NEEDS_GRADIENTS,
    QWENS,
    bare_weights,
    class_name,
    is_intercepted,
    joined,
    needs_gradients,
    product,
    unsupported_tensor,
)

_LAYERS = {f"{family}GatedDeltaNet" for family in QWENS}


def is_layer(module: nn.Module) -> bool:
    return class_name(module) in _LAYERS


def projections(layer: Any) -> tuple[Any, ...]:
    """Those of its input."""
    if "in_proj_qkv" in layer._modules:
        return layer.in_proj_qkv, layer.in_proj_z, layer.in_proj_b, layer.in_proj_a
    return layer.in_proj_qkvz, layer.in_proj_ba


def unsupported(layer: Any) -> str | None:
    if class_name(layer.norm) != class_name(layer).replace("GatedDeltaNet", "RMSNormGated"):
        return f"its gated norm is a {type(layer.norm).__name__}"
    if type(layer.conv1d) is not nn.Conv1d:
        return f"its convolution is a {class_name(layer.conv1d)}"
    for activation in (layer.activation, layer.norm.activation):
        if activation not in ("silu", "swish"):
            return f"its activation is {activation}, not SiLU"
    if not 2 <= layer.conv_kernel_size <= 8:
        return f"its convolution's width is {layer.conv_kernel_size}, not 2 to 8"
    if (size := max(layer.head_k_dim, layer.head_v_dim)) > 256:
        return f"its head size is {size}, above 256"
    for weight in (layer.conv1d.weight, layer.norm.weight, layer.A_log, layer.dt_bias):
        if type(weight) not in (nn.Parameter, Tensor):
            return f"a weight is a {type(weight).__name__}"
        if reason := unsupported_tensor(weight):
            return reason
    return None


def unsupported_call(layer: Any, x: Tensor, entry: object, kwargs: dict[str, Any]) -> str | None:
    if needs_gradients(layer, x):
        return NEEDS_GRADIENTS
    if is_intercepted(layer.norm):
        return "its gated norm has a hook or a wrapper, which the fused layer would skip"
    if type(layer.conv1d) is not nn.Conv1d:
        return f"its convolution is a {class_name(layer.conv1d)}"
    if entry is not None and type(entry).__name__ != "LinearAttentionLayer":
        return f"its cache holds a {type(entry).__name__}"
    if kwargs.get("cu_seq_lens_q") is None:
        if kwargs.get("seq_idx") is not None:
            return "it has seq_idx without cu_seq_lens_q"
    elif len(x) != 1 or getattr(entry, "record_past", False):
        return "it has cu_seq_lens_q with several rows, or with a cache that records its past"
    return unsupported_tensor(x)


def forward(
    layer: Any,
    hidden_states: Tensor,
    entry: Any,
    attention_mask: Tensor | None,
    offsets: Tensor | None,
) -> Any:
    """`entry` is the layer's part of the cache."""
    if attention_mask is not None:
        hidden_states = (hidden_states * attention_mask[:, :, None]).to(hidden_states.dtype)
    inputs = projections(layer)
    weights = bare_weights(hidden_states, *inputs, layer.out_proj)
    whole = joined(weights[:-1]) if weights else None
    if whole is None:
        parts = [projection(hidden_states) for projection in inputs]
    else:
        rows = product(hidden_states.flatten(0, 1), whole).view(
            *hidden_states.shape[:2], len(whole)
        )
        parts = [*rows.split_with_sizes([each.out_features for each in inputs], -1)]
    qkv, z, b, a = _sort(layer, parts)
    count = len(qkv) if offsets is None else len(offsets) - 1
    width, heads = layer.conv_kernel_size, layer.num_v_heads
    state_shape = (count, heads, layer.head_k_dim, layer.head_v_dim)
    recording = entry is not None and entry.record_past
    checkpoints = None
    if recording:
        history, states, checkpoints = _recorded_pools(entry, qkv, width, state_shape)
        state = states[-1]
    elif entry is not None:
        history, state = _cached_pools(entry, qkv, width, state_shape)
    else:
        history = qkv.new_zeros((count, qkv.shape[-1], width - 1))
        state = qkv.new_zeros(state_shape, dtype=torch.float32)

    conv, norm = layer.conv1d, layer.norm
    out = gdn.layer(
        qkv,
        gdn.Conv(conv.weight.squeeze(1), history, conv.bias),
        gdn.Norm(z, norm.weight, norm.variance_epsilon),
        state=state.mT,
        g=a,
        beta=b,
        a_log=layer.A_log,
        dt_bias=layer.dt_bias,
        offsets=offsets,
        decay_form="raw",
        beta_form="sigmoid",
        l2_norm=True,
        checkpoints=checkpoints,
    )
    if recording:
        entry.update_recurrent_state(state if checkpoints is None else list(states))
    if weights is None or whole is None:
        return layer.out_proj(out.flatten(2))
    return product(out.view(-1, layer.value_dim), weights[-1]).view(hidden_states.shape)


def _sort(layer: Any, parts: list[Tensor]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns qkv, z, b and a."""
    if len(parts) == 4:
        qkv, z, b, a = parts
        return qkv, z.view(*a.shape, layer.head_v_dim), b, a
    # Qwen3-Next interleaves them by key head.
    *rows, z, b, a = layer.fix_query_key_value_ordering(*parts)
    return torch.cat([row.flatten(2) for row in rows], dim=-1), z, b, a


def _cached_pools(
    entry: Any, qkv: Tensor, width: int, state_shape: tuple[int, ...]
) -> tuple[Tensor, Tensor]:
    """The cache's own history and state, to update in place. A new or reset cache holds zeros."""
    if not entry.is_conv_states_initialized[0]:
        inputs = qkv.new_empty((state_shape[0], qkv.shape[-1], width))
        entry.lazy_initialization(inputs, qkv.new_empty(state_shape, dtype=torch.float32))
    entry.has_previous_state[0] = True
    if hasattr(entry, "cumulative_length_linear"):  # since 5.25
        entry.cumulative_length_linear.add_(qkv.shape[1])
    # It keeps one more input than any convolution reads.
    return entry.conv_states[0][..., 1 - width :], entry.recurrent_states[0]


def _recorded_pools(
    entry: Any, qkv: Tensor, width: int, state_shape: tuple[int, ...]
) -> tuple[Tensor, Tensor, gdn.Checkpoints | None]:
    """For a cache that may be cropped: it keeps every input, and the last few tokens' states.

    Returns a copy of its history, and a stack for those states that ends in a copy of its own.
    """
    batch, length, _ = qkv.shape
    earlier = min(getattr(entry, "recurrent_states_to_keep", 0), length - 1)
    states = qkv.new_empty((earlier + 1, *state_shape), dtype=torch.float32)
    states[-1] = entry.recurrent_states[0] if entry.has_previous_state[0] else 0
    past = entry.update_conv_state(qkv.mT, conv_kernel_size=width)[..., :-length][..., 1 - width :]
    history = pad(past, (width - 1 - past.shape[-1], 0))
    if not earlier:
        return history, states, None
    positions = torch.arange(length - earlier, length, device=qkv.device).repeat(batch, 1)
    slots = torch.arange(earlier * batch, device=qkv.device).view(earlier, batch).T
    return history, states, gdn.Checkpoints(positions, slots, states[:-1].flatten(0, 1).mT)
