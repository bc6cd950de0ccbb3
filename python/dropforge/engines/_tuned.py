"""Where the tuned kernels run. Anywhere else an engine's own kernels are the faster ones."""

import functools
from collections.abc import Sequence

import torch

from dropforge import gdn

_HEAD_SIZE = 128
_HALVES = (torch.bfloat16, torch.float16)


def obstacle(
    device: torch.device, dtype: torch.dtype, head: Sequence[int], pools: Sequence[torch.dtype]
) -> str | None:
    """Why a model with [V, K] states of shape `head`, in pools of these dtypes, is not served."""
    if tuple(head) != (_HEAD_SIZE, _HEAD_SIZE):
        return f"it is tuned for heads of {_HEAD_SIZE}, not K={head[1]} and V={head[0]}"
    if dtype not in _HALVES:
        return f"it is tuned for bfloat16 and float16 models, not {dtype}"
    for pool in pools:
        if pool not in (*_HALVES, torch.float32):
            return f"it cannot keep states in {pool}"
    return _device_obstacle(device)


@functools.cache
def _device_obstacle(device: torch.device) -> str | None:
    if device.type == "cuda" and (
        torch.version.hip or torch.cuda.get_device_capability(device) != (9, 0)
    ):
        return f"it is tuned for Hopper, not {torch.cuda.get_device_name(device)}"
    token = torch.zeros(1, 1, _HEAD_SIZE, device=device)
    try:
        gdn.decode(token, token, token)
    except (RuntimeError, ValueError) as error:  # A build without CUDA, or another kind of device.
        return str(error)
    return None
