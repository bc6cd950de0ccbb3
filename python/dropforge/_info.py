"""Tells `dropforge info` what is active in this Python.

A probe says what its part is, or raises the reason that it is not active.
"""

import json
import os
import platform
import socket
import sys
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

from dropforge.engines._plugin import SWITCH, Engine
from dropforge.engines.sglang import SGLANG
from dropforge.engines.vllm import VLLM


class InactiveError(Exception):
    pass


def _release(package: str) -> str:
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        raise InactiveError(f"{package} is not installed") from None


def _python() -> str:
    import torch

    from dropforge import _native  # noqa: F401

    cards = f"sees {torch.cuda.device_count()} CUDA cards" if torch.version.cuda else "has no CUDA"
    return f"{sys.executable} {platform.python_version()}; PyTorch {torch.__version__} {cards}"


def _transformers() -> str:
    release = _release("transformers")
    from dropforge.engines.transformers import _unsupported_release

    if reason := _unsupported_release():
        raise InactiveError(reason)
    return f"{release}, for a model given to dropforge.engines.transformers.enable"


def _plugin(engine: Engine, allowed: list[str] | None) -> str:
    """`allowed` is the engine's own list of the plugins that it loads, if it has one."""
    release = _release(engine.name)
    if not engine.is_wanted():
        raise InactiveError(f"{SWITCH}=1 is not set")
    if reason := engine.obstacle():
        raise InactiveError(reason)
    if allowed is not None and "dropforge" not in allowed:
        raise InactiveError(f"{engine.name.upper()}_PLUGINS does not name dropforge")
    return f"{release}; its log says whether a model's layers are switched"


def _vllm() -> str:
    names = os.environ.get("VLLM_PLUGINS")
    return _plugin(VLLM, None if names is None else names.split(","))


def _sglang() -> str:
    names = os.environ.get("SGLANG_PLUGINS")
    return _plugin(SGLANG, [name.strip() for name in names.split(",")] if names else None)


def _onnxruntime() -> str:
    from dropforge.onnxruntime import library_path

    try:
        return library_path()
    except FileNotFoundError as error:
        raise InactiveError(error) from None


def _part(probe: Callable[[], str]) -> dict[str, object]:
    active = False
    try:
        active, detail = True, probe()
    except InactiveError as reason:
        detail = str(reason)
    except Exception as error:  # A broken installation is what this is asked to find.
        detail = f"{type(error).__name__}: {error}"
    return {"name": probe.__name__.lstrip("_"), "active": active, "detail": detail}


def main(descriptor: int) -> None:
    # `python -m` searches the current folder, whose files could pass for installed packages.
    if sys.path[0] == str(Path.cwd()):
        del sys.path[0]
    with socket.socket(fileno=descriptor) as program, program.makefile("rw") as lines:
        lines.readline()
        probes = _python, _transformers, _vllm, _sglang, _onnxruntime
        print(json.dumps({"parts": [_part(probe) for probe in probes]}), file=lines)


if __name__ == "__main__":
    main(int(sys.argv[1]))
