"""Every public function answers an argument of the wrong type with the same ValueError."""

import inspect
import re
from typing import get_args

import numpy as np
import pytest
import torch

import dropforge
from dropforge import (
    attention,
    dense,
    experts,
    gdn,
    gdn_parallel,
    gemm,
    grouped,
    moe,
    rowwise,
    sparse,
    weights,
)


def floats(*shape, dtype=torch.bfloat16):
    return torch.ones(shape, dtype=dtype)


def ints(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def fp32(*shape):
    return floats(*shape, dtype=torch.float32)


X, HEADS, CACHE = floats(2, 32), floats(2, 1, 32), floats(1, 2, 1, 32)
QKV = {"q": HEADS, "k": HEADS, "v": HEADS}
BATCH = dict.fromkeys("qkv", CACHE)
CONV, NORM = gdn.Conv(floats(96, 4)), gdn.Norm(HEADS, floats(32))
LAYER = {"qkv": floats(2, 96), "conv": CONV, "norm": NORM, "state": fp32(1, 1, 32, 32)}
JOURNAL = gdn.Journal(fp32(1, 2, 1), fp32(1, 2, 1, 32), fp32(1, 2, 1, 32))
QUANTIZED = gemm.quantize(X, "mxfp4")
PACKED = gemm.pack(QUANTIZED)
STORED = {"tensors": weights.export(PACKED, "w", "gpt_oss"), "prefix": "w"}
EXPERTS = moe.Experts(floats(1, 64, 32), floats(1, 32, 32), moe.Gate("gate_first"))
BANKS = {"e.gate_up_proj": EXPERTS.gate_up, "e.down_proj": EXPERTS.down}
INDEXER = sparse.Indexer(HEADS, CACHE)

# Arguments that each function accepts.
CALLS = {
    attention.attend: BATCH | {"keys": attention.PageTable(ints(1, 1))},
    attention.merge: {"partials": [(HEADS, fp32(2, 1))]},
    attention.rope_and_append: {
        "q": None,
        "k": HEADS,
        "positions": ints(2),
        "rotation": attention.Rotation(X[:, :16], X[:, :16]),
        "cache": attention.Cache(CACHE.clone(), slots=ints(2) - 1),
    },
    dense.mlp: {"x": X, "gate": X, "up": X, "down": X.T},
    dense.multiply: {"a": X, "b": X},
    experts.load: {"tensors": BANKS, "prefix": "e"},
    gdn.causal_conv: {"x": LAYER["qkv"], "conv": CONV},
    gdn.commit: {"journal": JOURNAL, "accepted": ints(1), "state": LAYER["state"]},
    gdn.decode: QKV,
    gdn.gated_rms_norm: {"x": HEADS, "norm": NORM},
    gdn.layer: LAYER,
    gdn.layer_workspace_bytes: LAYER,
    gdn.prefill: QKV | {"journal": JOURNAL},
    gdn.prefill_workspace_bytes: QKV | {"journal": JOURNAL},
    gdn.verify: QKV | {"drafts": gdn.Drafts()},
    gdn_parallel.prefill: QKV | {"segments": [0, 2]},
    gemm.dequantize: {"x": QUANTIZED},
    gemm.multiply: {"a": QUANTIZED, "b": PACKED},
    gemm.pack: {"weights": QUANTIZED},
    gemm.quantize: {"x": X, "format": "fp8"},
    gemm.unpack: {"packed": PACKED},
    gemm.unpack_pair: {"packed": PACKED},
    grouped.multiply: {"a": X, "b": EXPERTS.down, "groups": grouped.Offsets(ints(2))},
    grouped.multiply_list: {"a": [X], "b": [PACKED]},
    grouped.suitable_block_size: {"expected_rows": 1},
    moe.align: {"ids": ints(2, 1), "experts": 1, "blocks": moe.Blocks(8)},
    moe.layer: {"x": X, "experts": EXPERTS, "routing": moe.Router(X[:, :1], 1)},
    moe.masked_layer: {"x": X[None], "experts": EXPERTS, "counts": ints(1)},
    moe.route: {"logits": X, "top_k": 1},
    rowwise.activate: {"x": X},
    rowwise.cross_entropy: {"logits": rowwise.Projection(X, X), "labels": ints(2)},
    rowwise.rms_norm: {"x": X},
    sparse.append: {
        "x": floats(1, 128),
        "slots": ints(1),
        "cache": floats(1, 1, 1, 132, dtype=torch.uint8),
    },
    sparse.attend: {"q": HEADS, "keys": sparse.Selection(CACHE, ints(2, 1, 1))},
    sparse.nsa: BATCH | {"block_indices": ints(1, 2, 1, 1)},
    sparse.pool: {"cache": CACHE, "slots": ints(1, 1)},
    sparse.score: {"indexer": INDEXER, "out": fp32(2, 2)},
    sparse.select: {"indexer": INDEXER, "k": 1},
    sparse.top_k: {"scores": X, "k": 1, "slots": sparse.Slots(ints(1, 1), 32)},
    weights.export: {"packed": PACKED, "prefix": "w", "source": "gpt_oss"},
    weights.find: STORED,
    weights.find_bias: STORED,
    weights.load: STORED,
}
# These size another function's call, and speak in its name.
MEASURED = {gdn.layer_workspace_bytes: gdn.layer, gdn.prefill_workspace_bytes: gdn.prefill}


def name_of(function):
    return f"{function.__module__.removeprefix('dropforge.')}.{function.__name__}"


def holds_tensors(kind):
    return (
        kind is torch.Tensor or hasattr(kind, "_fields") or any(map(holds_tensors, get_args(kind)))
    )


def mistakes(name, kind, value):
    """A name, a wrong value, and what the error says came: for an argument, and for its fields."""
    if not holds_tensors(kind):
        return
    yield name, 1.5, "float"
    if type(None) not in get_args(kind):
        yield name, None, "None"
    if torch.Tensor not in (kind, *get_args(kind)) or isinstance(value, list):
        yield name, torch.ones(3), "Tensor"
    for field in getattr(value, "_fields", ()):
        own = type(value).__annotations__[field]
        for inner, wrong, got in mistakes(f"{name}.{field}", own, getattr(value, field)):
            yield inner, value._replace(**{field: wrong}), got


def test_every_function_is_tried():
    modules = filter(inspect.ismodule, (getattr(dropforge, name) for name in dropforge.__all__))
    public = (getattr(module, name) for module in modules for name in module.__all__)
    assert {*filter(inspect.isfunction, public)} == {*CALLS}


@pytest.mark.parametrize("function", CALLS, ids=name_of)
def test_the_error_names_the_argument(function, monkeypatch):
    monkeypatch.setattr(torch.distributed, "get_rank", lambda _: 0)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda _: 1)
    given, named = CALLS[function], MEASURED.get(function, function)
    function(**given)
    for key, parameter in inspect.signature(named).parameters.items():
        if key == "workspace" and function in MEASURED:
            continue
        for name, wrong, got in mistakes(key, parameter.annotation, given.get(key)):
            message = rf"^{name_of(named)}: {re.escape(name)}: expected .+, got {got}$"
            with pytest.raises(ValueError, match=message):
                function(**given | {key: wrong})


@pytest.mark.parametrize(
    ("function", "changes", "message"),
    [
        (dense.multiply, {"a": [1]}, "a: expected a tensor, got list"),
        (dense.multiply, {"dtype": "float32"}, "dtype: expected a dtype, got str"),
        (gemm.multiply, {"b": X}, "b: expected Packed or Quantized, got Tensor"),
        (attention.attend, {"window": (1, 2, 3)}, "window: expected a pair, got tuple of 3"),
        (attention.merge, {"partials": [(X, 0)]}, "partials[0][1]: expected a tensor, got int"),
        (sparse.top_k, {"k": "1"}, "k: expected an integer, got str"),
        (weights.find, {"prefix": None}, "prefix: expected a string, got None"),
        (
            grouped.suitable_block_size,
            {"expected_rows": 0.5},
            "expected_rows: expected an integer, got float",
        ),
    ],
)
def test_what_was_expected(function, changes, message):
    with pytest.raises(ValueError, match=f"^{name_of(function)}: {re.escape(message)}$"):
        function(**CALLS[function] | changes)


@pytest.mark.parametrize(
    ("function", "changes", "name"),
    [
        (gemm.multiply, {"b": gemm.pack(gemm.quantize(X.expand(2, 2, 32), "mxfp4"))}, "a"),
        (attention.attend, {"window": [-1, 0], "max_sms": np.int64(1), "scale": -1}, "scale"),
    ],
)
def test_an_accepted_type_is_not_blamed_for_another_mistake(function, changes, name):
    with pytest.raises(ValueError, match=f"^{name_of(function)}: {name}: "):
        function(**CALLS[function] | changes)
