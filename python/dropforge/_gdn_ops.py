"""Gated DeltaNet's exports, and their registration as PyTorch operators."""

from collections.abc import Callable
from typing import Any

from dropforge import _native

# The exports' arguments in order, with their schema types. Prefill and decode may stop short of the
# journal: Python builds a call of more than 30 values one at a time.
_ARGS = {
    "q": "Tensor?",
    "k": "Tensor?",
    "v": "Tensor?",
    "qkv": "Tensor?",
    "out": "Tensor(a!)",
    "g": "Tensor?",
    "beta": "Tensor?",
    "a_log": "Tensor?",
    "dt_bias": "Tensor?",
    "offsets": "Tensor?",
    "state": "Tensor?",
    "state_indices": "Tensor?",
    "has_initial_state": "Tensor?",
    "final_state": "Tensor(b!)?",
    "final_state_indices": "Tensor?",
    "decay_form": "str",
    "lower_bound": "float",
    "beta_form": "str",
    "update_rule": "str",
    "scale": "float?",
    "l2_norm": "bool",
    "l2_norm_eps": "float",
    "update_state": "bool",
    "null_slot": "int",
    "batch_invariant": "bool",
    "backend": "str",
}
_JOURNAL = {
    "journal.decay": "Tensor(d!)?",
    "journal.k": "Tensor(e!)?",
    "journal.u": "Tensor(f!)?",
    "journal.counts": "Tensor?",
    "journal.rows": "Tensor?",
    "journal.log_decay": "bool",
}
_CHECKPOINTS = {
    "checkpoints.positions": "Tensor?",
    "checkpoints.slots": "Tensor?",
    "checkpoints.pool": "Tensor(g!)?",
}
_DECODE = {**_ARGS, **_JOURNAL}
_PREFILL = {**_ARGS, "workspace": "Tensor(c!)?", **_JOURNAL, **_CHECKPOINTS}
_VERIFY = {
    **_DECODE,
    "state": "Tensor(c!)?",
    "drafts.slots": "Tensor?",
    "drafts.accepted": "Tensor?",
    "drafts.states": "Tensor(g!)?",
    "drafts.rows": "Tensor?",
    "drafts.parents": "Tensor?",
}
_COMMIT = {
    "journal.decay": "Tensor",
    "journal.k": "Tensor",
    "journal.u": "Tensor",
    "journal.counts": "Tensor?",
    "journal.rows": "Tensor?",
    "journal.log_decay": "bool",
    "accepted": "Tensor",
    "state": "Tensor(a!)",
    "state_indices": "Tensor?",
    "has_initial_state": "Tensor?",
    "final_state": "Tensor(b!)?",
    "final_state_indices": "Tensor?",
    "parents": "Tensor?",
    "null_slot": "int",
    "backend": "str",
}
_CONV = {
    "conv.weight": "Tensor",
    "conv.state": "Tensor(h!)?",
    "conv.bias": "Tensor?",
    "conv.activation": "str",
    "conv.windows": "Tensor(i!)?",
    "conv.checkpoint_pool": "Tensor(j!)?",
}
_NORM = {"norm.z": "Tensor", "norm.weight": "Tensor", "norm.eps": "float", "norm.activation": "str"}
_DRAFTS = {
    "drafts": "bool",
    **{key: kind for key, kind in _VERIFY.items() if key.startswith("drafts.")},
    "drafts.states": "Tensor(k!)?",
}

_CAUSAL_CONV = {
    "x": "Tensor",
    "out": "Tensor(a!)",
    **_CONV,
    "offsets": "Tensor?",
    "state_indices": "Tensor?",
    "has_initial_state": "Tensor?",
    "final_state_indices": "Tensor?",
    "update_state": "bool",
    "null_slot": "int",
    **_CHECKPOINTS,
    **_DRAFTS,
}
_GATED_RMS_NORM = {"x": "Tensor", **_NORM, "out": "Tensor(a!)"}
_LAYER = {
    **_DECODE,
    "state": "Tensor(l!)",
    **_CHECKPOINTS,
    **_CONV,
    "norm": "bool",
    **{key: f"{kind}?" for key, kind in _NORM.items()},
    "decodes": "SymInt",
    **_DRAFTS,
    "workspace": "Tensor(c!)?",
}


def _reading_state(symbol: str, name: str, types: dict[str, str]) -> _native.Operator:
    """As `_native.operator`, for one that may leave `state` as it is.

    A schema cannot say that `state` is written only sometimes. So the operator has no
    `update_state` and only reads `state`; an update in place names the pool as `final_state` too,
    and checkpoints name it as their pool.
    """
    names = tuple(types)
    export = _native.load(symbol, name, names)
    absent = dict.fromkeys(names) | {"journal.log_decay": False}
    flag = names.index("update_state")
    operator = _native.register(
        symbol,
        {key: kind for key, kind in types.items() if key != "update_state"},
        lambda *values: export(*values[:flag], False, *values[flag:]),
    )

    def call(*values: Any) -> None:
        args = {**absent, **dict(zip(names, values, strict=False))}
        if args.pop("update_state") and args["final_state"] is None:
            args["final_state"] = args["state"]
            if args["final_state_indices"] is None:
                args["final_state_indices"] = args["state_indices"]
        if args.get("checkpoints.slots") is not None and args["checkpoints.pool"] is None:
            args["checkpoints.pool"] = args["state"]
        operator(*args.values())

    return export, call


def _measure(symbol: str, name: str, types: dict[str, str]) -> Callable[[dict[str, Any]], int]:
    """An export that sizes a workspace, as a function of a wrapper's arguments by name."""
    export = _native.load(symbol, name, [*types])

    def call(given: dict[str, Any]) -> int:
        fields: dict[str, object] = {"journal.log_decay": False, **given}
        for owner in ("journal", "checkpoints", "conv", "norm", "drafts"):
            struct = given.get(owner)
            fields[owner] = struct is not None
            if struct is not None:
                fields |= {f"{owner}.{field}": x for field, x in struct._asdict().items()}
        size: int = export(*map(fields.get, types))
        return size

    return call


prefill = _reading_state("gdn_prefill", "gdn.prefill", _PREFILL)
decode = _reading_state("gdn_decode", "gdn.decode", _DECODE)
verify = _native.operator("gdn_verify", "gdn.verify", _VERIFY)
commit = _native.operator("gdn_commit", "gdn.commit", _COMMIT)
causal_conv = _native.operator("gdn_causal_conv", "gdn.causal_conv", _CAUSAL_CONV)
gated_rms_norm = _native.operator("gdn_gated_rms_norm", "gdn.gated_rms_norm", _GATED_RMS_NORM)
layer = _native.operator("gdn_layer", "gdn.layer", _LAYER)
prefill_workspace_bytes = _measure(
    "gdn_prefill_workspace_bytes", "gdn.prefill", _DECODE | _CHECKPOINTS
)
layer_workspace_bytes = _measure("gdn_layer_workspace_bytes", "gdn.layer", _LAYER)
