"""An attention implementation for transformers: a maker of masks, and the function that reads them.

A mask that the kernels can follow becomes a `Visible`. Any other is made as for eager attention,
and its call goes to the model's own attention.
"""

import logging
import sys
from functools import cache as memoised
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn.functional import pad
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.utils.import_utils import is_tracing

from dropforge import attention
from dropforge.engines._transformers_modules import DTYPES

# The tensors that a layer passes on, and that are either read here or mean nothing to attention.
_KNOWN_TENSORS = {
    *("s_aux", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"),
    *("position_ids", "cache_position", "token_type_ids", "mm_token_type_ids"),
    *("labels", "shift_labels", "num_items_in_batch", "logits_to_keep"),
}

_log = logging.getLogger("dropforge.engines.transformers")


class Padding(NamedTuple):
    """Where each row's keys lie among L columns."""

    is_key: Tensor  # [B, L]
    counts: Tensor  # [B]
    # For one query, [B, L]: the keys' columns. For more, [B + 1]: where their one run starts.
    columns: Tensor
    rows: Tensor  # b * L, to go with `columns`
    q_lengths: Tensor | None = None  # up to the last query that is not padding


class Visible(NamedTuple):
    """Which keys the queries see, in place of a mask."""

    window: tuple[int, int]
    ends: Tensor | None = None  # [B]: the columns up to the last query, if there may be more
    padding: Padding | None = None

    # `generate` makes a static cache's masks first, and then handles them as 4-D tensors.
    @property
    def ndim(self) -> int:
        return 4

    def contiguous(self) -> "Visible":
        return self


def register(name: str) -> None:
    AttentionInterface.register(name, forward)
    AttentionMaskInterface.register(name, make_mask)


def make_mask(**call: Any) -> Any:
    """Takes the arguments of transformers' `sdpa_mask`."""
    given = call.get("attention_mask")
    if isinstance(given, Visible):
        return given
    window = _causal_window(call)
    if window is not None and given is None:
        return Visible(window, _ends(call))
    if call["q_length"] == 1:
        call.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
        mask: Any = masking_utils.sdpa_mask(**call)
        return Visible((-1, -1), None, _for_one_query(mask[:, 0, 0]))
    if window is not None and not is_tracing(given):
        visible = _for_padded_queries(call, window)
        if visible is not None:
            return visible
    return masking_utils.eager_mask(**call)


def _causal_window(call: dict[str, Any]) -> tuple[int, int] | None:
    """None unless the mask, but for padding, is causal with at most a sliding window."""
    # It is how transformers says that nothing is laid over the mask, and that the model leaves it
    # alone. It is also false for one query on a static cache.
    plain = call.get("allow_is_causal_skip", True)
    function = call.get("mask_function", masking_utils.causal_mask_function)
    if function is masking_utils.causal_mask_function:
        return attention.CAUSAL if plain or call["q_length"] == 1 else None
    size, config = call.get("local_size"), call.get("config")
    sliding = size is not None and size == getattr(config, "sliding_window", None)
    if plain and sliding and size != getattr(config, "attention_chunk_size", None):
        return call["local_size"] - 1, 0
    return None


def _ends(call: dict[str, Any]) -> Tensor | None:
    end = call.get("q_offset", 0) + (call["q_length"] - call.get("kv_offset", 0))
    if isinstance(end, Tensor):
        return end.expand(call["batch_size"])
    if end == call["kv_length"]:
        return None
    return torch.full((call["batch_size"],), end, device=call.get("device"))


def _for_one_query(is_key: Tensor) -> Padding:
    batch, length = is_key.shape
    columns = is_key.to(torch.uint8).argsort(dim=1, descending=True, stable=True)
    rows = torch.arange(0, batch * length, length, device=is_key.device)
    return Padding(is_key, is_key.sum(1), columns, rows[:, None])


def _for_padded_queries(call: dict[str, Any], window: tuple[int, int]) -> Visible | None:
    """None if a row has padding between its keys. This waits for the device."""
    batch, length, offset = call["batch_size"], call["kv_length"], call.get("kv_offset", 0)
    ends = _ends(call)
    end = length if ends is None else ends
    given: Any = masking_utils.prepare_padding_mask(call["attention_mask"], length, offset)
    is_key = given[:, offset : offset + length].bool().expand(batch, length)
    if ends is not None:
        is_key = is_key & (torch.arange(length, device=is_key.device) < ends[:, None])
    counts, starts = is_key.sum(1), is_key.to(torch.uint8).argmax(1)
    runs = (is_key & ~pad(is_key, (1, -1))).sum(1)
    is_full, is_whole = torch.stack([counts == end, runs <= 1]).all(1).tolist()
    if is_full:
        return Visible(window, ends)
    if not is_whole:
        return None
    rows = torch.arange(0, (batch + 1) * length, length, device=is_key.device)
    q_lengths = starts + counts - end + call["q_length"]
    return Visible(window, ends, Padding(is_key, counts, pad(starts, (0, 1)), rows, q_lengths))


def forward(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    **kwargs: Any,
) -> Any:
    """Takes [B, heads, L, D], and returns [B, L, heads, D] and no weights."""
    mask = _implied_mask(module, query, key, kwargs) if attention_mask is None else attention_mask
    if torch.is_autocast_enabled(device := query.device.type):
        dtype = torch.get_autocast_dtype(device)
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    offsets = kwargs.get("cu_seq_lens_q") if _is_one_row(mask, query, key) else None
    needs_eager = _needs_eager(module, kwargs)
    if reason := needs_eager or _unsupported(query, key, value, mask, offsets, kwargs):
        if not is_compiling():
            _log_once(reason)
        return _own_attention(module, query, key, value, mask, offsets, reason, kwargs)

    options: dict[str, Any] = {
        "scale": kwargs.get("scaling"),
        "window": mask.window,
        "softcap": kwargs.get("softcap") or 0.0,
        "sinks": kwargs.get("s_aux"),
    }
    q = query.transpose(1, 2)
    if mask.padding is not None:
        return _attend_padded(q, key, value, mask.padding, options), None
    k, v = key.transpose(1, 2), value.transpose(1, 2)
    if offsets is None:
        return attention.attend(q, k, v, k_lengths=mask.ends, **options), None
    out = q.new_zeros(q.shape[:-1] + v.shape[-1:])
    keys = attention.Ragged(offsets)
    attention.attend(q[0], k[0], v[0], keys, q_offsets=offsets, out=out[0], **options)
    return out, None


def _implied_mask(module: Any, query: Tensor, key: Tensor, kwargs: dict[str, Any]) -> Visible:
    """Without a mask, the layer says whether it is causal."""
    causal = kwargs.get("is_causal")
    if causal is None:
        causal = getattr(module, "is_causal", True)
    if kwargs.get("cu_seq_lens_q") is not None and query.shape[2] != key.shape[2]:
        raise ValueError("cu_seq_lens_q: Dropforge does not support continuous batching")
    size = kwargs.get("sliding_window")
    left = size - 1 if causal and size else -1
    return Visible((left, 0 if causal else -1))


def _is_one_row(mask: Any, query: Tensor, key: Tensor) -> bool:
    """Whether the call may be of packed sequences."""
    unpadded = isinstance(mask, Visible) and mask.padding is None
    return unpadded and query.shape[0] == 1 and query.shape[2] == key.shape[2]


def _attend_padded(
    q: Tensor, key: Tensor, value: Tensor, padding: Padding, options: dict[str, Any]
) -> Tensor:
    """Views the batch's keys as one list, in which row b starts at b * heads * L."""
    batch, heads, length, _ = key.shape
    size = ((batch - 1) * heads * length + length, heads)
    k, v = (
        x.contiguous().as_strided((*size, x.shape[3]), (x.shape[3], length * x.shape[3], 1))
        for x in (key, value)
    )
    places = torch.add(padding.columns, padding.rows, alpha=heads)
    if padding.q_lengths is None:
        keys = attention.PageTable(places)
        return attention.attend(
            q, k[:, None], v[:, None], keys, k_lengths=padding.counts, **options
        )
    return attention.attend(
        *(q, k, v, attention.Ragged(places)),
        q_lengths=padding.q_lengths,
        k_lengths=padding.counts,
        out=q.new_zeros(q.shape[:-1] + v.shape[-1:]),
        **options,
    )


def _needs_eager(module: Any, kwargs: dict[str, Any]) -> str | None:
    config = getattr(module, "config", None)
    if kwargs.get("output_attentions") or getattr(config, "output_attentions", False):
        return "it has output_attentions"
    for name, x in kwargs.items():
        if isinstance(x, Tensor) and name not in _KNOWN_TENSORS:
            return f"its attention has {name}"
    return None


def _unsupported(
    q: Tensor, k: Tensor, v: Tensor, mask: Any, offsets: Tensor | None, kwargs: dict[str, Any]
) -> str | None:
    inputs = (q, k, v, kwargs.get("s_aux"))
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs):
        return "its attention needs gradients; for inference, use torch.no_grad()"
    if kwargs.get("dropout"):
        return "its attention has dropout"
    if not isinstance(mask, Visible):
        return "its attention_mask is not causal over one run of tokens in each row"
    if mask.padding is not None and mask.padding.is_key.shape != (k.shape[0], k.shape[2]):
        return "its attention_mask is not for its keys"
    if offsets is None and kwargs.get("cu_seq_lens_q") is not None:
        return "its attention has cu_seq_lens_q with several rows, padding or cached keys"
    if q.dtype not in DTYPES or not q.dtype == k.dtype == v.dtype:
        return f"its attention is in {q.dtype}, {k.dtype} and {v.dtype}"
    if not (q.is_cuda or q.is_cpu):
        return f"its attention is on the {q.device.type} device"
    if k.shape[3] > 576 or v.shape[3] > 512:
        return f"its attention's head sizes are {k.shape[3]} and {v.shape[3]}, above 576 or 512"
    return None


@memoised
def _log_once(reason: str) -> None:
    _log.warning("Dropforge leaves this call, and any like it, to transformers: %s", reason)


def _own_attention(
    module: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Any,
    offsets: Tensor | None,
    reason: str,
    kwargs: dict[str, Any],
) -> Any:
    """PyTorch's where it will do, since that need not store the scores."""
    plain = kwargs.get("softcap") is None and kwargs.get("s_aux") is None
    use_sdpa = plain and _needs_eager(module, kwargs) is None
    if isinstance(mask, Visible):
        square = mask.ends is None and mask.padding is None and q.shape[2] == k.shape[2]
        if use_sdpa and square and offsets is None and mask.window[0] == -1:
            mask, kwargs = None, kwargs | {"is_causal": mask.window[1] == 0}
        else:
            mask = _dense(mask, q.shape[2], k, offsets)
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, q.new_zeros(()), torch.finfo(q.dtype).min)
    if use_sdpa:
        return sdpa_attention_forward(module, q, k, v, mask, **kwargs)
    eager = getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)
    if eager is None:
        raise ValueError(f"Dropforge cannot take this call, and finds no eager attention: {reason}")
    return eager(module, q, k, v, mask, **kwargs)


def _dense(visible: Visible, queries: int, k: Tensor, offsets: Tensor | None) -> Tensor:
    """[B, 1, Lq, Lk] flags."""
    batch, _, length, _ = k.shape
    columns = torch.arange(length, device=k.device)
    ends = length if visible.ends is None else visible.ends[:, None, None]
    distances = torch.arange(-queries, 0, device=k.device)[:, None] + ends - columns
    seen = torch.ones_like(distances, dtype=torch.bool)
    left, right = visible.window
    if left >= 0:
        seen = seen & (distances <= left)
    if right >= 0:
        seen = seen & (distances >= -right)
    if visible.padding is not None:
        seen = seen & visible.padding.is_key[:, None]
    if offsets is not None:
        sequences = torch.bucketize(columns, offsets, right=True)
        seen = seen & (sequences[:, None] == sequences)
    return seen.expand(batch, queries, length)[:, None]
