"""Humming. Each function takes the weights, repacks them, and returns the call that is timed."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from humming.layer import HummingLayer
from torch import Tensor

from dropforge._worker.errors import skip_unless

Timed = Callable[..., object]


def gemm_mxfp4(codes: Tensor, scales: Tensor, bias: Tensor | None) -> Timed:
    return partial(_multiply, _mxfp4_layer(codes, scales, bias))


def gemm_mxfp4_fp8(codes: Tensor, scales: Tensor, bias: Tensor | None, per_token: bool) -> Timed:
    activations = {"dtype": "float8e4m3", "group_size": 0 if per_token else 128}
    return partial(_multiply, _mxfp4_layer(codes, scales, bias, activations))


def gemm_nvfp4(codes: Tensor, scales: Tensor, tensor_scale: Tensor, bias: Tensor | None) -> Timed:
    weights = {"quant_method": "modelopt", "quant_algo": "nvfp4"}
    tensors = {"weight_scale": scales[0], "weight_scale_2": tensor_scale}
    return partial(_multiply, _layer(codes, tensors, bias, weights, None))


def _mxfp4_layer(
    codes: Tensor, scales: Tensor, bias: Tensor | None, activations: dict[str, Any] | None = None
) -> Any:
    tensors = {"weight_scale": scales[0].view(torch.uint8)}
    return _layer(codes, tensors, bias, {"quant_method": "mxfp4"}, activations)


def _layer(
    codes: Tensor,
    scales: dict[str, Tensor],
    bias: Tensor | None,
    weights: dict[str, Any],
    activations: dict[str, Any] | None,
) -> Any:
    batch, n, k_bytes = codes.shape
    skip_unless(batch == 1, "Humming has no batched product")
    skip_unless(n % 8 == 0, "Humming writes columns 8 at a time")
    layer = HummingLayer(
        shape_n=n,
        shape_k=2 * k_bytes,
        weight_config=weights,
        input_config=activations,
        pad_n_to_multiple=256,
        pad_k_to_multiple=128,
        has_bias=bias is not None,
        torch_dtype=torch.bfloat16,
    ).to(codes.device)
    tensors = {"weight": codes[0].view(torch.uint8), **scales}
    layer.load_from_tensors(tensors if bias is None else tensors | {"bias": bias})
    layer.transform()
    return layer


def _multiply(layer: Any, a: Tensor, out: Tensor) -> None:
    layer(a[0], outputs=out[0])
