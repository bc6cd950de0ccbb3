"""Packed copies of the FP4 weights that other libraries' functions are given on every call."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor

_T = TypeVar("_T")

# By the first source's storage, and then by how it was viewed and packed.
_copies: weakref.WeakKeyDictionary[object, dict[Hashable, Any]] = weakref.WeakKeyDictionary()


def once(pack: Callable[[], _T], options: Hashable, *sources: Tensor | None) -> _T:
    """What `pack` returned for these tensors or other views like them, unless they have changed.

    A copy lasts as long as the first source's storage. PyTorch counts no change that is made
    through `.data`, or to a tensor from inference mode.
    """
    tensors = [x for x in sources if x is not None]
    views = [(x.data_ptr(), x.shape, x.stride(), x.dtype) for x in tensors]
    stamp = views, [0 if x.is_inference() else x._version for x in tensors]
    own, key = tensors[0].untyped_storage(), (views[0], options)
    copies = _copies.setdefault(own, {})
    if key not in copies or copies[key][0] != stamp:
        if tensors[0].is_cuda and torch.cuda.is_current_stream_capturing():
            raise ValueError(
                "FP4 weights are packed by their first call: make one before capturing"
            )
        copies.pop(key, None)
        # Holding the others keeps their addresses from being used again.
        others = [x.untyped_storage() for x in tensors if x.untyped_storage() is not own]
        copies[key] = stamp, pack(), others
    result: _T = copies[key][1]
    return result
