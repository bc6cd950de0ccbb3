"""What a request gets when it runs alone: the layer in fp64, a token at a time."""

from typing import NamedTuple

import torch
from torch.nn import functional

# The head size of the tuned kernels, so that a recording of these tests reaches them.
H, HV, D, WIDTH = 2, 4, 128, 4
CHANNELS = (2 * H + HV) * D


class Weights(NamedTuple):
    conv: torch.Tensor
    a_log: torch.Tensor
    dt_bias: torch.Tensor

    @classmethod
    def random(cls, dtype):
        """Slow decay, under which a wrong or stale state shows for hundreds of tokens."""
        conv = torch.randn(CHANNELS, WIDTH) * 0.5
        return cls(conv.to(dtype), torch.rand(HV) - 4, (torch.randn(HV) - 1).to(dtype))


class Memory(NamedTuple):
    """All that a layer keeps of a request."""

    window: torch.Tensor = torch.zeros(CHANNELS, WIDTH - 1, dtype=torch.float64)
    state: torch.Tensor = torch.zeros(HV, D, D, dtype=torch.float64)


def run(weights, memory, qkv, a, b, beta_scale=1, parents=None):
    """The outputs, and the memory after each token."""
    decays = (
        -weights.a_log.double().exp() * functional.softplus(a.double() + weights.dt_bias)
    ).exp()
    betas = beta_scale * b.double().sigmoid()
    outputs, memories = [], []
    for t, row in enumerate(qkv.double()):
        if t:
            memory = memories[parents[t] if parents else t - 1]
        window = torch.cat([memory.window, row[:, None]], dim=1)
        mixed = functional.silu((window * weights.conv).sum(1)).to(qkv.dtype).double().view(-1, D)
        unit = mixed[: 2 * H] * (mixed[: 2 * H].square().sum(1, keepdim=True) + 1e-6).rsqrt()
        q, k = unit.repeat_interleave(HV // H, dim=0)[..., None].chunk(2)
        state = memory.state * decays[t, :, None, None]
        state += betas[t, :, None, None] * (mixed[2 * H :, :, None] - state @ k) * k.mT
        outputs.append((state @ q)[..., 0] * D**-0.5)
        memories.append(Memory(window[:, 1:], state))
    return torch.stack(outputs), memories


def error(actual, expected, heads=0):
    """The worst relative L2 error of a head, where axis `heads` counts them."""
    assert actual.shape == expected.shape
    actual, expected = (x.double().movedim(heads, 0).flatten(1) for x in (actual, expected))
    return float(((actual - expected).norm(dim=1) / expected.norm(dim=1)).max())


def bound(dtype):
    """The output is rounded before the norm and after it, and a pool may round at every step."""
    return {torch.bfloat16: 8e-3, torch.float16: 3e-3}[dtype]


def check_memory(window, state, memory, dtype):
    assert torch.equal(window.double(), memory.window)
    assert error(state, memory.state) < bound(dtype)
