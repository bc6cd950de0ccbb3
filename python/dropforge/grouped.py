"""The products of a mixture of experts. Each row of `a` meets one of E matrices:

    out[row] = a[row] @ b[expert of that row].T + bias[expert of that row]

Which rows an expert has is read on the device, so a captured call follows the routing. Indices are
int32 or int64, and whatever is out of range counts as padding. A row of `out` that no expert has is
not written. A wrong argument raises ValueError before anything is written.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from dropforge import Backend, _errors, _grouped_ops, _native, _operands
from dropforge.gemm import Packed, Quantize, Quantized

__all__ = [
    "Bank",
    "Choices",
    "Contiguous",
    "Gate",
    "Gathered",
    "Groups",
    "Masked",
    "Offsets",
    "Order",
    "PrefixSums",
    "multiply",
    "multiply_list",
    "suitable_block_size",
]

Bank = Packed | Quantized | Tensor
Order = Literal["interleaved", "gate_first", "up_first"]


class Contiguous(NamedTuple):
    """DeepGEMM's layout for prefill: each expert's rows start at a multiple of `alignment`."""

    row_experts: Tensor  # [M]. A row whose expert is not that of its block's first is padding.
    alignment: int = 128


class PrefixSums(NamedTuple):
    """The same rows by their ends: expert e has those from ends[e - 1], rounded up, to ends[e]."""

    ends: Tensor  # [E]
    alignment: int = 128


class Masked(NamedTuple):
    """What DeepEP hands over: `a` is [E, M, K], and `out` is [E, M, N]."""

    counts: Tensor  # [E]: how many of its M rows each expert has


class Offsets(NamedTuple):
    """Expert e has the rows from offsets[e] to offsets[e + 1]."""

    offsets: Tensor  # [E + 1]


class Gathered(NamedTuple):
    """A `moe.Alignment`. `out` is [M * top_k, N], and its row `slot` is of a[slot // top_k]."""

    slots: Tensor
    block_experts: Tensor
    total: Tensor
    block_size: int
    top_k: int = 1
    first_expert: int = 0  # what `block_experts` calls b's first matrix


class Choices(NamedTuple):
    """A router's ids, up to 2048 of them, which the kernel sorts for itself.

    `out` has a row for each slot, token * top_k + j, and `a` for each token or for each slot.
    """

    ids: Tensor  # [T, top_k]
    expert_map: Tensor | None = None  # Either a vector that gives each id its matrix, or -1,
    first_expert: int = 0  # or the id of b's first matrix.


Groups = Contiguous | PrefixSums | Masked | Offsets | Gathered | Choices


class Gate(NamedTuple):
    """Joins two of b's rows in one column of `out`, where g = min(gate, limit):

        g * sigmoid(alpha * g) * (clamp(up, -limit, limit) + offset)

    The defaults are SwiGLU. gpt-oss has 1.702, 7 and 1, and DeepSeek-V4 a limit of 10.

    Attributes:
        order: Of b's rows, and of the bias. Hopper's kernel takes packed FP4 only "interleaved",
            which is how `gemm.pack` lays out a pair.
    """

    order: Order
    alpha: float = 1.0
    limit: float | None = None
    offset: float = 0.0


def multiply(
    a: Tensor | Quantized,
    b: Bank,
    groups: Groups,
    *,
    bias: Tensor | None = None,
    gate: Gate | None = None,
    input_weights: Tensor | None = None,
    quantize: Quantize | None = None,
    expected_rows: int = 0,
    out: Tensor | None = None,
    dtype: torch.dtype | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """Multiplies each expert's rows by its matrix, and returns `out`.

    Args:
        a: [M, K], or [E, M, K] with Masked. A tensor is bfloat16 or float16.
        b: [E, N, K]. Hopper's kernel takes FP4 packed, and FP8 and tensors as they are if K is
            contiguous. A tensor has the dtype of `a`, which is then not quantised.
        bias: [E, N] or [N], of any floating dtype.
        gate: With it `out` has N / 2 columns.
        input_weights: [M, top_k], with Gathered or Choices: what each slot multiplies its row by.
        expected_rows: For an expert that has any. It affects only speed, and 0 takes the rows to be
            spread over all E.
        quantize, out, dtype, backend: As in `gemm.multiply`. A new `out` is not zeroed.
    """
    try:
        layout = _layout_fields(groups)
        if out is None:
            out = _new_output(a, b, groups, gate is not None, dtype)
        _grouped_ops.multiply[_native.route(out)](
            *_operands.fields(a), *_operands.fields(b), out, *layout, bias, gate is not None,
            *((None, None, None, None) if gate is None else gate), input_weights, expected_rows,
            quantize, backend,
        )  # fmt: skip
    except Exception:
        _errors.blame(multiply)
        raise
    return out


def multiply_list(
    a: Sequence[Tensor | Quantized],
    b: Sequence[Packed | Quantized],
    *,
    bias: Sequence[Tensor | None] | None = None,
    gated: bool = False,
    quantize: Quantize | None = None,
    out: Sequence[Tensor] | None = None,
    dtype: torch.dtype | None = None,
    backend: Backend = "auto",
) -> list[Tensor]:
    """`gemm.multiply` of each a[i] and b[i], on one device. Their M, N and K may all differ."""
    try:
        name = "grouped.multiply_list"
        for key, given in (("b", b), ("bias", bias), ("out", out)):
            if given is not None and len(given) != len(a):
                raise ValueError(f"{name}: {key}: expected {len(a)} elements, got {len(given)}")
        results: list[Tensor] = []
        arguments: list[object] = []
        for i, x in enumerate(a):
            if out is None:
                like = _operands.leader(name, f"a[{i}]", x, 2)
                columns = _columns(name, f"b[{i}]", b[i], gated)
                y = like.new_empty(like.shape[0], columns, dtype=_operands.result_dtype(x, dtype))
            else:
                y = out[i]
            results.append(y)
            product = (
                *_operands.fields(x), *_operands.fields(b[i]), y, None if bias is None else bias[i],
                gated, quantize, backend,
            )  # fmt: skip
            if _native.is_traced(y):
                _grouped_ops.multiply_list[1](*product)
            else:
                arguments += product
        if arguments:
            _grouped_ops.multiply_list[0](*arguments)
    except Exception:
        _errors.blame(multiply_list)
        raise
    return results


def suitable_block_size(expected_rows: int) -> int:
    """The fastest for Gathered, if an expert has about this many rows. It cannot be compiled."""
    size: int = _grouped_ops.suitable_block_size(expected_rows)
    return size


def _layout_fields(groups: Groups) -> tuple[object, ...]:
    if isinstance(groups, Choices):
        return "choices", groups.ids, groups.expert_map, None, groups.first_expert, None, None
    if isinstance(groups, Masked):
        return "masked", groups.counts, None, None, None, None, None
    if isinstance(groups, Gathered):
        return "gathered", *groups
    if isinstance(groups, Offsets):
        return "offsets", groups.offsets, None, None, None, None, None
    if isinstance(groups, Contiguous):
        return "contiguous", groups.row_experts, None, None, groups.alignment, None, None
    return "prefix_sums", groups.ends, None, None, groups.alignment, None, None


def _columns(operator: str, name: str, b: Bank, gated: bool) -> int:
    shape = b.shape
    if len(shape) < 2:
        raise ValueError(f"{operator}: {name}: expected 2 or 3 axes, got {[*shape]}")
    return shape[-2] // 2 if gated else shape[-2]


def _new_output(
    a: Tensor | Quantized, b: Bank, groups: Groups, gated: bool, dtype: torch.dtype | None
) -> Tensor:
    name = "grouped.multiply"
    like = _operands.leader(name, "a", a, 3 if isinstance(groups, Masked) else 2)
    *leading, rows, _ = like.shape
    if isinstance(groups, Choices):
        rows = _operands.leader(name, "ids", groups.ids, 2).numel()
    elif isinstance(groups, Gathered):
        if not isinstance(groups.top_k, (int, torch.SymInt)) or not 1 <= groups.top_k <= 1 << 30:
            raise ValueError(f"{name}: top_k: expected a positive integer, got {groups.top_k!r}")
        rows *= groups.top_k
    columns = _columns(name, "b", b, gated)
    return like.new_empty(*leading, rows, columns, dtype=_operands.result_dtype(a, dtype))
