"""Watching what a plugin does on its way to the operator."""

from contextlib import contextmanager
from unittest import mock

from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from dropforge import gdn


class _Watch(TorchDispatchMode):
    def __init__(self, work):
        super().__init__()
        self.work = work

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not operator.is_view:
            self.work.append(operator.overloadpacket.__name__)
        return operator(*args, **(kwargs or {}))


@contextmanager
def watching(owner, method):
    """Lists all but views that a method asks of PyTorch, with "layer" for each call of ours."""
    work, original, layer = [], getattr(owner, method), gdn.layer

    def watched(*args, **kwargs):
        with _Watch(work):
            return original(*args, **kwargs)

    def unwatched(*args, **kwargs):
        work.append("layer")
        with _disable_current_modes():
            return layer(*args, **kwargs)

    with (
        mock.patch.object(owner, method, watched),
        mock.patch.object(gdn, "layer", unwatched),
    ):
        yield work
