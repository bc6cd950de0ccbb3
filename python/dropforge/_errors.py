"""Finds the argument of the wrong type, once a call has failed. One that succeeds pays nothing."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import wraps
from traceback import walk_tb
from types import NoneType, UnionType
from typing import Any, Literal, ParamSpec, TypeVar, Union, get_args, get_origin

import torch
from torch import Tensor
from torch.compiler import is_compiling

_P = ParamSpec("_P")
_R = TypeVar("_R")

# The types that only the library judges, such as bool and float, are absent.
_WORDS: dict[object, str] = {
    Tensor: "a tensor",
    torch.dtype: "a dtype",
    int: "an integer",
    str: "a string",
    tuple: "a pair",
    Sequence: "a sequence",
    Mapping: "a mapping",
}


def blame(function: Callable[..., object]) -> None:
    """Raises ValueError if the call that has just failed has an argument against its annotation.

    The exception is no parameter: among the caller's locals it would keep its tensors in a cycle.
    """
    if is_compiling():
        return
    for frame, _ in walk_tb(sys.exc_info()[2]):
        if frame.f_code is function.__code__:
            check_types(function, frame.f_locals)


def check_types(function: Callable[..., object], arguments: Mapping[str, object]) -> None:
    operator = f"{function.__module__.removeprefix('dropforge.')}.{function.__name__}"
    for name, kind in function.__annotations__.items():
        if name != "return" and (fault := _fault(name, kind, arguments[name])):
            raise ValueError(f"{operator}: {fault}")


def blaming(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Calls `blame` for a slow function. Operators do so themselves, to save this second call."""

    @wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        try:
            return function(*args, **kwargs)
        except Exception:
            blame(function)
            raise

    return call


def _fault(name: str, kind: Any, value: Any) -> str | None:
    options = get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)
    for option in options:
        if _is(option, value):
            return next(filter(None, (_fault(*part) for part in _parts(name, option, value))), None)
    *others, last = (_WORDS.get(x, x.__name__) for x in map(_class, options) if x is not NoneType)
    expected = f"{', '.join(others)} or {last}" if others else last
    got = "None" if value is None else type(value).__name__
    if type(value) in (tuple, list) and tuple in map(_class, options):
        got += f" of {len(value)}"
    return f"{name}: expected {expected}, got {got}"


def _class(kind: Any) -> Any:
    return str if get_origin(kind) is Literal else get_origin(kind) or kind


def _is(kind: Any, value: Any) -> bool:
    wanted = _class(kind)
    if wanted is int:
        return hasattr(value, "__index__")
    if wanted is tuple:
        return isinstance(value, (tuple, list)) and (len(value) == 2 or ... in get_args(kind))
    judged = wanted in _WORDS or wanted is NoneType or hasattr(wanted, "_fields")
    return not judged or isinstance(value, wanted)


def _parts(name: str, kind: Any, value: Any) -> Iterator[tuple[str, Any, Any]]:
    if hasattr(kind, "_fields"):
        for field, own in kind.__annotations__.items():
            yield f"{name}.{field}", own, getattr(value, field)
    elif get_origin(kind) in (tuple, Sequence):
        for i, element in enumerate(value):
            yield f"{name}[{i}]", get_args(kind)[0], element
