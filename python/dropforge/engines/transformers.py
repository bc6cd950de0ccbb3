"""Runs a loaded transformers model's layers on Dropforge.

Modules get another `forward`, and attention another implementation. The state dict and the cache
keep their names, shapes and values, so a model may be switched either way between two calls on one
cache.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache as memoised
from functools import partial
from importlib.metadata import version
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from dropforge.engines import _transformers_block as _block
from dropforge.engines import _transformers_experts as _experts
from dropforge.engines import _transformers_gated_attention as _gated
from dropforge.engines import _transformers_gdn as _gdn
from dropforge.engines import _transformers_modules as _modules

__all__ = ["disable", "enable", "register_attention"]

_OLDEST, _NEWEST = (5, 17), (5, 27)  # the releases whose layers and caches this follows
_ATTENTION_LAYERS = {f"{family}Attention" for family in (*_modules.QWENS, _modules.GPT_OSS)}
_ATTENTION = "dropforge"

_log = logging.getLogger(__name__)


@dataclass
class _StockAttention:
    """What a layer's config named before the switch."""

    implementation: str | None

    def __setstate__(self, state: dict[str, Any]) -> None:
        """In a process where ours is not registered, transformers would silently make no mask."""
        register_attention()
        vars(self).update(state)


def enable(
    model: nn.Module,
    *,
    attention: bool | None = None,
    mlps: bool | None = None,
    norms: bool | None = None,
    projections: bool | None = None,
) -> bool:
    """Switches a Qwen3-Next, Qwen3.5 or gpt-oss model over, and returns whether it did.

    If not, it logs one warning that says why, and leaves the model as it was. It also warns if it
    switches all but the experts. A call that needs gradients still runs transformers' own code.

    Args:
        attention, mlps, norms, projections: Whether attention, dense MLPs, RMSNorms with the sums
            before them, and the other projections are switched too. By default they are on a
            Hopper card in 16 bits, since elsewhere PyTorch is faster.
    """
    layers = [*filter(_gdn.is_layer, model.modules())]
    blocks = [*filter(_experts.is_block, model.modules())]
    if reason := _unsupported_model(model, layers, blocks):
        _log.warning("Dropforge leaves the model as it is: %s", reason)
        return False
    if reason := _unsupported_blocks(blocks):
        _log.warning("Dropforge leaves the model's experts as they are: %s", reason)
        blocks = []
    for layer in layers:
        _switch(layer, _forward_gdn, True)
    for block in blocks:
        slot = _forward_slot(block)
        stock, packs = getattr(block, slot), None
        if _is_switched(block):
            _, stock, packs = stock.args
        setattr(block, slot, partial(_forward_block, block, stock, _experts.prepare(block, packs)))
    for module in model.modules():
        if _block.is_norm(module):
            _switch(module, _forward_norm, norms)
        elif _block.is_mlp(module):
            _switch(module, _forward_mlp, mlps)
        elif _block.is_decoder(module):
            _switch(module, _forward_decoder, norms)
        elif _gated.is_layer(module):
            _switch(module, _forward_attention, projections)
        for weights in _weights_to_join(module):
            (_modules.join if _is_wanted(module, projections) else _modules.separate)(weights)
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
    _modules.separate(model.parameters())
    for module in model.modules():
        if _is_switched(module):
            _restore(module)


def _weights_to_join(module: nn.Module) -> list[list[Any]]:
    for kind in (_gdn, _gated):
        if kind.is_layer(module):
            return [[getattr(each, "weight", None) for each in kind.projections(module)]]
    if _experts.is_block(module) and _is_switched(module):
        return _experts.weights_to_join(module)
    return []


def _restore(layer: nn.Module) -> None:
    slot = _forward_slot(layer)
    _, stock, *packs = getattr(layer, slot).args
    if packs:
        _experts.restore(layer, *packs)
    if slot == "forward" and getattr(stock, "__func__", None) is type(layer).forward:
        del layer.forward
    else:
        setattr(layer, slot, stock)


def _switch(module: nn.Module, forward: Callable[..., Any], wanted: bool | None) -> None:
    if not _is_wanted(module, wanted):
        if _is_switched(module):
            _restore(module)
    elif not _is_switched(module):
        slot = _forward_slot(module)
        setattr(module, slot, partial(forward, module, getattr(module, slot)))


def _is_wanted(module: nn.Module, wanted: bool | None) -> bool:
    return _has_fast_kernels(module) if wanted is None else wanted


def _switch_attention(model: nn.Module, wanted: bool | None) -> None:
    """Layers share their config with what makes their masks. The first has its old value."""
    layers: list[Any] = [m for m in model.modules() if _modules.class_name(m) in _ATTENTION_LAYERS]
    if wanted is None:
        wanted = all(map(_has_fast_kernels, layers))
    for layer in layers:
        config = layer.config
        if wanted:
            name = register_attention()
            if config._attn_implementation != name or not hasattr(layer, "_stock_attention"):
                layer._stock_attention = _StockAttention(config._attn_implementation)
            config._attn_implementation = name
        elif hasattr(layer, "_stock_attention"):
            if config._attn_implementation == _ATTENTION:
                config._attn_implementation = layer._stock_attention.implementation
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
    return _modules.is_switch(getattr(layer, _forward_slot(layer), None))


def _unsupported_model(model: nn.Module, layers: list[Any], blocks: list[Any]) -> str | None:
    if not layers and not blocks:
        families = "Qwen3-Next, Qwen3.5 or gpt-oss"
        return f"{type(model).__name__} has no Gated DeltaNet layer or expert block of {families}"
    if reason := _unsupported_release():
        return reason
    if not layers:
        return _unsupported_blocks(blocks)
    return next(filter(None, map(_gdn.unsupported, layers)), None)


def _unsupported_release() -> str | None:
    release = version("transformers")
    if _OLDEST <= tuple(map(int, release.split(".")[:2])) <= _NEWEST:
        return None
    return "transformers {} is not one of {}.{} to {}.{}".format(release, *_OLDEST, *_NEWEST)


def _unsupported_blocks(blocks: list[Any]) -> str | None:
    return next(filter(None, map(_experts.unsupported, blocks)), None)


@memoised
def _log_once(reason: str) -> None:
    _log.warning("Dropforge leaves this call, and any like it, to transformers: %s", reason)


def _declines(reason: str | None) -> bool:
    if reason and not is_compiling():
        _log_once(reason)
    return reason is not None


def _forward_block(block: Any, stock: Any, packs: _experts.Packs, hidden_states: Tensor) -> Any:
    # Triton's MXFP4 weights are on the host, so transformers could not take such a call.
    if packs is None and _declines(_experts.unsupported_call(block, hidden_states)):
        return stock(hidden_states)
    return _experts.forward(block, packs, hidden_states)


def _forward_norm(norm: Any, stock: Any, x: Tensor) -> Any:
    return stock(x) if _declines(_block.unsupported_call(norm, x)) else _block.normalise(norm, x)


def _forward_mlp(mlp: Any, stock: Any, x: Tensor) -> Any:
    return stock(x) if _declines(_block.unsupported_call(mlp, x)) else _block.feed_forward(mlp, x)


def _forward_gdn(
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
    if _declines(_gdn.unsupported_call(layer, hidden_states, entry, kwargs)):
        return stock(hidden_states, cache, attention_mask, **kwargs)
    return _gdn.forward(layer, hidden_states, entry, attention_mask, kwargs.get("cu_seq_lens_q"))


def _forward_attention(
    layer: Any,
    stock: Any,
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    attention_mask: Any,
    cache: Any = None,
    *,
    past_key_values: Any = None,  # the cache's name before 5.24
    **kwargs: Any,
) -> Any:
    cache = past_key_values if cache is None else cache
    call = hidden_states, position_embeddings, attention_mask, cache
    is_ours = hasattr(layer, "_stock_attention") and layer.config._attn_implementation == _ATTENTION
    weights = _gated.weights_for(layer, hidden_states) if is_ours else None
    return _gated.forward(layer, weights, *call, kwargs) if weights else stock(*call, **kwargs)


def _forward_decoder(
    decoder: Any,
    stock: Any,
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    attention_mask: Any = None,
    position_ids: Tensor | None = None,
    cache: Any = None,
    *,
    past_key_values: Any = None,  # the cache's name before 5.24
    **kwargs: Any,
) -> Any:
    cache = past_key_values if cache is None else cache
    call = hidden_states, position_embeddings, attention_mask, position_ids, cache
    if not _block.can_fuse_sums(decoder, hidden_states):
        return stock(*call, **kwargs)
    normed, stream = _block.mix_tokens(decoder, *call, kwargs)
    mlp = decoder.mlp
    is_ours = getattr(mlp.forward, "func", None) is _forward_mlp
    if is_ours and not _block.unsupported_call(mlp, normed):
        return _block.feed_forward(mlp, normed, stream)
    return stream.add_(mlp(normed))
