"""Inference kernels for hybrid language models."""

from importlib import import_module
from typing import TYPE_CHECKING, Literal

__all__ = [
    "Activation",
    "Backend",
    "attention",
    "dense",
    "experts",
    "gdn",
    "gdn_parallel",
    "gemm",
    "grouped",
    "linear",
    "moe",
    "rowwise",
    "sparse",
    "weights",
]

Activation = Literal["silu", "relu", "relu_squared", "gelu", "gelu_tanh", "sigmoid"]
# "general" keeps to the GPU kernels that need nothing of Hopper.
Backend = Literal["auto", "general"]

if TYPE_CHECKING:
    from dropforge import (
        attention,
        dense,
        experts,
        gdn,
        gdn_parallel,
        gemm,
        grouped,
        linear,
        moe,
        rowwise,
        sparse,
        weights,
    )

    __version__: str
else:

    def __getattr__(name: str) -> object:
        """Imports a module at its first use, so that dropforge.onnxruntime loads no PyTorch."""
        if name == "__version__":
            return import_module("importlib.metadata").version(__name__)
        if name not in (*__all__, "onnxruntime"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return import_module(f"{__name__}.{name}")
