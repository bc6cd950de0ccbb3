"""Quantised weights under the names that checkpoints give them.

`tensors` maps names to tensors, as a state_dict or safetensors' `load_file` does. `prefix` is what
the names of one matrix share, such as "model.layers.0.mlp.up_proj". The names that follow it say
who made the checkpoint, and so what the tensors mean.
"""

from collections.abc import Mapping
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.types import Device

from dropforge import _errors, gemm
from dropforge.gemm import Format, Layout, Packed, Quantized

__all__ = ["Source", "export", "find", "find_bias", "load"]

Source = Literal[
    "gpt_oss", "gpt_oss_hf", "modelopt", "compressed_tensors", "deepseek_v3", "deepseek_v4"
]


class _Convention(NamedTuple):
    formats: tuple[Format, ...]
    codes: str
    scales: str
    separator: str = "."
    tensor_scale: str | None = None
    divides: bool = False
    tensor_scale_shape: tuple[int, ...] = ()
    block_axis: bool = False  # The codes are [..., R, K / 32, 16].
    fp4_dtype: torch.dtype = torch.uint8
    scale_dtype: torch.dtype | None = None

    def stem(self, prefix: str) -> str:
        prefix = prefix.removesuffix(self.separator)
        return prefix and prefix + self.separator


_CONVENTIONS: dict[Source, _Convention] = {
    "gpt_oss": _Convention(("mxfp4",), "blocks", "scales", block_axis=True),
    "gpt_oss_hf": _Convention(("mxfp4",), "blocks", "scales", separator="_", block_axis=True),
    "modelopt": _Convention(
        ("nvfp4", "mxfp4"), "weight", "weight_scale", tensor_scale="weight_scale_2"
    ),
    "compressed_tensors": _Convention(
        ("nvfp4", "mxfp4"),
        "weight_packed",
        "weight_scale",
        tensor_scale="weight_global_scale",
        divides=True,
        tensor_scale_shape=(1,),
    ),
    "deepseek_v3": _Convention(("fp8",), "weight", "weight_scale_inv"),
    "deepseek_v4": _Convention(
        ("mxfp4", "fp8"), "weight", "scale", fp4_dtype=torch.int8, scale_dtype=torch.float8_e8m0fnu
    ),
}

# These leave the weights' values alone. Any other name is refused, since it may not: a zero point,
# or AWQ's pre_quant_scale.
_BYSTANDERS = {
    *("bias", "weight_shape", "input_scale", "input_global_scale", "activation_scale"),
    *("output_scale", "k_scale", "v_scale", "k_bias", "v_bias"),
}
_FP4_DTYPES = torch.uint8, torch.int8, torch.float4_e2m1fn_x2
_FP8_BLOCKS = (128, 128), (32, 32), (1, 128), (1, 32)


@_errors.blaming
def load(
    tensors: Mapping[str, Tensor],
    prefix: str,
    *,
    up: str | None = None,
    expert: int | None = None,
    layout: Layout = "row_major",
    activations: torch.dtype = torch.bfloat16,
    device: Device = None,
) -> Packed:
    """Packs a checkpoint's matrix, or its batch of experts, for `gemm.multiply`.

    Args:
        up: The prefix of a gated pair's second matrix. `prefix` is then the gate's.
        expert, layout: As in `find`.
        activations: As in `gemm.pack`.
        device: Where to pack, and to leave the result. By default where the tensors are.
    """
    prefixes = [prefix] if up is None else [prefix, up]
    found = [find(tensors, each, expert=expert, layout=layout).to(device) for each in prefixes]
    try:
        return gemm.pack(*found, activations=activations)
    except ValueError as error:
        raise ValueError(f"weights.load: {' and '.join(prefixes)}: {error}") from None


@_errors.blaming
def find(
    tensors: Mapping[str, Tensor],
    prefix: str,
    *,
    expert: int | None = None,
    layout: Layout = "row_major",
) -> Quantized:
    """A view of a checkpoint's matrix, or of its batch of experts.

    Args:
        expert: Takes one matrix of a batch.
        layout: Names do not show that an engine has rearranged the tensors, so say so here.
    """
    convention = _recognise(tensors, prefix)
    stem = convention.stem(prefix)
    codes, scales = tensors[stem + convention.codes], tensors[stem + convention.scales]
    if convention.block_axis:
        if codes.dim() < 3 or codes.shape[-1] != 16:
            raise _error(stem + convention.codes, "a shape [..., R, K / 32, 16]", [*codes.shape])
        codes = codes.flatten(-2)
    tensor_scale = tensors.get(stem + convention.tensor_scale) if convention.tensor_scale else None
    if convention.tensor_scale and tensor_scale is None and scales.dtype == torch.float8_e4m3fn:
        expected = f"{stem}{convention.tensor_scale} beside the E4M3 scales of NVFP4"
        raise _error(prefix, expected, _names_under(tensors, prefix))

    if codes.dtype not in _FP4_DTYPES:
        scales = _with_all_axes(codes, scales)
    if expert is not None:
        if codes.dim() != 3 or not 0 <= expert < len(codes):
            raise _error(prefix, f"a batch that has expert {expert}", f"codes {[*codes.shape]}")
        if scales.shape[:1] != codes.shape[:1]:
            raise _error(prefix, f"scales for {len(codes)} experts", [*scales.shape])
        if tensor_scale is not None and tensor_scale.shape == codes.shape[:1]:
            tensor_scale = tensor_scale[expert]
        codes, scales = codes[expert], scales[expert]

    if codes.dtype not in _FP4_DTYPES:
        if scales.dtype in (torch.bfloat16, torch.float16):
            scales = scales.float()
        return Quantized("fp8", codes, scales, layout, tensor_scale, False, *_block(codes, scales))
    if tensor_scale is None:
        return Quantized("mxfp4", codes, scales, layout)
    return Quantized("nvfp4", codes, scales, layout, tensor_scale, convention.divides)


@_errors.blaming
def find_bias(
    tensors: Mapping[str, Tensor], prefix: str, *, expert: int | None = None
) -> Tensor | None:
    """The bias that goes with `find`'s matrix, if the checkpoint has one."""
    stem = _recognise(tensors, prefix).stem(prefix)
    # gpt-oss keeps mlp1_bias beside mlp1_weight.blocks.
    name = stem.removesuffix("weight.") + "bias" if stem.endswith("_weight.") else stem + "bias"
    bias = tensors.get(name)
    return bias if bias is None or expert is None or bias.dim() == 1 else bias[expert]


@_errors.blaming
def export(
    packed: Packed,
    prefix: str,
    source: Source,
    *,
    up: str | None = None,
    layout: Layout = "row_major",
) -> dict[str, Tensor]:
    """The inverse of `load`: the weights, bit for bit, with the names and dtypes of `source`.

    Args:
        up: A prefix for the odd rows. `prefix` then gets the even ones.
    """
    if source not in _CONVENTIONS:
        raise _error("source", f"one of {[*_CONVENTIONS]}", repr(source), "export")
    convention, packing = _CONVENTIONS[source], packed.packing
    if packing.format not in convention.formats:
        raise _error("source", f"one that stores {packing.format}", repr(source), "export")
    if packing.format == "nvfp4" and packing.divides != convention.divides:
        verb = "divides" if packing.divides else "multiplies"
        expected = f"one whose tensor scale {verb}, since a reciprocal would be rounded"
        raise _error("source", expected, repr(source), "export")
    if up is None:
        parts = {prefix: gemm.unpack(packed, layout=layout, scale_dtype=convention.scale_dtype)}
    else:
        pair = gemm.unpack_pair(packed, layout=layout, scale_dtype=convention.scale_dtype)
        parts = dict(zip((prefix, up), pair, strict=True))

    tensors = {}
    for name, part in parts.items():
        stem = convention.stem(name)
        codes = part.codes if part.format == "fp8" else part.codes.view(convention.fp4_dtype)
        tensors[stem + convention.codes] = (
            torch.unflatten(codes, -1, (-1, 16)) if convention.block_axis else codes
        )
        tensors[stem + convention.scales] = part.scales
        if part.tensor_scale is not None:
            shape = part.tensor_scale.shape or convention.tensor_scale_shape
            tensors[f"{stem}{convention.tensor_scale}"] = part.tensor_scale.view(shape)
    return tensors


def _error(name: str, expected: str, got: object, function: str = "load") -> ValueError:
    return ValueError(f"weights.{function}: {name}: expected {expected}, got {got}")


def _names_under(tensors: Mapping[str, Tensor], prefix: str) -> str:
    names = sorted(name for name in tensors if name.startswith(prefix))
    if not names:
        return f"no name with that prefix among {len(tensors)}"
    return ", ".join(names[:12]) + (f" and {len(names) - 12} more" if len(names) > 12 else "")


def _recognise(tensors: Mapping[str, Tensor], prefix: str) -> _Convention:
    for source, convention in _CONVENTIONS.items():
        stem = convention.stem(prefix)
        if stem + convention.codes not in tensors or stem + convention.scales not in tensors:
            continue
        known = {convention.codes, convention.scales, convention.tensor_scale, *_BYSTANDERS}
        for name in tensors:
            if name.startswith(stem) and name.removeprefix(stem) not in known:
                got = f"{name} too, which may change the weights"
                raise _error(prefix, f"the tensors of {source}", got)
        return convention
    pairs = [f"{c.separator}{c.codes} with {c.separator}{c.scales}" for c in _CONVENTIONS.values()]
    raise _error(prefix, f"names that end in {', or '.join(pairs)}", _names_under(tensors, prefix))


def _with_all_axes(codes: Tensor, scales: Tensor) -> Tensor:
    """FP8's scales for each matrix or each row, which checkpoints store without axes of 1."""
    if codes.dim() < 2:
        return scales
    *batch, rows, _ = codes.shape
    if scales.numel() == 1 and scales.dim() <= codes.dim():
        return scales.reshape(()).expand(*batch, 1, 1).contiguous()
    if scales.shape in ((*batch,), (*batch, 1), (*batch, rows)):
        return scales.reshape(*batch, -1, 1)
    return scales


def _block(codes: Tensor, scales: Tensor) -> tuple[int, int]:
    """The block that the scales' shape implies. Where two do, they mean the same."""
    for block in _FP8_BLOCKS:
        counts = [-(-size // step) for size, step in zip(codes.shape[-2:], block, strict=False)]
        if counts == [*scales.shape[-2:]]:
            return block
    if codes.dim() >= 2 and scales.shape[-2:] in ((1, 1), (codes.shape[-2], 1)):
        return codes.shape[-2] if scales.shape[-2] == 1 else 1, codes.shape[-1]
    return _FP8_BLOCKS[0]  # The library's check says what it expected of these.
