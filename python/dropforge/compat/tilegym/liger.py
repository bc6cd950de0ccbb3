"""The forward passes of `tilegym.suites.liger`.

`in_place` concerns gradients, and `row_mode` and `accum_dtype` tune, so they change nothing. The
casting mode "none" keeps its statistics in float32, as "gemma" does.
"""

# ruff: noqa: N803

import torch
from torch import Tensor

from dropforge import rowwise
from dropforge.compat._options import pick, refuse

__all__ = [
    "cross_entropy",
    "fused_add_rms_norm",
    "fused_linear_cross_entropy",
    "geglu",
    "modulated_rms_norm",
    "relu_squared",
    "rms_norm",
    "swiglu",
]

# The loss; or with any `return_` flag, it and the z-loss, the accuracy and the predictions.
Losses = Tensor | tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]

# A casting mode has a name and a number.
_ROUNDS_NORMALIZED = {"llama": True, "gemma": False, "none": False, 0: True, 1: False, -1: False}


def swiglu(
    a: Tensor, b: Tensor, gate_multiplier: float = 1.0, down_multiplier: float = 1.0
) -> Tensor:
    return rowwise.activate(a, b, x_scale=gate_multiplier, out_scale=down_multiplier)


def geglu(a: Tensor, b: Tensor) -> Tensor:
    return rowwise.activate(a, b, activation="gelu_tanh")


def relu_squared(input: Tensor) -> Tensor:
    return rowwise.activate(input, activation="relu_squared")


def rms_norm(
    X: Tensor,
    W: Tensor | None,
    eps: float,
    offset: float = 0.0,
    casting_mode: str | int = "llama",
    in_place: bool = True,
    row_mode: bool | None = None,
) -> Tensor:
    rounds = pick("casting_mode", casting_mode, _ROUNDS_NORMALIZED)
    return rowwise.rms_norm(X, W, eps=eps, weight_offset=offset, round_normalized=rounds)


def fused_add_rms_norm(
    X: Tensor,
    R: Tensor,
    W: Tensor,
    eps: float = 1e-6,
    offset: float = 0.0,
    casting_mode: str | int = "llama",
) -> tuple[Tensor, Tensor]:
    """Returns the norm of the rounded sum, and that sum."""
    total = torch.empty_like(X, memory_format=torch.contiguous_format)
    out = rowwise.rms_norm(
        X,
        W,
        eps=eps,
        weight_offset=offset,
        residual=R,
        round_sum=True,
        round_normalized=pick("casting_mode", casting_mode, _ROUNDS_NORMALIZED),
        sum_out=total,
    )
    return out, total


def modulated_rms_norm(
    X: Tensor,
    W: Tensor | None,
    scale: Tensor,
    shift: Tensor | None = None,
    eps: float = 1e-6,
    offset: float = 0.0,
    casting_mode: str | int = "llama",
    in_place: bool = True,
) -> Tensor:
    return rowwise.rms_norm(
        X,
        W,
        eps=eps,
        weight_offset=offset,
        scale=scale,
        shift=shift,
        round_normalized=pick("casting_mode", casting_mode, _ROUNDS_NORMALIZED),
    )


def cross_entropy(
    input: Tensor,
    target: Tensor,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: rowwise.Reduction = "mean",
    weight: Tensor | None = None,
    lse_square_scale: float = 0.0,
    softcap: float | None = None,
    return_z_loss: bool = False,
    return_token_accuracy: bool = False,
    return_predicted_tokens: bool = False,
) -> Losses:
    """The losses have the logits' dtype. A label out of range gives NaN, where upstream raises."""
    return _losses(
        input,
        target,
        weight,
        ignore_index,
        lse_square_scale,
        label_smoothing,
        reduction,
        softcap,
        (return_z_loss, return_token_accuracy, return_predicted_tokens),
    )


def fused_linear_cross_entropy(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    ce_weight: Tensor | None = None,
    ignore_index: int = -100,
    lse_square_scale: float = 0.0,
    label_smoothing: float = 0.0,
    reduction: rowwise.Reduction = "mean",
    softcap: float | None = None,
    return_z_loss: bool = False,
    accum_dtype: torch.dtype | None = None,
    use_token_scaling: bool = False,
    return_token_accuracy: bool = False,
    return_predicted_tokens: bool = False,
) -> Losses:
    """The loss is float32, and the z-loss has the input's dtype."""
    refuse(use_token_scaling=use_token_scaling)
    return _losses(
        rowwise.Projection(input, weight, bias),
        target,
        ce_weight,
        ignore_index,
        lse_square_scale,
        label_smoothing,
        reduction,
        softcap,
        (return_z_loss, return_token_accuracy, return_predicted_tokens),
    )


def _losses(
    logits: Tensor | rowwise.Projection,
    target: Tensor,
    class_weights: Tensor | None,
    ignore_index: int,
    z_scale: float,
    smoothing: float,
    reduction: rowwise.Reduction,
    softcap: float | None,
    wanted: tuple[bool, bool, bool],
) -> Losses:
    dtype = (logits.hidden if isinstance(logits, rowwise.Projection) else logits).dtype
    shape = target.shape if reduction == "none" else ()
    z_loss = target.new_empty(shape, dtype=dtype) if wanted[0] else None
    accuracy = target.new_empty(shape, dtype=torch.float32) if wanted[1] else None
    predictions = target.new_empty(target.shape, dtype=torch.int64) if wanted[2] else None
    loss = rowwise.cross_entropy(
        logits,
        target,
        class_weights=class_weights,
        reduction=reduction,
        ignore_index=ignore_index,
        smoothing=smoothing,
        z_scale=z_scale,
        softcap=softcap or 0.0,
        loss=None if isinstance(logits, rowwise.Projection) else logits.new_empty(shape),
        z_loss=z_loss,
        accuracy=accuracy,
        predictions=predictions,
    )
    return (loss, z_loss, accuracy, predictions) if any(wanted) else loss
