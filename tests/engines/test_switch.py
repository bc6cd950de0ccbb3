import subprocess
import sys
from importlib import metadata

import pytest
import torch

from dropforge import gdn
from dropforge.engines import _tuned
from dropforge.engines.sglang import SGLANG
from dropforge.engines.vllm import VLLM

engines = pytest.mark.parametrize("engine", [VLLM, SGLANG], ids=lambda engine: engine.name)


def test_an_engine_pays_nothing_while_the_switch_is_off(monkeypatch):
    monkeypatch.delenv("DROPFORGE_PLUGIN")
    script = """
import sys
from importlib.metadata import entry_points
for group in ("vllm.general_plugins", "sglang.srt.plugins"):
    entry_points(group=group)["dropforge"].load()()
print(*{"torch", "tvm_ffi", "vllm", "sglang"} & sys.modules.keys(), end="")
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


@engines
@pytest.mark.parametrize(("value", "is_on"), [("", False), ("0", False), ("1", True)])
def test_switch(engine, value, is_on, monkeypatch, log):
    monkeypatch.setattr(metadata, "version", lambda _: engine.version)
    monkeypatch.setenv("DROPFORGE_PLUGIN", value)
    assert engine.is_switched_on() == is_on
    assert log == []


@engines
def test_another_value_is_declined(engine, monkeypatch, log):
    monkeypatch.setenv("DROPFORGE_PLUGIN", "yes")
    assert not engine.is_switched_on()
    reason = "DROPFORGE_PLUGIN must be 0 or 1, not 'yes'"
    assert log == [("WARNING", f"Dropforge leaves {engine.name}'s kernels in place: {reason}")]


@engines
@pytest.mark.parametrize("suffix", ["0", ".post1", "rc1", ".dev3+gabc"])
def test_another_version_is_declined(engine, suffix, monkeypatch, log):
    monkeypatch.setattr(metadata, "version", lambda _: engine.version + suffix)
    assert not engine.is_switched_on()
    ((_, line),) = log
    assert line.endswith(f"supports {engine.name} {engine.version}, not {engine.version}{suffix}")


@engines
def test_a_build_for_another_cuda_is_the_same_version(engine, monkeypatch):
    monkeypatch.setattr(metadata, "version", lambda _: f"{engine.version}+cu129")
    assert engine.is_switched_on()


def test_another_card_is_declined(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "NVIDIA A100")
    reason = _tuned._device_obstacle.__wrapped__(torch.device("cuda"))
    assert reason == "it is tuned for Hopper, not NVIDIA A100"


def test_a_device_that_the_library_cannot_use_is_declined(monkeypatch):
    def decode(*_):
        raise RuntimeError("built without CUDA")

    monkeypatch.setattr(gdn, "decode", decode)
    assert _tuned._device_obstacle.__wrapped__(torch.device("cpu")) == "built without CUDA"
