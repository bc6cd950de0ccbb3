"""Matrix products with weights that have no scales, and the gated MLP.

Tensors may have any strides and alignment, so a transpose is a view. On Hopper, an operand whose
contiguous axis is not aligned to 16 bytes is copied on each call. Sums are kept in fp32. The
functions run on the tensors' device and PyTorch's current stream, and record no gradients. A wrong
argument raises ValueError before anything is written.
"""

import torch
from torch import Tensor

from dropforge import Activation, Backend, _dense_ops, _errors, _native
from dropforge._operands import leader

__all__ = ["mlp", "multiply"]


def multiply(
    a: Tensor,
    b: Tensor,
    *,
    bias: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    gate: Tensor | None = None,
    activation: Activation = "silu",
    out: Tensor | None = None,
    dtype: torch.dtype | None = None,
    max_sms: int = 0,
    backend: Backend = "auto",
) -> Tensor:
    """Computes alpha * a @ b.T + bias + beta * out, and returns `out`.

    Args:
        a, b: [M, K] and [N, K], both bfloat16, float16, float8_e4m3fn or float32.
        bias: [N], of any floating dtype.
        beta: With 0, `out` is never read.
        gate: As `b`. The result is then activation(alpha * a @ gate.T) * (alpha * a @ b.T), with
            both products and the activation rounded to its dtype. It takes no bias and no beta.
        activation: Of the gate alone. Without one, any but the default is refused.
        out: [M, N], of any floating dtype. It must not overlap an input.
        dtype: Of a new `out`. By default that of `a`, or bfloat16 for FP8.
        max_sms: The most SMs that the call may occupy, or 0 for all. No bit depends on it.
        backend: "general" keeps to the GPU kernel that needs nothing of Hopper.
    """
    try:
        if gate is None and activation != "silu":
            raise ValueError(
                f"dense.multiply: gate: expected a tensor for {activation!r}, got None"
            )
        if out is None:
            if beta != 0:
                raise ValueError(
                    f"dense.multiply: out: expected a tensor, as beta is {beta}, got None"
                )
            rows = leader("dense.multiply", "a", a, 2).shape[0]
            columns = leader("dense.multiply", "b", b, 2).shape[0]
            own = torch.bfloat16 if a.dtype == torch.float8_e4m3fn else a.dtype
            out = a.new_empty(rows, columns, dtype=dtype or own)
        _dense_ops.multiply[_native.route(out)](
            a, b, out, bias, alpha, beta, gate, activation, max_sms, backend
        )
    except Exception:
        _errors.blame(multiply)
        raise
    return out


def mlp(
    x: Tensor,
    gate: Tensor,
    up: Tensor,
    down: Tensor,
    *,
    activation: Activation = "silu",
    out: Tensor | None = None,
    max_sms: int = 0,
    backend: Backend = "auto",
) -> Tensor:
    """Computes (activation(x @ gate.T) * (x @ up.T)) @ down.T, and returns `out`.

    Both projections, the activation and their product are rounded to x's dtype.

    Args:
        x: [M, K], bfloat16, float16 or float32.
        gate, up, down: [I, K], [I, K] and [N, I], of x's dtype.
        out: [M, N], of any floating dtype.
        max_sms, backend: As for `multiply`.
    """
    try:
        if out is None:
            rows = leader("dense.mlp", "x", x, 2).shape[0]
            columns = leader("dense.mlp", "down", down, 2).shape[0]
            out = x.new_empty(rows, columns)
        _dense_ops.mlp[_native.route(out)](x, gate, up, down, out, activation, max_sms, backend)
    except Exception:
        _errors.blame(mlp)
        raise
    return out
