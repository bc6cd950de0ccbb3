"""Running the engines' own kernels in Triton's interpreter, on CPU tensors."""

import inspect
from contextlib import contextmanager, nullcontext
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime.autotuner import Autotuner
from triton.runtime.interpreter import (
    GridExecutor,
    InterpretedFunction,
    InterpreterBuilder,
    TensorHandle,
)

_LAUNCH, _SPLAT = GridExecutor.__call__, InterpreterBuilder.create_splat
_REWRITE = InterpretedFunction.rewrite
_BUILTINS = {name: getattr(tl, name) for name in ("exp", "exp2", "log", "log2")}


def _launch(self, *args, **kwargs):
    """As on a GPU, a grid function sees the caller's arguments, and cannot change them."""
    if callable(self.grid):
        names = inspect.signature(self.fn).parameters
        self.grid = self.grid(dict(zip(names, args, strict=False), **kwargs))
    return _LAUNCH(self, *args, **kwargs)


def _splat(self, shape, scalar):
    """The interpreter gives a comparison its operands' type, which spoils a mask made from it."""
    is_mask = scalar.data.dtype == np.bool_
    return _SPLAT(self, shape, TensorHandle(scalar.data, tl.int1) if is_mask else scalar)


class _Counter(int):
    def to(self, _):
        return self


def _rewrite(self):
    """The interpreter misses a module's `exp = tl.exp`, and its loop counters cannot be cast."""
    scope = self.fn.__globals__
    if self.fn.__module__.endswith("chunk_delta_h"):
        scope["range"] = lambda *bounds: map(_Counter, range(*bounds))
    for name, builtin in _BUILTINS.items():
        if scope.get(name) is builtin:
            scope[name] = lambda x, name=name: getattr(tl, name)(x)
    return _REWRITE(self)


@contextmanager
def interpreting():
    """Tensors also claim to be on CUDA, for the launchers that check."""
    with (
        mock.patch.object(GridExecutor, "__call__", _launch),
        mock.patch.object(InterpretedFunction, "rewrite", _rewrite),
        mock.patch.object(InterpreterBuilder, "create_splat", _splat),
        mock.patch.object(Autotuner, "prune_configs", lambda self, _: self.configs[:1]),
        mock.patch.object(Autotuner, "_bench", return_value=[0]),
        mock.patch.object(torch.cpu, "device", nullcontext, create=True),
        mock.patch.object(torch.Tensor, "is_cuda", True),
    ):
        yield
