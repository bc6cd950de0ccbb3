"""Gated DeltaNet. For each value head, with S its [V, K] state, token by token:

    S <- decay * S      u = beta * (v - S k)      S <- S + u k^T      out = scale * S q

Value head j reads query and key head j // (HV / H). The functions run on the tensors' device and
PyTorch's current stream, never copy an argument, and record no gradients.
"""

import inspect
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, ParamSpec

import torch
from torch import Tensor

from dropforge import _gdn_ops
from dropforge._native import is_traced

__all__ = [
    "Backend",
    "BetaForm",
    "Checkpoints",
    "DecayForm",
    "Drafts",
    "Journal",
    "UpdateRule",
    "commit",
    "decode",
    "prefill",
    "prefill_workspace_bytes",
    "verify",
]

DecayForm = Literal["log", "linear", "raw", "bounded"]
BetaForm = Literal["linear", "sigmoid", "twice_sigmoid"]
Backend = Literal["auto", "general"]
UpdateRule = Literal["delta", "additive"]


class Journal(NamedTuple):
    """What each sequence's first C tokens did, in float32.

    From the initial state, S <- decay * S + u k^T gives the state after any of them. Entries of
    padding, or past a sequence's count or length, are not written.
    """

    decay: Tensor  # [N, C, HV], or [N, C, HV, K] if g is per key
    k: Tensor  # [N, C, H, K] or [N, C, HV, K], after any normalising
    u: Tensor  # [N, C, HV, V]
    counts: Tensor | None = None  # [N] int32 or int64, clamped to [0, C]; by default C
    # [N] int32 or int64: each sequence's row of decay, k and u, which may then have any number of
    # rows. A sequence whose row is out of range has a count of 0.
    rows: Tensor | None = None
    log_decay: bool = False  # whether `decay` holds logarithms


class Checkpoints(NamedTuple):
    """States from inside a prefill, for a prefix cache.

    An entry is skipped if its slot is out of range or `null_slot`, if its position is out of
    range, or if that is not above those that the row has saved already. A checkpoint's slot must
    be one that the call does not otherwise read or write.
    """

    positions: Tensor  # [N, C] integers, rising: after how many of the sequence's tokens, 0 to all
    slots: Tensor  # [N, C] integers: where each state goes
    pool: Tensor | None = None  # laid out by the rules for `state`, which is the default


class Drafts(NamedTuple):
    """What `verify` keeps of each token, and how the tokens descend from one another.

    Tokens count from their sequence's first. Each table is int32 or int64 and has its own C; a
    token past that is not saved, or follows the one before it.

    Attributes:
        slots: [N, C]: the state after token t goes to this slot of `state`, unless that is out of
            range or `null_slot`. It may be the slot that the sequence starts from.
        accepted: [N]: the sequence starts from slots[n, accepted[n] - 1], and is padding if that is
            no slot. It replaces `state_indices`, `has_initial_state` and the update in place.
        states: [rows, C, HV, V, K], in place of `slots`: the state after token t goes to
            [rows[n], t].
        rows: [N], by default the sequence's own number. A row that is out of range is skipped.
        parents: [N, C] with C at most 64, and not with `slots`: token t starts from the state
            after this one, or from the initial state if it is not in range(t).
    """

    slots: Tensor | None = None
    accepted: Tensor | None = None
    states: Tensor | None = None
    rows: Tensor | None = None
    parents: Tensor | None = None


_NO_JOURNAL = (None, None, None, None, None, False)
_NO_CHECKPOINTS = (None, None, None)
_NO_DRAFTS = Drafts()
_P = ParamSpec("_P")


def prefill(
    q: Tensor | None = None,
    k: Tensor | None = None,
    v: Tensor | None = None,
    *,
    qkv: Tensor | None = None,
    g: Tensor | None = None,
    beta: Tensor | None = None,
    a_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    offsets: Tensor | None = None,
    state: Tensor | None = None,
    state_indices: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    final_state: Tensor | None = None,
    final_state_indices: Tensor | None = None,
    decay_form: DecayForm = "log",
    lower_bound: float = -5.0,
    beta_form: BetaForm = "linear",
    update_rule: UpdateRule = "delta",
    scale: float | None = None,
    l2_norm: bool = False,
    l2_norm_eps: float = 1e-6,
    update_state: bool = True,
    null_slot: int = -1,
    batch_invariant: bool = False,
    journal: Journal | None = None,
    checkpoints: Checkpoints | None = None,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """Runs N sequences of any lengths, and returns `out`.

    `tokens` below is one axis [T], or two axes [B, S] that one stride can walk.

    Args:
        q, k: [tokens, H, K], with K at most 256 and the last axis contiguous.
        v: [tokens, HV, V], likewise, with HV a multiple of H.
        qkv: [tokens, 2 H K + HV V], in place of q, k and v. Needs `state`, which gives K.
        g: [tokens, HV], the decay as `decay_form` says, or [tokens, HV, K] for one to each key.
            Without it nothing decays.
        beta: [tokens, HV], the write strength as `beta_form` says. Without it, 1.
        a_log, dt_bias: [HV], for the raw and bounded decay forms. `dt_bias` is optional, and
            [HV, K] suits a decay to each key.
        offsets: [N + 1] int32 or int64: sequence n is tokens offsets[n]:offsets[n + 1]. Without
            it, [T] is one sequence and [B, S] is B of them.
        state: [slots, HV, V, K], updated in place; pass a [K, V] pool as `pool.mT`. Without it all
            sequences start from zero.
        state_indices: [N] int32 or int64: each sequence's slot, by default its own number. A
            sequence whose slot is out of range or is `null_slot` is padding, and touches no state.
        has_initial_state: [N] bool. Where it is false the sequence starts from zero.
        final_state: Where final states go in place of `state`, under the same rules.
        final_state_indices: [N], the slots to write. By default, the sequence's own number in
            `final_state`, or else the slot that was read.
        decay_form: "log" is exp(g); "linear" is g; "raw" is
            exp(-exp(a_log) * softplus(g + dt_bias)); "bounded" is
            exp(lower_bound * sigmoid(exp(a_log) * (g + dt_bias))).
        lower_bound: Of the log decay, in the bounded form.
        beta_form: "linear" is beta; "sigmoid" is sigmoid(beta); "twice_sigmoid" is twice that.
        update_rule: "delta" is u = beta * (v - S k); "additive" is u = beta * v.
        scale: By default K ** -0.5.
        l2_norm: Whether each q and k is divided by sqrt(its sum of squares + `l2_norm_eps`).
        update_state: Whether `state` is written when there is no `final_state`.
        null_slot: An index in range that also marks padding: 0 in vLLM.
        batch_invariant: Whether a sequence's bits must not depend on its batch mates, its place
            among them or their number. It can slow prefill on CUDA.
        journal: Where to record each sequence's first tokens.
        checkpoints: States to save from inside the sequences.
        out: [tokens, HV, V], by default a new tensor. Rows of padding become zero.
        workspace: A uint8 vector of at least `prefill_workspace_bytes` bytes. Without it, what
            the call needs comes from PyTorch's allocator.
        backend: "general" keeps to the CUDA kernels that need nothing of Hopper.

    Raises:
        ValueError: Names the argument that is wrong. Nothing has been written.
    """
    if out is None:
        out = _new_output("gdn.prefill", v, qkv, state)
    args: tuple[object, ...] = (
        q, k, v, qkv, out, g, beta, a_log, dt_bias, offsets,
        state, state_indices, has_initial_state, final_state, final_state_indices,
        decay_form, lower_bound, beta_form, update_rule, scale, l2_norm, l2_norm_eps,
        update_state, null_slot, batch_invariant, backend, workspace,
    )  # fmt: skip
    if journal is not None or checkpoints is not None:
        decays, keys, updates, counts, rows, logs = _NO_JOURNAL if journal is None else journal
        positions, slots, pool = _NO_CHECKPOINTS if checkpoints is None else checkpoints
        args = (*args, decays, keys, updates, counts, rows, logs, positions, slots, pool)
    run = _gdn_ops.traced_prefill if is_traced(out) else _gdn_ops.prefill
    run(*args)
    return out


def decode(
    q: Tensor | None = None,
    k: Tensor | None = None,
    v: Tensor | None = None,
    *,
    qkv: Tensor | None = None,
    g: Tensor | None = None,
    beta: Tensor | None = None,
    a_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    state: Tensor | None = None,
    state_indices: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    final_state: Tensor | None = None,
    final_state_indices: Tensor | None = None,
    decay_form: DecayForm = "log",
    lower_bound: float = -5.0,
    beta_form: BetaForm = "linear",
    update_rule: UpdateRule = "delta",
    scale: float | None = None,
    l2_norm: bool = False,
    l2_norm_eps: float = 1e-6,
    update_state: bool = True,
    null_slot: int = -1,
    batch_invariant: bool = False,
    journal: Journal | None = None,
    out: Tensor | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """Advances N sequences by one token each, and returns `out`.

    The arguments are those of `prefill`, with `tokens` being [N] or [N, 1].
    """
    if out is None:
        out = _new_output("gdn.decode", v, qkv, state)
    args: tuple[object, ...] = (
        q, k, v, qkv, out, g, beta, a_log, dt_bias, None,
        state, state_indices, has_initial_state, final_state, final_state_indices,
        decay_form, lower_bound, beta_form, update_rule, scale, l2_norm, l2_norm_eps,
        update_state, null_slot, batch_invariant, backend,
    )  # fmt: skip
    if journal is not None:
        decays, keys, updates, counts, rows, logs = journal
        args = (*args, decays, keys, updates, counts, rows, logs)
    run = _gdn_ops.traced_decode if is_traced(out) else _gdn_ops.decode
    run(*args)
    return out


def verify(
    q: Tensor | None = None,
    k: Tensor | None = None,
    v: Tensor | None = None,
    *,
    qkv: Tensor | None = None,
    g: Tensor | None = None,
    beta: Tensor | None = None,
    a_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    offsets: Tensor | None = None,
    state: Tensor | None = None,
    state_indices: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    final_state: Tensor | None = None,
    final_state_indices: Tensor | None = None,
    decay_form: DecayForm = "log",
    lower_bound: float = -5.0,
    beta_form: BetaForm = "linear",
    update_rule: UpdateRule = "delta",
    scale: float | None = None,
    l2_norm: bool = False,
    l2_norm_eps: float = 1e-6,
    update_state: bool = True,
    null_slot: int = -1,
    batch_invariant: bool = False,
    journal: Journal | None = None,
    drafts: Drafts | None = None,
    out: Tensor | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """Advances N sequences by a few tokens each, with decode's arithmetic, and returns `out`.

    The other arguments are those of `prefill`. The state after a sequence's last token is its
    final one: to leave the pool as it was, for `drafts.states` or a journal, pass
    `update_state=False`.
    """
    if out is None:
        out = _new_output("gdn.verify", v, qkv, state)
    run = _gdn_ops.traced_verify if is_traced(out) else _gdn_ops.verify
    run(
        q, k, v, qkv, out, g, beta, a_log, dt_bias, offsets,
        state, state_indices, has_initial_state, final_state, final_state_indices,
        decay_form, lower_bound, beta_form, update_rule, scale, l2_norm, l2_norm_eps,
        update_state, null_slot, batch_invariant, backend, *(_NO_JOURNAL if journal is None else journal),
        *(_NO_DRAFTS if drafts is None else drafts),
    )  # fmt: skip
    return out


def commit(
    journal: Journal,
    accepted: Tensor,
    state: Tensor,
    *,
    state_indices: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    final_state: Tensor | None = None,
    final_state_indices: Tensor | None = None,
    parents: Tensor | None = None,
    null_slot: int = -1,
    backend: Backend = "auto",
) -> None:
    """Replays the accepted tokens of a journal into the pool.

    Args:
        journal: As `verify` left it.
        accepted: [N] int32 or int64: the state becomes that after token accepted[n] - 1, or the
            initial one for 0. A sequence is padding if this is negative or above its count in the
            journal.
        state: As `verify` found it. It and the other arguments are as in `prefill`.
        parents: As in `Drafts`: only the accepted token's ancestors are replayed.
    """
    run = _gdn_ops.traced_commit if is_traced(state) else _gdn_ops.commit
    run(
        *journal, accepted, state, state_indices, has_initial_state, final_state,
        final_state_indices, parents, null_slot, backend,
    )  # fmt: skip


def _typed_like(_: Callable[_P, Any]) -> Callable[[Callable[..., int]], Callable[_P, int]]:
    return lambda function: function


@_typed_like(prefill)
def prefill_workspace_bytes(*args: Any, **kwargs: Any) -> int:
    """The workspace that `prefill` needs for these arguments, whatever the tensors contain."""
    call = inspect.signature(prefill).bind(*args, **kwargs)
    call.apply_defaults()
    given = call.arguments
    if given["out"] is None:
        given["out"] = _new_output("gdn.prefill", given["v"], given["qkv"], given["state"])
    *values, journal, checkpoints, out, _, backend = given.values()
    size: int = _gdn_ops.prefill_workspace_bytes(
        *values[:4], out, *values[4:], backend,
        *(journal or _NO_JOURNAL), *(checkpoints or _NO_CHECKPOINTS),
    )  # fmt: skip
    return size


def _new_output(
    operator: str, v: Tensor | None, qkv: Tensor | None, state: Tensor | None
) -> Tensor:
    if isinstance(v, Tensor):
        return torch.empty_like(v, memory_format=torch.contiguous_format)
    if not isinstance(qkv, Tensor):
        raise ValueError(f"{operator}: v: expected a tensor, or else qkv, got {type(v).__name__}")
    if not isinstance(state, Tensor):
        raise ValueError(f"{operator}: state: expected one with qkv, got {type(state).__name__}")
    # A plain tuple is quicker to slice than a torch.Size, and loose sizes are quicker to parse.
    shape = tuple(qkv.shape)[:-1] + tuple(state.shape)[1:3]
    return qkv.new_empty(*shape) if shape else qkv.new_empty(())
