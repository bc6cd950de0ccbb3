"""Small datasets, and the `dropforge` program to run on them."""

import json
import os
import shutil
import struct
import subprocess
import sysconfig
from pathlib import Path

from real_data import real_data

DATASET = Path(__file__).parents[2] / "dataset"
EXAMPLE = DATASET.parent / "examples/dataset"
DEFINITION, WORKLOADS = "definitions/gather/gather_d4.json", "workloads/gather/gather_d4.jsonl"
SOLUTION = "solutions/zoë/gather/gather_d4/plain_d4.json"
TRACES = "traces/zoë/gather/gather_d4.jsonl"
BLOB = "blob/workloads/gather/größe_d4.safetensors"


def program():
    search = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    found = shutil.which("dropforge", path=search)
    assert found, "the dropforge program is not installed"
    return found


def dropforge(*args, **options):
    return subprocess.run(
        [program(), *args], capture_output=True, text=True, check=False, **options
    )


def validate(root, *args):
    done = dropforge("validate", root, "--json", *args)
    assert done.returncode in (0, 1), done.stderr
    return json.loads(done.stdout.replace(f"{root}/", ""))


def findings(root, *args, severity="error"):
    return [
        f"{f['file']}:{f['line']}: {f['field']}: {f['message']}"
        for f in validate(root, *args)["findings"]
        if f["severity"] == severity
    ]


def only(found):
    assert len(found) == 1, found
    return found[0]


def change(command, root, *args):
    done = dropforge("dataset", command, root, *args, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def corpus(name):
    return real_data(f"corpus/{name}")


def read(file):
    text = file.read_text("utf-8")
    if file.suffix == ".json":
        return json.loads(text)
    return [json.loads(line) for line in text.splitlines()]


def write(file, content):
    file.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, bytes):
        file.write_bytes(content)
    elif file.suffix == ".json":
        file.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", "utf-8")
    else:
        file.write_text("".join(json.dumps(x, ensure_ascii=False) + "\n" for x in content), "utf-8")


def edit(file, path, value):
    """Sets a dotted path, in which a number picks a line or an element. None deletes."""
    document = owner = read(file)
    *steps, last = (int(step) if step.isdigit() else step for step in path.split("."))
    for step in steps:
        owner = owner[step]
    if value is None:
        del owner[last]
    else:
        owner[last] = value
    write(file, document)


def snapshot(root):
    return {p.relative_to(root): p.is_file() and p.read_bytes() for p in root.rglob("*")}


def safetensors(header, data):
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def indices(*values, **changes):
    entry = {"dtype": "I32", "shape": [len(values)], "data_offsets": [0, 4 * len(values)]}
    return safetensors({"index": entry | changes}, struct.pack(f"<{len(values)}i", *values))


def add_gather(root, width=4):
    """A definition with two workloads, one tensor file, a solution and a trace."""
    name = f"gather_d{width}"
    domain = {"range": {"low": 0, "high": "rows", "distinct": True}}
    definition = {
        "name": name,
        "op_type": "gather",
        "tags": [f"model:m{width}", "stage:decode"],
        "axes": {
            "rows": {"type": "var"},
            "picks": {"type": "var"},
            "width": {"type": "const", "value": width},
        },
        "constraints": ["picks <= rows", "index[-1].item() != 1"],
        "inputs": {
            "table": {"shape": ["rows", "width"], "dtype": "bfloat16"},
            "index": {"shape": ["picks"], "dtype": "int32", "dropforge": domain},
            "gain": {"shape": None, "dtype": "float32"},
        },
        "outputs": {"out": {"shape": ["picks", "width"], "dtype": "bfloat16"}},
        "reference": "def run(table, index, gain):\n    width = table.shape[1]\n"
        f"    assert width == {width}\n    return gain * table[index]\n",
    }
    blob = BLOB.replace("d4", f"d{width}")
    stored = {"type": "safetensors", "path": f"./{blob}", "tensor_key": "index"}
    inputs = {"table": {"type": "random"}, "gain": {"type": "scalar", "value": 0.5}}
    workloads = [
        {
            "uuid": f"{kind}-{width}",
            "axes": {"rows": 8, "picks": 3},
            "inputs": inputs | {"index": x},
        }
        for kind, x in [("stored", stored), ("drawn", {"type": "random"})]
    ]
    solution = {
        "name": f"plain_d{width}",
        "definition": name,
        "author": "zoë",
        "spec": {"language": "python", "target_hardware": ["cpu"], "entry_point": "main.py::run"},
        "sources": [{"path": "main.py", "content": definition["reference"]}],
    }
    evaluation = {
        "status": "INCORRECT_NUMERICAL",
        "environment": {"hardware": "cpu", "libs": {}},
        "timestamp": "2026-01-01T00:00:00",
        "correctness": {"max_relative_error": "NaN", "max_absolute_error": "Infinity"},
    }
    rows = [{"definition": name, "workload": workload} for workload in workloads]
    trace = rows[0] | {"solution": solution["name"], "evaluation": evaluation}
    files = {DEFINITION: definition, WORKLOADS: rows, SOLUTION: solution, TRACES: [trace]}
    for path, content in (files | {BLOB: indices(7, 0, 2)}).items():
        write(root / path.replace("d4", f"d{width}"), content)
    return root


def add_problem(folder, definition_file="definition.json", workload_file="workload.jsonl"):
    """A problem of SOL-ExecBench, or with other file names of Kernel Factory."""
    definition = {
        "name": "halve",
        "axes": {
            "quarter": {"type": "expr", "expression": "half / 2"},
            "half": {"type": "expr", "expression": "n // 2"},
            "n": {"type": "var"},
        },
        "inputs": {  # sorted, as Kernel Factory has them
            "index": {"shape": ["3"], "dtype": "int32"},
            "x": {"shape": ["n"], "dtype": "float32"},
        },
        "outputs": {"y": {"shape": ["half", "quarter"], "dtype": "float32"}},
        "hf_id": "some/model",
        "reference": "def run(\n    x: T[a, b],  # c, (d\n    index=')',\n):\n    pass\n",
    }
    stored = {"type": "safetensors", "path": "data/i.safetensors", "tensor_key": "index"}
    row = {"uuid": "one", "axes": {"n": 8}, "inputs": {"index": stored, "x": {"type": "random"}}}
    write(folder / definition_file, definition)
    write(folder / workload_file, [row])
    write((folder / workload_file).parent / stored["path"], indices(1, 2, 3))
    return folder
