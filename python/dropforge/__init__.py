"""Inference kernels for hybrid language models."""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = [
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
else:

    def __getattr__(name: str) -> object:
        """Imports a module at its first use, so that dropforge.onnxruntime loads no PyTorch."""
        if name not in (*__all__, "onnxruntime"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return import_module(f"{__name__}.{name}")
