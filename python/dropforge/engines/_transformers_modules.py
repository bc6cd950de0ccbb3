"""What the switched modules of transformers share: telling them apart, and their projections.

Projections of one input become one product by laying their weights end to end. Each call looks at
the addresses, so weights that have since been moved or replaced are safe.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn.functional import linear
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from dropforge import dense

MODELS = "transformers.models."
QWENS = (
    MODELS + "qwen3_5.modeling_qwen3_5.Qwen3_5",
    MODELS + "qwen3_5_moe.modeling_qwen3_5_moe.Qwen3_5Moe",
    MODELS + "qwen3_next.modeling_qwen3_next.Qwen3Next",
)
GPT_OSS = MODELS + "gpt_oss.modeling_gpt_oss.GptOss"
DTYPES = (torch.bfloat16, torch.float16, torch.float32)
NEEDS_GRADIENTS = "it needs gradients; for inference, use torch.no_grad()"

_JOINED = "_joined_by_dropforge"
_FEW_TOKENS = 64  # Up to here a product only reads its weights, and ours starts sooner than cuBLAS.


def class_name(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}"


def has_hooks(module: nn.Module) -> bool:
    """Its own, or those of every module."""
    own = bool(module._forward_hooks) or bool(module._forward_pre_hooks)
    return own or bool(_global_forward_hooks) or bool(_global_forward_pre_hooks)


def _maker(forward: object) -> str | None:
    """The Python module whose function a partial `forward` calls."""
    return getattr(getattr(forward, "func", None), "__module__", None)


def is_switch(forward: object) -> bool:
    """Whether `enable` made it: a partial of the module and the forward that that had."""
    return _maker(forward) == "dropforge.engines.transformers"


def is_intercepted(module: Any) -> bool:
    """Whether to call it does more than its class's `forward`, by a hook or one of its own."""
    if "forward" not in module.__dict__:
        return has_hooks(module)
    own, hook = module.forward, getattr(module, "_hf_hook", None)
    # With a device map, accelerate wraps every module to move inputs that are already in place.
    only_moves = type(hook).__name__ == "AlignDevicesHook" and not getattr(hook, "offload", True)
    if only_moves and _maker(own) == "accelerate.hooks":
        own = module._old_forward
    if is_switch(own):
        own = own.args[1]
    return getattr(own, "__func__", None) is not type(module).forward or has_hooks(module)


def needs_gradients(module: nn.Module, x: Tensor) -> bool:
    return torch.is_grad_enabled() and any(y.requires_grad for y in (x, *module.parameters()))


def unsupported_tensor(x: Tensor) -> str | None:
    if x.dtype not in DTYPES:
        return f"it is in {x.dtype}"
    if not (x.is_cuda or x.is_cpu):
        return f"it is on the {x.device.type} device"
    return None


def is_plain(weight: Any) -> bool:
    return type(weight) in (nn.Parameter, Tensor) and weight.dtype in DTYPES


def bare_weights(x: Tensor, *projections: Any) -> list[Tensor] | None:
    """Their weights, if calling each on `x` would only multiply by that."""
    if torch.is_autocast_enabled(x.device.type):
        return None
    weights: list[Tensor] = []
    for each in projections:
        # accelerate, for one, gives a module a `forward` of its own.
        if type(each) is not nn.Linear or has_hooks(each) or "forward" in each.__dict__:
            return None
        weight = each.weight
        if each.bias is not None or not is_plain(weight) or weight.dtype != x.dtype:
            return None
        weights.append(weight)
    return weights


def product(x: Tensor, weight: Tensor, onto: Tensor | None = None) -> Tensor:
    """x @ weight.T for a matrix `x`, or `onto` with that added in place."""
    if len(x) <= _FEW_TOKENS:
        return dense.multiply(x, weight, out=onto, beta=0.0 if onto is None else 1.0)
    return linear(x, weight) if onto is None else onto.addmm_(x, weight.T)


def joined(weights: list[Tensor]) -> Tensor | None:
    """All their rows as one matrix, if they lie as `join` leaves them."""
    if is_compiling():
        return None
    first = weights[0]
    start = end = first.data_ptr()
    columns = first.shape[-1]
    for weight in weights:
        alike = weight.dtype == first.dtype and weight.shape[-1] == columns
        if weight.data_ptr() != end or not (alike and weight.is_contiguous()):
            return None
        end += weight.nbytes
    storage = first.untyped_storage()
    if end > storage.data_ptr() + storage.nbytes():  # Neighbours only by chance.
        return None
    return first.as_strided(((end - start) // (columns * first.itemsize), columns), (columns, 1))


def join(weights: list[Any]) -> None:
    """Lays parameters end to end, if they can be. Their values, shapes and strides stay."""
    if not all(is_plain(w) and w.is_contiguous() for w in weights):
        return
    kinds = {(w.dtype, w.device, w.shape[-1], w.is_inference()) for w in weights}
    if len(kinds) != 1 or weights[0].is_meta or joined(weights) is not None:
        return
    with torch.inference_mode(weights[0].is_inference()), torch.no_grad():
        whole = torch.cat([w.flatten() for w in weights])
        parts = whole.split_with_sizes([w.numel() for w in weights])
        for weight, part in zip(weights, parts, strict=True):
            weight.data = part.view_as(weight)
            setattr(weight, _JOINED, True)


def separate(weights: Iterable[Any]) -> None:
    """Undoes `join` for those that it has moved."""
    for weight in weights:
        if hasattr(weight, _JOINED):
            delattr(weight, _JOINED)
            with torch.inference_mode(weight.is_inference()):
                weight.data = weight.data.clone()
