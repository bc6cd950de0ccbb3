"""`dropforge bench --explain`, from the outside. explain_test.cpp has its reasoning."""

import pytest

from judging import CUDA, DATASET, Arena, definition, random_inputs, read_lines

TILES = 4096
DOUBLE = definition(
    "double", {"n": None}, {"x": "float32 n"}, {"y": "float32 n"}, "def run(x): return 2 * x"
)


def test_only_explain_explains(tmp_path):
    arena = Arena(tmp_path).copy_workloads("decode-h4-8-b1")
    assert "Limit:" not in arena.run().stdout
    assert "explanation" not in arena.judge()["of"]["dropforge"][0]["dropforge"]
    found = arena.judge("--explain")["of"]["dropforge"][0]["dropforge"]["explanation"]
    assert (DATASET.parent / f"wiki/pages/{found['page']}.md").exists()


def test_a_saved_result_is_explained_by_its_launches(tmp_path):
    arena = Arena(tmp_path).copy_workloads("decode-h4-8-b1")
    arena.judge("--explain", "--save")
    (file,) = tmp_path.glob("traces/*/*/*.jsonl")
    (trace,) = read_lines(file)
    assert "explanation" not in trace["evaluation"]["dropforge"]
    kernel = {"name": "k", "blocks": 8, "threads": 32, "blocks_per_sm": 1, "share": 1.0}
    launches = {"multiprocessors": 132, "count": 1, "kernels": [kernel]}
    trace["evaluation"]["dropforge"]["launches"] = launches
    trace["evaluation"]["performance"]["latency_ms"] = 1e6
    arena.write(file, trace)

    ours = arena.judge("--explain", "--resume")["of"]["dropforge"][0]["dropforge"]
    assert (ours["launches"], ours["explanation"]["limit"]) == (launches, "too few blocks")
    expected = "Limit: {limit}. {reason} Read: dropforge wiki page {page}"
    table = " ".join(arena.run("--explain", "--resume").stdout.split())
    assert expected.format(**ours["explanation"]) in table


@pytest.mark.parametrize("device", [CUDA])
def test_launches_are_read_from_any_solutions_graph(tmp_path, device):
    arena = Arena(tmp_path, device)
    workload = {"uuid": "w", "axes": {"n": TILES * 1024}, "inputs": random_inputs(DOUBLE)}
    arena.define(DOUBLE, [workload])
    for name in ("wide", "wide_narrow_wide"):
        arena.add(name, f"grids.py::{name}")
    arena.add("pytorch", "main.py::run", text="def run(x): return x + x", returns=True)
    arena.add("wrong", "main.py::run", text="def run(x): return x * x", returns=True)
    report = arena.judge("--explain", "--solution", "all")
    ours = {name: evaluation["dropforge"] for name, (evaluation,) in report["of"].items()}

    def grids(name):
        launches = ours[name]["launches"]
        kernels = [(x["name"], x["blocks"], x["threads"]) for x in launches["kernels"]]
        return launches["count"], kernels

    assert grids("wide") == (1, [("scale", TILES, 128)])
    assert grids("wide_narrow_wide") == (4, [("scale", 2, 256), ("scale", TILES, 128)])
    assert ours["wide_narrow_wide"]["explanation"]["limit"] == "too few blocks"
    assert [name for name, *_ in grids("pytorch")[1]] == ["vectorized_elementwise_kernel"]
    assert not {"launches", "explanation"} & ours["wrong"].keys()
