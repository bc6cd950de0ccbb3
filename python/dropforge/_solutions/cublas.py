"""cuBLAS, through PyTorch.

All but `gemm_fp8_scaled` are the unquantised yardstick: both operands are decoded to the result's
dtype before the timed call, activations that the definition quantises included.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import ScalingType, pad, scaled_mm, silu

from dropforge._worker.errors import skip_unless
from dropforge.gemm import Quantized, dequantize, quantize

Call = Callable[[], object]


def gemm_mxfp4(a: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, out: Tensor) -> Call:
    return _product(a, Quantized("mxfp4", codes, scales), out, bias)


def gemm_mxfp4_gated(a: Tensor, *arguments: Tensor) -> Call:
    codes, scales, up_codes, up_scales, out = arguments
    return _gated(
        a, Quantized("mxfp4", codes, scales), Quantized("mxfp4", up_codes, up_scales), out
    )


def gemm_mxfp4_fp8(
    a: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, per_token: bool, out: Tensor
) -> Call:
    narrow = quantize(a, "fp8", block=(1, a.shape[-1] if per_token else 128))
    return _product(narrow, Quantized("mxfp4", codes, scales), out, bias)


def gemm_mxfp4_aiter(a: Tensor, codes: Tensor, scales: Tensor, out: Tensor) -> Call:
    return _product(quantize(a, "mxfp4", "even"), Quantized("mxfp4", codes, scales, "aiter"), out)


def gemm_nvfp4(
    a: Tensor, codes: Tensor, scales: Tensor, tensor_scale: Tensor, bias: Tensor | None, out: Tensor
) -> Call:
    return _product(a, _nvfp4(codes, scales, tensor_scale), out, bias)


def gemm_nvfp4_nvfp4(*arguments: Tensor) -> Call:
    return _product(_nvfp4(*arguments[:3]), _nvfp4(*arguments[3:6]), arguments[6])


def gemm_nvfp4_nvfp4_gated(*arguments: Tensor) -> Call:
    a, gate, up = (_nvfp4(*arguments[first : first + 3]) for first in (0, 3, 6))
    return _gated(a, gate, up, arguments[9])


def gemm_fp8_block(a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor, out: Tensor) -> Call:
    weights = Quantized("fp8", b, b_scales, block_rows=128)
    return _product(Quantized("fp8", a, a_scales), weights, out)


def gemm_fp8_scaled(a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor) -> Call:
    whole = len(a) % 4 == len(b) % 16 == a.shape[1] % 128 == 0
    skip_unless(whole, "it needs M in a multiple of 4, N of 16 and K of 128")
    return partial(
        scaled_mm,
        a,
        b.T,
        a_scales.T.clone(memory_format=torch.contiguous_format).T,
        ScalingType.BlockWise1x128,
        pad(b_scales, (0, -b_scales.shape[1] % 4)).T,
        ScalingType.BlockWise128x128,
    )


def _nvfp4(codes: Tensor, scales: Tensor, tensor_scale: Tensor) -> Quantized:
    return Quantized("nvfp4", codes, scales, tensor_scale=tensor_scale)


def _decoded(x: Tensor | Quantized, out: Tensor) -> Tensor:
    return dequantize(x, dtype=out.dtype) if isinstance(x, Quantized) else x


def _product(a: Tensor | Quantized, b: Quantized, out: Tensor, bias: Tensor | None = None) -> Call:
    operands = _decoded(a, out), _decoded(b, out).mT
    if bias is None:
        return partial(torch.matmul, *operands, out=out)
    return partial(torch.baddbmm, bias, *operands, out=out)


def _gated(a: Tensor | Quantized, gate: Quantized, up: Quantized, out: Tensor) -> Call:
    x, weights = _decoded(a, out), torch.cat([_decoded(gate, out), _decoded(up, out)], -2).mT

    def call() -> None:
        left, right = (x @ weights).chunk(2, -1)
        torch.mul(silu(left), right, out=out)

    return call
