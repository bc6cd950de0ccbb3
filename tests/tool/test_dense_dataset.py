"""The definitions of the dense product and the MLP: references, library and judge all agree."""

import shutil

import pytest

from judging import (
    CUDA,
    DATASET,
    PASSED,
    WRONG,
    Arena,
    quick_workloads,
    statuses,
    stored_definition,
)

ONCE = "--warmup-runs", 0, "--iterations", 1
# For each definition, its baseline and a mistake to make in its reference.
CASES = {
    "gemm_alpha_beta": ("pytorch-addmm", "alpha * (", "("),
    "linear_gluact_linear": ("pytorch-mlp", "in (gate, up)", "in (up, gate)"),
}


def arena_for(name, root, device):
    definition, quick = stored_definition(name), quick_workloads(name)
    arena = Arena(root, device)
    arena.define(definition, quick)
    return arena, definition["reference"], len(quick)


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("name", CASES)
def test_the_judge_passes_the_library_and_the_reference_but_no_slip(tmp_path, name, device):
    (arena, text, count), (baseline, *slip) = arena_for(name, tmp_path, device), CASES[name]
    shutil.copytree(DATASET / f"solutions/baseline/dense/{name}", tmp_path / "solutions")
    arena.add("plain", "main.py::run", text=text, returns=True)
    arena.add("slip", "main.py::run", text=text.replace(*slip), returns=True)
    report = arena.judge("--solution", "all", *ONCE)
    assert statuses(report, "dropforge") == statuses(report, "plain") == [PASSED] * count, report
    assert statuses(report, "slip") == [WRONG] * count, report
    assert statuses(report, baseline)[:2] == [PASSED] * 2, report
