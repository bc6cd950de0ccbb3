"""aiter's MXFP4 product, from aiter.ops.triton.gemm.basic.gemm_a16wfp4."""

from typing import Any

import torch
from torch import Tensor

from dropforge import gemm
from dropforge.compat._options import refuse

__all__ = ["gemm_a16wfp4_preshuffle"]


def gemm_a16wfp4_preshuffle(
    x: Tensor,
    w: Tensor,
    w_scales: Tensor,
    prequant: bool | None = True,
    dtype: torch.dtype | None = torch.bfloat16,
    y: Tensor | None = None,
    config: dict[str, Any] | None = None,
    skip_reduce: bool | None = False,
) -> Tensor:
    """Quantises x to MXFP4 by the rule "even", and returns x @ W.T. The weights are not copied.

    Args:
        x: [M, K], bfloat16 or float16.
        w: What `shuffle_weight` returns for the layout (16, 16), viewed as [N / 16, 8 K].
        w_scales: What `e8m0_shuffle` returns, viewed with 32 of its rows in each row.
        config: Ignored; it only steers aiter's kernel.
        skip_reduce: Ignored. The result is always [M, N], as aiter's is when it does not split K.
    """
    refuse(prequant=not prequant)
    codes = _rows("w", w, 16, "[N / 16, 8 K]")
    if x.dim() != 2 or x.shape[1] != 2 * codes.shape[1]:
        raise ValueError(
            f"x, w: expected [M, K] and [N / 16, 8 K], got {[*x.shape]} and {[*w.shape]}"
        )
    scales = _rows("w_scales", w_scales, 32, "[N / 32, K], with K up to a multiple of 256")
    return gemm.multiply(
        x,
        gemm.Quantized("mxfp4", codes, scales, "aiter"),
        quantize="mxfp4",
        out=y,
        dtype=dtype or torch.get_default_dtype(),
    )


def _rows(name: str, x: Tensor, group: int, expected: str) -> Tensor:
    """Undoes the view that joins `group` rows."""
    shape = x.shape
    if len(shape) != 2 or shape[1] % group or not x.is_contiguous():
        raise ValueError(
            f"{name}: expected a contiguous {expected}, got {[*shape]} with strides {[*x.stride()]}"
        )
    return x.view(shape[0] * group, shape[1] // group)
