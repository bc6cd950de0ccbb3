"""Our own kernels, called from Python. They are no baseline, so each is the timed call itself."""

from typing import Any

from dropforge import gdn
from dropforge._solutions.gdn import Inputs, of_prefill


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


def _options(x: Inputs, lower_bound: float = 0.0) -> dict[str, Any]:
    options = x._asdict()
    if not options.pop("raw_gates"):
        return options | {"a_log": None, "dt_bias": None}
    options |= {"decay_form": "raw", "beta_form": "sigmoid"}
    if lower_bound:
        options |= {"decay_form": "bounded", "lower_bound": lower_bound}
    return options
