"""The dense product and the gated MLP by PyTorch's own operators."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import gelu, relu, silu

from dropforge._worker.errors import skip_unless

Call = Callable[[], object]

_ACTIVATIONS: list[Callable[[Tensor], Tensor]] = [
    silu,
    relu,
    gelu,
    partial(gelu, approximate="tanh"),
]


def gemm_alpha_beta(
    a: Tensor, b: Tensor, c: Tensor, alpha: float, beta: float, num_sms: int, out: Tensor
) -> Call:
    skip_unless(num_sms == 0, "it has no cap on SMs")
    return partial(out.addmm_, a, b.T, beta=beta, alpha=alpha)  # `out` is c.


def linear_gluact_linear(
    x: Tensor, gate: Tensor, up: Tensor, down: Tensor, activation: int, out: Tensor
) -> Call:
    both = torch.cat([gate, up]).T

    def call() -> None:
        left, right = (x @ both).chunk(2, -1)
        torch.matmul(_ACTIVATIONS[activation](left) * right, down.T, out=out)

    return call
