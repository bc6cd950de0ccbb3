"""TileGym's getters, whose classes take the place of a model's own. They record no gradients."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from dropforge.compat._options import pick
from dropforge.compat.tilegym._dense import linear_gluact_linear
from dropforge.compat.tilegym._rows import rms_norm
from dropforge.compat.tilegym.liger import swiglu


class RMSNorm(nn.Module):
    def __init__(self, hidden_size: int, eps: float = 1e-6, offset: float = 0.0) -> None:
        super().__init__()
        self.hidden_size, self.variance_epsilon, self.offset = hidden_size, eps, offset
        self.weight = nn.Parameter(torch.ones(hidden_size))

    def forward(self, hidden_states: Tensor, mode: str | None = None) -> Tensor:
        return rms_norm(hidden_states, None, self.weight, self.variance_epsilon, offset=self.offset)


class GemmaRMSNorm(RMSNorm):
    def __init__(self, dim: int, eps: float = 1e-6, offset: float = 1.0) -> None:
        super().__init__(dim, eps, offset)
        nn.init.zeros_(self.weight)


class SwiGLUMLP(nn.Module):
    """Calls its projections, so adapters and hooks on them take effect."""

    def __init__(
        self, config: Any, hidden_size: int | None = None, intermediate_size: int | None = None
    ) -> None:
        super().__init__()
        pick("hidden_act", getattr(config, "hidden_act", "silu"), dict.fromkeys(["silu", "swish"]))
        outer = config.hidden_size if hidden_size is None else hidden_size
        inner = config.intermediate_size if intermediate_size is None else intermediate_size
        self.config, self.hidden_size, self.intermediate_size = config, outer, inner
        self.gate_proj, self.up_proj, self.down_proj = (
            nn.Linear(*sizes, bias=False)
            for sizes in [(outer, inner), (outer, inner), (inner, outer)]
        )

    @torch.no_grad()  # or the last projection alone would learn
    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.down_proj(swiglu(self.gate_proj(x), self.up_proj(x)))
        return out


class FusedSwiGLUMLP(SwiGLUMLP):
    """Reads its projections' weights in place, so there is no joined copy to keep up to date."""

    def forward(self, x: Tensor, use_torch_matmul: bool | None = None) -> Tensor:
        weights = self.gate_proj.weight, self.up_proj.weight, self.down_proj.weight
        return linear_gluact_linear(x, *weights)

    def update_fused_weights(self) -> None:
        pass


def get_swiglu() -> Callable[[Tensor, Tensor], Tensor]:
    return swiglu


def get_swiglu_module() -> type[SwiGLUMLP]:
    return SwiGLUMLP


def get_fused_swiglu_module() -> type[FusedSwiGLUMLP]:
    return FusedSwiGLUMLP


def get_rms_norm_module(model: str = "llama") -> type[RMSNorm]:
    """As upstream, every model but "gemma3" gets Llama's."""
    return GemmaRMSNorm if model == "gemma3" else RMSNorm
