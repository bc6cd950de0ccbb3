"""The entry point that vLLM finds in the group `vllm.general_plugins`."""

from dropforge.engines._plugin import Engine

__all__ = ["register"]

VLLM = Engine("vLLM", "0.35.0")


def register() -> None:
    if VLLM.is_switched_on():
        # vLLM may call this again, and an import takes effect only once.
        from dropforge.engines import _vllm_layer, _vllm_loader  # noqa: F401
