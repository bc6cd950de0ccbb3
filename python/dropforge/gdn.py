"""Gated DeltaNet. For each value head, with S its [V, K] state, token by token:

    S <- decay * S      u = beta * (v - S k)      S <- S + u k^T      out = scale * S q

Value head j reads query and key head j // (HV / H). `layer` is all that lies between a layer's
projections, with each step's result rounded to the inputs' dtype:

    qkv <- causal_conv(qkv)      out <- the recurrence      out <- gated_rms_norm(out, z)

The functions run on the tensors' device and PyTorch's current stream, never copy an argument, and
record no gradients. A wrong argument raises ValueError before anything is written.
"""

import inspect
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, ParamSpec

import torch
from torch import Tensor

from dropforge import Backend, _errors, _gdn_ops, _native

__all__ = [
    "Activation",
    "BetaForm",
    "Checkpoints",
    "Conv",
    "DecayForm",
    "Drafts",
    "Journal",
    "Norm",
    "UpdateRule",
    "causal_conv",
    "commit",
    "decode",
    "gated_rms_norm",
    "layer",
    "layer_workspace_bytes",
    "prefill",
    "prefill_workspace_bytes",
    "verify",
]

DecayForm = Literal["log", "linear", "raw", "bounded"]
BetaForm = Literal["linear", "sigmoid", "twice_sigmoid"]
UpdateRule = Literal["delta", "additive"]
Activation = Literal["none", "silu", "sigmoid"]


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


class Conv(NamedTuple):
    """A depthwise causal convolution over C channels. With x[t] a sequence's token t:

        y[t] = activation(bias + sum(weight[:, i] * x[t - W + 1 + i] for i in range(W)))

    The W - 1 inputs before a token are its history, oldest first. Each tensor has any floating
    dtype and any strides.

    Attributes:
        weight: [C, W], with W at most 8.
        state: [slots, C, L], updated in place, whose first W - 1 columns hold a history. The others
            serve only `Drafts.accepted`. Without it every sequence starts from zeros.
        bias: [C].
        windows: With drafts, [rows, D, C, W - 1]: the history after token t goes to
            [drafts.rows[n], t]. A chain's windows may overlap, with one stride for their second and
            last axes.
        checkpoint_pool: With checkpoints, where their histories go. By default it is `state`,
            unless `Checkpoints.pool` is given: then no history is saved.
    """

    weight: Tensor
    state: Tensor | None = None
    bias: Tensor | None = None
    activation: Activation = "silu"
    windows: Tensor | None = None
    checkpoint_pool: Tensor | None = None


class Norm(NamedTuple):
    """For each row x of V values: x / sqrt(mean(x ** 2) + eps) * weight * activation(z).

    A row of zeros, as padding is, stays zero whatever z holds.
    """

    z: Tensor  # of x's shape and dtype
    weight: Tensor  # [V], any floating dtype
    eps: float = 1e-6
    activation: Activation = "silu"


_NO_JOURNAL = (None, None, None, None, None, False)
_NO_CHECKPOINTS = (None, None, None)
_NO_DRAFTS = Drafts()
_NO_NORM = (None, None, None, None)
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
    """
    try:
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
        _gdn_ops.prefill[_native.route(out)](*args)
    except Exception:
        _errors.blame(prefill)
        raise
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
    try:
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
        _gdn_ops.decode[_native.route(out)](*args)
    except Exception:
        _errors.blame(decode)
        raise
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
    try:
        if out is None:
            out = _new_output("gdn.verify", v, qkv, state)
        _gdn_ops.verify[_native.route(out)](
            q, k, v, qkv, out, g, beta, a_log, dt_bias, offsets,
            state, state_indices, has_initial_state, final_state, final_state_indices,
            decay_form, lower_bound, beta_form, update_rule, scale, l2_norm, l2_norm_eps,
            update_state, null_slot, batch_invariant, backend,
            *(_NO_JOURNAL if journal is None else journal),
            *(_NO_DRAFTS if drafts is None else drafts),
        )  # fmt: skip
    except Exception:
        _errors.blame(verify)
        raise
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
    try:
        _gdn_ops.commit[_native.route(state)](
            *journal, accepted, state, state_indices, has_initial_state, final_state,
            final_state_indices, parents, null_slot, backend,
        )  # fmt: skip
    except Exception:
        _errors.blame(commit)
        raise


def causal_conv(
    x: Tensor,
    conv: Conv,
    *,
    offsets: Tensor | None = None,
    state_indices: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    final_state_indices: Tensor | None = None,
    update_state: bool = True,
    null_slot: int = -1,
    checkpoints: Checkpoints | None = None,
    drafts: Drafts | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Convolves N sequences of any lengths, and returns `out`.

    The arguments not listed here mean what they do in `prefill`.

    Args:
        x: [T, C] or [B, S, C], with any strides. One token for each sequence is [N, 1, C].
        out: Like x, by default a new contiguous tensor. Except for a tree it may be x itself,
            which on CUDA suits only short sequences. Rows of padding become zero.
        checkpoints: Without a pool.
        drafts: Without `slots` or `states`. A token's history follows `parents`. With `accepted`, a
            sequence of S tokens finds its history from column accepted[n] - 1 on, or is padding if
            there is none there. It leaves the last W - 2 of that, and then its own inputs, in
            W - 2 + S columns.
    """
    try:
        if out is None:
            out = torch.empty_like(x, memory_format=torch.contiguous_format)
        _gdn_ops.causal_conv[_native.route(out)](
            x, out, *conv, offsets, state_indices, has_initial_state, final_state_indices,
            update_state, null_slot, *(_NO_CHECKPOINTS if checkpoints is None else checkpoints),
            drafts is not None, *(_NO_DRAFTS if drafts is None else drafts),
        )  # fmt: skip
    except Exception:
        _errors.blame(causal_conv)
        raise
    return out


def gated_rms_norm(x: Tensor, norm: Norm, *, out: Tensor | None = None) -> Tensor:
    """Normalises and gates the rows of x, and returns `out`.

    Args:
        x: [T, V], [T, heads, V] or [B, S, heads, V], where one stride walks B and S and the last
            axis is contiguous.
        out: Like x, by default a new tensor. It may be x itself.
    """
    try:
        if out is None:
            out = torch.empty_like(x, memory_format=torch.contiguous_format)
        _gdn_ops.gated_rms_norm[_native.route(out)](x, *norm, out)
    except Exception:
        _errors.blame(gated_rms_norm)
        raise
    return out


def layer(
    qkv: Tensor,
    conv: Conv,
    norm: Norm | None = None,
    *,
    state: Tensor,
    g: Tensor | None = None,
    beta: Tensor | None = None,
    a_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    offsets: Tensor | None = None,
    state_indices: Tensor | None = None,
    has_initial_state: Tensor | None = None,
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
    decodes: int = 0,
    drafts: Drafts | None = None,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """Runs a prefill, a decode, a batch of both or a verify, and returns `out`.

    The arguments not listed here mean what they do in `prefill`. Its offsets, indices, flags
    and checkpoints serve the convolution too, whose pools have as many slots as the recurrence's.

    Args:
        qkv: [T, C] or [B, S, C], as the projection left it. [N, 1, C] is a decode.
        norm: Applied to `out`, which is [tokens, HV, V].
        decodes: The caller's word that the first so many sequences have one token each, and no
            checkpoints. Their offsets are not read. Without offsets it is 0, or T for T decodes.
        drafts: These make the call a verify. With `accepted`, the convolution's slot is
            slots[n, 0], and is used as in `causal_conv`.
        workspace: A uint8 vector of at least `layer_workspace_bytes` bytes. Without it, what the
            call needs comes from PyTorch's allocator.
    """
    try:
        if out is None:
            out = _new_output("gdn.layer", None, qkv, state)
        _gdn_ops.layer[_native.route(out)](
            None, None, None, qkv, out, g, beta, a_log, dt_bias, offsets,
            state, state_indices, has_initial_state, None, final_state_indices,
            decay_form, lower_bound, beta_form, update_rule, scale, l2_norm, l2_norm_eps,
            update_state, null_slot, batch_invariant, backend,
            *(_NO_JOURNAL if journal is None else journal),
            *(_NO_CHECKPOINTS if checkpoints is None else checkpoints), *conv,
            norm is not None, *(_NO_NORM if norm is None else norm), decodes,
            drafts is not None, *(_NO_DRAFTS if drafts is None else drafts), workspace,
        )  # fmt: skip
    except Exception:
        _errors.blame(layer)
        raise
    return out


def _typed_like(_: Callable[_P, Any]) -> Callable[[Callable[..., int]], Callable[_P, int]]:
    return lambda function: function


@_typed_like(prefill)
def prefill_workspace_bytes(*args: Any, **kwargs: Any) -> int:
    """The workspace that `prefill` needs for these arguments, whatever the tensors contain."""
    return _measure(prefill, _gdn_ops.prefill_workspace_bytes, args, kwargs)


@_typed_like(layer)
def layer_workspace_bytes(*args: Any, **kwargs: Any) -> int:
    """The workspace that `layer` needs for these arguments, whatever the tensors contain."""
    return _measure(layer, _gdn_ops.layer_workspace_bytes, args, kwargs)


def _measure(
    function: Callable[..., Tensor], size: Callable[..., int], args: Any, kwargs: Any
) -> int:
    call = inspect.signature(function).bind(*args, **kwargs)
    call.apply_defaults()
    given = call.arguments
    try:
        if given["out"] is None:
            operator = f"gdn.{function.__name__}"
            given["out"] = _new_output(operator, given.get("v"), given["qkv"], given["state"])
        return size(given)
    except Exception:
        _errors.check_types(function, given)
        raise


def _new_output(
    operator: str, v: Tensor | None, qkv: Tensor | None, state: Tensor | None
) -> Tensor:
    if v is not None:
        return torch.empty_like(v, memory_format=torch.contiguous_format)
    if qkv is None:
        raise ValueError(f"{operator}: v: expected a tensor, or else qkv, got None")
    if state is None:
        raise ValueError(f"{operator}: state: expected one with qkv, got None")
    # A plain tuple is quicker to slice than a torch.Size, and loose sizes are quicker to parse.
    shape = tuple(qkv.shape)[:-1] + tuple(state.shape)[1:3]
    return qkv.new_empty(*shape) if shape else qkv.new_empty(())
