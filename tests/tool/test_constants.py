"""A solution may repack constant inputs outside the timed call, and gains nothing else by it."""

import json
import sys

import pytest
import torch

from dropforge._worker.callee import Callee
from judging import (
    CUDA,
    DATASET,
    PASSED,
    WRONG,
    Arena,
    definition,
    outcomes,
    random_inputs,
    read_lines,
)

PACKS = {"dropforge": {"version": 1, "packs": True}}
SOURCE = """
import time
import torch

first = {}

def run(weight, gain):
    time.sleep(0.1)
    packed = weight * gain

    def right(x, out):
        torch.mul(x, packed, out=out)

    def cached(x, out):
        if x.data_ptr() not in first:
            first[x.data_ptr()] = x * packed
        out.copy_(first[x.data_ptr()])

    def spoils_its_weights(x, out):
        right(x, out)
        packed.mul_(1.01)

    def changes_a_constant(x, out):
        right(x, out)
        weight.zero_()

    by_rows = [None, right, cached, spoils_its_weights, changes_a_constant]
    return lambda x, out: by_rows[len(x)](x, out)
"""


def weigh():
    made = definition(
        "weigh",
        {"rows": None, "width": 256},
        {"weight": "float32 width", "x": "float32 rows width", "gain": "float32"},
        {"out": "float32 rows width"},
        "def run(weight, x, gain):\n    return x * weight * gain\n",
    )
    for name in ("weight", "gain"):
        made["inputs"][name]["dropforge"] = {"constant": True}
    return made


def arena_of(root, made, device="cpu", **inputs):
    inputs = random_inputs(made) | {"gain": {"type": "scalar", "value": 3.0}} | inputs
    arena = Arena(root, device)
    arena.define(
        made, [{"uuid": f"r{n}", "axes": {"rows": n}, "inputs": inputs} for n in range(1, 5)]
    )
    return arena


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_packing_is_untimed_and_the_check_holds(tmp_path, device):
    arena = arena_of(tmp_path, weigh(), device)
    arena.add("each", "main.py::run", text=SOURCE, top=PACKS)
    report = arena.judge("--solution", "each")
    expected = {
        "right": (PASSED, ""),
        "cached": (WRONG, "with small inputs: out: error"),
        "spoils_its_weights": (WRONG, "out: error"),
        "changes_a_constant": (WRONG, "it changed the input weight"),
    }
    assert outcomes(report, "each", expected) == expected
    assert report["of"]["each"][0]["performance"]["latency_ms"] < 100  # what packing sleeps


def test_each_copy_of_the_tensors_is_packed_apart(tmp_path, monkeypatch):
    """A CPU's run has one copy, so this drives a worker as a card's run does."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("sys.path", [*sys.path])
    source = "def run(weight):\n    kept = weight.clone()\n    return lambda x: x.copy_(kept)\n"
    setup = {"builder": "python", "sources": {"main.py": source}, "file": "main.py"}
    callee = Callee()
    callee.load(setup | {"symbol": "run", "returns": False, "packs": True}, "cpu", 0)
    number = {"dtype": "float32", "shape": [1], "strides": [1], "bytes": 4}
    inputs = [number | {"offset": 0, "constant": True}, number | {"offset": 4, "constant": False}]
    sets = torch.tensor([[1.0, 0], [2, 0], [3, 0]])
    problem = {"inputs": inputs, "outputs": [], "autograd": torch.is_grad_enabled()}
    callee.bind(problem, [one.data_ptr() for one in sets])
    callee.prepare(3)
    sets.zero_()
    for index in range(3):
        callee.call(index)
    assert sets[:, 1].tolist() == [1, 2, 3]


def refusal(arena):
    done = arena.run("--solution", "all")
    assert done.returncode == 2, done
    return done.stderr


def test_what_could_change_a_constant_is_refused(tmp_path):
    made = weigh()
    made["inputs"]["x"]["dropforge"] = {"constant": True}
    made["outputs"]["out"]["dropforge"] = {"in_place": "x"}
    assert "written over x, which is constant" in refusal(arena_of(tmp_path, made))

    made = weigh() | {"custom_inputs_entrypoint": "run"}
    assert "weight: is constant" in refusal(arena_of(tmp_path, made, weight={"type": "custom"}))


def test_the_library_packs_only_what_is_constant(tmp_path):
    made = json.loads((DATASET / "definitions/gemm/gemm_mxfp4.json").read_text())
    del made["inputs"]["b_scales"]["dropforge"]["constant"]
    arena = Arena(tmp_path)
    arena.define(made, [read_lines(DATASET / "workloads/gemm/gemm_mxfp4.jsonl")[-1]["workload"]])
    assert "b_scales: expected a constant input" in refusal(arena)
