"""The entry point that SGLang finds in the group `sglang.srt.plugins`."""

from collections.abc import Callable
from typing import Any

from dropforge.engines._plugin import Engine

SGLANG = Engine("SGLang", "1.0.1")


def register() -> None:
    if SGLANG.is_switched_on():
        from sglang.srt.plugins.hook_registry import HookRegistry, HookType

        HookRegistry.register(
            "sglang.srt.layers.attention.attention_registry._create_linear_attention_backend",
            _create_backend,
            HookType.AROUND,
        )


def _create_backend(create: Callable[[Any, type], Any], runner: Any, kind: type) -> Any:
    """Runs only in the processes that hold a model, so only they import the kernels."""
    from dropforge.engines.sglang_backend import DropforgeGDNBackend, obstacle

    return create(runner, DropforgeGDNBackend if SGLANG.accepts(obstacle(runner, kind)) else kind)
