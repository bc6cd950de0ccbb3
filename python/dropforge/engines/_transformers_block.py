"""The RMSNorms, dense MLPs and decoder layers of transformers' gpt-oss, Qwen3-Next and Qwen3.5."""

from typing import Any

import torch
from torch import Tensor, nn

from dropforge import Activation, dense, rowwise
from dropforge.engines._transformers_modules import (
    GPT_OSS,
    NEEDS_GRADIENTS,
    QWENS,
    bare_weights,
    class_name,
    has_hooks,
    is_intercepted,
    is_plain,
    needs_gradients,
    product,
    unsupported_tensor,
)

_DECODERS = {f"{family}DecoderLayer" for family in QWENS}
_MLPS = {f"{family}MLP" for family in QWENS}
# Each norm's name for its epsilon, and what it adds to its weight.
_NORMS = {f"{family}RMSNorm": ("eps", 1.0) for family in QWENS} | {
    f"{GPT_OSS}RMSNorm": ("variance_epsilon", 0.0)
}
_ACTIVATIONS: dict[str, Activation] = {
    "torch.nn.modules.activation.SiLU": "silu",
    "torch.nn.modules.activation.ReLU": "relu",
    "transformers.activations.SiLUActivation": "silu",
    "transformers.activations.ReLUSquaredActivation": "relu_squared",
    "transformers.activations.GELUActivation": "gelu",
    "transformers.activations.GELUTanh": "gelu_tanh",
    "transformers.activations.NewGELUActivation": "gelu_tanh",
}


def is_norm(module: nn.Module) -> bool:
    return class_name(module) in _NORMS


def is_mlp(module: nn.Module) -> bool:
    return class_name(module) in _MLPS


def is_decoder(module: nn.Module) -> bool:
    return class_name(module) in _DECODERS


def unsupported_call(module: Any, x: Tensor) -> str | None:
    if needs_gradients(module, x):
        return NEEDS_GRADIENTS
    if reason := unsupported_tensor(x):
        return reason
    if is_norm(module):
        return None if is_plain(module.weight) else "its norm's weight is no plain tensor of floats"
    if class_name(module.act_fn) not in _ACTIVATIONS:
        return f"its MLP's activation is a {type(module.act_fn).__name__}"
    return "its MLP's activation has a hook" if is_intercepted(module.act_fn) else None


def is_bare_norm(module: Any) -> bool:
    """Whether `normalise` may stand in for calling it."""
    return is_norm(module) and is_plain(module.weight) and not is_intercepted(module)


def normalise(norm: Any, x: Tensor, **options: Any) -> Tensor:
    eps, offset = _NORMS[class_name(norm)]
    return rowwise.rms_norm(x, norm.weight, eps=getattr(norm, eps), weight_offset=offset, **options)


def feed_forward(mlp: Any, x: Tensor, onto: Tensor | None = None) -> Tensor:
    """The MLP's result, or the contiguous `onto` with that added in place."""
    activation = _ACTIVATIONS[class_name(mlp.act_fn)]
    gate, up, down = projections = mlp.gate_proj, mlp.up_proj, mlp.down_proj
    weights = bare_weights(x, *projections)
    if weights is None:  # Adapters, quantised weights and hooks keep their own products.
        out: Tensor = down(rowwise.activate(gate(x), up(x), activation=activation))
        return out if onto is None else onto.add_(out)
    rows = x.reshape(-1, x.shape[-1])
    between = dense.multiply(rows, weights[1], gate=weights[0], activation=activation)
    out = product(between, weights[2], None if onto is None else onto.view(rows.shape))
    return out.view(*x.shape[:-1], down.out_features)


def can_fuse_sums(decoder: Any, x: Tensor) -> bool:
    """A compiler finds these fusions itself, and a hook may expect transformers' own arguments."""
    return not (
        torch.compiler.is_compiling()
        or torch.is_autocast_enabled(x.device.type)
        or torch.is_grad_enabled()
        or unsupported_tensor(x)
        or any(map(has_hooks, decoder._modules.values()))
    ) and is_bare_norm(decoder.post_attention_layernorm)


def mix_tokens(
    decoder: Any, x: Tensor, rotation: Any, mask: Any, positions: Any, cache: Any, kwargs: Any
) -> tuple[Tensor, Tensor]:
    """A decoder layer up to its MLP. Returns that one's input, and the new residual stream."""
    normed = decoder.input_layernorm(x)
    if "linear_attn" in decoder._modules:
        mixed = decoder.linear_attn(normed, cache, mask, **kwargs)
    else:
        mixed, _ = decoder.self_attn(
            normed, rotation, mask, cache, position_ids=positions, **kwargs
        )
    stream = torch.empty_like(x, memory_format=torch.contiguous_format)
    norm = decoder.post_attention_layernorm
    return normalise(norm, mixed, residual=x, sum_out=stream, round_sum=True), stream
