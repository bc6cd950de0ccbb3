"""The GEMM family's exports, and their registration as PyTorch operators."""

from collections.abc import Callable
from typing import Any

from dropforge import _native


def _quantized(name: str, written: bool = False) -> dict[str, str]:
    """The fields of gemm::Quantized in order, with their schema types."""
    return {
        f"{name}.format": "str",
        f"{name}.codes": "Tensor(a!)" if written else "Tensor",
        f"{name}.scales": "Tensor(b!)" if written else "Tensor",
        f"{name}.layout": "str",
        f"{name}.tensor_scale": "Tensor?",
        f"{name}.divides": "bool",
        f"{name}.block_rows": "int",
        f"{name}.block_columns": "int",
    }


def _packed(name: str) -> dict[str, str]:
    return {f"{name}.bytes": "Tensor", f"{name}.packing": "str"}


def _at_load_time(symbol: str, name: str, *structs: dict[str, str]) -> Callable[..., Any]:
    return _native.load(symbol, name, [key for fields in structs for key in fields])


_OUT = {"out": "Tensor(a!)"}
_OPTIONS = {**_OUT, "bias": "Tensor?", "gated": "bool", "quantize": "str?", "backend": "str"}
_A = {"dense": {"a": "Tensor"}, "quantized": _quantized("a")}
_B = {"packed": _packed("b"), "quantized": _quantized("b")}

# multiply[a is Quantized][b is Quantized]
multiply = [
    [_native.operator(f"gemm_{a}_by_{b}", "gemm.multiply", _A[a] | _B[b] | _OPTIONS) for b in _B]
    for a in _A
]
quantize = _native.operator(
    "gemm_quantize", "gemm.quantize", {"x": "Tensor", **_quantized("out", True), "rule": "str"}
)
choose_tensor_scale = _native.operator(
    "gemm_choose_tensor_scale", "gemm.choose_tensor_scale", {"x": "Tensor", **_OUT}
)
dequantize = _native.operator("gemm_dequantize", "gemm.dequantize", _quantized("x") | _OUT)

packed_bytes = _at_load_time(
    "gemm_packed_bytes", "gemm.pack", _quantized("weights"), _quantized("up")
)
pack = _at_load_time("gemm_pack", "gemm.pack")
check_packing = _at_load_time("gemm_check_packing", "gemm.Packed")
unpack = _at_load_time("gemm_unpack", "gemm.unpack", _packed("packed"))
