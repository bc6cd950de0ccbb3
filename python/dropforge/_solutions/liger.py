"""Liger Kernel's forward passes. Its cross entropy counts on the host, so no graph can hold it."""

from collections.abc import Callable
from typing import Any

from liger_kernel.ops.fused_add_rms_norm import LigerFusedAddRMSNormFunction
from liger_kernel.ops.modulated_rms_norm import LigerModulatedRMSNormFunction
from liger_kernel.ops.rms_norm import LigerRMSNormFunction
from liger_kernel.ops.swiglu import LigerSiLUMulFunction
from torch import Tensor
from torch.nn.functional import linear

from dropforge._worker.errors import skip_unless


def swiglu(gate: Tensor, up: Tensor) -> Callable[[], Any]:
    return lambda: LigerSiLUMulFunction.apply(gate, up)


def mlp(x: Tensor, gate: Tensor, up: Tensor, down: Tensor, activation: int) -> Callable[[], Any]:
    skip_unless(activation == 0, "it is the MLP with SiLU")
    return lambda: linear(LigerSiLUMulFunction.apply(linear(x, gate), linear(x, up)), down)


def rms_norm(x: Tensor, weight: Tensor, eps: float, weight_offset: float) -> Callable[[], Any]:
    return lambda: LigerRMSNormFunction.apply(x, weight, eps, weight_offset, "gemma")


def fused_add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, weight_offset: float
) -> Callable[[], Any]:
    return lambda: LigerFusedAddRMSNormFunction.apply(
        x, residual, weight, eps, weight_offset, "gemma"
    )


def modulated_rms_norm(
    x: Tensor,
    weight: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    eps: float,
    weight_offset: float,
) -> Callable[[], Any]:
    return lambda: LigerModulatedRMSNormFunction.apply(
        x, weight, scale, shift, eps, weight_offset, "gemma"
    )
