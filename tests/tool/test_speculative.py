"""The definitions of verify and commit: their references, the library and the judge agree."""

import json
import shutil

import pytest

from judging import DATASET, read_lines
from test_cli import bench, edit

DEFINITIONS = [
    "gdn_decode_tokens",
    "gdn_verify",
    "gdn_verify_in_place",
    "gdn_verify_journal",
    "gdn_commit",
]


def with_solutions(root, sources):
    """A dataset of the definitions' small workloads, and a solution made from each reference."""
    for folder in ("definitions", "workloads", "solutions"):
        (root / folder).mkdir()
    for name, change in sources.items():
        file = DATASET / f"definitions/gdn/{name}.json"
        shutil.copy(file, root / "definitions")
        lines = read_lines(DATASET / f"workloads/gdn/{name}.jsonl")
        small = [json.dumps(x) for x in lines if x["workload"]["axes"]["num_v_heads"] == 8]
        (root / f"workloads/{name}.jsonl").write_text("\n".join(small) + "\n")
        solution = root / f"solutions/{name}.json"
        shutil.copy(
            DATASET / "solutions/dropforge/gdn/gdn_decode/dropforge-python-decode.json", solution
        )
        source = json.loads(file.read_text())["reference"].replace(*change)
        edit(solution, "name", f"plain-{name}")
        edit(solution, "definition", name)
        edit(solution, "spec.destination_passing_style", False)
        edit(solution, "sources", [{"path": "main.py", "content": source}])
    return root


def test_the_library_and_the_references_pass(tmp_path):
    root = with_solutions(tmp_path, dict.fromkeys(DEFINITIONS, ("", "")))
    done = bench(root, "--solution", "all", "--iterations", "1", "--json")
    report = json.loads(done.stdout)
    assert (report["passed"], report["failed"]) == (12, 0), done.stdout


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("gdn_verify", ("if parents is not None", "if False")),
        ("gdn_commit", ("t < accepted", "t <= accepted")),
    ],
)
def test_a_wrong_convention_fails(tmp_path, name, change):
    root = with_solutions(tmp_path, {name: change})
    done = bench(root, "--solution", f"plain-{name}", "--iterations", "1", "--json")
    statuses = [trace["evaluation"]["status"] for trace in json.loads(done.stdout)["traces"]]
    assert statuses.count("INCORRECT_NUMERICAL") == 1
