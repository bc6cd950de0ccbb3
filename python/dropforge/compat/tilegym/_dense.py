"""TileGym's dense products and gated MLP. Arguments that only tune its kernels are ignored."""

from collections.abc import Mapping

import torch
from torch import Tensor

from dropforge import Activation, dense
from dropforge.compat._options import pick, refuse

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "relu": "relu",
    "gelu": "gelu",
    "gelu-tanh": "gelu_tanh",
}


def linear_gluact_linear(
    input: Tensor,
    weight_act: Tensor,
    weight_noact: Tensor,
    weight2: Tensor,
    act_type: str = "silu",
    kernel_configs: Mapping[str, object] | None = None,
) -> Tensor:
    """Returns (act(input @ weight_act.T) * (input @ weight_noact.T)) @ weight2.T.

    Args:
        input: [..., K].
        act_type: "gelu" is the erf form, as in TileGym's reference, and "gelu-tanh" the other.
    """
    activation = pick("act_type", act_type, _ACTIVATIONS)
    rows = input.unsqueeze(0).flatten(0, -2)
    out = dense.mlp(rows, weight_act, weight_noact, weight2, activation=activation)
    return out.view(*input.shape[:-1], out.shape[1])


def gemm_alpha_beta(
    a: Tensor,
    b: Tensor,
    c: Tensor,
    trans_a: bool = False,
    trans_b: bool = True,
    alpha: float = 1.0,
    beta: float = 0.0,
    num_sms: int | None = None,
) -> Tensor:
    """Overwrites c with alpha * op(a) @ op(b) + beta * c, and returns it.

    With beta = 0, c is never read. `num_sms=None` allows every SM.
    """
    if num_sms is not None and num_sms < 1:
        raise ValueError(f"num_sms: expected at least 1, or None, got {num_sms}")
    a, b = _operands(a, b, trans_a, trans_b)
    return dense.multiply(a, b, alpha=alpha, beta=beta, out=c, max_sms=num_sms or 0)


def matmul(
    a: Tensor,
    b: Tensor,
    trans_a: bool | None = None,
    trans_b: bool | None = None,
    static_persistent: bool | None = True,
    use_tma: bool | None = True,
    *,
    kernel_configs: Mapping[str, object] | None = None,
    **options: object,
) -> Tensor:
    """Returns op(a) @ op(b) in a's dtype, so that cannot be FP8. None does not transpose."""
    refuse(**dict.fromkeys(options, True))
    if a.dtype == torch.float8_e4m3fn:
        raise ValueError("a: Dropforge has no FP8 results; gemm_alpha_beta takes FP8 operands")
    return dense.multiply(*_operands(a, b, bool(trans_a), bool(trans_b)))


def _operands(a: Tensor, b: Tensor, trans_a: bool, trans_b: bool) -> tuple[Tensor, Tensor]:
    """As views of [M, K] and [N, K]."""
    return a.transpose(0, -1) if trans_a else a, b if trans_b else b.transpose(0, -1)
