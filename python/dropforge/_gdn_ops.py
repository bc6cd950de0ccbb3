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
    "journal_decay": "Tensor(d!)?",
    "journal_k": "Tensor(e!)?",
    "journal_u": "Tensor(f!)?",
    "journal_counts": "Tensor?",
    "journal_rows": "Tensor?",
    "journal_log_decay": "bool",
}
_CHECKPOINTS = {
    "checkpoints_positions": "Tensor?",
    "checkpoints_slots": "Tensor?",
    "checkpoints_pool": "Tensor(g!)?",
}
_DECODE = {**_ARGS, **_JOURNAL}
_PREFILL = {**_ARGS, "workspace": "Tensor(c!)?", **_JOURNAL, **_CHECKPOINTS}
_VERIFY = {
    **_DECODE,
    "state": "Tensor(c!)?",
    "drafts_slots": "Tensor?",
    "drafts_accepted": "Tensor?",
    "drafts_states": "Tensor(g!)?",
    "drafts_rows": "Tensor?",
    "drafts_parents": "Tensor?",
}
_COMMIT = {
    "journal_decay": "Tensor",
    "journal_k": "Tensor",
    "journal_u": "Tensor",
    "journal_counts": "Tensor?",
    "journal_rows": "Tensor?",
    "journal_log_decay": "bool",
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


def _parameters(types: dict[str, str]) -> list[str]:
    return [f"{kind} {key}" for key, kind in types.items()]


def _through_pytorch(
    name: str, types: dict[str, str], export: Callable[..., None]
) -> Callable[..., None]:
    """Registers an export, and returns a stand-in for it that PyTorch can trace.

    A schema cannot say that `state` is written only sometimes. So the operator has no
    `update_state` and only reads `state`; an update in place names the pool as `final_state` too,
    and checkpoints name it as their pool.
    """
    names = tuple(types)
    absent = dict.fromkeys(names) | {"journal_log_decay": False}
    flag = names.index("update_state")
    operator = _native.register(
        name,
        _parameters({key: kind for key, kind in types.items() if key != "update_state"}),
        lambda *values: export(*values[:flag], False, *values[flag:]),
    )

    def call(*values: Any) -> None:
        args = {**absent, **dict(zip(names, values, strict=False))}
        if args.pop("update_state") and args["final_state"] is None:
            args["final_state"] = args["state"]
            if args["final_state_indices"] is None:
                args["final_state_indices"] = args["state_indices"]
        if args.get("checkpoints_slots") is not None and args["checkpoints_pool"] is None:
            args["checkpoints_pool"] = args["state"]
        operator(*args.values())

    return call


prefill_workspace_bytes = _native.load(
    "gdn_prefill_workspace_bytes", "gdn.prefill", [*_DECODE, *_CHECKPOINTS]
)
prefill = _native.load("gdn_prefill", "gdn.prefill", [*_PREFILL])
decode = _native.load("gdn_decode", "gdn.decode", [*_DECODE])
verify = _native.load("gdn_verify", "gdn.verify", [*_VERIFY])
commit = _native.load("gdn_commit", "gdn.commit", [*_COMMIT])
traced_prefill = _through_pytorch("gdn_prefill", _PREFILL, prefill)
traced_decode = _through_pytorch("gdn_decode", _DECODE, decode)
traced_verify = _native.register("gdn_verify", _parameters(_VERIFY), verify)
traced_commit = _native.register("gdn_commit", _parameters(_COMMIT), commit)
