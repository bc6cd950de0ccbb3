"""The RMSNorms and dense MLPs of transformers' gpt-oss, Qwen3-Next and Qwen3.5."""

from typing import Any

import torch
from torch import Tensor, nn

from dropforge import dense, rowwise
from dropforge.engines._transformers_experts import class_name, has_hooks

_MODELS = "transformers.models."
_QWENS = (
    _MODELS + "qwen3_5.modeling_qwen3_5.Qwen3_5",
    _MODELS + "qwen3_5_moe.modeling_qwen3_5_moe.Qwen3_5Moe",
    _MODELS + "qwen3_next.modeling_qwen3_next.Qwen3Next",
)
_MLPS = {f"{family}MLP" for family in _QWENS}
# Each norm's name for its epsilon, and what it adds to its weight.
_NORMS = {f"{family}RMSNorm": ("eps", 1.0) for family in _QWENS} | {
    _MODELS + "gpt_oss.modeling_gpt_oss.GptOssRMSNorm": ("variance_epsilon", 0.0)
}
_ACTIVATIONS: dict[str, rowwise.Activation] = {
    "torch.nn.modules.activation.SiLU": "silu",
    "torch.nn.modules.activation.ReLU": "relu",
    "transformers.activations.SiLUActivation": "silu",
    "transformers.activations.ReLUSquaredActivation": "relu_squared",
    "transformers.activations.GELUActivation": "gelu",
    "transformers.activations.GELUTanh": "gelu_tanh",
    "transformers.activations.NewGELUActivation": "gelu_tanh",
}
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def is_norm(module: nn.Module) -> bool:
    return class_name(module) in _NORMS


def is_mlp(module: nn.Module) -> bool:
    return class_name(module) in _MLPS


def unsupported_call(module: Any, x: Tensor) -> str | None:
    if torch.is_grad_enabled() and any(y.requires_grad for y in (x, *module.parameters())):
        return "it needs gradients; for inference, use torch.no_grad()"
    if x.dtype not in _DTYPES or not (x.is_cuda or x.is_cpu):
        return f"it is in {x.dtype} on the {x.device.type} device"
    if is_norm(module):
        return (
            None if _is_plain(module.weight) else "its norm's weight is no plain tensor of floats"
        )
    if class_name(module.act_fn) not in _ACTIVATIONS:
        return f"its MLP's activation is a {type(module.act_fn).__name__}"
    return "its MLP's activation has a hook" if has_hooks(module.act_fn) else None


def forward(module: Any, x: Tensor) -> Tensor:
    if not is_norm(module):
        return _mlp(module, x)
    eps, offset = _NORMS[class_name(module)]
    return rowwise.rms_norm(x, module.weight, eps=getattr(module, eps), weight_offset=offset)


def _mlp(mlp: Any, x: Tensor) -> Tensor:
    activation = _ACTIVATIONS[class_name(mlp.act_fn)]
    gate, up, down = projections = mlp.gate_proj, mlp.up_proj, mlp.down_proj
    if torch.is_autocast_enabled(x.device.type) or not all(_is_bare(p, x) for p in projections):
        # Adapters, quantised weights and hooks keep their own products.
        result: Tensor = down(rowwise.activate(gate(x), up(x), activation=activation))
        return result
    rows = x.reshape(-1, x.shape[-1])
    out = dense.mlp(rows, gate.weight, up.weight, down.weight, activation=activation)
    return out.view(*x.shape[:-1], down.out_features)


def _is_plain(weight: Tensor) -> bool:
    return type(weight) in (nn.Parameter, Tensor) and weight.dtype in _DTYPES


def _is_bare(projection: Any, x: Tensor) -> bool:
    """Whether calling it would only multiply by its weight. accelerate replaces `forward`."""
    return (
        type(projection) is nn.Linear
        and projection.bias is None
        and _is_plain(projection.weight)
        and projection.weight.dtype == x.dtype
        and not (has_hooks(projection) or hasattr(projection, "_hf_hook"))
    )
