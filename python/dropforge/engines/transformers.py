"""Runs a loaded transformers model's layers on Dropforge.

Gated DeltaNet layers, experts, MLPs and norms get another `forward`, and attention another
implementation. The state dict and the cache keep their names, shapes and values, so a model may be
switched either way between two calls on one cache.
"""

import logging
from functools import cache as memoised
from functools import partial
from importlib.metadata import version
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn.functional import pad

from dropforge import gdn, gdn_layer
from dropforge.engines import _transformers_block as _block
from dropforge.engines import _transformers_experts as _experts
from dropforge.engines._transformers_experts import class_name as _name

__all__ = ["disable", "enable", "register_attention"]

_OLDEST, _NEWEST = (5, 17), (5, 27)  # the releases whose layers and caches this follows
_LAYERS = {
    "transformers.models.qwen3_5.modeling_qwen3_5.Qwen3_5GatedDeltaNet",
    "transformers.models.qwen3_5_moe.modeling_qwen3_5_moe.Qwen3_5MoeGatedDeltaNet",
    "transformers.models.qwen3_next.modeling_qwen3_next.Qwen3NextGatedDeltaNet",
}
_ATTENTION_LAYERS = {name.replace("GatedDeltaNet", "Attention") for name in _LAYERS} | {
    "transformers.models.gpt_oss.modeling_gpt_oss.GptOssAttention"
}
_ATTENTION = "dropforge"
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)

_log = logging.getLogger(__name__)


def enable(
    model: nn.Module,
    *,
    attention: bool | None = None,
    mlps: bool | None = None,
    norms: bool | None = None,
) -> bool:
    """Switches a Qwen3-Next, Qwen3.5 or gpt-oss model over, and returns whether it did.

    If not, it logs one warning that says why, and leaves the model as it was. It also warns if it
    switches all but the experts. A call that needs gradients still runs transformers' own code.

    Args:
        attention, mlps, norms: Whether attention, dense MLPs and RMSNorms are switched too. By
            default they are on a Hopper card in 16 bits, since elsewhere PyTorch is faster.
    """
    layers = [module for module in model.modules() if _name(module) in _LAYERS]
    blocks = [*filter(_experts.is_block, model.modules())]
    if reason := _unsupported_model(model, layers, blocks):
        _log.warning("Dropforge leaves the model as it is: %s", reason)
        return False
    if reason := _unsupported_blocks(blocks):
        _log.warning("Dropforge leaves the model's experts as they are: %s", reason)
        blocks = []
    for layer in layers:
        if not _is_switched(layer):
            slot = _forward_slot(layer)
            setattr(layer, slot, partial(_forward, layer, getattr(layer, slot)))
    for block in blocks:
        slot = _forward_slot(block)
        stock, packs = getattr(block, slot), None
        if _is_switched(block):
            _, stock, packs = stock.args
        setattr(block, slot, partial(_forward_block, block, stock, _experts.prepare(block, packs)))
    for module in model.modules():
        if _block.is_mlp(module) or _block.is_norm(module):
            _switch_part(module, mlps if _block.is_mlp(module) else norms)
    _switch_attention(model, attention)
    return True


def register_attention() -> str:
    """Offers Dropforge's attention to any model, and returns its `attn_implementation`."""
    if reason := _unsupported_release():
        raise RuntimeError(reason)
    from dropforge.engines import _transformers_attention

    _transformers_attention.register(_ATTENTION)
    return _ATTENTION


def disable(model: nn.Module) -> None:
    """Undoes `enable`. It does nothing to a model that was not switched."""
    _switch_attention(model, False)
    for layer in filter(_is_switched, model.modules()):
        _restore(layer)


def _restore(layer: nn.Module) -> None:
    slot = _forward_slot(layer)
    _, stock, *packs = getattr(layer, slot).args
    if packs:
        _experts.restore(layer, *packs)
    if slot == "forward" and getattr(stock, "__func__", None) is type(layer).forward:
        del layer.forward
    else:
        setattr(layer, slot, stock)


def _switch_part(module: nn.Module, wanted: bool | None) -> None:
    if _is_switched(module):
        _restore(module)
    if _has_fast_kernels(module) if wanted is None else wanted:
        slot = _forward_slot(module)
        setattr(module, slot, partial(_forward_part, module, getattr(module, slot)))


def _switch_attention(model: nn.Module, wanted: bool | None) -> None:
    """Layers share their config with what makes their masks. One of them keeps its old value."""
    layers: list[Any] = [module for module in model.modules() if _name(module) in _ATTENTION_LAYERS]
    if wanted is None:
        wanted = all(map(_has_fast_kernels, layers))
    for layer in layers:
        config = layer.config
        if wanted and config._attn_implementation != register_attention():
            layer._stock_attention = config._attn_implementation
            config._attn_implementation = _ATTENTION
        elif not wanted and hasattr(layer, "_stock_attention"):
            if config._attn_implementation == _ATTENTION:
                config._attn_implementation = layer._stock_attention
            del layer._stock_attention


def _has_fast_kernels(layer: nn.Module) -> bool:
    weights = [*layer.parameters()]
    return any(x.dtype in (torch.bfloat16, torch.float16) for x in weights) and all(
        x.is_cuda and torch.cuda.get_device_capability(x.device) == (9, 0) for x in weights
    )


def _forward_slot(layer: nn.Module) -> str:
    """With a device map, accelerate's wrapper must stay outermost, as it moves the inputs."""
    return "_old_forward" if hasattr(layer, "_hf_hook") else "forward"


def _is_switched(layer: nn.Module) -> bool:
    return getattr(getattr(layer, _forward_slot(layer), None), "func", None) in (
        _forward,
        _forward_block,
        _forward_part,
    )


def _unsupported_model(model: nn.Module, layers: list[Any], blocks: list[Any]) -> str | None:
    if not layers and not blocks:
        families = "Qwen3-Next, Qwen3.5 or gpt-oss"
        return f"{type(model).__name__} has no Gated DeltaNet layer or expert block of {families}"
    if reason := _unsupported_release():
        return reason
    if not layers:
        return _unsupported_blocks(blocks)
    return next(filter(None, map(_unsupported_layer, layers)), None)


def _unsupported_release() -> str | None:
    release = version("transformers")
    if _OLDEST <= tuple(map(int, release.split(".")[:2])) <= _NEWEST:
        return None
    return "transformers {} is not one of {}.{} to {}.{}".format(release, *_OLDEST, *_NEWEST)


def _unsupported_blocks(blocks: list[Any]) -> str | None:
    return next(filter(None, map(_experts.unsupported, blocks)), None)


def _unsupported_layer(layer: Any) -> str | None:
    if _name(layer.norm) != _name(layer).replace("GatedDeltaNet", "RMSNormGated"):
        return f"its gated norm is a {type(layer.norm).__name__}"
    if type(layer.conv1d) is not nn.Conv1d:
        return f"its convolution is a {_name(layer.conv1d)}"
    for activation in (layer.activation, layer.norm.activation):
        if activation not in ("silu", "swish"):
            return f"its activation is {activation}, not SiLU"
    if not 2 <= layer.conv_kernel_size <= 8:
        return f"its convolution's width is {layer.conv_kernel_size}, not 2 to 8"
    if (size := max(layer.head_k_dim, layer.head_v_dim)) > 256:
        return f"its head size is {size}, above 256"
    for weight in (layer.conv1d.weight, layer.norm.weight, layer.A_log, layer.dt_bias):
        if type(weight) not in (nn.Parameter, Tensor):
            return f"a weight is a {type(weight).__name__}"
        if reason := _unsupported_tensor(weight):
            return reason
    return None


def _unsupported_tensor(x: Tensor) -> str | None:
    if x.dtype not in _DTYPES:
        return f"it is in {x.dtype}"
    if not (x.is_cuda or x.is_cpu):
        return f"it is on the {x.device.type} device"
    return None


def _unsupported_call(layer: Any, x: Tensor, entry: object, kwargs: dict[str, Any]) -> str | None:
    if torch.is_grad_enabled() and any(y.requires_grad for y in (x, *layer.parameters())):
        return "it needs gradients; for inference, use torch.no_grad()"
    if layer.norm._forward_hooks or layer.norm._forward_pre_hooks:
        return "its gated norm has a hook, which the fused layer would skip"
    if entry is not None and type(entry).__name__ != "LinearAttentionLayer":
        return f"its cache holds a {type(entry).__name__}"
    if kwargs.get("cu_seq_lens_q") is None:
        if kwargs.get("seq_idx") is not None:
            return "it has seq_idx without cu_seq_lens_q"
    elif len(x) != 1 or getattr(entry, "record_past", False):
        return "it has cu_seq_lens_q with several rows, or with a cache that records its past"
    return _unsupported_tensor(x)


@memoised
def _log_once(reason: str) -> None:
    _log.warning("Dropforge leaves this call, and any like it, to transformers: %s", reason)


def _forward_block(block: Any, stock: Any, packs: _experts.Packs, hidden_states: Tensor) -> Any:
    # Triton's MXFP4 weights are on the host, so transformers could not take such a call.
    if packs is None and (reason := _experts.unsupported_call(block, hidden_states)):
        if not is_compiling():
            _log_once(reason)
        return stock(hidden_states)
    return _experts.forward(block, packs, hidden_states)


def _forward_part(module: Any, stock: Any, x: Tensor) -> Any:
    if reason := _block.unsupported_call(module, x):
        if not is_compiling():
            _log_once(reason)
        return stock(x)
    return _block.forward(module, x)


def _forward(
    layer: Any,
    stock: Any,
    hidden_states: Tensor,
    cache: Any = None,
    attention_mask: Tensor | None = None,
    *,
    cache_params: Any = None,  # the cache's name before 5.24
    **kwargs: Any,
) -> Any:
    cache = cache_params if cache is None else cache
    entry: Any = None if cache is None else cache.layers[layer.layer_idx]
    if reason := _unsupported_call(layer, hidden_states, entry, kwargs):
        if not is_compiling():
            _log_once(reason)
        return stock(hidden_states, cache, attention_mask, **kwargs)

    if attention_mask is not None:
        hidden_states = (hidden_states * attention_mask[:, :, None]).to(hidden_states.dtype)
    qkv, z, b, a = _project(layer, hidden_states)
    offsets = kwargs.get("cu_seq_lens_q")
    count = len(qkv) if offsets is None else len(offsets) - 1
    width, heads = layer.conv_kernel_size, layer.num_v_heads
    state_shape = (count, heads, layer.head_k_dim, layer.head_v_dim)
    recording = entry is not None and entry.record_past
    checkpoints = None
    if recording:
        history, states, checkpoints = _recorded_pools(entry, qkv, width, state_shape)
        state = states[-1]
    elif entry is not None:
        history, state = _cached_pools(entry, qkv, width, state_shape)
    else:
        history = qkv.new_zeros((count, qkv.shape[-1], width - 1))
        state = qkv.new_zeros(state_shape, dtype=torch.float32)

    out = gdn_layer.layer(
        qkv,
        gdn_layer.Conv(layer.conv1d.weight.squeeze(1), history, layer.conv1d.bias),
        gdn_layer.Norm(z, layer.norm.weight, layer.norm.variance_epsilon),
        state=state.mT,
        g=a,
        beta=b,
        a_log=layer.A_log,
        dt_bias=layer.dt_bias,
        offsets=offsets,
        decay_form="raw",
        beta_form="sigmoid",
        l2_norm=True,
        checkpoints=checkpoints,
    )
    if recording:
        entry.update_recurrent_state(state if checkpoints is None else list(states))
    return layer.out_proj(out.flatten(2))


def _project(layer: Any, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns qkv, z, b and a."""
    if hasattr(layer, "in_proj_qkv"):
        z = layer.in_proj_z(x).unflatten(-1, (-1, layer.head_v_dim))
        return layer.in_proj_qkv(x), z, layer.in_proj_b(x), layer.in_proj_a(x)
    # Qwen3-Next interleaves them by key head.
    *rows, z, b, a = layer.fix_query_key_value_ordering(layer.in_proj_qkvz(x), layer.in_proj_ba(x))
    return torch.cat([row.flatten(2) for row in rows], dim=-1), z, b, a


def _cached_pools(
    entry: Any, qkv: Tensor, width: int, state_shape: tuple[int, ...]
) -> tuple[Tensor, Tensor]:
    """The cache's own history and state, to update in place. A new or reset cache holds zeros."""
    if not entry.is_conv_states_initialized[0]:
        inputs = qkv.new_empty((state_shape[0], qkv.shape[-1], width))
        entry.lazy_initialization(inputs, qkv.new_empty(state_shape, dtype=torch.float32))
    entry.has_previous_state[0] = True
    if hasattr(entry, "cumulative_length_linear"):  # since 5.25
        entry.cumulative_length_linear.add_(qkv.shape[1])
    # It keeps one more input than any convolution reads.
    return entry.conv_states[0][..., 1 - width :], entry.recurrent_states[0]


def _recorded_pools(
    entry: Any, qkv: Tensor, width: int, state_shape: tuple[int, ...]
) -> tuple[Tensor, Tensor, gdn.Checkpoints | None]:
    """For a cache that may be cropped: it keeps every input, and the last few tokens' states.

    Returns a copy of its history, and a stack for those states that ends in a copy of its own.
    """
    batch, length, _ = qkv.shape
    earlier = min(getattr(entry, "recurrent_states_to_keep", 0), length - 1)
    states = qkv.new_empty((earlier + 1, *state_shape), dtype=torch.float32)
    states[-1] = entry.recurrent_states[0] if entry.has_previous_state[0] else 0
    past = entry.update_conv_state(qkv.mT, conv_kernel_size=width)[..., :-length][..., 1 - width :]
    history = pad(past, (width - 1 - past.shape[-1], 0))
    if not earlier:
        return history, states, None
    positions = torch.arange(length - earlier, length, device=qkv.device).repeat(batch, 1)
    slots = torch.arange(earlier * batch, device=qkv.device).view(earlier, batch).T
    return history, states, gdn.Checkpoints(positions, slots, states[:-1].flatten(0, 1).mT)
