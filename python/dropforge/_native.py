"""The compiled library, and the choice between calling it and calling through PyTorch."""

import ctypes
from collections.abc import Callable, Sequence
from importlib.resources import files
from itertools import cycle
from typing import Any

import torch
import tvm_ffi
from torch import Tensor
from torch._C import _is_tracing, _len_torch_dispatch_stack
from torch.compiler import is_compiling

_PATH = str(files("dropforge") / "libdropforge_ffi.so")
_MODULE = tvm_ffi.load_module(_PATH)
_SYMBOLS = ctypes.PyDLL(_PATH)
_LIBRARY = torch.library.Library("dropforge", "DEF")  # type: ignore[no-untyped-call]
_CACHE_TAG = "+dropforge-offsets"

# See src/ffi/shortcut.cpp.
_shortcut = _SYMBOLS.dropforge_shortcut
_shortcut.argtypes = [ctypes.c_void_p, ctypes.py_object, ctypes.py_object, ctypes.py_object]
_shortcut.restype = ctypes.py_object


def load(symbol: str, operator: str, names: Sequence[str]) -> Callable[..., Any]:
    """An export of src/ffi. It checks every argument that DLPack can describe to it."""
    function = _MODULE[symbol]

    def general(*values: object) -> Any:
        tensors = [(name, x) for name, x in zip(cycle(names), values) if isinstance(x, Tensor)]
        for name, x in tensors:
            if x.is_neg():
                raise ValueError(f"{operator}: {name}: expected no lazy negation; call resolve_neg")
        try:
            return function(*values)
        except (BufferError, RuntimeError) as error:
            for name, x in tensors:
                if x.layout != torch.strided or x.is_meta:
                    raise ValueError(
                        f"{operator}: {name}: expected a strided CPU or CUDA tensor, "
                        f"got a {x.layout} one on {x.device}"
                    ) from error
            raise

    exchange_api = getattr(Tensor, "__dlpack_c_exchange_api__", None)
    export: Callable[..., Any] = _shortcut(
        _SYMBOLS[f"__tvm_ffi_{symbol}"], general, Tensor, exchange_api
    )
    return export


def _fake(*values: object) -> None:
    if any(isinstance(x, Tensor) and not isinstance(x.storage_offset(), int) for x in values):
        _lower_storage_offsets()


def _lower_storage_offsets() -> None:
    """Inductor takes a written view's symbolic offset for 0, so V would land on K in one pool."""
    from torch._inductor.lowering import lowerings
    from torch._inductor.virtualized import V

    # Its cache on disk does not know of lowerings, and would serve a graph made without this one.
    if _CACHE_TAG not in torch.compiler.config.cache_key_tag:
        torch.compiler.config.cache_key_tag += _CACHE_TAG

    def offset(_: object) -> object:
        traced = V.graph.current_node.meta["val"]
        return traced.node.expr if isinstance(traced, torch.SymInt) else traced

    lowerings[torch.ops.aten.sym_storage_offset.default] = offset


def register(symbol: str, types: dict[str, str], kernel: Callable[..., None]) -> Any:
    """Defines torch.ops.dropforge.<symbol>, which writes its results to its arguments.

    `types` has the kernel's parameters in order, with their types in PyTorch's schemas.
    """
    parameters = ", ".join(f"{kind} {key.replace('.', '_')}" for key, kind in types.items())
    _LIBRARY.define(f"{symbol}({parameters}) -> ()")  # type: ignore[no-untyped-call]
    _LIBRARY.impl(symbol, kernel, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    torch.library.register_fake(f"dropforge::{symbol}", _fake, lib=_LIBRARY)
    return getattr(torch.ops.dropforge, symbol).default


# An export and PyTorch's stand-in for it. `route` chooses.
Operator = tuple[Callable[..., None], Callable[..., None]]


def operator(symbol: str, name: str, types: dict[str, str]) -> Operator:
    return python_operator(symbol, types, load(symbol, name, [*types]))


def python_operator(symbol: str, types: dict[str, str], kernel: Callable[..., None]) -> Operator:
    """For Python that torch.compile must run as it is on every call."""
    return kernel, register(symbol, types, kernel)


def route(out: Tensor) -> int:
    """An index into an Operator: 1 if PyTorch must see the call, or 0 to skip its slow dispatcher.

    Under torch.compile 2.11 a bool is not an index.
    """
    if is_compiling() or type(out) is not Tensor or _len_torch_dispatch_stack() or _is_tracing():
        return 1
    return 0


def is_traced(out: Tensor) -> bool:
    return route(out) == 1
