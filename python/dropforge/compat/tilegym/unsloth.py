"""The row-wise forward passes of `tilegym.suites.unsloth`."""

# ruff: noqa: N803

from torch import Tensor

from dropforge import rowwise

__all__ = [
    "cross_entropy_loss",
    "geglu_approx_forward",
    "geglu_exact_forward",
    "rms_layernorm",
    "swiglu_fg",
]


def swiglu_fg(e: Tensor, g: Tensor) -> Tensor:
    return rowwise.activate(e, g)


def geglu_exact_forward(gate: Tensor, up: Tensor) -> Tensor:
    return rowwise.activate(gate, up, activation="gelu")


def geglu_approx_forward(gate: Tensor, up: Tensor) -> Tensor:
    return rowwise.activate(gate, up, activation="gelu_tanh")


def rms_layernorm(X: Tensor, W: Tensor, eps: float = 1e-6, gemma: bool = False) -> Tensor:
    rounds = not gemma and W.dtype == X.dtype  # It rounds to the weight's dtype.
    return rowwise.rms_norm(X, W, eps=eps, weight_offset=float(gemma), round_normalized=rounds)


def cross_entropy_loss(
    logits: Tensor,
    labels: Tensor,
    logit_softcapping: float = 0,
    logit_scaling: float = 0,
    n_items: int | Tensor | None = None,
) -> Tensor:
    """0 turns an option off, and `n_items` replaces the mean's divisor."""
    loss = rowwise.cross_entropy(
        logits,
        labels,
        reduction="mean" if n_items is None else "sum",
        logit_scale=logit_scaling or 1.0,
        softcap=logit_softcapping,
    )
    return loss if n_items is None else loss / n_items
