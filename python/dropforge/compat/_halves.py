"""The two halves of a fused projection."""

from torch import Tensor


def halves(input: Tensor, dim: int = -1) -> tuple[Tensor, Tensor]:
    size = input.shape[dim]
    if size % 2:
        raise ValueError(f"input: expected an even size along axis {dim}, got {size}")
    return input.narrow(dim, 0, size // 2), input.narrow(dim, size // 2, size // 2)
