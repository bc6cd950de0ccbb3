"""PyTorch's own operators."""

from collections.abc import Callable

from torch import Tensor
from torch.nn.functional import grouped_mm, scaled_dot_product_attention


def attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Callable[[], Tensor]:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))  # It wants heads before tokens.
    return lambda: scaled_dot_product_attention(q, k, v, attn_mask=bias).transpose(1, 2)


def grouped_bf16_offsets(a: Tensor, b: Tensor, offsets: Tensor) -> Callable[[], Tensor]:
    ends = offsets[1:].clone()
    return lambda: grouped_mm(a, b.mT, offs=ends)
