"""The entry point that SGLang finds in the group `sglang.srt.plugins`."""

from collections.abc import Callable
from typing import Any

from dropforge.engines._plugin import Engine

__all__ = ["register"]

SGLANG = Engine("SGLang", "1.0.1")


def register() -> None:
    if SGLANG.is_switched_on():
        from sglang.srt.plugins.hook_registry import HookRegistry, HookType

        module = "sglang.srt.layers.attention.attention_registry"
        HookRegistry.register(
            f"{module}._create_linear_attention_backend", _create_backend, HookType.AROUND
        )
        HookRegistry.register(f"{module}.attn_backend_wrapper", _report, HookType.AFTER)


def _create_backend(create: Callable[[Any, type], Any], runner: Any, kind: type) -> Any:
    """Runs only in the processes that hold a model, so only they import the kernels."""
    from dropforge.engines._sglang_backend import DropforgeGDNBackend, obstacle

    return create(runner, DropforgeGDNBackend if SGLANG.accepts(obstacle(runner, kind)) else kind)


def _report(backend: Any, runner: Any, full_attn_backend: Any) -> None:
    """For the models whose backends SGLang builds without `_create_backend`, such as Mamba's."""
    if not runner.is_draft_worker:
        linear = getattr(backend, "linear_attn_backend", None)
        SGLANG.passes_over("GDNAttnBackend", [] if linear is None else [type(linear)])
