"""The sparse definitions, ours and the contest's: references, library and judge all agree."""

import json
import shutil
from pathlib import Path
from typing import Any

import pytest
import torch
from safetensors.torch import save_file

from judging import (
    CUDA,
    DATASET,
    PASSED,
    SOURCES,
    WRONG,
    Arena,
    quick_workloads,
    random_inputs,
    statuses,
    stored_definition,
)
from real_data import real_data

Json = dict[str, Any]

ONCE = "--warmup-runs", 0, "--iterations", 1
STALE = "if lengths is None", "if True"
HOLES = "(slots >= 0) & ", ""

# Slips in each reference, which the judge must notice.
SLIPS = {
    "sparse_mla": [
        STALE,
        HOLES,
        ("if sinks is None", "if True"),
        ("lse.float()", "lse.float() + 1"),
    ],
    "sparse_mla_fp8": [("scales.view(torch.float32)", "scales.view(torch.float32).flip(3)")],
    "mixed_mla_fp8": [("[..., :7]", "[..., :7].flip(1)"), (", extra_lengths\n", ", None\n")],
    "mixed_mla_fp4": [("pairs & 15, pairs >> 4", "pairs >> 4, pairs & 15")],
    "qsa_attention": [STALE, HOLES, ("gate.double()", "(-gate.double())")],
    "indexer_scores_fp8": [(".relu()", ".abs()"), (">= length", "> length"), ("< 0", "< -1")],
    "indexer_scores_pooled": [(".relu()", ".abs()"), ("length // group", "-(-length // group)")],
    "exact_top_k": [("[:count]", "[1 : count + 1]"), ("lengths is not None", "False")],
    "packed_append": [(".ceil()", ".ceil() + 1"), ("slots >= 0", "slots >= -1")],
    "mean_pool": [HOLES, ("valid.sum(1).clamp(min=1)", "slots.shape[1]")],
    "nsa_prefill": [
        ("weights.sum(2)", "weights.amax(2)"),
        ("(block == 0) | ", ""),
        ("[..., :blocks]", "[..., [*range(blocks - 1), blocks][: len(block)]]"),
        ("size - 1 <= token", "size <= token"),
        ("> token - window", ">= token - window"),
    ],
}

# One worker serves a reference and its slips, each of which has a workload of its own size.
EACH = """
import importlib
def run(*inputs):
    module = importlib.import_module(f"version_{VERSIONS.get(inputs[INPUT].shape[AXIS], 0)}")
    return module.run(*inputs)
"""


def quick(name: str) -> tuple[Json, list[Json]]:
    return stored_definition(name), quick_workloads(name)


@pytest.mark.parametrize("name", SLIPS)
def test_the_judge_passes_the_reference_and_no_slip_in_it(tmp_path: Path, name: str) -> None:
    definition, small = quick(name)
    text, first = definition["reference"], small[0]
    axis = next(x for x in ("pages", "keys", "head_size") if x in first["axes"])
    shapes = [x["shape"] or [] for x in definition["inputs"].values()]
    place = next((i, shape.index(axis)) for i, shape in enumerate(shapes) if axis in shape)
    versions = {first["axes"][axis] + i + 1: i + 1 for i in range(len(SLIPS[name]))}
    more = [first | {"uuid": f"slip-{n}", "axes": first["axes"] | {axis: n}} for n in versions]
    texts = [text, *(text.replace(*slip) for slip in SLIPS[name])]

    arena = Arena(tmp_path)
    arena.define(definition, small + more)
    main = f"VERSIONS, (INPUT, AXIS) = {versions}, {place}\n{EACH}"
    files = {f"version_{i}.py": version for i, version in enumerate(texts)}
    arena.add("each", "main.py::run", text=main, files=files, returns=True)
    report = arena.judge("--solution", "each", *ONCE)
    assert statuses(report, "each") == [PASSED] * len(small) + [WRONG] * len(more), report


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_the_judge_passes_the_library(device: str) -> None:
    options = "--tag", "quick", "--definition", ",".join(SLIPS), "--num-trials", 2
    report = Arena(DATASET, device).judge(*options, *ONCE)
    assert (report["passed"], report["failed"], report["left_out"]) == (25, 0, 0), report


def test_pytorchs_top_k_is_timed_on_whole_rows(tmp_path: Path) -> None:
    definition, (ragged, equal, _) = quick("exact_top_k")
    whole = equal | {"inputs": equal["inputs"] | {"scores": {"type": "random"}}}
    arena = Arena(tmp_path)
    arena.define(definition, [whole, ragged])
    shutil.copytree(DATASET / "solutions/baseline/sparse/exact_top_k", tmp_path / "solutions")
    report = arena.judge("--solution", "baseline", *ONCE)
    assert (report["passed"], report["failed"]) == (1, 0), report


@pytest.mark.parametrize(
    ("name", "recipe", "axes", "message"),
    [
        ("q", {"fill": "slots"}, {}, "needs int32 or int64, got bfloat16"),
        ("q", {"fill": "key_pages"}, {}, "needs the dtype int8, got bfloat16"),
        ("indices", {"fill": "slots", "holes": 2}, {}, "a number from 0 to 1"),
        ("indices", {"fill": "slots"}, {"pages": 130}, "slots need a range of 131 to"),
    ],
)
def test_fills_that_cannot_be_drawn_are_refused(
    tmp_path: Path, name: str, recipe: Json, axes: Json, message: str
) -> None:
    definition, (_, workload) = quick("sparse_mla_fp8")
    workload["inputs"][name]["dropforge"] = recipe
    workload["axes"] |= axes
    arena = Arena(tmp_path)
    arena.define(definition, [workload])
    done = arena.run()
    assert done.returncode == 2
    assert message in done.stderr


# What the contest's attention means. The corpus has none of its references.
CONTEST_ATTENTION = """
def run(q_nope, q_pe, ckv_cache, kpe_cache, sparse_indices, sm_scale):
    q, cache = torch.cat([q_nope, q_pe], 2), torch.cat([ckv_cache, kpe_cache], 2)[:, :, None]
    out, lse = run_joined(q, cache, sparse_indices, None, None, sm_scale)
    return out, lse / 0.6931471805599453
"""


def contest(name: str, reference: str) -> Json:
    path = real_data(f"corpus/flashinfer-trace/definitions/dsa_paged/{name}.json")
    return dict(json.loads(path.read_text()), reference=reference)


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_the_library_serves_the_contests_attention(tmp_path: Path, device: str) -> None:
    ours = quick("sparse_mla")[0]["reference"].replace("def run(", "def run_joined(")
    name = "dsa_sparse_attention_h16_ckv512_kpe64_topk2048_ps64"
    definition = contest(name, ours + CONTEST_ATTENTION)
    indices = torch.randint(2560, (3, 2048), generator=torch.manual_seed(0), dtype=torch.int32)
    indices[0, ::3], indices[1], indices[2, 5:] = -1, -1, -1
    save_file({"indices": indices}, tmp_path / "indices.safetensors")
    stored = {"type": "safetensors", "path": "indices.safetensors", "tensor_key": "indices"}
    inputs = random_inputs(definition) | {"sm_scale": {"type": "scalar", "value": 0.135}}
    axes = {"num_tokens": 3, "num_pages": 40}
    rows = {"drawn": inputs, "padded": inputs | {"sparse_indices": stored}}
    arena = Arena(tmp_path, device)
    arena.define(definition, [{"uuid": x, "axes": axes, "inputs": rows[x]} for x in rows])
    report = arena.judge("--solution", "dropforge", "--all", *ONCE)
    assert statuses(report, "dropforge") == [PASSED] * 2, report


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_the_library_serves_the_contests_indexer(tmp_path: Path, device: str) -> None:
    reference = (SOURCES / "indexer.py").read_text().replace("TOP_K = 24", "TOP_K = 2048")
    definition = contest("dsa_topk_indexer_fp8_h64_d128_topk2048_ps64", reference)
    # Only in a sequence of more than 2048 tokens do the scores matter.
    lengths = {"fill": "lengths", "lengths": [4480, 0, 2049, 100]}
    inputs = random_inputs(definition) | {"seq_lens": {"type": "random", "dropforge": lengths}}
    axes = {"batch_size": 4, "max_num_pages": 70, "num_pages": 300}
    arena = Arena(tmp_path, device)
    arena.define(definition, [{"uuid": "drawn", "axes": axes, "inputs": inputs}])
    report = arena.judge("--solution", "dropforge", "--all", *ONCE)
    assert statuses(report, "dropforge") == [PASSED], report
