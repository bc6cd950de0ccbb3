"""A small dataset to put solutions in, and `dropforge bench` on it."""

import json
import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest
import torch

DATASET = Path(__file__).parents[2] / "dataset"
SOURCES = Path(__file__).with_name("solutions")
SEARCH = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
LANGUAGES = {".py": "python", ".cpp": "cpp", ".cu": "cuda"}
PASSED, WRONG = "PASSED", "INCORRECT_NUMERICAL"
ON_CUDA = [
    pytest.mark.cuda,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device"),
]
CUDA = pytest.param("cuda", marks=ON_CUDA)


class Arena:
    def __init__(self, root, device="cpu"):
        self.root, self.device, self.definition = root, device, "deposit"
        self.environment = os.environ | {"XDG_CACHE_HOME": str(root / "cache"), "PATH": SEARCH}
        self.environment["OMP_NUM_THREADS"] = "1"

    def write(self, path, *documents):
        file = self.root / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("".join(json.dumps(document) + "\n" for document in documents))

    def define(self, definition, workloads):
        name, folder = definition["name"], definition["op_type"]
        self.definition = name  # which `add` then adds solutions to
        self.write(f"definitions/{folder}/{name}.json", definition)
        lines = ({"definition": name, "workload": workload} for workload in workloads)
        self.write(f"workloads/{folder}/{name}.jsonl", *lines)

    def define_deposit(self, *rows, **changes):
        inputs = {name: {"type": "random"} for name in ("x", "pool", "index")}
        inputs["scale"] = {"type": "scalar", "value": 0.5}
        self.define(
            json.loads((SOURCES / "deposit.json").read_text()) | changes,
            [{"uuid": f"r{n}", "axes": {"rows": n}, "inputs": inputs} for n in rows],
        )
        return self

    def copy_workloads(self, *uuids):
        """From the project's dataset, with its definitions and solutions."""
        for folder in ("definitions", "solutions"):
            shutil.copytree(DATASET / folder, self.root / folder)
        for file in DATASET.glob("workloads/gdn/*.jsonl"):
            lines = (x for x in read_lines(file) if x["workload"]["uuid"] in uuids)
            self.write(file.relative_to(DATASET), *lines)
        return self

    def add(self, name, entry=None, *, text=None, top=(), files=(), returns=False, **spec):
        """By default, the function `name` of deposit.py."""
        entry = entry or f"deposit.py::{name}"
        file = entry.partition("::")[0]
        sources = {name: (SOURCES / name).read_text() for name in ("deposit.h", "deposit.py")}
        sources |= {file: text or (SOURCES / file).read_text(), **dict(files)}
        spec["destination_passing_style"] = not returns
        language = LANGUAGES[Path(file).suffix]
        solution = {
            "name": name,
            "definition": self.definition,
            "author": "tests",
            "spec": {"language": language, "target_hardware": ["CPU"], "entry_point": entry} | spec,
            "sources": [{"path": path, "content": content} for path, content in sources.items()],
        } | dict(top)
        self.write(self.path_of(solution), solution)

    def path_of(self, solution):
        return f"solutions/{solution['author']}/test/deposit/{solution['name']}.json"

    def add_by_rows(self, name, functions, module="deposit", source=None, **spec):
        """Runs a function of a module for each row count, which saves starting many workers."""
        text = (
            "import many\n"
            f"def run(x, *others):\n    return getattr(many, {functions}[len(x)])(x, *others)\n"
        )
        files = {"many.py": source or (SOURCES / f"{module}.py").read_text()}
        self.add(name, "main.py::run", text=text, files=files, **spec)

    def command(self, *options):
        program = shutil.which("dropforge", path=SEARCH)
        return [program, "bench", self.root, "--device", self.device, *map(str, options)]

    def run(self, *options):
        return subprocess.run(
            self.command(*options),
            env=self.environment,
            cwd=self.root,
            capture_output=True,
            text=True,
            check=False,
        )

    def judge(self, *options):
        """The JSON report, with `of[solution]` the evaluations in the order of the workloads."""
        done = self.run("--json", *options)
        assert done.returncode in (0, 1), done.stderr
        report = json.loads(done.stdout) | {"of": {}}
        assert report["accepted"] == (done.returncode == 0)
        for trace in report["traces"]:
            report["of"].setdefault(trace["solution"], []).append(trace["evaluation"])
        return report


def definition(name, axes, inputs, outputs, reference, **more):
    """An axis is a size or None, and an argument is its dtype and axes, as in "int32 rows"."""

    def arguments(side):
        words = {name: text.split() for name, text in side.items()}
        return {name: {"dtype": x[0], "shape": x[1:] or None} for name, x in words.items()}

    return {
        "name": name,
        "op_type": "test",
        "axes": {
            x: {"type": "const", "value": n} if n else {"type": "var"} for x, n in axes.items()
        },
        "inputs": arguments(inputs),
        "outputs": arguments(outputs),
        "reference": reference,
    } | more


def random_inputs(definition):
    return {name: {"type": "random"} for name in definition["inputs"]}


def outcomes(report, solution, expected):
    """Each workload's status and log, the log cut to the words expected if it has them."""
    return {
        key: (x["status"], words if words in x["log"] else x["log"])
        for (key, (_, words)), x in zip(expected.items(), report["of"][solution], strict=True)
    }


def read_lines(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def stored_definition(name):
    (file,) = DATASET.glob(f"definitions/*/{name}.json")
    return json.loads(file.read_text())


def quick_workloads(name):
    (file,) = DATASET.glob(f"workloads/*/{name}.jsonl")
    return [
        x["workload"] for x in read_lines(file) if "quick" in x["workload"]["dropforge"]["tags"]
    ]


def statuses(report, solution):
    return [evaluation["status"] for evaluation in report["of"][solution]]
