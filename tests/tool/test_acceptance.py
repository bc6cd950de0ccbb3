"""Acceptance configs, and the baselines that speed-ups are measured against."""

import json
import shutil

import pytest

from judging import CUDA, DATASET, Arena, statuses

DECODE, PREFILL = "decode-h4-8-b1", "prefill-contest-t114-n2-35ea9bbe"
BASELINE = {"author": "baseline"}


@pytest.fixture
def arena(tmp_path):
    return Arena(tmp_path).copy_workloads(DECODE)


def configure(arena, text, encoding="utf-8", newline=None):
    file = arena.root / "acceptance.yaml"
    file.write_text(text, encoding=encoding, newline=newline)
    return "--config", file


def bound(report):
    return report["of"]["dropforge"][0]["correctness"]["extra"]["outputs"]["out"]["bound"]


def test_precedence(arena):
    text = "op_type_config: {gdn: {extra: {relative_l2: 0.1}}, moe: {extra: {relative_l2: 0.9}}}\n"
    assert bound(arena.judge()) == 3e-3
    assert bound(arena.judge(*configure(arena, text))) == 0.1
    text = "definition_config: {gdn_decode: {extra: {relative_l2: 2e-1}}}\n" + text
    assert bound(arena.judge(*configure(arena, text))) == 0.2
    text += "extra: {relative_l2: .3}\n"
    assert bound(arena.judge(*configure(arena, text))) == 0.3
    assert bound(arena.judge(*configure(arena, text), "--relative-l2", 0.4)) == 0.4


@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_a_config_as_people_save_it(arena, newline):
    text = (
        "# d\u00e9j\u00e0 vu\n\nop_type_config:\n  g\u00e9n\u00e9ral: &usual\n    extra:\n"
        "      relative_l2: 0.25\n\n  gdn:\n    <<: *usual\n    num_trials: 2\n    rtol:\n"
        "definitions: ['gdn_decode']\nprofile_baseline: false\n"
    )
    assert bound(arena.judge(*configure(arena, text, "utf-8-sig", newline))) == 0.25


def test_tolerances_decide_the_exit_status(arena):
    tight = configure(arena, "op_type_config: {gdn: {atol: 1e-9, rtol: 1e-3}}")
    report = arena.judge(*tight)
    assert not report["accepted"]
    assert "of 1024 elements are past atol and rtol" in report["of"]["dropforge"][0]["log"]
    assert arena.judge(*tight, "--required-matched-ratio", 0.2)["accepted"]
    assert arena.judge(*tight, "--rtol", 0.01)["accepted"]
    report = arena.judge("--relative-l2", 1e-4, "--atol", 1)
    assert not report["accepted"]
    assert "though within atol and rtol" in report["of"]["dropforge"][0]["log"]


BOMB = "a0: &a0 [1, 1]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(25))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("rtoll: 1", "rtoll: is not a setting"),
        ("op_type_config: {moe: {extra: {min_sped: 2}}}", "moe.extra.min_sped: expected"),
        ("iterations: 0", "iterations: expected an integer from 1"),
        ("atol: '0.1'", "atol: expected a number"),
        ("extra: {relative_l2: 1}", "the error of zeros"),
        ("sampling_tvd_treshold: 0.1", "sampling_tvd_treshold: is not a setting"),
        ("sampling_tvd_threshold: 0", "expected a number from 0.01 to 1"),
        ("rtol: 1\n---\natol: 1", "acceptance.yaml:3: a second document"),
        ("rtol: 1\nrtol: 2", '"rtol" appears twice'),
        ("rtol: 1\n atol: 2", "acceptance.yaml:2: "),
        ("extra:\n\tbaseline: x\n\t\ty: 1", "spaces, not tabs"),
        ("iterations:\u00a01\nrtol: 1", "a no-break space"),
        ("", "acceptance.yaml: holds no settings"),
        ("[1]", "expected an object"),
        ("solutions: [nobody]", "no solution named nobody"),
        ("definitions: [nothing]", "no definition named nothing"),
        ("extra: {baseline: nobody}", "gdn_decode has no baseline solution named nobody"),
        pytest.param(BOMB, "more than 20000 values", id="aliases"),
        pytest.param("&a [*a]", "nested more than 32 levels", id="cycle"),
        pytest.param("[" * 100_000, "acceptance.yaml:1: ", id="deep"),
        pytest.param("#" * (2**20 + 1), "limit of 1 MiB", id="large"),
    ],
)
def test_bad_configs(arena, text, message):
    done = arena.run(*configure(arena, text))
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr


def test_speed_up_is_against_the_best_baseline_that_is_right(tmp_path):
    arena = Arena(tmp_path).define_deposit(32)
    for name in ("slow", "right", "part_of_output"):
        arena.add(name, top=BASELINE)
    arena.add("absent", "main.py::run", text="import no_such_peer\n", top=BASELINE)
    arena.add("mine", "deposit.py::right")
    report = arena.judge("--solution", "mine", "--min-speedup", 1e-9, "--save")
    assert report["accepted"]
    assert report["skipped"] == [
        {"solution": "absent", "workloads": 1, "reason": "no_such_peer is not installed"}
    ]
    ms = {name: x["performance"] for name, (x,) in report["of"].items()}
    assert ms.pop("part_of_output") is None
    ms = {name: performance["latency_ms"] for name, performance in ms.items()}
    ours = report["of"]["mine"][0]["dropforge"]
    assert ours["baseline"] == min(["slow", "right"], key=ms.get)
    assert ours["speedup"] == pytest.approx(ms[ours["baseline"]] / ms["mine"], rel=1e-3)

    done = arena.run("--solution", "mine", "--resume", "--baseline", "slow", "--min-speedup", 1e9)
    assert done.returncode == 1
    assert "SLOW" in done.stdout
    assert "over slow\n    a speed-up of 1e+09 is required" in done.stdout

    options = ("--solution", "mine", "--resume", "--baseline", "part_of_output")
    assert "no baseline passed" in arena.run(*options, "--min-speedup", 1).stdout


def test_only_a_baseline_may_prepare(tmp_path):
    arena = Arena(tmp_path).define_deposit(3)
    arena.add("right", top={"dropforge": {"version": 1, "prepares": True}})
    done = arena.run("--solution", "right")
    assert done.returncode == 2
    assert "only a baseline may work outside the timed call" in done.stderr


def test_a_baseline_warms_up_apart_for_each_tuning_and_longest_first(tmp_path):
    arena = Arena(tmp_path).copy_workloads(PREFILL, "prefill-h4-8-1x128", "prefill-h16-32-1x128")
    log = tmp_path / "calls"
    text = (
        "import os\nfrom dropforge._solutions.library import gdn_prefill\n"
        "def run(q, *others):\n"
        f"    with open({str(log)!r}, 'a') as file:\n"
        "        print(os.getpid(), *q.shape[:2], file=file)\n"
        "    gdn_prefill(q, *others)\n"
    )
    tunes = {"definition": "gdn_prefill", "dropforge": {"version": 1, "tunes_on": ["num_k_heads"]}}
    arena.add("tuned", "main.py::run", text=text, top=BASELINE | tunes)
    assert arena.judge("--solution", "tuned")["passed"] == 3
    warm_up = {}
    for line in log.read_text().splitlines()[:3]:
        process, shape = line.split(maxsplit=1)
        warm_up.setdefault(process, []).append(shape)
    assert sorted(warm_up.values()) == [["128 16"], ["128 4", "114 4"]]


def test_what_misses_the_deadline_is_skipped(arena):
    report = arena.judge("--deadline", 0, "--save")
    assert (report["accepted"], report["not_run"]) == (False, 1)
    assert "the deadline came" in report["skipped"][0]["reason"]
    assert not (arena.root / "traces").exists()


@pytest.mark.parametrize("device", [CUDA])
def test_the_library_passes_from_python_on_a_card(tmp_path, device):
    arena = Arena(tmp_path, device).copy_workloads(PREFILL)
    assert arena.judge("--solution", "dropforge,dropforge-python-prefill")["passed"] == 2


def test_the_attention_baselines(tmp_path):
    arena = Arena(shutil.copytree(DATASET.parent / "examples/dataset", tmp_path / "dataset"))
    report = arena.judge("--solution", "baseline", "--filter", "small")
    assert statuses(report, "sdpa") + statuses(report, "sdpa-biased") == ["PASSED"] * 2
    assert [(x["solution"], x["reason"]) for x in report["skipped"]] == [
        ("flash-attention-4", "it needs a GPU")
    ]


def test_the_datasets_solutions(tmp_path):
    """FLA's wrappers call our copy of its signatures, which has its conventions."""
    arena = Arena(tmp_path).copy_workloads(DECODE, PREFILL)
    ops = tmp_path / "site/fla/ops"
    ops.mkdir(parents=True)
    for module in ("gated_delta_rule", "kda"):
        (ops / f"{module}.py").write_text("from dropforge.compat.fla import *\n")
    for folder in (ops, ops.parent):
        (folder / "__init__.py").touch()
    paths = [str(tmp_path / "site"), arena.environment.get("PYTHONPATH", "")]
    arena.environment["PYTHONPATH"] = ":".join(filter(None, paths))
    for file in tmp_path.glob("solutions/baseline/**/fla-*.json"):
        solution = json.loads(file.read_text())
        solution["spec"]["target_hardware"] = ["CPU"]
        arena.write(file, solution)

    report = arena.judge("--solution", "all")
    assert (report["passed"], report["failed"]) == (9, 0), report
    assert statuses(report, "fla-decode-v-last") == ["PASSED"]
    assert {(x["solution"].split("-")[0], x["reason"]) for x in report["skipped"]} == {
        ("flashinfer", "it needs a GPU"),
        ("sglang", "it needs a GPU"),
    }
    assert "transformers" in report["of"]["transformers-prefill"][0]["environment"]["libs"]
