"""Flash Linear Attention."""

from collections.abc import Callable
from functools import partial
from typing import Any

from fla.ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule
from fla.ops.kda import chunk_kda, fused_recurrent_kda
from torch import Tensor

from dropforge._solutions.gdn import Call, Inputs, of_prefill, shared


def gdn_prefill(*arguments: Any) -> Call:
    x, offsets = of_prefill(arguments)
    chunked = partial(chunk_gated_delta_rule, cu_seqlens=shared(offsets))
    return _bind(chunked, x.activated(), batch_axis=0, v_first=True)


def gdn_decode(*arguments: Any, v_first: bool = True) -> Call:
    x = Inputs(*arguments).activated()
    return _bind(fused_recurrent_gated_delta_rule, x, batch_axis=1, v_first=v_first)


gdn_decode_v_last = partial(gdn_decode, v_first=False)


def kda_prefill(*arguments: Any) -> Call:
    *inputs, lower_bound = arguments
    x, offsets = of_prefill(inputs)
    chunked = partial(
        chunk_kda,
        **_fused_gates(x, lower_bound),
        safe_gate=bool(x.raw_gates and lower_bound),
        cu_seqlens=shared(offsets),
    )
    return _bind(chunked, x, batch_axis=0, v_first=True)


def kda_decode(*arguments: Any) -> Call:
    *inputs, lower_bound = arguments
    x = Inputs(*inputs)
    recurrent = partial(fused_recurrent_kda, **_fused_gates(x, lower_bound))
    return _bind(recurrent, x, batch_axis=1, v_first=True)


def _fused_gates(x: Inputs, lower_bound: float) -> dict[str, Any]:
    if not x.raw_gates:
        return {}
    return {
        "use_gate_in_kernel": True,
        "use_beta_sigmoid_in_kernel": True,
        "A_log": x.a_log,
        "dt_bias": x.dt_bias.flatten(),
        "lower_bound": lower_bound or None,
    }


def gdn_decode_tokens(*arguments: Any) -> Call:
    x = Inputs(*arguments).activated()
    return partial(
        fused_recurrent_gated_delta_rule,
        **{name: getattr(x, name) for name in ("q", "k", "v", "g", "beta", "scale")},
        initial_state=x.state,
        output_final_state=True,
        use_qk_l2norm_in_kernel=x.l2_norm,
        state_v_first=True,
    )


def _bind(function: Callable[..., Any], x: Inputs, *, batch_axis: int, v_first: bool) -> Call:
    run = partial(
        function,
        **{name: getattr(x, name).unsqueeze(batch_axis) for name in ("q", "k", "v", "g", "beta")},
        scale=x.scale,
        initial_state=x.state if v_first else x.state.mT.contiguous(),
        output_final_state=True,
        use_qk_l2norm_in_kernel=x.l2_norm,
        state_v_first=v_first,
    )

    def call() -> tuple[Tensor, Tensor]:
        out, state = run()
        return out.squeeze(batch_axis), state if v_first else state.mT

    return call
