"""FlashInfer's activations and norms. `enable_pdl` and `backend` only tune, and are ignored."""

from torch import Tensor

from dropforge import rowwise
from dropforge.compat._halves import halves


def silu_and_mul(
    input: Tensor, out: Tensor | None = None, enable_pdl: bool | None = None
) -> Tensor:
    return rowwise.activate(*halves(input), out=out)


def gelu_and_mul(
    input: Tensor, out: Tensor | None = None, enable_pdl: bool | None = None
) -> Tensor:
    return rowwise.activate(*halves(input), activation="gelu", out=out)


def gelu_tanh_and_mul(
    input: Tensor, out: Tensor | None = None, enable_pdl: bool | None = None
) -> Tensor:
    return rowwise.activate(*halves(input), activation="gelu_tanh", out=out)


def rmsnorm(
    input: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    out: Tensor | None = None,
    enable_pdl: bool | None = None,
    *,
    backend: str = "auto",
) -> Tensor:
    return rowwise.rms_norm(input, weight, eps=eps, out=out)


def gemma_rmsnorm(
    input: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    out: Tensor | None = None,
    enable_pdl: bool | None = None,
) -> Tensor:
    return rowwise.rms_norm(input, weight, eps=eps, weight_offset=1.0, out=out)


def fused_add_rmsnorm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    enable_pdl: bool | None = None,
) -> None:
    """Overwrites `residual` with the sum, and `input` with the norm of the unrounded sum."""
    rowwise.rms_norm(input, weight, eps=eps, residual=residual, out=input, sum_out=residual)


def gemma_fused_add_rmsnorm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    enable_pdl: bool | None = None,
) -> None:
    rowwise.rms_norm(
        input, weight, eps=eps, weight_offset=1.0, residual=residual, out=input, sum_out=residual
    )
