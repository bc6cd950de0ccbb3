"""Operands of any form as the nine arguments that src/ffi/operands.h describes."""

import torch
from torch import Tensor

from dropforge.gemm import Packed, Quantized


def schema(name: str) -> dict[str, str]:
    return {
        f"{name}.form": "str",
        f"{name}.format": "str?",
        name: "Tensor",
        f"{name}.scales": "Tensor?",
        f"{name}.layout": "str?",
        f"{name}.tensor_scale": "Tensor?",
        f"{name}.divides": "bool?",
        f"{name}.block_rows": "int?",
        f"{name}.block_columns": "int?",
    }


GATE = {
    "gate.order": "str?",
    "gate.alpha": "float?",
    "gate.limit": "float?",
    "gate.offset": "float?",
}


def fields(x: Tensor | Quantized | Packed) -> tuple[object, ...]:
    if isinstance(x, Packed):
        return "packed", x.packing.text, x.bytes, None, None, None, None, None, None
    if isinstance(x, Quantized):
        return "quantized", *x
    return "dense", None, x, None, None, None, None, None, None


def leader(operator: str, name: str, x: Tensor | Quantized, axes: int) -> Tensor:
    """The tensor that has an input's rows, from which an output gets its shape."""
    tensor = x.codes if isinstance(x, Quantized) else x
    if tensor.dim() != axes:
        raise ValueError(f"{operator}: {name}: expected {axes} axes, got shape {[*tensor.shape]}")
    return tensor


def result_dtype(x: Tensor | Quantized, dtype: torch.dtype | None) -> torch.dtype:
    return dtype or (torch.bfloat16 if isinstance(x, Quantized) else x.dtype)
