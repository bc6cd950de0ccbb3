"""The `dropforge` program, as a user runs it."""

import json
import random
import shutil
import struct
import subprocess
from importlib import metadata
from pathlib import Path

import pytest

from judging import DATASET, SEARCH, read_lines
from real_data import real_data

PREFILL, CAPTURED = "prefill-h4-8-1x128", "decode-captured-layer0-next"
WORKLOADS = "workloads/gdn/gdn_prefill.jsonl"
DEFINITION = "definitions/gdn/gdn_prefill.json"
BLOB = f"blob/workloads/gdn/{CAPTURED}.safetensors"
TRACES = "traces/dropforge/gdn/gdn_prefill.jsonl"


def dropforge(*args, cwd=None):
    program = shutil.which("dropforge", path=SEARCH)
    assert program, "the dropforge program is not installed"
    return subprocess.run([program, *args], cwd=cwd, capture_output=True, text=True, check=False)


def bench(root, *args):
    return dropforge("bench", root, "--device", "cpu", *args)


def results(root):
    done = bench(root, "--json")
    assert done.returncode == 0, done.stderr
    traces = json.loads(done.stdout)["traces"]
    return {t["workload"]["uuid"]: t["evaluation"]["correctness"] for t in traces}


def refusal(root, *args):
    done = bench(root, *args)
    assert (done.returncode, done.stdout) == (2, ""), done
    return done.stderr


def edit(file, path, value):
    """Sets a dotted path in a file of one JSON document; None deletes it."""
    document = owner = json.loads(file.read_text())
    *steps, last = path.split(".")
    for step in steps:
        owner = owner[step]
    if value is None:
        del owner[last]
    else:
        owner[last] = value
    file.write_text(json.dumps(document) + "\n")


@pytest.fixture
def root(tmp_path):
    """A dataset of one drawn prefill and one stored decode."""
    root = tmp_path / "data set"
    left_out = shutil.ignore_patterns(
        "traces", "manifest.jsonl", "prefill-captured-*", "*_in_place*"
    )
    shutil.copytree(DATASET, root, ignore=left_out)
    for file in root.glob("workloads/*/*.jsonl"):
        kept = [x for x in read_lines(file) if x["workload"]["uuid"] in (PREFILL, CAPTURED)]
        file.write_text("".join(json.dumps(line) + "\n" for line in kept))
        if not kept:
            file.unlink()
    return root


def test_version_is_the_packages():
    assert dropforge("--version").stdout == f"dropforge {metadata.version('dropforge')}\n"


def test_table_has_a_row_for_each_workload(root):
    done = bench(root)
    assert (done.returncode, done.stderr) == (0, "")
    (row,) = (line.split() for line in done.stdout.splitlines() if line.startswith(PREFILL))
    error, us, floor, ratio = map(float, row[2:])
    assert row[1] == "pass"
    assert 1e-3 < error < 3e-3
    assert ratio == pytest.approx(us / floor, rel=0.02, abs=0.01)
    assert done.stdout.endswith("2 passed, 0 failed\n")
    assert not (root / "traces").exists()


@pytest.mark.parametrize("backend", ["auto", "general"])
def test_passes_on_a_gpu(root, backend):
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("no CUDA device")
    done = dropforge("bench", root, "--device", "cuda", "--backend", backend, "--json")
    assert done.returncode == 0, done
    assert json.loads(done.stdout)["passed"] == 2


def test_captured_workloads_pass():
    assert json.loads(bench(DATASET, "--tag", "captured", "--json").stdout)["passed"] == 6


def test_workloads_on_a_pool_pass():
    report = json.loads(bench(DATASET, "--filter", "pool-h4", "--num-trials", "3", "--json").stdout)
    assert (report["passed"], report["failed"]) == (2, 0)


def test_empty_sequences_pass(root):
    edit(root / WORKLOADS, "workload.axes.num_seqs", 3)
    edit(root / WORKLOADS, "workload.axes.len_cu_seqlens", 4)
    edit(root / WORKLOADS, "workload.inputs.cu_seqlens.dropforge.lengths", [0, 128, 0])
    assert results(root)[PREFILL]["extra"]["groups_checked"] == 24


def test_the_cpu_says_what_it_leaves_out(root):
    edit(root / WORKLOADS, "workload.axes.total_seq_len", 10000)
    edit(root / WORKLOADS, "workload.inputs.cu_seqlens.dropforge.lengths", [10000])
    text = bench(root).stdout
    assert "subset for the CPU: 1 large" in text
    assert PREFILL not in text
    assert bench(root, "--all").stdout.endswith("2 passed, 0 failed\n")


def test_filters(root):
    def chosen(*args):
        done = dropforge("bench", *args, root, "--device", "cpu", "--json")
        return done.returncode, [t["workload"]["uuid"] for t in json.loads(done.stdout)["traces"]]

    assert chosen("--tag", "target") == (0, [PREFILL])
    assert chosen("--filter", "gdn_decode") == (0, [CAPTURED])
    assert chosen("--filter", "layer0,h4-8") == (0, [CAPTURED, PREFILL])
    assert chosen("--filter", "layer0", "--tag", "target") == (1, [])


def test_a_failed_check_exits_1(root):
    done = bench(root, "--save", "--relative-l2", "1e-4")
    assert done.returncode == 1
    assert "0 passed, 2 failed" in done.stdout
    assert read_lines(root / TRACES)[0]["evaluation"]["status"] == "INCORRECT_NUMERICAL"


def test_inputs_outside_the_domain_exit_1(root):
    long_keys = {"fill": "uniform", "low": 2, "high": 3}  # the recurrence overflows
    edit(root / WORKLOADS, "workload.inputs.k.dropforge", long_keys)
    done = bench(root)
    assert done.returncode == 1
    assert done.stdout.endswith("outside its domain\n1 passed, 0 failed, 1 not run\n")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([], "subcommand"),
        (["bnch"], "Not understood: bnch"),
        (["bench", DATASET, "--tag", "targt"], "the tag targt; there are "),
        (["bench"], "dataset is not a dataset folder"),
        (["bench", "--device", "cuda:x"], "expected auto, cpu, webgpu, cuda or cuda:N"),
        (
            ["bench", DATASET, "--tag", "captured", "--device", "cuda:99"],
            "CUDA|cuda:99|no NVIDIA driver",
        ),
        (["bench", "--device", "cpu", "--backend", "general"], "needs a GPU"),
        (["bench", "--fast"], "--fast"),
    ],
)
def test_bad_usage_exits_2(tmp_path, args, message):
    done = dropforge(*args, cwd=tmp_path)
    assert done.returncode == 2
    assert any(part in done.stderr for part in message.split("|"))


def test_save_replaces_only_this_hardwares_trace(root):
    assert bench(root, "--save").returncode == 0
    (ours,) = read_lines(root / TRACES)
    assert ours["workload"] == read_lines(root / WORKLOADS)[0]["workload"]
    assert "dropforge" in ours["evaluation"]["environment"]["libs"]
    ours["evaluation"]["timestamp"] = "long ago"
    other = json.loads(json.dumps(ours))
    other["evaluation"]["environment"]["hardware"] = "another card"
    (root / TRACES).write_text(f"{json.dumps(ours)}\n{json.dumps(other)}\n")

    assert bench(root, "--save").returncode == 0
    fresh, kept = read_lines(root / TRACES)
    assert fresh["evaluation"]["timestamp"].endswith("Z")
    assert kept == other
    assert len(list((root / TRACES).parent.iterdir())) == 2


def test_save_leaves_a_damaged_file_alone(root):
    (root / TRACES).parent.mkdir(parents=True)
    (root / TRACES).write_text("\n<<<<<<< HEAD\n")
    done = bench(root, "--save")
    assert done.returncode == 2
    assert "gdn_prefill.jsonl:2: not valid JSON" in done.stderr
    assert (root / TRACES).read_text() == "\n<<<<<<< HEAD\n"


def test_files_as_people_save_them(root):
    clean = results(root)
    for file in [*root.rglob("*.json"), *root.rglob("*.jsonl")]:
        indent = 1 if file.suffix == ".json" else None
        text = json.dumps(json.loads(file.read_text()), sort_keys=True, indent=indent)
        file.write_text(f"\n{text}\n \t\n\n", encoding="utf-8-sig", newline="\r\n")
    (root / "workloads/gdn/._gdn_prefill.jsonl").write_bytes(b"\x00\x05\x16\x07")
    assert results(root) == clean


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("uuid", None, 'workload: "uuid" is missing'),
        ("dropforge.version", 2, "workload.dropforge.version: expected 1"),
        ("axes.num_seqs", "1", "workload.axes.num_seqs: expected an integer"),
        ("axes.num_seqs", -1, "workload.axes.num_seqs: expected an integer"),
        ("axes.num_seqs", 2**63, "workload.axes.num_seqs: expected an integer"),
        ("axes.num_seqs", 2**62, "state: the shape"),
        ("axes.heads", 4, "workload.axes.heads: is not an axis"),
        ("axes.num_k_heads", 3, "gdn.prefill"),
        ("axes.total_seq_len", 129, "cu_seqlens: expected offsets that rise from 0 to 129"),
        ("inputs.Q", {"type": "random"}, "workload.inputs.Q: is not an input"),
        ("inputs.q.dropforge.fill", "ones", "workload.inputs.q.dropforge.fill: expected"),
        ("inputs.cu_seqlens.dropforge", None, "cu_seqlens: expected offsets that rise"),
        ("inputs.cu_seqlens.dropforge.lengths", [64, 64], "workload.inputs.cu_seqlens.dropforge"),
        ("inputs.scale.value", "0.1", "workload.inputs.scale.value: expected a number"),
    ],
)
def test_errors_name_the_file_line_and_field(root, path, value, message):
    edit(root / WORKLOADS, f"workload.{path}", value)
    (root / WORKLOADS).write_text("\n\n" + (root / WORKLOADS).read_text())
    assert f"gdn_prefill.jsonl:3: {message}" in refusal(root)


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("op_type", "../elsewhere", "op_type: expected a name"),
        ("inputs.q.shape", ["tokens"], "inputs.q.shape[0]: expected the name of an axis"),
        ("inputs.q.dtype", "float4_e2m1", "no operator takes the dtype float4_e2m1"),
        ("outputs.out", None, "gdn_prefill has no tensor out"),
        ("name", "gdn_decode", "another definition is named gdn_decode"),
    ],
)
def test_bad_definitions(root, path, value, message):
    edit(root / DEFINITION, path, value)
    assert message in refusal(root)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda line: line * 2, "jsonl:2: workload.uuid: already used at"),
        (lambda line: line[:-20], "jsonl:1: not valid JSON"),
        (lambda line: line.decode().encode("utf-16"), "expected UTF-8"),
        (lambda line: b'{"definition": 1,' + line[1:], '"definition" appears twice'),
        (lambda _: b"[" * 100_000, "nested more than 32 levels"),
        (lambda _: json.dumps(dict.fromkeys(range(1025))).encode(), "more than 1024 keys"),
        (lambda _: b'"' + b"x" * 2**22 + b'"', "limit of 4 MiB"),
        (lambda _: b"\n" * (2**26 + 1), "limit of 64 MiB"),
    ],
)
def test_bad_text(root, make, message):
    (root / WORKLOADS).write_bytes(make((root / WORKLOADS).read_bytes()))
    assert message in refusal(root)


def with_entry(blob, **changes):
    (size,) = struct.unpack_from("<Q", blob)
    header = json.loads(blob[8 : 8 + size])
    header["q"] |= changes
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + blob[8 + size :]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda blob: blob[:-1], "may be truncated"),
        (lambda blob: blob[:100], "runs past the end"),
        (lambda blob: blob[:3], "cannot read 8 bytes"),
        (lambda blob: b"\xff" * 8 + blob[8:], "runs past the end"),
        (lambda blob: blob.replace(b'"q":', b'"Q":'), '"q" is missing'),
        (lambda _: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda blob: with_entry(blob, dtype="F16"), "q.dtype: expected BF16"),
        (lambda blob: with_entry(blob, shape=[4, 1, 128]), "q.shape: expected [1,4,128]"),
        (lambda blob: with_entry(blob, data_offsets=[0, 8]), "a range of 1024 bytes"),
        (lambda blob: with_entry(blob, data_offsets=[2**62, 2**62 + 1024]), "past the end"),
    ],
)
def test_bad_safetensors(root, make, message):
    (root / BLOB).write_bytes(make((root / BLOB).read_bytes()))
    text = refusal(root)
    assert f"{CAPTURED}.safetensors: " in text
    assert message in text


@pytest.mark.parametrize("way", ["dots", "absolute", "link"])
def test_paths_stay_inside_the_dataset(root, way):
    outside = Path(shutil.copy(root / BLOB, root.parent / "outside"))
    (root / "link").symlink_to(outside)
    path = {"dots": "blob/../../outside", "absolute": str(outside), "link": "link"}[way]
    edit(root / "workloads/gdn/gdn_decode.jsonl", "workload.inputs.q.path", path)
    assert "inputs.q.path: expected a path inside the dataset" in refusal(root)


def test_any_axes_run_or_are_refused(root):
    rng = random.Random(0)
    clean = (root / WORKLOADS).read_text()
    statuses = set()
    for _ in range(30):
        (root / WORKLOADS).write_text(clean)
        axis = rng.choice(list(json.loads(clean)["workload"]["axes"]))
        value = rng.choice([0, 1, 2, 24, 257, 2**31, 2**63 - 1])
        edit(root / WORKLOADS, f"workload.axes.{axis}", value)
        done = bench(root, "--filter", PREFILL)
        assert done.returncode != 2 or "gdn_prefill.jsonl:1: " in done.stderr, (axis, value)
        assert done.returncode in (0, 1, 2), (axis, value)
        statuses.add(done.returncode)
    assert {0, 2} <= statuses


def test_reads_flashinfers_own_dataset():
    corpus = real_data("corpus/flashinfer-trace")
    done = bench(corpus, "--filter", "gemm,rmsnorm", "--json")
    assert done.returncode == 1, done.stderr
    assert json.loads(done.stdout)["unimplemented"] == 356
    # The library has these, but this copy lacks the tensors of their workloads.
    for family in ("moe", "gqa_paged", "mla_paged", "dsa_"):
        done = bench(corpus, "--filter", family)
        assert done.returncode == 2
        assert f"blob/workloads/{family}" in done.stderr
