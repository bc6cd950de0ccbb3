"""Why a bank would miss Hopper's grouped kernel. It mirrors choose_path in src/gemm's plans."""

import torch
from torch import Tensor

from dropforge.gemm import Packed, Quantize, Quantized

_SIDE = 128


def packing_fields(bank: Packed) -> dict[str, str]:
    return dict(field.split("=") for field in bank.packing.text.split())


def fp8_blocks(shape: tuple[int, ...], block: tuple[int, int], halves: bool) -> str | None:
    """`halves`: the rows are a gate's and an up's, not interleaved."""
    (rows, columns), (height, width) = shape[-2:], block
    if width >= columns:
        return None
    if width % _SIDE or (height % _SIDE and height < rows):
        return f"FP8 blocks of {height} x {width}, which are not multiples of {_SIDE} x {_SIDE}"
    if halves and height < rows and rows // 2 % _SIDE:
        return f"FP8 blocks of {height} x {width} that halves of {rows // 2} rows cut"
    return None


def reason(
    bank: Tensor | Quantized | Packed, halves: bool, quantize: Quantize | None, inputs: torch.dtype
) -> str | None:
    """For a bank that `Experts.pack` has been through."""
    if len(bank.shape) != 3:
        return None  # The layer's checks say what is wrong.
    if isinstance(bank, Packed) and bank.packing.format != "fp8":
        return _fp4_scales(bank, inputs == torch.float16)
    piece = 8 if isinstance(bank, Tensor) else 16
    if bank.shape[-1] % piece:
        return f"K = {bank.shape[-1]}, which is no multiple of {piece}"
    if isinstance(bank, Tensor):
        return None
    if quantize in ("none", "mxfp4"):
        return f"FP8 weights with quantize={quantize!r}"
    if isinstance(bank, Packed):
        return fp8_blocks(bank.shape, bank.packing.block, halves)
    return fp8_blocks(bank.shape, (bank.block_rows, bank.block_columns), halves)


def _fp4_scales(bank: Packed, float16: bool) -> str | None:
    fields = packing_fields(bank)
    if fields["has_nan"] == "1":
        return "a NaN scale"
    if bank.packing.format == "nvfp4" or fields["folded"] == "1":
        return None
    lowest, highest = int(fields["lowest_scale"]), int(fields["highest_scale"])
    if highest > 128 and lowest - (highest - 128) < (104 if float16 else 64):
        return f"scale bytes as far apart as {lowest} and {highest}"
    return None
