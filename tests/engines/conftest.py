"""These tests have a process of their own, with the engines on its path: `make test-engines`."""

import logging
import os
from pathlib import Path

os.environ |= {
    "DROPFORGE_PLUGIN": "1",
    "TRITON_INTERPRET": "1",
    "CUDA_VISIBLE_DEVICES": "",  # which also keeps vLLM from turning Triton off
    "HF_HUB_OFFLINE": "1",
    "VLLM_PLUGINS": "dropforge",
}

import pytest
import torch

import replay
from dropforge import gdn
from dropforge.engines import _plugin, _tuned
from interpreter import interpreting


def pytest_addoption(parser):
    parser.addoption("--record", type=Path, help="a folder for the plugins' calls; see replay.py")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def calls(monkeypatch):
    recorder = replay.Recorder(gdn.layer)
    monkeypatch.setattr(gdn, "layer", recorder)
    return recorder.calls


@pytest.fixture
def recorded(request, calls):
    """The test's calls must replay, and are saved if that is asked for."""
    yield
    assert calls
    replay.run(calls, "cpu")
    if folder := request.config.getoption("--record"):
        folder.mkdir(parents=True, exist_ok=True)
        torch.save(calls, folder / f"{request.path.stem}-{request.node.name}.pt")


@pytest.fixture(params=["dropforge", "engine"])
def kernels(request, monkeypatch, calls):
    """Runs a scenario on the plugin, and then with the plugin declining.

    The second run shows that the test expects just what the engine's own kernels do. Its value is
    the model's dtype: Triton's interpreter has no arithmetic in bfloat16.
    """
    if request.param == "dropforge":
        request.getfixturevalue("recorded")
        yield torch.bfloat16
    else:
        monkeypatch.setattr(_tuned, "obstacle", lambda *_: "this is the engine's turn")
        with interpreting():
            yield torch.float16
        assert not calls


@pytest.fixture
def log(monkeypatch):
    """The plugins' lines, as (level, text)."""
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append((record.levelname, record.getMessage()))
    for engine in ("vllm", "sglang"):
        logger = logging.getLogger(f"{engine}.dropforge")
        logger.setLevel(logging.INFO)
        monkeypatch.setattr(logger, "handlers", [handler])
    _plugin._log.cache_clear()
    return lines
