"""The row-wise functions of `tilegym.ops`."""

import torch
from torch import Tensor

from dropforge import Activation, rowwise
from dropforge.compat._halves import halves
from dropforge.compat._options import pick, refuse

_GELUS: dict[str, Activation] = {"none": "gelu", "tanh": "gelu_tanh"}
_REDUCTIONS: dict[str, rowwise.Reduction] = {"mean": "mean", "sum": "sum"}


def relu(x: Tensor) -> Tensor:
    return rowwise.activate(x, activation="relu")


def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    return rowwise.activate(x, activation=pick("approximate", approximate, _GELUS))


def geglu(input: Tensor, dim: int = -1, approximate: str = "none") -> Tensor:
    """The first half times the GELU of the second: the opposite of `silu_and_mul`."""
    up, gate = halves(input, dim)
    return rowwise.activate(gate, up, activation=pick("approximate", approximate, _GELUS))


def silu_and_mul(input: Tensor, out: Tensor | None = None, **kwargs: object) -> Tensor:
    refuse(**dict.fromkeys(kwargs, True))
    return rowwise.activate(*halves(input), out=out)


def rms_norm(
    input: Tensor,
    normalized_shape: object,
    weight: Tensor,
    eps: float,
    bias: Tensor | None = None,
    mode: str | None = None,
    offset: float = 0.0,
) -> Tensor:
    """`normalized_shape` is unused, as upstream, and `mode` only chooses among its kernels."""
    return rowwise.rms_norm(input, weight, eps=eps, weight_offset=offset, shift=bias)


def fused_linear_cross_entropy(
    hidden_states: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    chunk_size: int = 4096,
    reduction: str = "mean",
) -> Tensor:
    """Returns a float32 loss, or with a bias one of the hidden states' dtype, as upstream does."""
    return rowwise.cross_entropy(
        rowwise.Projection(hidden_states.flatten(0, -2), weight, bias, chunk_size),
        target.flatten(),
        ignore_index=ignore_index,
        reduction=pick("reduction", reduction, _REDUCTIONS),
        loss=hidden_states.new_empty((), dtype=torch.float32 if bias is None else None),
    )
