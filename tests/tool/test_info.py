"""`dropforge info`, in environments that lack one thing or another."""

import json
import os
import shutil
import subprocess
import sys
from importlib import metadata

import pytest
import torch

from judging import SEARCH


def info(*args, **variables):
    clean = {k: v for k, v in os.environ.items() if not k.endswith(("_PLUGIN", "_PLUGINS"))}
    command = [shutil.which("dropforge", path=SEARCH), "info", *args]
    done = subprocess.run(
        command, env=clean | variables, capture_output=True, text=True, check=True
    )
    return done.stdout


def parts(*args, **variables):
    report = json.loads(info("--json", *args, **variables))
    assert (report["version"], report["dropforge"]) == (1, metadata.version("dropforge"))
    return {x["name"]: (x["active"], x["detail"]) for x in report["parts"]}


def installed(folder, **releases):
    """A path on which those seem to be installed."""
    for name, release in releases.items():
        (about := folder / f"{name}-{release}.dist-info").mkdir()
        (about / "METADATA").write_text(f"Name: {name}\nVersion: {release}\n")
    return os.pathsep.join([str(folder), *filter(None, [os.environ.get("PYTHONPATH")])])


def break_torch(folder):
    (folder / "torch.py").write_text("raise OSError('libtorch.so is missing')")


def test_every_part_is_active_or_has_a_reason():
    found = parts()
    assert found.keys() >= {"cpu", "cuda:0", "webgpu", "vllm", "sglang", "onnxruntime"}
    assert all(detail for _, detail in found.values())
    assert found["cpu"][0]
    assert found["cuda:0"][0] == torch.cuda.is_available()
    assert found["python"][0]
    assert torch.__version__ in found["python"][1]
    assert found["transformers"][0]


def test_the_table_says_the_same(tmp_path):
    break_torch(tmp_path)
    variables = {"PYTHONPATH": installed(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    title, *rows = (line.split(maxsplit=2) for line in info(**variables).splitlines())
    assert title == ["dropforge", metadata.version("dropforge")]
    table = {name: (state == "active", detail) for name, state, detail in rows}
    assert table == parts(**variables)
    assert table["python"] == (False, "OSError: libtorch.so is missing")
    assert not table["cuda:0"][0]


@pytest.mark.parametrize(
    ("variables", "vllm", "sglang"),
    [
        ({}, "DROPFORGE_PLUGIN=1 is not set", "DROPFORGE_PLUGIN=1 is not set"),
        ({"DROPFORGE_PLUGIN": "yes"}, "must be 0 or 1", "must be 0 or 1"),
        ({"DROPFORGE_PLUGIN": "1"}, None, None),
        ({"DROPFORGE_PLUGIN": "1", "VLLM_PLUGINS": "", "SGLANG_PLUGINS": ""}, "VLLM_PLUGINS", None),
        (
            {"DROPFORGE_PLUGIN": "1", "VLLM_PLUGINS": "a,dropforge", "SGLANG_PLUGINS": "a, b"},
            None,
            "SGLANG_PLUGINS",
        ),
    ],
)
def test_plugins_follow_their_variables(tmp_path, variables, vllm, sglang):
    break_torch(tmp_path)
    found = parts(PYTHONPATH=installed(tmp_path, vllm="0.35.0+cu130", sglang="1.0.1"), **variables)
    for name, reason in {"vllm": vllm, "sglang": sglang}.items():
        assert found[name][0] == (reason is None)
        assert (reason or "its log says") in found[name][1]


def test_other_releases_are_named(tmp_path):
    path = installed(tmp_path, vllm="0.2.0", transformers="4.1.0")
    found = parts(PYTHONPATH=path, DROPFORGE_PLUGIN="1")
    assert found["vllm"] == (False, "it supports vLLM 0.35.0, not 0.2.0")
    assert not found["transformers"][0]
    assert "transformers 4.1.0 is not one of" in found["transformers"][1]


def test_the_current_folder_is_no_part_of_the_installation(tmp_path, monkeypatch):
    break_torch(tmp_path)
    monkeypatch.chdir(tmp_path)
    assert parts()["python"][0]


def test_a_python_without_the_package(tmp_path):
    (bare := tmp_path / "bare").write_text(f'#!/bin/sh\nexec {sys.executable} -I -S "$@"\n')
    bare.chmod(0o755)
    for python, reason in {bare: "No module named", tmp_path / "absent": "cannot start"}.items():
        active, detail = parts("--python", python)["python"]
        assert not active
        assert reason in detail
