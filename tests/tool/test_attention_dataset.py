"""The definitions of attention, its merge and RoPE: references, library and judge all agree."""

import json
import shutil

import pytest
import torch
from torch.nn.attention import SDPBackend

from dropforge._solutions import cudnn
from dropforge._worker.errors import SolutionError
from judging import (
    CUDA,
    DATASET,
    PASSED,
    WRONG,
    Arena,
    quick_workloads,
    random_inputs,
    read_lines,
    statuses,
    stored_definition,
)
from real_data import real_data

ONCE = "--warmup-runs", 0, "--iterations", 1

# For each definition, words of its reference and slips in them.
SLIPS = {
    "attention_prefill": [("window, sinks, softcap)[0]", "window + (window > 0), sinks, 0)[0]")],
    "attention_prefill_paged": [("sinks=sinks", "sinks=None"), ("(behind < 0)", "(behind < -1)")],
    "attention_decode": [("head // (q.shape[1] // k.shape[1])", "head % k.shape[1]")],
    "attention_decode_fp8": [("v_scale[:, None]", "k_scale[:, None]")],
    "mla_decode": [
        ("k[..., :512]", "k[..., 64:]"),
        ("lse.float()", "lse.float() * 1.4427"),
        ("lse.float()", "lse.float().nan_to_num()"),
    ],
    "attention_merge": [("lse.float()", "total.float()"), ("lses - total", "lses - lse")],
    "rope_append": [("b * cos + a * sin", "b * cos - a * sin"), (".float()\n", ".float() * 2\n")],
    "rope_append_fp8": [("k / k_scale", "k / v_scale")],
}
# One worker serves a reference and all its slips, among which a last input chooses.
CHOOSER = """
def run(*inputs):
    scope = {{}}
    exec({texts!r}[inputs[-1]], scope)
    return scope["run"](*inputs[:-1])
"""


def add_variants(arena, made, workloads, texts):
    """Defines each workload once for each text, and a solution that then runs that text."""
    made["inputs"]["choice"] = {"shape": None, "dtype": "int32"}
    copies = []
    for i in range(len(texts)):
        for x in workloads:
            inputs = x["inputs"] | {"choice": {"type": "scalar", "value": i}}
            copies.append(x | {"uuid": f"{x['uuid']}-{i}", "inputs": inputs})
    arena.define(made, copies)
    arena.add("variants", "main.py::run", text=CHOOSER.format(texts=texts), returns=True)


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_the_judge_passes_the_library(device):
    report = Arena(DATASET, device).judge("--tag", "quick", "--filter", "attn-", *ONCE)
    assert (report["passed"], report["accepted"]) == (10, True), report
    outputs = [x["correctness"]["extra"]["outputs"] for x in report["of"]["dropforge"]]
    assert [x["lse"]["bound"] for x in outputs if "lse" in x] == [1e-5] * 2


@pytest.mark.parametrize("name", SLIPS)
def test_the_judge_passes_the_reference_but_no_slip(tmp_path, name):
    arena, made, workloads = Arena(tmp_path), stored_definition(name), quick_workloads(name)
    text = made["reference"]
    add_variants(arena, made, workloads, [text, *(text.replace(*x, 1) for x in SLIPS[name])])
    report = arena.judge("--solution", "variants", *ONCE)
    expected = [PASSED] * len(workloads) + [WRONG] * len(workloads) * len(SLIPS[name])
    assert statuses(report, "variants") == expected, report


def test_the_judge_reads_a_cache_that_repeats_as_the_library_does(tmp_path):
    """It takes 38 MB, and a head lies across the end of each period."""
    arena, (workload,) = Arena(tmp_path), quick_workloads("mla_decode")
    workload["axes"] |= {"q_len": 1, "heads": 1, "pages": 512, "table_size": 128}
    workload["inputs"]["k_lengths"]["dropforge"]["lengths"] = [8192, 8192, 8192, 8191]
    arena.define(stored_definition("mla_decode"), [workload])
    report = arena.judge("--all", *ONCE)
    assert statuses(report, "dropforge") == [PASSED], report


def corpus(name):
    return real_data(f"corpus/{name}")


# What FlashInfer's paged definitions mean. The corpus has none of their references.
FLASHINFER = """
def run(*inputs):
    x = dict(zip(NAMES, inputs))
    q = x["q"] if "q" in x else torch.cat([x["q_nope"], x["q_pe"]], 2)
    k, v = x.get("k_cache"), x.get("v_cache")
    if "ckv_cache" in x:
        v = x["ckv_cache"][:, :, None]
        k = torch.cat([v, x["kpe_cache"][:, :, None]], 3)
    results = []
    for b, own in enumerate(q.split(x["qo_indptr"].diff().tolist() if "qo_indptr" in x else 1)):
        pages = x["kv_indices"][x["kv_indptr"][b] : x["kv_indptr"][b + 1]]
        last = int(x["kv_last_page_len"][b]) if "kv_last_page_len" in x else 1
        length = (len(pages) - 1) * k.shape[1] + last
        keys, values = gather(k, pages, length), gather(v, pages, length)
        results.append(attend(own, keys, values, x["sm_scale"]))
    out, lse = map(torch.cat, zip(*results))
    return out.bfloat16(), (lse / 0.6931471805599453).float()
"""


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_the_library_serves_flashinfers_definitions(tmp_path, device):
    arena, root = Arena(tmp_path, device), corpus("flashinfer-trace")
    helpers = stored_definition("mla_decode")["reference"].partition("def run(")[0]
    sizes = {"batch_size": 3, "len_indptr": 4, "total_q": 12, "total_kv": 15}
    sizes |= {"num_pages": 9, "num_kv_indices": 7}
    paths = sorted(root.glob("definitions/[gm][ql]a_*/*.json"))
    compared = "gqa_paged_decode_h6_kv1_d128_ps64", "mla_paged_prefill_causal_h8_ckv512_kpe64_ps1"
    if device != "cpu":  # They read lengths on the host, so no graph could time them.
        compared = ()
    for path in paths:
        made = json.loads(path.read_text())
        axes = {x: sizes[x] for x, axis in made["axes"].items() if axis["type"] == "var"}
        inputs = random_inputs(made) | {"sm_scale": {"type": "scalar", "value": 0.1}}
        arena.define(made, [{"uuid": "drawn", "axes": axes, "inputs": inputs}])
        if made["name"] in compared:
            text = f"{helpers}NAMES = {[*made['inputs']]}\n{FLASHINFER}"
            arena.add(f"plain-{made['name']}", "main.py::run", text=text, returns=True)
    report = arena.judge("--solution", "all", "--all", *ONCE)
    assert statuses(report, "dropforge") == [PASSED] * len(paths), report
    assert (report["passed"], report["accepted"]) == (len(paths) + len(compared), True), report


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_the_library_runs_real_page_tables(tmp_path, device):
    """The rows for prefill name three axes as inputs. The CPU leaves out the seven largest."""
    arena, root = Arena(tmp_path, device), corpus("legacy-with-blobs")
    for folder in ("blob", "definitions"):
        shutil.copytree(root / folder, tmp_path / folder)
    for file in root.glob("workloads/*/*.jsonl"):
        lines = read_lines(file)
        for line in lines:
            for axis in ("num_qo_heads", "num_kv_heads", "head_dim_qk"):
                line["workload"]["inputs"].pop(axis, None)
        arena.write(file.relative_to(root), *lines)
    report = arena.judge(*ONCE)
    assert (report["passed"], report["accepted"]) == (8 if device == "cpu" else 15, True), report


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_cudnn_agrees_with_the_references_or_declines(monkeypatch, device):
    """On the CPU, PyTorch's plain backend takes its place."""
    if device == "cpu":
        monkeypatch.setattr(cudnn, "BACKEND", SDPBackend.MATH)
    torch.manual_seed(0)
    q, k, v = (torch.randn(3, 64, heads, 64, device=device).bfloat16() for heads in (8, 2, 2))
    table = torch.randperm(12, device=device).view(3, 4).int()
    paged = k.view(12, 16, 2, 64), v.view(12, 16, 2, 64), table
    lengths = torch.full((3,), 50, dtype=torch.int32, device=device)
    for stage, inputs in [
        ("prefill", (q, k, v, None, 0.1, True, 0, 0.0)),
        ("prefill", (q[:, :9], k, v, None, 0.1, False, 0, 0.0)),
        ("decode", (q[:, :1], *paged, lengths, None, 0.1, 0)),
    ]:
        scope = {}
        exec(stored_definition(f"attention_{stage}")["reference"], scope)
        result, expected = getattr(cudnn, stage)(*inputs)().float(), scope["run"](*inputs).float()
        assert result.shape == expected.shape
        assert (result - expected).norm() < 8e-3 * expected.norm()
    for function, inputs, reason in [
        (cudnn.prefill, (q, k, v, None, 0.1, True, 16, 0.0), "window"),
        (cudnn.prefill, (q[:, :9], k, v, None, 0.1, True, 0, 0.0), "causal mask"),
        (cudnn.decode, (q[:, :2], *paged, lengths, None, 0.1, 0), "one token"),
        (cudnn.decode, (q[:, :1], *paged, table[:, 0], None, 0.1, 0), "equal lengths"),
    ]:
        with pytest.raises(SolutionError, match=reason):
            function(*inputs)


@pytest.mark.parametrize(
    ("name", "input", "lengths", "message"),
    [
        ("mla_decode", "k_lengths", [1, 2], "gives 2 lengths, but the axes give the shape [4]"),
        ("mla_decode", "k_lengths", [1, 2, 3, 2**31], "less than 2^31"),
        ("attention_merge", "lses", [1], "lengths need int32 or int64, got float32"),
    ],
)
def test_bad_lengths_are_refused(tmp_path, name, input, lengths, message):
    arena, workload = Arena(tmp_path), quick_workloads(name)[0]
    workload["inputs"][input]["dropforge"] = {"fill": "lengths", "lengths": lengths}
    arena.define(stored_definition(name), [workload])
    done = arena.run()
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr
