"""The inputs of gdn_prefill and gdn_decode, which KDA's definitions follow with lower_bound."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

Call = Callable[[], tuple[Tensor, Tensor]]  # returns the output and the final states


class Inputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor
    a_log: Tensor
    dt_bias: Tensor
    state: Tensor
    scale: float
    raw_gates: bool
    l2_norm: bool

    def activated(self) -> "Inputs":
        """With g as a log decay, and beta as a write strength."""
        if not self.raw_gates:
            return self
        g = -self.a_log.exp() * softplus(self.g + self.dt_bias)
        return self._replace(g=g, beta=self.beta.sigmoid(), raw_gates=False)

    def raw(self) -> "Inputs":
        """With the raw gates that give these."""
        if self.raw_gates:
            return self
        g, zeros = (-self.g).expm1().log(), self.g.new_zeros(self.g.shape[1])
        return self._replace(
            g=g, beta=self.beta.logit(), a_log=zeros, dt_bias=zeros, raw_gates=True
        )


def of_prefill(arguments: Sequence[Any]) -> tuple[Inputs, Tensor]:
    """Those that decode has too, and cu_seqlens."""
    return Inputs(*arguments[:8], *arguments[9:]), arguments[8]


def shared(offsets: Tensor) -> Tensor:
    """One tensor for all calls, since FLA and SGLang cache what they derive from it by identity."""
    return _tensor_of(tuple(offsets.tolist()), offsets.device)


@cache
def _tensor_of(offsets: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.tensor(offsets, dtype=torch.int32, device=device)
