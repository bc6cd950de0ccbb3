"""The page shows losses and failures as plainly as wins."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "scripts/performance_page.py"
TARGETS = {"hardware": "Card", "peer": "Old", "peer_us": 12, "peer_source": "measured"}
TARGETS |= {"must_us": 10, "goal_us": 5}


def line(name, solution=None, us=None, hardware="Card"):
    evaluation = {
        "status": "PASSED" if us else "INCORRECT_NUMERICAL",
        "environment": {"hardware": hardware, "libs": {"dropforge": "0.1.0"}},
        "timestamp": "2026-01-02T03:04:05Z",
        "correctness": {"extra": {"relative_l2_error": 0.004 if us else "Infinity"}},
        "performance": us and {"latency_ms": us / 1e3},
        "dropforge": {"floor_us": 2, "floor_basis": "a basis"},
    }
    workload = {"uuid": f"op-{name}", "dropforge": {"tags": ["target"], "targets": TARGETS}}
    trace = {"definition": "op", "workload": workload, "solution": solution}
    return json.dumps(trace | {"evaluation": evaluation if solution else None}) + "\n"


def generate(root, traces, *args):
    for folder, lines in {"workloads": map(line, ["win", "loss", "a|b"]), "traces": traces}.items():
        (root / folder).mkdir(exist_ok=True)
        (root / folder / "op.jsonl").write_text("".join(lines), "utf-8-sig", newline="\r\n")
    command = [sys.executable, SCRIPT, "--dataset", root, "--page", root / "page.md", *args]
    return subprocess.run([*command, "--models", root], check=False).returncode


def test_wins_losses_and_failures(tmp_path):
    traces = [line("win", "dropforge", 6), line("win", "fla", 9), line("loss", "dropforge", 16)]
    traces += [line("loss", "fla-one-way", 25), line("loss", "fla-another", 20)]
    traces += [line("loss", "fla-wrong"), line("a|b", "dropforge")]
    assert generate(tmp_path, traces) == 0
    page = (tmp_path / "page.md").read_text()
    assert "| win | 6.00 | 9.00 | 12: Old, measured | 1.50x | 10, met | 5 | 2.00 | 3.00 |" in page
    assert "| loss | 16.00 | 20.00 | 12: Old, measured | **0.75x, slower** | 10, **missed**" in page
    assert r"| a\|b | **failed** |" in page
    assert "faster in 1 of 2 rows and slower in 1" in page


def test_a_models_shape_gets_a_row_without_a_target(tmp_path):
    generate(tmp_path, [line("win", "dropforge", 6), line("win", "pytorch-grouped", 9)])
    for tag, shown in [("model", True), ("quick", False)]:
        workload = {"uuid": "op-win", "dropforge": {"tags": [tag]}}
        text = json.dumps({"definition": "op", "workload": workload})
        (tmp_path / "workloads/op.jsonl").write_text(text)
        page = runpy.run_path(str(SCRIPT))["render"](tmp_path, tmp_path)
        assert ("| win | 6.00 | 9.00 | 1.50x | 2.00 |" in page) == shown


def test_another_card_is_not_held_to_the_recorded_figures(tmp_path):
    generate(tmp_path, [line("win", "dropforge", 6, "Other"), line("win", "fla", 9)])
    assert "| win | 6.00 | 2.00 | 3.00 | 4.0e-03 |" in (tmp_path / "page.md").read_text()


def test_check_sees_a_stale_page(tmp_path):
    generate(tmp_path, [line("win", "dropforge", 6)])
    assert generate(tmp_path, [line("win", "dropforge", 6)], "--check") == 0
    assert generate(tmp_path, [line("win", "dropforge", 7)], "--check") == 1


def test_whole_model_times(tmp_path):
    case = {"stage": "prefill", "batch": 1, "tokens": 8}
    times = {"stock": 9, "dropforge": 2, "fla": 3}
    report = {"model": "M", "dtype": "bfloat16", "hardware": "Card", "date": "", "repeats": 5}
    report |= {"libraries": {}, "results": [case | {"variant": v, "ms": times[v]} for v in times]}
    report["errors"] = {"stock": {"prefill": 0.02}, "dropforge": {"prefill": 0.01}}
    for version, status in [(1, 0), (2, 2)]:
        (tmp_path / "model.json").write_text(json.dumps(report | {"version": version}))
        assert generate(tmp_path, []) == status
    assert "| Prefill 1x8 | 2.00 | 3.00 | 9.00 | 1.50x |" in (tmp_path / "page.md").read_text()
    assert "| prefill | 1.0e-02 | 2.0e-02 |" in (tmp_path / "page.md").read_text()
    for error, doubted in [(0.02, False), (1.1, True)]:
        report["errors"]["stock"]["prefill"] = error
        (tmp_path / "model.json").write_text(json.dumps(report | {"version": 1}))
        assert generate(tmp_path, []) == 0
        assert ("Rounding alone" in (tmp_path / "page.md").read_text()) == doubted
