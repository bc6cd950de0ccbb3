"""Our own kernels, called from Python. They are no baseline, so only packing is not timed."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from dropforge import gdn, gemm
from dropforge._solutions.gdn import Inputs, of_prefill
from dropforge.compat import aiter, deep_gemm


def gdn_prefill(*arguments: Any) -> None:
    *inputs, out, new_state = arguments
    x, offsets = of_prefill(inputs)
    gdn.prefill(**_options(x), offsets=offsets, out=out, final_state=new_state)


def gdn_decode(*arguments: Any) -> None:
    *inputs, out, new_state = arguments
    gdn.decode(**_options(Inputs(*inputs)), out=out, final_state=new_state)


def kda_prefill(*arguments: Any) -> None:
    *inputs, lower_bound, out, new_state = arguments
    x, offsets = of_prefill(inputs)
    gdn.prefill(**_options(x, lower_bound), offsets=offsets, out=out, final_state=new_state)


def kda_decode(*arguments: Any) -> None:
    *inputs, lower_bound, out, new_state = arguments
    gdn.decode(**_options(Inputs(*inputs), lower_bound), out=out, final_state=new_state)


def gemm_mxfp4(codes: Tensor, scales: Tensor, bias: Tensor | None) -> Callable[..., Tensor]:
    weights = gemm.pack(gemm.Quantized("mxfp4", codes, scales))
    return lambda a, out: gemm.multiply(a, weights, bias=bias, out=out)


def gemm_mxfp4_aiter(a: Tensor, codes: Tensor, scales: Tensor, out: Tensor) -> None:
    w, w_scales = codes.view(len(codes) // 16, -1), scales.view(len(scales) // 32, -1)
    aiter.gemm_a16wfp4_preshuffle(a, w, w_scales, y=out)


def gemm_fp8_block(a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor, out: Tensor) -> None:
    deep_gemm.fp8_gemm_nt((a, a_scales), (b, b_scales), out)


def _options(x: Inputs, lower_bound: float = 0.0) -> dict[str, Any]:
    options = x._asdict()
    if not options.pop("raw_gates"):
        return options | {"a_log": None, "dt_bias": None}
    options |= {"decay_form": "raw", "beta_form": "sigmoid"}
    if lower_bound:
        options |= {"decay_form": "bounded", "lower_bound": lower_bound}
    return options
