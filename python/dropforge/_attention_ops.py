"""The exports of attention, and their registration as PyTorch operators."""

from collections.abc import Sequence

from torch import Tensor

from dropforge import _native

attend = _native.operator(
    "attention_attend",
    "attention.attend",
    {
        "q": "Tensor",
        "k": "Tensor",
        "v": "Tensor",
        "out": "Tensor(a!)",
        "lse": "Tensor(b!)?",
        "keys": "str",
        "keys.index": "Tensor?",
        "keys.pages": "Tensor?",
        "keys.last_page_lengths": "Tensor?",
        "q_offsets": "Tensor?",
        "q_lengths": "Tensor?",
        "k_lengths": "Tensor?",
        "new_keys": "SymInt",
        "max_q_length": "SymInt",
        "rotary.q": "Tensor?",
        "rotary.k": "Tensor?",
        "scale": "float?",
        "window.left": "SymInt",
        "window.right": "SymInt",
        "softcap": "float",
        "sinks": "Tensor?",
        "k_scales": "Tensor?",
        "v_scales": "Tensor?",
        "out_scale": "float",
        "lse_form.base_2": "bool",
        "lse_form.empty": "float",
        "max_sms": "SymInt",
        "backend": "str",
    },
)

_merge = _native.load("attention_merge", "attention.merge", ["out", "lse", "sinks"])


def _merge_list(
    out: Tensor,
    lse: Tensor | None,
    sinks: Tensor | None,
    base_2: bool,
    empty: float,
    partials: Sequence[Tensor],
) -> None:
    _merge(out, lse, sinks, base_2, empty, *partials)


merge = _native.python_operator(
    "attention_merge",
    {
        "out": "Tensor(a!)",
        "lse": "Tensor(b!)?",
        "sinks": "Tensor?",
        "base_2": "bool",
        "empty": "float",
        "partials": "Tensor[]",
    },
    _merge_list,
)

rope_and_append = _native.operator(
    "attention_rope_and_append",
    "attention.rope_and_append",
    {
        "q": "Tensor?",
        "k": "Tensor?",
        "v": "Tensor?",
        "q_out": "Tensor(a!)?",
        "k_out": "Tensor(b!)?",
        "positions": "Tensor?",
        "rotation": "bool",
        "rotation.cos": "Tensor?",
        "rotation.sin": "Tensor?",
        "rotation.interleaved": "bool?",
        "cache": "bool",
        "cache.k": "Tensor(c!)?",
        "cache.v": "Tensor(d!)?",
        "cache.slots": "Tensor?",
        "cache.page_table": "Tensor?",
        "cache.k_scale": "Tensor?",
        "cache.v_scale": "Tensor?",
    },
)
