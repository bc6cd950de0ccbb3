"""The attention layers of transformers' Qwen3-Next and Qwen3.5, from projection to projection.

One product gives q, its gate, k and v. The norms and the rotation work on them where they lie.
"""

from typing import Any

import torch
from torch import Tensor, nn

from dropforge import attention, rowwise
from dropforge.engines._transformers_block import is_bare_norm, normalise
from dropforge.engines._transformers_modules import (
    QWENS,
    bare_weights,
    class_name,
    joined,
    product,
)

_LAYERS = {f"{family}Attention" for family in QWENS}


def is_layer(module: nn.Module) -> bool:
    return class_name(module) in _LAYERS


def projections(layer: Any) -> tuple[Any, ...]:
    """Those of its input."""
    return layer.q_proj, layer.k_proj, layer.v_proj


def weights_for(layer: Any, x: Tensor) -> tuple[Tensor, Tensor] | None:
    """The joined weight and the output's, if `forward` can take this call."""
    if layer.training or torch.is_grad_enabled():
        return None
    weights = bare_weights(x, *projections(layer), layer.o_proj)
    if weights is None or not (is_bare_norm(layer.q_norm) and is_bare_norm(layer.k_norm)):
        return None
    whole = joined(weights[:-1])
    return None if whole is None else (whole, weights[-1])


def forward(
    layer: Any,
    weights: tuple[Tensor, Tensor],
    x: Tensor,
    rotation: tuple[Tensor, Tensor],
    mask: Any,
    cache: Any,
    kwargs: dict[str, Any],
) -> tuple[Tensor, Any]:
    from dropforge.engines._transformers_attention import forward as attend  # needs transformers

    batch, length, _ = x.shape
    size = layer.head_dim
    heads = [each.out_features // size for each in projections(layer)]
    rows = product(x.flatten(0, 1), weights[0]).view(batch, length, sum(heads), size)
    gated, k, v = rows.split_with_sizes(heads, 2)
    q, gate = gated[:, :, 0::2], gated[:, :, 1::2]
    normalise(layer.q_norm, q, out=q)
    normalise(layer.k_norm, k, out=k)

    # transformers gives each token its own angles, twice over.
    cos, sin = (table.flatten(0, 1)[:, : table.shape[-1] // 2] for table in rotation)
    places = torch.arange(len(cos), device=x.device).view(-1, length).expand(batch, length)
    turn = attention.Rotation(cos, sin)
    attention.rope_and_append(q, k, positions=places, rotation=turn, q_out=q, k_out=k)

    k, v = k.transpose(1, 2), v.transpose(1, 2)
    if cache is not None:
        k, v = cache.update(k, v, layer.layer_idx)
    out, scores = attend(layer, q.transpose(1, 2), k, v, mask, scaling=layer.scaling, **kwargs)
    out = rowwise.activate(gate, out, activation="sigmoid")
    return product(out.flatten(2).flatten(0, 1), weights[1]).view(x.shape), scores
