"""A torch.nn.Linear for inference, whose weights stay in FP4 or FP8."""

from collections.abc import Mapping
from typing import Any, get_args

import torch
from torch import Tensor, nn
from torch.types import Device

from dropforge import gemm, weights
from dropforge.gemm import Layout, Packed, Quantize

__all__ = ["Linear"]


class Linear(nn.Module):
    """y = x @ W.T + bias, for x of shape [..., in_features] in bfloat16 or float16.

    The weights are a uint8 buffer, which moves with the module and which `half()` and its kin leave
    alone. No gradient flows through the layer.

    Args:
        weight: [N, K], from `gemm.pack` or `weights.load`.
        bias: [N].
        gated, quantize: As in `gemm.multiply`. With the first, out_features is N / 2.
    """

    packed: Tensor
    bias: nn.Parameter | None

    def __init__(
        self,
        weight: Packed,
        bias: Tensor | None = None,
        *,
        gated: bool = False,
        quantize: Quantize | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(weight, Packed):
            raise ValueError(f"Linear: weight: expected Packed, got {type(weight).__name__}")
        if len(weight.shape) != 2:
            raise ValueError(
                f"Linear: weight: expected one matrix, got {[*weight.shape]}; choose an expert"
            )
        rows, self.in_features = weight.shape
        if bias is not None and bias.shape != (rows,):
            raise ValueError(f"Linear: bias: expected shape [{rows}], got {[*bias.shape]}")
        if quantize not in (None, *get_args(Quantize)):
            raise ValueError(
                f"Linear: quantize: expected one of {get_args(Quantize)}, got {quantize!r}"
            )
        self.out_features = rows // 2 if gated else rows
        self.packing = weight.packing
        self.gated = gated
        self.quantize = quantize
        self.register_buffer("packed", weight.bytes)
        self.register_parameter("bias", None if bias is None else nn.Parameter(bias, False))

    @classmethod
    def from_checkpoint(
        cls,
        tensors: Mapping[str, Tensor],
        prefix: str,
        *,
        up: str | None = None,
        expert: int | None = None,
        layout: Layout = "row_major",
        quantize: Quantize | None = None,
        dtype: torch.dtype = torch.bfloat16,
        device: Device = None,
    ) -> "Linear":
        """Builds a layer from the weights, and any bias, that `weights.load` finds.

        Args:
            up: With it the layer is silu(gate(x)) * up(x), and `prefix` names the gate.
            quantize: "fp8_per_token" or "fp8_per_128" for FP8 tensor cores, or "mxfp4".
            dtype: Of the inputs to come. float16 refuses weights that it cannot hold exactly.
        """
        weight = weights.load(
            tensors,
            prefix,
            up=up,
            expert=expert,
            layout=layout,
            activations=torch.float8_e4m3fn if quantize and "fp8" in quantize else dtype,
            device=device,
        )
        bias = weights.find_bias(tensors, prefix, expert=expert)
        if up is not None:
            bias = _interleave(bias, weights.find_bias(tensors, up, expert=expert))
        if bias is not None:
            bias = bias.detach().to(weight.bytes.device, copy=True)
        return cls(weight, bias, gated=up is not None, quantize=quantize)

    @property
    def weight(self) -> Packed:
        return Packed(self.packed, self.packing)

    def forward(self, x: Tensor) -> Tensor:
        *leading, columns = x.shape
        if columns != self.in_features:
            raise ValueError(f"Linear: x: expected [..., {self.in_features}], got {[*x.shape]}")
        if x.dtype == torch.float32 and torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        rows = x if len(leading) == 1 else x.reshape(-1, columns)
        y = gemm.multiply(
            rows, self.weight, bias=self.bias, gated=self.gated, quantize=self.quantize
        )
        return y if len(leading) == 1 else y.view(*leading, self.out_features)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, format={self.packing.format}, gated={self.gated}, "
            f"quantize={self.quantize}"
        )

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update(self.weight.state_dict(prefix))

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        """Bytes mean nothing without their own packing, so both are replaced or neither is."""
        packing = self.packing
        if f"{prefix}packed" in state or f"{prefix}packing" in state:
            stored = Packed.from_state_dict(state, prefix)
            if _describe(stored) != _describe(self.weight):
                raise ValueError(
                    f"Linear: {prefix}packed: expected {_describe(self.weight)}, "
                    f"got {_describe(stored)}"
                )
            # PyTorch hands each module a copy of the dictionary.
            state[f"{prefix}packed"], packing = stored
            del state[f"{prefix}packing"]
        super()._load_from_state_dict(state, prefix, *args)
        self.packing = packing


def _describe(weight: Packed) -> str:
    return f"{weight.packing.format} {[*weight.shape]} in {[*weight.bytes.shape]} bytes"


def _interleave(gate: Tensor | None, up: Tensor | None) -> Tensor | None:
    either = up if gate is None else gate
    if either is None:
        return None
    pair = [torch.zeros_like(either) if bias is None else bias for bias in (gate, up)]
    return torch.stack(pair, dim=-1).flatten()
