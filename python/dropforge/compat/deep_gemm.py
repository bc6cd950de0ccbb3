"""DeepGEMM's dense FP8 product, with the conventions that it has on Hopper."""

import torch
from torch import Tensor

from dropforge import gemm
from dropforge.compat._options import refuse

__all__ = ["fp8_gemm_nt"]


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
        compiled_dims, disable_ue8m0_cast: Ignored; on Hopper they change no result.
    """
    refuse(c=c is not None)
    if recipe_a is None and recipe_b is None:
        rows_a, rows_b, columns = recipe or (1, 128, 128)
        recipe_a, recipe_b = (rows_a, columns), (rows_b, columns)
    elif recipe is not None or recipe_a is None or recipe_b is None:
        raise ValueError(
            "recipe: expected either it or both recipe_a and recipe_b, "
            f"got {recipe}, {recipe_a} and {recipe_b}"
        )
    gemm.multiply(_operand("a", *a, recipe_a), _operand("b", *b, recipe_b), out=d)


def _operand(name: str, codes: Tensor, scales: Tensor, block: tuple[int, int]) -> gemm.Quantized:
    # Plain bytes would be FP4, which DeepGEMM has only on Blackwell.
    if codes.dtype != torch.float8_e4m3fn:
        raise ValueError(f"{name}: expected float8_e4m3fn codes, got {codes.dtype}")
    return gemm.Quantized("fp8", codes, scales, "row_major", None, False, *block)
