"""The dense product and the gated MLP by PyTorch's own operators, plain or compiled."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import gelu, linear, relu, silu

from dropforge._solutions import rows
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
    x: Tensor, gate: Tensor, up: Tensor, down: Tensor, activation: int
) -> Call:
    return partial(_mlp, x, torch.cat([gate, up]), down, activation)


def compiled_mlp(x: Tensor, gate: Tensor, up: Tensor, down: Tensor, activation: int) -> Call:
    return rows.compiled(_mlp)(x, torch.cat([gate, up]), down, activation)


def _mlp(x: Tensor, gate_and_up: Tensor, down: Tensor, activation: int) -> Tensor:
    gate, up = linear(x, gate_and_up).chunk(2, -1)
    return linear(_ACTIVATIONS[activation](gate) * up, down)
