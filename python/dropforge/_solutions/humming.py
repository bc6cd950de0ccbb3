"""Humming. Each function takes the weights, repacks them, and returns the call that is timed."""

from collections.abc import Callable
from functools import partial
from typing import Any, get_args

import torch
from humming.layer import HummingLayer
from humming.ops import process_input
from humming.tune import get_heuristics_config
from torch import Tensor

from dropforge import moe
from dropforge._worker.errors import skip_unless

Timed = Callable[..., object]
Options = dict[str, Any]
Scales = tuple[Options, dict[str, Tensor]]  # Humming's name for their scheme, and the tensors


def gemm_mxfp4(codes: Tensor, scales: Tensor, bias: Tensor | None) -> Timed:
    return _dense(codes, _mxfp4(scales[0]), bias)


def gemm_mxfp4_fp8(codes: Tensor, scales: Tensor, bias: Tensor | None, per_token: bool) -> Timed:
    return _dense(codes, _mxfp4(scales[0]), bias, _fp8(per_token))


def gemm_nvfp4(codes: Tensor, scales: Tensor, tensor_scale: Tensor, bias: Tensor | None) -> Timed:
    return _dense(codes, _nvfp4(scales[0], tensor_scale), bias)


def grouped_mxfp4(codes: Tensor, scales: Tensor, bias: Tensor | None, ids: Tensor) -> Timed:
    return _gathered(_layer(codes, _mxfp4(scales), bias), ids)


def grouped_mxfp4_fp8(
    codes: Tensor, scales: Tensor, bias: Tensor | None, ids: Tensor, per_token: bool
) -> Timed:
    return _gathered(_layer(codes, _mxfp4(scales), bias, _fp8(per_token)), ids)


def grouped_nvfp4_offsets(codes: Tensor, scales: Tensor, tensor_scale: Tensor) -> Timed:
    layer = _layer(codes, _nvfp4(scales, tensor_scale), None)

    def call(a: Tensor, offsets: Tensor, out: Tensor) -> None:
        layer(a, outputs=out, expert_layout=offsets, **_tuned(layer, "grouped_contiguous", len(a)))

    return call


def moe_mxfp4(*constants: Any) -> Timed:
    """Humming has both products and the gate. Our router comes before, and PyTorch's sum after."""
    codes, scales, down_codes, down_scales, gate_up_bias, down_bias = constants[:6]
    alpha, limit, offset, score, top_k, groups, top_groups, renormalize, scale, first = constants[
        6:
    ]
    gate_up = _layer(codes, _mxfp4(scales), gate_up_bias)
    down = _layer(down_codes, _mxfp4(down_scales), down_bias)
    g, up = f"fminf(a, {limit:e}f)", f"fminf(fmaxf(b, -{limit:e}f), {limit:e}f)"
    gate = f"{g} / (1.0f + __expf(-{alpha:e}f * {g})) * ({up} + {offset:e}f)"
    route = partial(
        moe.route,
        top_k=top_k,
        score=get_args(moe.Score)[score],
        groups=groups,
        top_groups=top_groups,
        renormalize=renormalize,
        scale=scale,
    )

    def call(x: Tensor, logits: Tensor, bias: Tensor | None, out: Tensor) -> None:
        skip_unless(first == 0 and logits.shape[1] == len(codes), "it needs every expert here")
        tunings = [_tuned(layer, "indexed", len(x) * top_k) for layer in (gate_up, down)]
        blocks, down_blocks = map(_blocks, tunings)
        weights, ids, sort = route(logits, bias=bias, blocks=blocks)
        assert sort is not None
        pairs = gate_up(x, top_k=top_k, **_indexed(sort), **tunings[0])
        gated, *_ = process_input(pairs, activation_type="binary_interleaved", activation_impl=gate)
        if down_blocks != blocks:
            sort = moe.align(ids, len(codes), down_blocks)
        results = down(gated, **_indexed(sort), **tunings[1])
        torch.bmm(weights[:, None].to(x.dtype), results.unflatten(0, ids.shape), out=out[:, None])

    return call


def _mxfp4(scales: Tensor) -> Scales:
    return {"quant_method": "mxfp4"}, {"weight_scale": scales.view(torch.uint8)}


def _nvfp4(scales: Tensor, tensor_scale: Tensor) -> Scales:
    tensors = {"weight_scale": scales, "weight_scale_2": tensor_scale}
    return {"quant_method": "modelopt", "quant_algo": "nvfp4"}, tensors


def _fp8(per_token: bool) -> Options:
    return {"dtype": "float8e4m3", "group_size": 0 if per_token else 128}


def _layer(
    codes: Tensor, scales: Scales, bias: Tensor | None, activations: Options | None = None
) -> Any:
    """`codes` is a matrix, or a bank of them."""
    *experts, n, k_bytes = codes.shape
    skip_unless(n % 8 == 0, "Humming writes columns 8 at a time")
    scheme, tensors = scales
    with codes.device:
        layer = HummingLayer(
            shape_n=n,
            shape_k=2 * k_bytes,
            weight_config=scheme,
            input_config=activations,
            pad_n_to_multiple=256,
            pad_k_to_multiple=128,
            num_experts=experts[0] if experts else None,
            has_bias=bias is not None,
            torch_dtype=torch.bfloat16,
        )
    tensors = {"weight": codes.view(torch.uint8), **tensors}
    layer.load_from_tensors(tensors if bias is None else tensors | {"bias": bias})
    layer.transform()
    return layer


def _dense(
    codes: Tensor, scales: Scales, bias: Tensor | None, activations: Options | None = None
) -> Timed:
    skip_unless(len(codes) == 1, "Humming has no batched product")
    layer = _layer(codes[0], scales, bias, activations)
    return lambda a, out: layer(a[0], outputs=out[0])


def _gathered(layer: Any, ids: Tensor) -> Timed:
    tuning = _tuned(layer, "indexed", ids.numel())
    sort = moe.align(ids, layer.num_experts, _blocks(tuning))
    return lambda a, out: layer(a, outputs=out, top_k=ids.shape[1], **_indexed(sort), **tuning)


def _tuned(layer: Any, layout: str, rows: int) -> Options:
    """Its own choice for so many rows. Naming it saves compiling the kernels for all others."""
    tuning = get_heuristics_config(layer.humming_config, shape_m=rows, gemm_type=layout)
    return {"compute_config": {"gemm_type": layout}, "tuning_config": tuning}


def _blocks(tuning: Options) -> moe.Blocks:
    return moe.Blocks(tuning["tuning_config"]["block_shape"][0], whole=True)


def _indexed(sort: moe.Alignment) -> Options:
    return {
        "sorted_ids": sort.slots,
        "expert_ids": sort.block_experts,
        "num_tokens_padded": sort.total,
    }
