"""Activations, RMSNorm and cross entropy along the last axis, on the CPU and CUDA.

Tensors may be float32, bfloat16 or float16, with any strides and alignment, and the arithmetic is
in float32. An output may be one of the inputs, but must not overlap one in any other way.
"""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from dropforge import Activation, _errors, _native, _rowwise_ops

__all__ = ["Projection", "Reduction", "activate", "cross_entropy", "rms_norm"]

Reduction = Literal["none", "sum", "mean"]


class Projection(NamedTuple):
    """The logits `hidden @ weight.T + bias`, of which only `chunk_rows` rows exist at a time."""

    hidden: Tensor  # [T, H]
    weight: Tensor  # [V, H]
    bias: Tensor | None = None
    chunk_rows: int = 1024


def activate(
    x: Tensor,
    up: Tensor | None = None,
    *,
    activation: Activation = "silu",
    x_scale: float = 1.0,
    out_scale: float = 1.0,
    limit: float | None = None,
    up_offset: float = 0.0,
    out: Tensor | None = None,
) -> Tensor:
    """Returns out_scale * f(x_scale * min(x, limit)) * (clamp(up, -limit, limit) + up_offset).

    SwiGLU on a fused projection is `activate(*y.chunk(2, -1))`.

    Args:
        up, out: With x's shape and dtype. Without `up` the last factor is 1.
    """
    try:
        if out is None:
            out = torch.empty_like(x, memory_format=torch.contiguous_format)
        _rowwise_ops.activate[_native.route(out)](
            x, up, out, activation, x_scale, out_scale, limit, up_offset
        )
    except Exception:
        _errors.blame(activate)
        raise
    return out


def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    residual: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    round_sum: bool = False,
    round_normalized: bool = False,
    out: Tensor | None = None,
    sum_out: Tensor | None = None,
) -> Tensor:
    """Returns n * (weight_offset + weight) * (1 + scale) + shift, less whatever is absent.

    Here s = x + residual, and n = s / sqrt(mean(s ** 2) + eps).

    Args:
        weight: [H].
        residual, out: With x's shape and dtype.
        scale, shift: [..., H], of S rows that divide x's R. Row i of x takes row i // (R // S).
        round_sum: Rounds s to x's dtype, as a separate addition would.
        round_normalized: Rounds n to x's dtype, as Llama does.
        sum_out: An output for s, which needs a residual and may be it.
    """
    try:
        if out is None:
            out = torch.empty_like(x, memory_format=torch.contiguous_format)
        _rowwise_ops.rms_norm[_native.route(out)](
            x,
            out,
            residual,
            sum_out,
            weight,
            scale,
            shift,
            eps,
            weight_offset,
            round_sum,
            round_normalized,
        )
    except Exception:
        _errors.blame(rms_norm)
        raise
    return out


def cross_entropy(
    logits: Tensor | Projection,
    labels: Tensor,
    *,
    class_weights: Tensor | None = None,
    reduction: Reduction = "mean",
    ignore_index: int = -100,
    smoothing: float = 0.0,
    z_scale: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float = 0.0,
    loss: Tensor | None = None,
    z_loss: Tensor | None = None,
    accuracy: Tensor | None = None,
    predictions: Tensor | None = None,
) -> Tensor:
    """Returns the loss, in float32 unless `loss` is given. Nothing is counted on the host.

    Args:
        logits: [..., V]. They are only read.
        labels: int32 or int64, with the logits' axes but the last. A row whose label is
            `ignore_index` has the loss 0, and one whose label is out of range NaN.
        class_weights: [V].
        reduction: A mean over no rows is 0.
        z_scale: Adds this times the square of a row's log-sum-exp.
        logit_scale, softcap: A logit x becomes logit_scale * x, and then, if the cap is positive,
            softcap * tanh(x / softcap).
        loss, z_loss, accuracy: Outputs with no axes, or the labels' under the reduction "none".
            A reduced accuracy is the share of the rows whose prediction is their label.
        predictions: An int64 output with the labels' axes, which is -1 where a row is not read.
    """
    try:
        source = logits if isinstance(logits, Projection) else (logits, None, None, None)
        if loss is None:
            loss = source[0].new_empty(
                labels.shape if reduction == "none" else (), dtype=torch.float32
            )
        _rowwise_ops.cross_entropy[_native.route(loss)](
            *source,
            labels,
            loss,
            z_loss,
            accuracy,
            predictions,
            class_weights,
            reduction,
            ignore_index,
            smoothing,
            z_scale,
            logit_scale,
            softcap,
        )
    except Exception:
        _errors.blame(cross_entropy)
        raise
    return loss
