"""The row-wise operators in plain PyTorch, run as they are or through torch.compile."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def eager(function: Callable[..., Any]) -> Callable[..., Callable[[], Any]]:
    return lambda *inputs: partial(function, *inputs)


def compiled(function: Callable[..., Any]) -> Callable[..., Callable[[], Any]]:
    """For each shape anew, which is when the compiler does best."""
    torch._dynamo.config.recompile_limit = 256
    return eager(torch.compile(function, fullgraph=True, dynamic=False))


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return functional.silu(gate) * up


def silu_and_mul(x: Tensor) -> Tensor:
    return swiglu(*x.chunk(2, -1))


def rms_norm(x: Tensor, weight: Tensor | None, eps: float, weight_offset: float) -> Tensor:
    if weight is not None and weight_offset:
        weight = weight + weight_offset
    return functional.rms_norm(x, x.shape[-1:], weight, eps)


def fused_add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, weight_offset: float
) -> tuple[Tensor, Tensor]:
    total = x + residual
    return rms_norm(total, weight, eps, weight_offset), total


def modulated_rms_norm(
    x: Tensor,
    weight: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    eps: float,
    weight_offset: float,
) -> Tensor:
    groups = rms_norm(x, weight, eps, weight_offset).view(len(scale), -1, x.shape[1])
    return torch.addcmul(shift[:, None], groups, 1 + scale[:, None]).flatten(0, 1)


def cross_entropy(
    logits: Tensor, labels: Tensor, smoothing: float, z_scale: float, softcap: float
) -> Tensor:
    losses = _losses(logits, labels, smoothing, z_scale, softcap)
    return losses.sum(0, keepdim=True) / (labels != -1).sum()


def linear_cross_entropy(
    hidden: Tensor, weight: Tensor, labels: Tensor, smoothing: float, z_scale: float, softcap: float
) -> Tensor:
    return _losses(functional.linear(hidden, weight), labels, smoothing, z_scale, softcap)


def _losses(
    logits: Tensor, labels: Tensor, smoothing: float, z_scale: float, softcap: float
) -> Tensor:
    z = softcap * (logits.float() / softcap).tanh() if softcap else logits.float()
    losses = functional.cross_entropy(
        z, labels, ignore_index=-1, reduction="none", label_smoothing=smoothing
    )
    return losses + z_scale * z.logsumexp(-1).square() * (labels != -1) if z_scale else losses
