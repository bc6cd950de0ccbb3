"""Looks over each model that vLLM builds, since it shows a plugin only the class it replaces."""

import functools
from typing import Any

from torch import nn
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.model_loader.base_loader import BaseModelLoader

from dropforge.engines.vllm import VLLM

_create_model = BaseModelLoader.create_model


@functools.wraps(_create_model)
def _create_and_report(*args: Any, **kwargs: Any) -> nn.Module:
    model: nn.Module = _create_model(*args, **kwargs)
    linear_kinds = (type(layer) for layer in model.modules() if isinstance(layer, MambaBase))
    VLLM.passes_over("QwenGatedDeltaNetAttention", linear_kinds)
    return model


BaseModelLoader.create_model = _create_and_report
