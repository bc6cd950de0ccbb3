"""The exports of the sparse operators, and their registration as PyTorch operators."""

from dropforge import _native


def _selection(owner: str, absent: str = "") -> dict[str, str]:
    fields = {"k": f"Tensor{absent}", "indices": f"Tensor{absent}"}
    fields |= dict.fromkeys(["v", "k_rotary", "lengths", "starts", "ends"], "Tensor?")
    return {f"{owner}.{name}": kind for name, kind in (fields | {"run": f"SymInt{absent}"}).items()}


_INDEXER = {
    "q": "Tensor",
    "k": "Tensor",
    "k_scales": "Tensor?",
    "weights": "Tensor?",
    "lse": "Tensor?",
    "page_table": "Tensor?",
    "page_table.requests": "Tensor?",
    "scale": "float",
}
_RANGES = {"starts": "Tensor?", "lengths": "Tensor?", "group": "SymInt"}
_CHOICE = {
    "out": "Tensor(a!)",
    "counts": "Tensor?",
    "pinned.first": "SymInt",
    "pinned.last": "SymInt",
    "slots.page_table": "Tensor?",
    "slots.requests": "Tensor?",
    "page_size": "SymInt",
}

attend = _native.operator(
    "sparse_attend",
    "sparse.attend",
    {
        "q": "Tensor",
        "q_rotary": "Tensor?",
        **_selection("keys"),
        "extra_keys": "bool",
        **_selection("extra_keys", "?"),
        "out": "Tensor(a!)",
        "lse": "Tensor(b!)?",
        "max_logits": "Tensor(c!)?",
        "sinks": "Tensor?",
        "scale": "float?",
        "out_scale": "float",
        "gate": "Tensor?",
        "sigmoid": "bool",
        "accumulate": "bool",
        "lse_form.base_2": "bool",
        "lse_form.empty": "float",
    },
)
append = _native.operator(
    "sparse_append", "sparse.append", {"x": "Tensor", "slots": "Tensor", "cache": "Tensor(a!)"}
)
pool = _native.operator(
    "sparse_pool", "sparse.pool", {"cache": "Tensor", "slots": "Tensor", "out": "Tensor(a!)"}
)
score = _native.operator(
    "sparse_score",
    "sparse.score",
    _INDEXER | _RANGES | {"out": "Tensor(a!)", "clean": "bool", "from_start": "bool"},
)
top_k = _native.operator("sparse_top_k", "sparse.top_k", {"scores": "Tensor"} | _RANGES | _CHOICE)
select = _native.operator("sparse_select", "sparse.select", _INDEXER | _RANGES | _CHOICE)
nsa = _native.operator(
    "sparse_nsa",
    "sparse.nsa",
    {
        **dict.fromkeys(["q", "k", "v"], "Tensor"),
        "out": "Tensor(a!)",
        **dict.fromkeys(["offsets", "g_cmp", "g_slc", "g_swa"], "Tensor?"),
        **dict.fromkeys(["block_indices", "block_counts"], "Tensor?"),
        **dict.fromkeys(["max_blocks", "block_size", "window_size"], "SymInt"),
        "scale": "float?",
        "backend": "str",
    },
)
