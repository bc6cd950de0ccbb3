"""DeepGEMM's dense FP8 product, its m-grouped ones and the indexer's scores, as they are on Hopper.

Rows of `d` that belong to no group are not written. `compiled_dims`, `disable_ue8m0_cast` and
`ensure_zero_padding` are ignored, since on Hopper they change no result.
"""

import torch
from torch import Tensor

from dropforge import _native, gemm, grouped
from dropforge.compat import _packed
from dropforge.compat._indexer import (
    fp8_mqa_logits,
    fp8_paged_mqa_logits,
    get_paged_mqa_logits_metadata,
)
from dropforge.compat._options import refuse

__all__ = [
    "bf16_m_grouped_gemm_nt_masked",
    "fp8_gemm_nt",
    "fp8_m_grouped_gemm_nt_masked",
    "fp8_mqa_logits",
    "fp8_paged_mqa_logits",
    "get_mk_alignment_for_contiguous_layout",
    "get_paged_mqa_logits_metadata",
    "m_grouped_bf16_gemm_nt_contiguous",
    "m_grouped_bf16_gemm_nt_masked",
    "m_grouped_fp8_fp4_gemm_nt_contiguous",
    "m_grouped_fp8_fp4_gemm_nt_masked",
    "m_grouped_fp8_gemm_nt_contiguous",
    "m_grouped_fp8_gemm_nt_masked",
]

_ALIGNMENT = 128
_MXFP4_BLOCK = 32


def fp8_gemm_nt(
    a: tuple[Tensor, Tensor],
    b: tuple[Tensor, Tensor],
    d: Tensor,
    c: Tensor | None = None,
    recipe: tuple[int, int, int] | None = None,
    recipe_a: tuple[int, int] | None = None,
    recipe_b: tuple[int, int] | None = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
) -> None:
    """Writes a @ b.T to d. The weights are not copied, and scales are used as they are.

    Args:
        a, b: float8_e4m3fn codes, [M, K] and [N, K], each with its float32 scales.
        recipe: The rows of a, the rows of b and the columns that share a scale. The default is
            (1, 128, 128).
        recipe_a, recipe_b: Instead of `recipe`, the rows and columns for each.
    """
    refuse(c=c is not None)
    recipe_a, recipe_b = _blocks(recipe, recipe_a, recipe_b)
    gemm.multiply(_operand("a", *a, recipe_a), _operand("b", *b, recipe_b), out=d)


def get_mk_alignment_for_contiguous_layout() -> int:
    return _ALIGNMENT


def m_grouped_fp8_fp4_gemm_nt_contiguous(
    a: tuple[Tensor, Tensor],
    b: tuple[Tensor, Tensor],
    d: Tensor,
    grouped_layout: Tensor,
    recipe: tuple[int, int, int] | None = None,
    recipe_a: tuple[int, int] | None = None,
    recipe_b: tuple[int, int] | None = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
    expected_m_for_psum_layout: int | None = None,
) -> None:
    """Writes each row of a, [M, K], times its group's matrix of b, [G, N, K], to d.

    Args:
        b: As in `fp8_gemm_nt`, or pairs of FP4 codes in int8, whose scales are powers of two. The
            first call with those keeps a packed copy.
        grouped_layout: Each row's group or -1, or with `use_psum_layout` each group's end.
    """
    layout, rows = "prefix_sums" if use_psum_layout else "contiguous", expected_m_for_psum_layout
    _quantized(a, b, d, layout, grouped_layout, rows or 0, *_blocks(recipe, recipe_a, recipe_b))


def m_grouped_fp8_fp4_gemm_nt_masked(
    a: tuple[Tensor, Tensor],
    b: tuple[Tensor, Tensor],
    d: Tensor,
    masked_m: Tensor,
    expected_m: int,
    recipe: tuple[int, int, int] | None = None,
    recipe_a: tuple[int, int] | None = None,
    recipe_b: tuple[int, int] | None = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
) -> None:
    """The same for the first masked_m[g] rows of each a[g], where a is [G, M, K]."""
    _quantized(a, b, d, "masked", masked_m, expected_m, *_blocks(recipe, recipe_a, recipe_b))


def m_grouped_bf16_gemm_nt_contiguous(
    a: Tensor,
    b: Tensor,
    d: Tensor,
    grouped_layout: Tensor,
    compiled_dims: str = "nk",
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
    expected_m_for_psum_layout: int | None = None,
) -> None:
    groups = _groups("prefix_sums" if use_psum_layout else "contiguous", grouped_layout)
    grouped.multiply(a, b, groups, expected_rows=expected_m_for_psum_layout or 0, out=d)


def m_grouped_bf16_gemm_nt_masked(
    a: Tensor, b: Tensor, d: Tensor, masked_m: Tensor, expected_m: int, compiled_dims: str = "nk"
) -> None:
    grouped.multiply(a, b, grouped.Masked(masked_m), expected_rows=expected_m, out=d)


m_grouped_fp8_gemm_nt_contiguous = m_grouped_fp8_fp4_gemm_nt_contiguous
m_grouped_fp8_gemm_nt_masked = fp8_m_grouped_gemm_nt_masked = m_grouped_fp8_fp4_gemm_nt_masked
bf16_m_grouped_gemm_nt_masked = m_grouped_bf16_gemm_nt_masked


def _blocks(
    recipe: tuple[int, int, int] | None,
    recipe_a: tuple[int, int] | None,
    recipe_b: tuple[int, int] | None,
) -> tuple[tuple[int, int], tuple[int, int]]:
    if recipe_a is None and recipe_b is None:
        rows_a, rows_b, columns = recipe or (1, 128, 128)
        recipe_a, recipe_b = (rows_a, columns), (rows_b, columns)
    elif recipe is not None or recipe_a is None or recipe_b is None:
        raise ValueError(
            "recipe: expected either it or both recipe_a and recipe_b, "
            f"got {recipe}, {recipe_a} and {recipe_b}"
        )
    return recipe_a, recipe_b


def _groups(layout: str, index: Tensor) -> grouped.Groups:
    if layout == "masked":
        return grouped.Masked(index)
    if layout == "prefix_sums":
        return grouped.PrefixSums(index, _ALIGNMENT)
    return grouped.Contiguous(index, _ALIGNMENT)


def _quantized(
    a: tuple[Tensor, Tensor],
    b: tuple[Tensor, Tensor],
    d: Tensor,
    layout: str,
    index: Tensor,
    expected_rows: int,
    block_a: tuple[int, int],
    block_b: tuple[int, int],
) -> None:
    if b[0].dtype in (torch.int8, torch.uint8):
        _by_fp4[_native.route(d)](*a, *b, d, layout, index, expected_rows, *block_a, *block_b)
    else:
        operands = _operand("a", *a, block_a), _operand("b", *b, block_b)
        grouped.multiply(*operands, _groups(layout, index), expected_rows=expected_rows, out=d)


def _run_by_fp4(
    a: Tensor,
    a_scales: Tensor,
    b: Tensor,
    b_scales: Tensor,
    d: Tensor,
    layout: str,
    index: Tensor,
    expected_rows: int,
    a_rows: int,
    a_columns: int,
    b_rows: int,
    b_columns: int,
) -> None:
    left, block = _operand("a", a, a_scales, (a_rows, a_columns)), (b_rows, b_columns)
    right = _packed.once(lambda: _pack_fp4(b, b_scales, *block), block, b, b_scales)
    grouped.multiply(left, right, _groups(layout, index), expected_rows=expected_rows, out=d)


_by_fp4 = _native.python_operator(
    "deep_gemm_by_fp4",
    {
        "a": "Tensor",
        "a_scales": "Tensor",
        "b": "Tensor",
        "b_scales": "Tensor",
        "d": "Tensor(a!)",
        "layout": "str",
        "index": "Tensor",
        "expected_rows": "SymInt",
        "a_rows": "int",
        "a_columns": "int",
        "b_rows": "int",
        "b_columns": "int",
    },
    _run_by_fp4,
)


def _pack_fp4(codes: Tensor, scales: Tensor, rows: int, columns: int) -> gemm.Packed:
    """As MXFP4, whose blocks must each lie inside one of `rows` by `columns`."""
    if rows < 1 or columns < 1 or columns % _MXFP4_BLOCK:
        raise ValueError(f"recipe_b: expected columns in a multiple of 32, got {rows, columns}")
    if codes.dim() != 3:
        raise ValueError(f"b: expected codes of 3 axes, got {[*codes.shape]}")
    count, n, k = *codes.shape[:2], 2 * codes.shape[2]
    shape = [count, -(-n // rows), -(-k // columns)]
    if [*scales.shape] != shape:
        raise ValueError(f"b: expected scales of shape {shape}, got {[*scales.shape]}")
    if scales.dtype == torch.float32:
        bits = scales.view(torch.int32)
        if (bits & ~(0xFF << 23)).any():
            raise ValueError("b: expected FP4 scales that are powers of two, got others")
        scales = (bits >> 23).byte()
    elif scales.dtype not in (torch.uint8, torch.float8_e8m0fnu):
        raise ValueError(f"b: expected scales in float32 or E8M0, got {scales.dtype}")
    each_row = scales.view(torch.uint8).repeat_interleave(rows, 1)[:, :n]
    each_block = each_row.repeat_interleave(columns // _MXFP4_BLOCK, 2)[..., : k // _MXFP4_BLOCK]
    return gemm.pack(gemm.Quantized("mxfp4", codes, each_block), activations=torch.float8_e4m3fn)


def _operand(name: str, codes: Tensor, scales: Tensor, block: tuple[int, int]) -> gemm.Quantized:
    # Plain bytes would be FP4, which only the weights of a grouped product may be.
    if codes.dtype != torch.float8_e4m3fn:
        raise ValueError(f"{name}: expected float8_e4m3fn codes, got {codes.dtype}")
    return gemm.Quantized("fp8", codes, scales, "row_major", None, False, *block)
