"""The row-wise operators in fp64 PyTorch, and ugly layouts for their inputs."""

import math
from functools import partial

import pytest
import torch
from torch.nn import functional

from reference import FP32_BOUND, ROUNDED_BOUND, assert_within

every_dtype = pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.float16], ids=["fp32", "bf16", "fp16"]
)

ACTIVATIONS = {
    "silu": functional.silu,
    "relu": functional.relu,
    "relu_squared": lambda x: x.relu().square(),
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "sigmoid": torch.sigmoid,
}


def among_nans(x, before=0, step=1):
    """Rows that start `before` elements past a multiple of 8, with columns `step` apart."""
    width = step * x.shape[-1]
    whole = x.new_full((*x.shape[:-1], width // 8 * 8 + 16), math.nan)
    return whole[..., before : before + width : step].copy_(x)


LAYOUTS = {
    "plain": lambda x: x,
    "padded": among_nans,
    "misaligned": partial(among_nans, before=1),
    "gapped": partial(among_nans, step=2),
    "transposed": lambda x: x.mT.contiguous().mT,
}


def scattered(x, draw):
    """A view of NaNs that holds x, with its axes in any order and a gap after some."""
    order = draw.sample(range(x.ndim - 1), x.ndim - 1)
    order.insert(draw.choice([0, *[x.ndim] * 3]), x.ndim - 1)
    whole = x.new_full([x.shape[axis] + draw.choice([0, 0, 1]) for axis in order], math.nan)
    view = whole.permute([order.index(axis) for axis in range(x.ndim)])
    return view[tuple(map(slice, x.shape))].copy_(x)


def normalized(x, eps=1e-6):
    x = x.double()
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt()


def assert_rows(actual, wanted):
    """Rows of under 128 values are judged together."""
    limit = FP32_BOUND if actual.dtype == torch.float32 else ROUNDED_BOUND
    assert actual.shape == wanted.shape
    axes = (-1,) if actual.shape[-1] >= 128 else tuple(range(actual.ndim))
    assert_within(actual, wanted, limit, axes)


def assert_losses(actual, wanted):
    """Each value is judged by itself."""
    limit = FP32_BOUND if actual.dtype == torch.float32 else torch.finfo(actual.dtype).eps
    torch.testing.assert_close(actual.double(), wanted, rtol=limit, atol=2e-7, equal_nan=True)


def losses(logits, labels, weights=None, reduction="mean", smoothing=0.0, z_scale=0.0):
    """Returns the whole loss and the z-loss, by PyTorch's cross entropy."""
    z, flat = logits.double().flatten(0, -2), labels.flatten().long()
    loss = functional.cross_entropy(
        z,
        flat,
        None if weights is None else weights.double(),
        reduction=reduction,
        label_smoothing=smoothing,
    )
    counted = flat != -100
    z_loss = torch.where(counted, z_scale * z.logsumexp(-1).square(), 0)
    if reduction == "none":
        return (loss + z_loss).view(labels.shape), z_loss.view(labels.shape)
    z_loss = z_loss.sum() / (counted.sum() if reduction == "mean" else 1)
    return loss + z_loss, z_loss


def labels_for(logits, dtype=torch.int64):
    """A fifth are ignored, and a third are the likeliest class."""
    labels = torch.randint(logits.shape[-1], logits.shape[:-1], device=logits.device)
    labels.view(-1)[::3] = logits.argmax(-1).flatten()[::3]
    labels.view(-1)[1::5] = -100
    return labels.to(dtype)
