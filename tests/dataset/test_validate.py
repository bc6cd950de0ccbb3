"""`dropforge validate`."""

import errno
import hashlib
import json
import os
import random
import struct
import subprocess
from pathlib import Path

import pytest
from samples import (
    BLOB,
    DATASET,
    DEFINITION,
    EXAMPLE,
    SOLUTION,
    TRACES,
    WORKLOADS,
    add_gather,
    dropforge,
    edit,
    findings,
    indices,
    only,
    program,
    read,
    safetensors,
    validate,
    write,
)


@pytest.fixture
def root(tmp_path):
    return add_gather(tmp_path / "données")


@pytest.mark.parametrize("folder", [DATASET, EXAMPLE], ids=["dataset", "example"])
def test_our_datasets_have_no_finding(folder):
    done = dropforge("validate", folder, "--strict")
    assert done.returncode == 0, done.stdout


def test_ends_with_counts(root):
    done = dropforge("validate", root, "--strict")
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.splitlines() == [
        "0 errors, 0 warnings",
        "3 constraints evaluated (1 more lack the values), 0 files compared with a manifest",
        "1 solution, 1 trace",
        "1 definition, 2 workloads, 1 tensor",
    ]


def test_exit_statuses(root):
    edit(root / WORKLOADS, "1.workload.inputs.table", None)
    assert dropforge("validate", root).returncode == 0
    assert dropforge("validate", root, "--strict").returncode == 1
    edit(root / WORKLOADS, "1.workload.uuid", None)
    assert dropforge("validate", root).returncode == 1
    assert dropforge("validate", root / "absent").returncode == 2
    done = dropforge("dataset")
    assert (done.returncode, "recover" in done.stderr) == (2, True)


def test_lists_every_problem_with_its_line(root):
    edit(root / DEFINITION, "inputs.table.shape.1", "wide")
    edit(root / DEFINITION, "outputs.out.dtype", 16)
    edit(root / DEFINITION, "axes.width.value", -4)
    lines = (root / DEFINITION).read_text().splitlines()
    at = [next(n for n, x in enumerate(lines, 1) if text in x) for text in ("-4", "wide", ": 16")]
    assert findings(root) == [
        f"{DEFINITION}:{at[0]}: axes.width.value: expected an integer from 0 to 2^63 - 1, got -4",
        f'{DEFINITION}:{at[1]}: inputs.table.shape[1]: expected the name of an axis, got "wide"',
        f"{DEFINITION}:{at[2]}: outputs.out.dtype: expected a string that is not empty, got 16",
    ]


def test_finds_the_line_in_a_crowded_document(root):
    definition = {"unread": [{}] * 400_000} | read(root / DEFINITION) | {"tags": 1}
    write(root / DEFINITION, definition)
    assert only(findings(root)).startswith(f"{DEFINITION}:400006: tags: ")


@pytest.mark.parametrize(
    ("file", "text", "finding"),
    [
        (DEFINITION, '{\n"a": [0, {"b": 1,\n"b": 2}]}', '3: a[1]: the key "b" appears twice'),
        (DEFINITION, '{\n"a": 1,\n}\n', "3: : not valid JSON: column 1: "),
        (DEFINITION, '{\n"a": 1e999\n}', "2: : not valid JSON: number overflow"),
        (DEFINITION, "", "1: : not valid JSON: column 1: "),
        (WORKLOADS, '\n{"a": NaN}', "2: : not valid JSON: column 7: "),
        (WORKLOADS, "[\r\n", "1: : expected a whole object on each line"),
        (WORKLOADS, "version https://git-lfs.github.com/spec/v1\nsize 9", "None: : is a Git LFS"),
    ],
)
def test_what_cannot_be_parsed_has_its_line(root, file, text, finding):
    write(root / file, text.encode())
    assert only(findings(root)).startswith(f"{file}:{finding}")


@pytest.mark.parametrize(
    ("dtype", "last"), [("int8", -128), ("int32", 2**31 - 1), ("uint8", 0), ("int64", 2**53 - 1)]
)
def test_an_integer_scalar_fits_its_dtype(root, dtype, last):
    edit(root / DEFINITION, "inputs.gain.dtype", dtype)
    edit(root / WORKLOADS, "0.workload.inputs.gain.value", last)
    edit(root / WORKLOADS, "1.workload.inputs.gain.value", last + (1 if last > 0 else -1))
    assert only(findings(root)).startswith(f"{WORKLOADS}:2: workload.inputs.gain.value: ")


def test_run_may_be_spaced_as_python_allows(root):
    edit(root / DEFINITION, "reference", "def  run (table, index, gain): pass\ndef runs(): pass")
    assert validate(root)["findings"] == []


def test_a_bad_line_hides_no_other(root):
    edit(root / WORKLOADS, "0.workload.inputs.extra", {"type": "random"})
    edit(root / WORKLOADS, "0.workload.inputs.gain.value", "half")
    edit(root / WORKLOADS, "0.workload.axes.picks", 2)
    edit(root / WORKLOADS, "1.definition", "scatter")
    write(root / WORKLOADS, b"{\n\n" + (root / WORKLOADS).read_bytes())
    assert [
        (f["line"], f["field"]) for f in validate(root)["findings"] if f["file"] == WORKLOADS
    ] == [
        (1, ""),
        (3, "workload.inputs.extra"),
        (3, "workload.inputs.gain.value"),
        (3, "workload.inputs.index"),
        (4, "definition"),
    ]


@pytest.mark.parametrize(
    ("file", "path", "value", "message"),
    [
        (DEFINITION, "reference", "def other(): pass", "no top-level function named run"),
        (DEFINITION, "name", "é" * 121, "name: is too long for a file's name"),
        (WORKLOADS, "1.definition", "x" * 99 + "y", "x" * 99 + 'y"'),
        (DEFINITION, "inputs.table.dtype", "bf16", "expected a dtype"),
        (DEFINITION, "dropforge", {"version": 2}, "dropforge.version: expected 1"),
        (DEFINITION, "axes.rows", {"type": "expr", "expression": "rows + 1"}, "a circle"),
        (DEFINITION, "axes.rows", {"type": "expr", "expression": "cols"}, "cols is not an axis"),
        (DEFINITION, "axes", {f"a{i}": {"type": "var"} for i in range(129)}, "more than 128"),
        (DEFINITION, "inputs.table.dropforge", {"strides": [1]}, "a stride for each axis"),
        (DEFINITION, "inputs.table.dropforge", {"strides": ["-width", 1]}, "cannot be -4"),
        (DEFINITION, "inputs.table.dropforge", {"range": {}}, "needs a tensor of integers"),
        (DEFINITION, "inputs.index.dropforge", {"fill": "sigmoid"}, "needs a floating dtype"),
        (DEFINITION, "inputs.table.dropforge", {"fill": "mxfp4_codes"}, "needs the dtype int8"),
        (DEFINITION, "inputs.table.dropforge", {"constant": 1}, "constant: expected true or false"),
        (DEFINITION, "inputs.index.dropforge.range.high", 2, "[0, 2) is too small for 3"),
        (DEFINITION, "outputs.out.dropforge", {"in_place": "table"}, "whose shape is"),
        (DEFINITION, "outputs.out.dropforge", {"in_place": "gain"}, "not an input tensor"),
        (DEFINITION, "constraints.0", "rows % (picks - 3)", "evaluated: division by zero"),
        (DEFINITION, "constraints.0", "table.shape[2]", "the index 2 is outside (8, 4)"),
        (DEFINITION, "constraints.0", "max(index) < 7", "1: workload.axes: breaks the constraint"),
        (DEFINITION, "constraints.0", "gain > rows", "gain > rows, with gain = 0.5, rows = 8"),
        (WORKLOADS, "1.workload.uuid", "stored-4", f"already used at {WORKLOADS}:1"),
        (WORKLOADS, "1.workload.axes.width", 5, "expected the definition's 4"),
        (WORKLOADS, "1.workload.axes.rows", 2**62, "takes more than 2^63 bytes"),
        (WORKLOADS, "1.workload.inputs.gain", None, "the scalar gain is missing"),
        (WORKLOADS, "1.workload.inputs.table", {"type": "scalar"}, "cannot give a tensor"),
        (WORKLOADS, "1.workload.inputs.table.type", "custom", "needs a custom_inputs_entrypoint"),
        (WORKLOADS, "1.solution", "plain_d4", "expected null in a file of workloads"),
        (WORKLOADS, "0.workload.dropforge", {"version": 1}, "stored tensors need a provenance"),
        (SOLUTION, "definition", "scatter", "expected the name of a definition"),
        (SOLUTION, "spec.entry_point", "other.py::run", "a file among the sources"),
        (SOLUTION, "sources.0.path", "a/../../main.py", "free of .."),
        (SOLUTION, "sources.0.path", "/main.py", "a relative path"),
        (TRACES, "0.solution", "lost", "there is no solution lost"),
        (TRACES, "0.definition", "lost", "there is no definition lost"),
        (TRACES, "0.evaluation.status", "PASSED", '"performance" is missing'),
        (TRACES, "0.evaluation.status", "TIMEOUT", "expected null for TIMEOUT"),
    ],
)
def test_errors(root, file, path, value, message):
    edit(root / file, path, value)
    assert message in findings(root)[0]


@pytest.mark.parametrize(
    ("file", "path", "value", "message"),
    [
        (
            DEFINITION,
            "constraints.0",
            "all(x for x in index)",
            "cannot be checked: the function all",
        ),
        (DEFINITION, "constraints.0", "cols > 0", "cols is neither an axis nor an argument"),
        (DEFINITION, "constraints.0", "(" * 33 + "1" + ")" * 33, "more than 32 levels"),
        (DEFINITION, "op_type", "copy", "belongs in definitions/copy/gather_d4.json"),
        (DEFINITION, "tags", [], "no model: tag or hf_id"),
        (DEFINITION, "inputs.table.dtype", "uint8", "uint8, which FlashInfer-Bench refuses"),
        (DEFINITION, "reference", "def run(gain, index, table): pass", "would mix them up"),
        (WORKLOADS, "1.workload.inputs.table.type", "null", "a type that FlashInfer-Bench refuses"),
        (TRACES, "0.workload.uuid", "lost", "there is no workload lost"),
        (TRACES, "0.workload.axes.rows", 9, f"differ from those at {WORKLOADS}:1"),
    ],
)
def test_warnings(root, file, path, value, message):
    edit(root / file, path, value)
    assert findings(root) == []
    assert message in only(findings(root, severity="warning"))


@pytest.mark.parametrize(("file", "noun"), [(DEFINITION, "definition"), (SOLUTION, "solution")])
def test_names_are_unique(root, file, noun):
    write((root / file).with_name("copy.json"), read(root / file))
    assert f"name: another {noun}" in only(findings(root))


def test_an_optional_input_that_is_left_out_is_none(root):
    edit(root / DEFINITION, "inputs.index.optional", True)
    edit(root / DEFINITION, "constraints", ["index is not None"])
    edit(root / WORKLOADS, "1.workload.inputs.index", None)
    assert only(findings(root)).startswith(f"{WORKLOADS}:2: workload.axes: breaks")


ENTRY = {"dtype": "I32", "shape": [3], "data_offsets": [0, 12]}


@pytest.mark.parametrize(
    ("blob", "message"),
    [
        (indices(7, 8, 2), "element 1 is 8, outside [0, 8)"),
        (indices(7, -1, 2), "element 1 is -1, outside [0, 8)"),
        (indices(2, 0, 2), "the index 2 comes twice"),
        (indices(7, 0, 1), "breaks the constraint index[-1].item() != 1"),
        (indices(7, 0), "index.shape: expected [3], got [2]"),
        (indices(7, 0, 2, dtype="U32"), "index.dtype: expected I32, got U32"),
        (indices(7, 0, 2, dtype="I31"), "expected a dtype of safetensors"),
        (indices(7, 0, 2, shape=[2**62, 3]), "index.shape: is too large"),
        (indices(7, 0, 2, data_offsets=[12, 0]), "expected a range of 12 bytes"),
        (indices(7, 0, 2)[:-1], "may be truncated"),
        (indices(7, 0, 2)[:20], "runs past the end of the file"),
        (indices(7, 0, 2) + b"!", "1 bytes follow the last tensor"),
        (safetensors({"index": ENTRY, "twin": ENTRY}, bytes(12)), "overlaps another tensor"),
        (safetensors({"index": ENTRY | {"data_offsets": [4, 16]}}, bytes(16)), "leaves a gap"),
        (safetensors({"other": ENTRY}, bytes(12)), '"index" is missing'),
        (struct.pack("<Q", 2**22 + 1) + bytes(2**22 + 1), "past the limit"),
        (struct.pack("<Q", 99) + b"[" * 99, "nested more than 32 levels"),
        (b"", "cannot read 8 bytes"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "is a Git LFS pointer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_tensor_files(root, blob, message):
    write(root / BLOB, blob)
    problem = only(findings(root))
    assert problem.startswith(f"{WORKLOADS}:1: ")
    assert message in problem
    assert findings(root, "--no-tensors") == []


@pytest.mark.parametrize(
    "dtype",
    [
        "float64",
        "float32",
        "float16",
        "bfloat16",
        "int64",
        "int16",
        "int8",
        "uint8",
        "uint16",
        "uint32",
        "uint64",
        "bool",
    ],
)
def test_constraints_read_what_safetensors_wrote(root, dtype):
    import torch
    from safetensors.torch import save_file

    count = 40_000  # several pages
    low = 0 if dtype.startswith(("uint", "bool")) else -100
    x = torch.randint(low, 120, (2, count), generator=torch.manual_seed(0)).to(
        getattr(torch, dtype)
    )
    save_file({"index": x, "unread": torch.ones(3, dtype=torch.uint16)}, root / BLOB)
    edit(root / DEFINITION, "inputs.index", {"shape": ["rows", "picks"], "dtype": dtype})
    edit(root / WORKLOADS, "0.workload.axes", {"rows": 2, "picks": count})
    rows = x.tolist()
    truths = [f"index.sum() == {sum(map(sum, rows))}", f"index[1, -2] == {rows[1][-2]}"]
    edit(root / DEFINITION, "constraints", [*truths, f"min(index[0]) > {min(rows[0])}"])
    assert "breaks the constraint min" in only(findings(root))


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2", "float4_e2m1fn_x2"])
def test_narrow_floats_as_safetensors_writes_them(root, dtype):
    import torch
    from safetensors.torch import save_file

    save_file({"index": torch.zeros(3, dtype=torch.uint8).view(getattr(torch, dtype))}, root / BLOB)
    edit(root / DEFINITION, "inputs.index", {"shape": ["picks"], "dtype": dtype})
    assert findings(root) == []


def test_a_missing_file_or_a_pipe_is_reported_once(root):
    edit(root / WORKLOADS, "1.workload.inputs", read(root / WORKLOADS)[0]["workload"]["inputs"])
    (root / BLOB).unlink()
    assert "No such file" in only(findings(root))
    os.mkfifo(root / BLOB)
    assert BLOB in only(findings(root))


@pytest.mark.parametrize(
    "path", ["../out", "blob/../../out", ".//out", "link", "up/out", "..", "/"]
)
def test_paths_stay_inside(root, path):
    write(root.parent / "out", indices(7, 0, 2))
    (root / "link").symlink_to(root.parent / "out")
    (root / "up").symlink_to(root.parent)
    edit(root / WORKLOADS, "0.workload.inputs.index.path", path)
    assert "expected a path inside the dataset" in only(findings(root))


def test_documents_stay_inside(root):
    write(root.parent / "out.jsonl", [])
    (root / "workloads/out.jsonl").symlink_to(root.parent / "out.jsonl")
    assert "leads out of the dataset" in only(findings(root))


def test_links_that_are_never_read_do_no_harm(root):
    (root / "workloads/README.md").symlink_to(root.parent / "README.md")
    assert validate(root)["findings"] == []
    (root / "workloads/loop.jsonl").symlink_to("loop.jsonl")
    assert only(findings(root)) == f"workloads/loop.jsonl:None: : {os.strerror(errno.ELOOP)}"


def test_an_empty_file_is_a_warning(root):
    write(root / TRACES, [])
    assert findings(root, severity="warning") == [f"{TRACES}:None: : is empty"]


def test_whole_numbers_may_have_a_point(root):
    edit(root / WORKLOADS, "0.workload.axes.picks", 3.0)
    assert validate(root)["findings"] == []
    edit(root / WORKLOADS, "0.workload.axes.picks", 3.5)
    assert "expected an integer" in only(findings(root))


def test_gives_up_on_a_file_of_junk(root):
    write(root / "workloads/junk.jsonl", b"x\n" * 1_000_000)
    found = findings(root)
    assert len(found) == 10_001
    assert "not read from here on" in found[-1]


def test_manifest(root):
    assert dropforge("dataset", "manifest", root).returncode == 0
    assert read(root / "manifest.jsonl") == [{"dropforge": {"version": 1}}] + [
        {"path": path, "sha256": hashlib.sha256((root / path).read_bytes()).hexdigest()}
        for path in (BLOB, DEFINITION, WORKLOADS)
    ]
    edit(root / TRACES, "0.evaluation.timestamp", "later")
    assert (findings(root), validate(root)["hashes"]) == ([], 3)

    write(root / BLOB, indices(6, 0, 2))
    assert only(findings(root)).startswith(f"{BLOB}:None: : has changed")
    (root / BLOB).unlink()
    assert findings(root, "--no-tensors") == []
    assert dropforge("dataset", "manifest", root).returncode == 2
    (root / WORKLOADS).rename(root / "workloads/moved.jsonl")
    assert findings(root, "--no-tensors") == [
        f"{WORKLOADS}:None: : No such file or directory",
        "workloads/moved.jsonl:None: : is not in the manifest",
    ]
    edit(root / "manifest.jsonl", "0.dropforge.version", 2)
    assert "dropforge.version: expected 1" in only(findings(root, "--no-tensors"))


def test_files_as_people_save_them(root):
    dropforge("dataset", "manifest", root)
    clean = validate(root)
    for file in [*root.rglob("*.json"), *root.rglob("*.jsonl")]:
        text = file.read_text("utf-8").replace("\n", "\n \t\n")
        file.write_text(f"\n{text.rstrip()}", encoding="utf-8-sig", newline="\r\n")
    write(root / "workloads/gather/._gather_d4.jsonl", b"\x00\x05\x16\x07")
    write(root / "definitions/.ipynb_checkpoints/gather_d4.json", read(DATASET / "manifest.jsonl"))
    assert validate(root) == clean


def test_output_holds_no_control_characters(root):
    edit(root / WORKLOADS, "0.workload.axes.\x1b[2J\x9b2J", 1)
    write(root / "workloads/latin.jsonl", '{"é": 1}'.encode("latin-1"))
    assert len(findings(root)) == 2
    assert "?[2J??2J" in dropforge("validate", root, errors="replace").stdout


def test_a_terminal_sees_progress_and_then_none_of_it(root):
    dropforge("dataset", "manifest", root)
    for args, steps in [
        (["validate", root], ["Reading", "Checking", "Hashing"]),
        (["dataset", "import", root.parent / "new", "--from", root], ["Checking", "Copying"]),
    ]:
        terminal, line = os.openpty()
        subprocess.run([program(), *args], stdout=subprocess.DEVNULL, stderr=line, check=True)
        os.write(line, b"end")
        shown = b""
        while not shown.endswith(b"end"):
            shown += os.read(terminal, 4096)
        os.close(terminal)
        os.close(line)
        assert all(f"\r{step} 100%" in shown.decode() for step in steps)
        assert shown.endswith(b"%\r\x1b[Kend")
    assert dropforge("validate", root).stderr == ""


def test_output_that_is_lost_is_a_failure(root):
    with Path("/dev/full").open("w") as full:
        done = subprocess.run([program(), "validate", root], stdout=full, check=False)
    assert done.returncode == 2


def random_expression(rng, depth):
    if depth == 0:
        return rng.choice(
            ["rows", "picks", "gain", "0", "2", "7", "1.5", "True", "table.shape[-1]"]
        )
    a, b, c = (random_expression(rng, rng.randrange(depth)) for _ in range(3))
    word = rng.choice(["+", "-", "*", "/", "//", "%", "<", "<=", "==", "!=", ">", "and", "or"])
    return rng.choice(
        [
            *[f"{a} {word} {b}"] * 4,
            *(f"({a} {word} {b})", f"-{a}", f"(not {a})", f"({a}) ** -picks", f"-({a}) ** 2"),
            *(f"({a} if {b} else {c})", f"({a} not in ({b}, {c}))", f"max({a}, abs({b}))"),
        ]
    )


@pytest.mark.parametrize("seed", range(20))
def test_expressions_agree_with_python(root, seed):
    rng = random.Random(seed)
    scope = {"rows": 8, "picks": 3, "gain": 0.5, "table": type("T", (), {"shape": (8, 4)})}
    constraints, expected = [], []
    for _ in range(64):
        text = random_expression(rng, 4)
        try:
            value = eval(text, scope)
        except ZeroDivisionError:
            constraints.append(text)
            expected.append(f"the constraint {text} cannot be evaluated")
        else:
            constraints += [f"({text}) == {value!r}", f"({text}) != {value!r}"]
            expected.append(f"breaks the constraint {constraints[-1]}")
    edit(root / DEFINITION, "constraints", constraints)
    edit(root / WORKLOADS, "1", None)
    found = [finding["message"] for finding in validate(root)["findings"]]
    assert len(found) == len(expected)
    assert [x[: len(start)] for x, start in zip(found, expected, strict=True)] == expected


def test_any_value_anywhere_is_a_finding_at_worst(root):
    def paths(value, prefix):
        children = enumerate(value) if isinstance(value, list) else value.items()
        for key, child in children:
            yield f"{prefix}{key}"
            if isinstance(child, list | dict):
                yield from paths(child, f"{prefix}{key}.")

    rng = random.Random(0)
    values = [None, -1, 2**63 - 1, 1.5, True, "", "x", "9" * 30, [], [[]], {}, {"type": "null"}]
    for file in (root / DEFINITION, root / WORKLOADS, root / SOLUTION, root / TRACES):
        clean = file.read_bytes()
        for path in paths(read(file), ""):
            for value in rng.sample(values, 3):
                edit(file, path, value)
                done = dropforge("validate", root, "--json")
                assert done.returncode in (0, 1), (path, value, done.stderr)
                assert all(f["line"] for f in json.loads(done.stdout)["findings"] if f["field"])
                write(file, clean)


def test_the_example_passes_on_the_library():
    done = dropforge("bench", EXAMPLE, "--device", "cpu", "--solution", "pooled_library", "--json")
    assert (done.returncode, json.loads(done.stdout)["passed"]) == (0, 2), done
