"""The whole layer from Flash Linear Attention's parts."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from fla.modules.causal_conv1d import causal_conv1d, causal_conv1d_update
from fla.modules.norm.fused_norm_gate import rms_norm_gated
from fla.ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule
from torch import Tensor
from torch.nn.functional import pad

from dropforge._solutions.gdn import shared

Call = Callable[[], tuple[Tensor, Tensor, Tensor]]  # returns the output and both pools


class Inputs(NamedTuple):
    qkv: Tensor
    z: Tensor
    a: Tensor
    b: Tensor
    a_log: Tensor
    dt_bias: Tensor
    conv_weight: Tensor
    norm_weight: Tensor
    conv_state: Tensor
    state: Tensor
    state_indices: Tensor | None
    eps: float


def prefill(*arguments: Any) -> Call:
    *inputs, has_initial_state, offsets = arguments
    x, offsets = Inputs(*inputs), shared(offsets)

    def convolve(qkv: Tensor, cache: Tensor) -> Any:
        return causal_conv1d(
            qkv,
            x.conv_weight,
            initial_state=cache,
            output_final_state=True,
            activation="silu",
            cu_seqlens=offsets,
        )

    chunked = partial(chunk_gated_delta_rule, cu_seqlens=offsets)
    return _bind(convolve, chunked, x, has_initial_state, batch_axis=0)


def decode(*arguments: Any) -> Call:
    x = Inputs(*arguments)
    convolve = partial(causal_conv1d_update, weight=x.conv_weight, activation="silu")
    return _bind(convolve, fused_recurrent_gated_delta_rule, x, None, batch_axis=1)


def _bind(
    convolve: Callable[[Tensor, Tensor], Any],
    recur: Callable[..., Any],
    x: Inputs,
    resumes: Tensor | None,
    *,
    batch_axis: int,
) -> Call:
    _, heads, value_size, key_size = x.state.shape
    keys = (x.qkv.shape[1] - heads * value_size) // 2
    qkv, z, a, b = (y.unsqueeze(batch_axis) for y in x[:4])
    caches = pad(x.conv_state, (1, 0))  # FLA's have a column for each tap.
    slots = None if x.state_indices is None else x.state_indices.long()

    def call() -> tuple[Tensor, Tensor, Tensor]:
        cache, state = (caches, x.state) if slots is None else (caches[slots], x.state[slots])
        if resumes is not None:
            cache, state = cache * resumes[:, None, None], state * resumes[:, None, None, None]
        mixed, cache = convolve(qkv, cache)
        q, k, v = mixed.split([keys, keys, heads * value_size], dim=-1)
        out, state = recur(
            q.unflatten(-1, (-1, key_size)),
            k.unflatten(-1, (-1, key_size)),
            v.unflatten(-1, (heads, value_size)),
            g=a,
            beta=b,
            A_log=x.a_log,
            dt_bias=x.dt_bias,
            initial_state=state,
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
            use_gate_in_kernel=True,
            use_beta_sigmoid_in_kernel=True,
            state_v_first=True,
        )
        out = rms_norm_gated(out, z, x.norm_weight, None, eps=x.eps)
        if slots is not None:
            cache, state = caches.index_copy_(0, slots, cache), x.state.index_copy_(0, slots, state)
        return out.squeeze(batch_axis), cache[..., 1:], state

    return call
