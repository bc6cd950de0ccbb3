"""What a Gated DeltaNet layer does between its projections, as one call and as its parts:

    qkv <- causal_conv(qkv)      out <- the recurrence of `gdn`      out <- gated_rms_norm(out, z)

Each step rounds its result to the inputs' dtype. The functions run on the tensors' device and
PyTorch's current stream, never copy an argument, and record no gradients. A wrong argument raises
ValueError before anything is written.
"""

import inspect
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from dropforge import _layer_ops
from dropforge._native import is_traced
from dropforge.gdn import (
    _NO_CHECKPOINTS,
    _NO_DRAFTS,
    _NO_JOURNAL,
    Backend,
    BetaForm,
    Checkpoints,
    DecayForm,
    Drafts,
    Journal,
    UpdateRule,
    _new_output,
    _typed_like,
)

__all__ = [
    "Activation",
    "Conv",
    "Norm",
    "causal_conv",
    "gated_rms_norm",
    "layer",
    "layer_workspace_bytes",
]

Activation = Literal["none", "silu", "sigmoid"]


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


_NO_NORM = (None, None, None, None)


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

    The arguments not listed here mean what they do in `gdn.prefill`.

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
    if out is None:
        out = _like("gdn.causal_conv", x)
    run = _layer_ops.traced_causal_conv if is_traced(out) else _layer_ops.causal_conv
    run(
        x, out, *conv, offsets, state_indices, has_initial_state, final_state_indices,
        update_state, null_slot, *(_NO_CHECKPOINTS if checkpoints is None else checkpoints),
        drafts is not None, *(_NO_DRAFTS if drafts is None else drafts),
    )  # fmt: skip
    return out


def gated_rms_norm(x: Tensor, norm: Norm, *, out: Tensor | None = None) -> Tensor:
    """Normalises and gates the rows of x, and returns `out`.

    Args:
        x: [T, V], [T, heads, V] or [B, S, heads, V], where one stride walks B and S and the last
            axis is contiguous.
        out: Like x, by default a new tensor. It may be x itself.
    """
    if out is None:
        out = _like("gdn.gated_rms_norm", x)
    run = _layer_ops.traced_gated_rms_norm if is_traced(out) else _layer_ops.gated_rms_norm
    run(x, *norm, out)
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

    The arguments not listed here mean what they do in `gdn.prefill`. Its offsets, indices, flags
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
    if out is None:
        out = _new_output("gdn.layer", None, qkv, state)
    run = _layer_ops.traced_layer if is_traced(out) else _layer_ops.layer
    run(
        None, None, None, qkv, out, g, beta, a_log, dt_bias, offsets,
        state, state_indices, has_initial_state, None, final_state_indices,
        decay_form, lower_bound, beta_form, update_rule, scale, l2_norm, l2_norm_eps,
        update_state, null_slot, batch_invariant, backend, *(_NO_JOURNAL if journal is None else journal),
        *(_NO_CHECKPOINTS if checkpoints is None else checkpoints), *conv,
        norm is not None, *(_NO_NORM if norm is None else norm), decodes,
        drafts is not None, *(_NO_DRAFTS if drafts is None else drafts), workspace,
    )  # fmt: skip
    return out


@_typed_like(layer)
def layer_workspace_bytes(*args: Any, **kwargs: Any) -> int:
    """The workspace that `layer` needs for these arguments, whatever the tensors contain."""
    call = inspect.signature(layer).bind(*args, **kwargs)
    call.apply_defaults()
    given = call.arguments
    if given["out"] is None:
        given["out"] = _new_output("gdn.layer", None, given["qkv"], given["state"])
    for name in ("journal", "checkpoints", "conv", "norm", "drafts"):
        struct = given[name]
        given[name] = struct is not None
        if struct is not None:
            given |= {f"{name}_{field}": value for field, value in struct._asdict().items()}
    given.setdefault("journal_log_decay", False)
    size: int = _layer_ops.layer_workspace_bytes(*map(given.get, _layer_ops.LAYER))
    return size


def _like(operator: str, x: Tensor) -> Tensor:
    if not isinstance(x, Tensor):
        raise ValueError(f"{operator}: x: expected a tensor, got {type(x).__name__}")
    return torch.empty_like(x, memory_format=torch.contiguous_format)
