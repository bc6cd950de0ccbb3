"""Matrix products with FP4 and FP8 weights, and the conversions to and from those formats:

    out[M, N] = a[M, K] @ b[N, K].T + bias

Weights are never re-rounded, no decoded copy of them is made, and sums are kept in fp32. A batch of
L matrices has a first axis L on every tensor. The functions run on the tensors' device and
PyTorch's current stream, and record no gradients. A wrong argument raises ValueError before
anything is written.
"""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.types import Device

from dropforge import Backend, _errors, _gemm_ops, _native

__all__ = [
    "Format",
    "Layout",
    "Packed",
    "Packing",
    "Quantize",
    "Quantized",
    "Rule",
    "dequantize",
    "multiply",
    "pack",
    "quantize",
    "unpack",
    "unpack_pair",
]

Format = Literal["mxfp4", "nvfp4", "fp8"]
Layout = Literal["row_major", "swizzled_scales", "aiter"]
Rule = Literal["free", "floor", "even", "ceil"]
Quantize = Literal["none", "mxfp4", "fp8_per_token", "fp8_per_128"]

_K_STEPS = {"mxfp4": 32, "nvfp4": 16, "fp8": 1}


class Quantized(NamedTuple):
    """A matrix [R, K] of codes and scales, as checkpoints and engines hold it.

    A tensor of one-byte elements has the dtype of what it holds, or is uint8 or int8.

    Attributes:
        format: "mxfp4" has an E8M0 scale for each 32 of a row, and "nvfp4" an E4M3 one for each 16.
            "fp8" has E4M3 codes, and a float32 or E8M0 scale for each block.
        codes: [R, K] of FP8, or [R, K / 2] of FP4 with even k in the low nibble.
        scales: A row for each row of blocks, and a column for each block of a row.
        layout: For FP4. "swizzled_scales" are in Blackwell's 128 x 4 tiles, and padded to whole
            ones; they may be flat. "aiter" is MXFP4 in that library's (16, 16) shuffle, with scales
            padded to multiples of 32 rows and 8 columns. Padding may hold anything.
        tensor_scale: For NVFP4: float32, with one element or one for each matrix of a batch.
        divides: Values are divided by `tensor_scale`, not multiplied by it.
        block_rows, block_columns: For FP8. K or more columns give a row one scale.
    """

    format: Format
    codes: Tensor
    scales: Tensor
    layout: Layout = "row_major"
    tensor_scale: Tensor | None = None
    divides: bool = False
    block_rows: int = 1
    block_columns: int = 128

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the values."""
        *leading, columns = self.codes.shape
        return (*leading, columns if self.format == "fp8" else 2 * columns)

    def to(self, device: Device) -> "Quantized":
        tensor_scale = None if self.tensor_scale is None else self.tensor_scale.to(device=device)
        return self._replace(
            codes=self.codes.to(device=device),
            scales=self.scales.to(device=device),
            tensor_scale=tensor_scale,
        )


class Packing(NamedTuple):
    """What packed bytes hold. The library reads only `text`, which starts with the version."""

    text: str
    format: Format
    shape: tuple[int, ...]
    block: tuple[int, int]
    divides: bool

    @staticmethod
    def parse(text: str) -> "Packing":
        """Raises ValueError for a version that this release cannot read."""
        _gemm_ops.check_packing(text)
        fields = dict(field.split("=") for field in text.split())
        axes = ("batch", "rows", "columns") if fields["batched"] == "1" else ("rows", "columns")
        return Packing(
            text,
            fields["format"],  # type: ignore[arg-type]
            tuple(int(fields[axis]) for axis in axes),
            (int(fields["block_rows"]), int(fields["block_columns"])),
            fields["divides"] == "1",
        )


class Packed(NamedTuple):
    """Weights in the order that the kernels read them. The bytes are the same on every device."""

    bytes: Tensor
    packing: Packing

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the values."""
        return self.packing.shape

    def to(self, device: Device) -> "Packed":
        return Packed(self.bytes.to(device=device), self.packing)

    def state_dict(self, prefix: str = "") -> dict[str, Tensor]:
        """Two uint8 vectors, which safetensors can store: the bytes, and the packing's text."""
        text = torch.tensor([*self.packing.text.encode()], dtype=torch.uint8, device="cpu")
        return {f"{prefix}packed": self.bytes, f"{prefix}packing": text}

    @staticmethod
    def from_state_dict(tensors: Mapping[str, Tensor], prefix: str = "") -> "Packed":
        """The inverse of `state_dict`. It copies the bytes only if a file left them misaligned."""
        names = f"{prefix}packed", f"{prefix}packing"
        for name in names:
            found = tensors[name].dtype if name in tensors else "no such name"
            if found != torch.uint8:
                raise ValueError(f"gemm.Packed: {name}: expected a uint8 tensor, got {found}")
        data, text = (tensors[name] for name in names)
        packing = Packing.parse(bytes(text.flatten().tolist()).decode(errors="replace"))
        return Packed(data.clone() if data.data_ptr() % 16 else data, packing)


def quantize(
    x: Tensor,
    format: Format,
    rule: Rule | None = None,
    *,
    layout: Layout = "row_major",
    block: tuple[int, int] = (1, 128),
    tensor_scale: Tensor | None = None,
    divides: bool = False,
) -> Quantized:
    """Rounds to the nearest code, ties to even. A block with a NaN or an infinity decodes to NaN.

    Args:
        x: [R, K] or [L, R, K], with any floating dtype and strides.
        rule: How a block's scale follows from its largest magnitude. MXFP4 takes "even", the
            default, "floor" or "ceil". NVFP4 and FP8 default to "free", and FP8 takes "ceil" too,
            for powers of two.
        block: The rows and columns that share a scale of FP8.
        tensor_scale, divides: For NVFP4, as in `Quantized`. By default each matrix gets the scale
            that divides: 2688 over its largest magnitude.
    """
    try:
        shape = _shape("gemm.quantize", "x", x)
        if format not in _K_STEPS:
            raise ValueError(
                f"gemm.quantize: format: expected one of {(*_K_STEPS,)}, got {format!r}"
            )
        if shape[-1] % _K_STEPS[format]:
            raise ValueError(
                f"gemm.quantize: x: expected a K that cuts no scale block, got {shape[-1]}"
            )
        route = _native.route(x)
        if format == "nvfp4" and tensor_scale is None:
            tensor_scale, divides = x.new_empty(shape[:-2], dtype=torch.float32), True
            _gemm_ops.choose_tensor_scale[route](x, tensor_scale)
        codes, scales = _allocate(x, format, shape, layout, block)
        out = Quantized(format, codes, scales, layout, tensor_scale, divides, *block)
        _gemm_ops.quantize[route](x, *out, rule or ("even" if format == "mxfp4" else "free"))
    except Exception:
        _errors.blame(quantize)
        raise
    return out


def dequantize(
    x: Quantized, *, out: Tensor | None = None, dtype: torch.dtype = torch.bfloat16
) -> Tensor:
    """Rounds each value to `dtype`, or to that of `out`, which may have any strides."""
    try:
        if out is None:
            _shape("gemm.dequantize", "x.codes", x.codes)
            out = x.codes.new_empty(x.shape, dtype=dtype)
        _gemm_ops.dequantize[_native.route(out)](*x, out)
    except Exception:
        _errors.blame(dequantize)
        raise
    return out


@_errors.blaming
def pack(
    weights: Quantized, up: Quantized | None = None, *, activations: torch.dtype = torch.bfloat16
) -> Packed:
    """Rearranges weights for `multiply`, losslessly. For load time: it waits for the stream.

    Args:
        up: For FP4, the second matrix of a gated pair. The rows of the two alternate.
        activations: bfloat16 or float16, which give the same bytes, though float16 refuses weights
            that it cannot hold exactly; or float8_e4m3fn, which NVFP4 does not take.
    """
    args = *weights, *([None] if up is None else up), str(activations).removeprefix("torch.")
    data = weights.codes.new_empty(_gemm_ops.packed_bytes(*args), dtype=torch.uint8)
    return Packed(data, Packing.parse(_gemm_ops.pack(*args, data)))


@_errors.blaming
def unpack(
    packed: Packed, *, layout: Layout = "row_major", scale_dtype: torch.dtype | None = None
) -> Quantized:
    """Every code and scale, bit for bit, in any layout. Padding is zero.

    Args:
        scale_dtype: By default uint8 for MXFP4, float8_e4m3fn for NVFP4 and float32 for FP8, which
            can have float8_e8m0fnu instead if its scales are powers of two.
    """
    weights = _room_for(packed, 1, layout, scale_dtype)
    _gemm_ops.unpack(packed.bytes, packed.packing.text, *weights, None)
    return weights


@_errors.blaming
def unpack_pair(
    packed: Packed, *, layout: Layout = "row_major", scale_dtype: torch.dtype | None = None
) -> tuple[Quantized, Quantized]:
    """As `unpack`, but the even rows and the odd rows apart: the gate and up of a gated pair."""
    gate, up = (_room_for(packed, 2, layout, scale_dtype) for _ in range(2))
    _gemm_ops.unpack(packed.bytes, packed.packing.text, *gate, *up)
    return gate, up


def multiply(
    a: Tensor | Quantized,
    b: Packed | Quantized,
    *,
    bias: Tensor | None = None,
    gated: bool = False,
    quantize: Quantize | None = None,
    out: Tensor | None = None,
    dtype: torch.dtype | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """Computes a @ b.T + bias, and returns `out`.

    Args:
        a: [M, K]. A tensor is bfloat16 or float16, with any strides.
        b: [N, K]. Hopper's kernels take Packed weights, and two kinds as they are: FP8, and aiter's
            layout with `quantize="mxfp4"`. Weights packed for FP8 activations take no others.
        bias: [N] or [L, N], of any floating dtype.
        gated: `out` is [M, N / 2], and its column i is silu(column 2 i) * (column 2 i + 1).
        quantize: What the call does to a 16-bit `a` first: MXFP4 by the rule "even", or FP8 with a
            scale for each row or for each 128 of a row. The default is "fp8_per_128" if `b` is FP8
            or was packed for FP8, which is how engines run those, and otherwise "none".
        out: [M, N], with any floating dtype and strides.
        dtype: Of a new `out`. By default that of `a`, or bfloat16 if `a` is Quantized.
        backend: "general" keeps to the GPU kernels that need nothing of Hopper.
    """
    try:
        if out is None:
            out = _new_output(a, b, gated, dtype)
        route = _native.route(out)
        if isinstance(a, Quantized):
            left: Sequence[object] = a
            by_packed, by_quantized = _gemm_ops.multiply[1]
        else:
            left = (a,)
            by_packed, by_quantized = _gemm_ops.multiply[0]
        if isinstance(b, Packed):
            by_packed[route](*left, b.bytes, b.packing.text, out, bias, gated, quantize, backend)
        else:
            by_quantized[route](*left, *b, out, bias, gated, quantize, backend)
    except Exception:
        _errors.blame(multiply)
        raise
    return out


def _shape(operator: str, name: str, x: Tensor) -> torch.Size:
    shape = x.shape
    if not 2 <= len(shape) <= 3:
        raise ValueError(f"{operator}: {name}: expected 2 axes, or 3 for a batch, got {len(shape)}")
    return shape


def _new_output(
    a: Tensor | Quantized, b: Packed | Quantized, gated: bool, dtype: torch.dtype | None
) -> Tensor:
    if isinstance(a, Quantized):
        a, name, dtype = a.codes, "a.codes", dtype or torch.bfloat16
    else:
        name = "a"
    *leading, _ = _shape("gemm.multiply", name, a)
    if not isinstance(b, Packed):
        _shape("gemm.multiply", "b.codes", b.codes)
    columns = b.shape[-2] // 2 if gated else b.shape[-2]
    # Sizes given one by one are parsed faster than a tuple.
    return a.new_empty(*leading, columns, dtype=dtype)


def _round_up(size: int, step: int) -> int:
    return (size + step - 1) // step * step


def _allocate(
    like: Tensor,
    format: Format,
    shape: Sequence[int],
    layout: Layout,
    block: tuple[int, int],
    scale_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Codes and scales for values of this shape, padded as torchao and aiter pad them."""
    *batch, rows, columns = shape
    if format == "fp8":
        codes = like.new_empty(shape, dtype=torch.float8_e4m3fn)
        height, width = (max(size, 1) for size in block)
        blocks = (rows + height - 1) // height, (columns + width - 1) // width
        return codes, like.new_empty((*batch, *blocks), dtype=scale_dtype or torch.float32)
    codes = like.new_empty((*batch, rows, columns // 2), dtype=torch.uint8)
    width, dtype = _K_STEPS[format], torch.float8_e4m3fn if format == "nvfp4" else torch.uint8
    if layout == "row_major":
        return codes, like.new_empty((*batch, rows, columns // width), dtype=scale_dtype or dtype)
    tile = (256, 8) if layout == "aiter" else (128, 4)
    blocks = _round_up(rows, tile[0]), _round_up(columns // width, tile[1])
    return codes, like.new_zeros((*batch, *blocks), dtype=scale_dtype or dtype)


def _room_for(
    packed: Packed, parts: int, layout: Layout, scale_dtype: torch.dtype | None
) -> Quantized:
    data, (_, format, (*batch, rows, columns), block, divides) = packed
    shape = *batch, rows // parts, columns
    codes, scales = _allocate(data, format, shape, layout, block, scale_dtype)
    tensor_scale = data.new_empty(batch, dtype=torch.float32) if format == "nvfp4" else None
    return Quantized(format, codes, scales, layout, tensor_scale, divides, *block)
