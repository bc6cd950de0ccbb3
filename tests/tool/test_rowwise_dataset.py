"""The row-wise definitions: references, baselines, library and judge all agree."""

import json

import pytest

from judging import CUDA, DATASET, PASSED, WRONG, Arena, read_lines, statuses

ONCE = "--warmup-runs", 0, "--iterations", 1

# A slip in each reference, which the judge must notice.
SLIPS = {
    "swiglu": ("silu(gate.double()) * up", "silu(up.double()) * gate"),
    "silu_and_mul": ("gate, up =", "up, gate ="),
    "rms_norm": ("weight_offset + weight", "weight"),
    "fused_add_rms_norm": ("total.bfloat16()", "residual"),
    "modulated_rms_norm": ("repeat_interleave(len(x) // len(t), 0)", "repeat(len(x) // len(t), 1)"),
    "cross_entropy": (" + z_scale * lse**2", ""),
    "linear_cross_entropy": (" - smoothing * z.mean(1)", " - 9 * z.mean(1)"),
}


@pytest.mark.parametrize("name", SLIPS)
def test_the_judge_passes_the_reference_and_no_slip_in_it(tmp_path, name):
    definition = json.loads((DATASET / f"definitions/rowwise/{name}.json").read_text())
    workloads = [x["workload"] for x in read_lines(DATASET / f"workloads/rowwise/{name}.jsonl")]
    small = [x for x in workloads if "quick" in x["dropforge"]["tags"]]
    arena, text = Arena(tmp_path), definition["reference"]
    arena.define(definition, small)
    arena.add("plain", "main.py::run", text=text, returns=True)
    arena.add("slip", "main.py::run", text=text.replace(*SLIPS[name]), returns=True)
    report = arena.judge("--solution", "plain,slip", *ONCE)
    assert statuses(report, "plain") == [PASSED] * len(small), report
    assert statuses(report, "slip")[0] == WRONG


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_the_judge_passes_the_library_and_pytorch(tmp_path, device):
    solutions = ",".join(["dropforge", *(f"pytorch-{name.replace('_', '-')}" for name in SLIPS)])
    definitions = [word for name in SLIPS for word in ("--definition", name)]
    arena = Arena(DATASET, device)
    arena.environment["XDG_CACHE_HOME"] = str(tmp_path)
    report = arena.judge(*definitions, "--tag", "quick", "--solution", solutions, *ONCE)
    assert (report["passed"], report["failed"]) == (20, 0), report
