"""cuDNN's attention through PyTorch, on contiguous copies that have heads before tokens."""

from collections.abc import Callable

from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from dropforge._worker.errors import skip_unless

BACKEND = SDPBackend.CUDNN_ATTENTION


def prefill(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    scale: float,
    causal: bool,
    window: int,
    softcap: float,
) -> Callable[[], Tensor]:
    plain = sinks is None and window == 0 and softcap == 0
    skip_unless(plain, "PyTorch's attention has no sinks, window or softcap")
    skip_unless(not causal or q.shape[1] == k.shape[1], "its causal mask starts at the first key")
    q, k, v = (x.transpose(1, 2).contiguous() for x in (q, k, v))
    grouped = q.shape[1] != k.shape[1]

    def call() -> Tensor:
        with sdpa_kernel(BACKEND):
            out = scaled_dot_product_attention(
                q, k, v, is_causal=causal, scale=scale, enable_gqa=grouped
            )
        return out.transpose(1, 2)

    return call


def decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    k_lengths: Tensor,
    sinks: Tensor | None,
    scale: float,
    window: int,
) -> Callable[[], Tensor]:
    lengths = set(k_lengths.tolist())
    skip_unless(q.shape[1] == len(lengths) == 1, "it needs one token each, and equal lengths")
    (length,) = lengths
    k, v = (cache[page_table.long()].flatten(1, 2)[:, :length] for cache in (k_cache, v_cache))
    return prefill(q, k, v, sinks, scale, causal=False, window=window, softcap=0)
