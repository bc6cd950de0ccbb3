"""What dataset/ claims is true."""

import csv
import json
from pathlib import Path

import pytest
import torch

from dropforge import gdn
from real_data import real_data

DATASET = Path(__file__).parents[2] / "dataset"


def worst_head(result, expected, head_axes):
    difference = (result.double() - expected.double()).flatten(-head_axes).norm(dim=-1)
    return (difference / expected.double().flatten(-head_axes).norm(dim=-1)).max()


@pytest.mark.parametrize("l2_norm", [False, True])
@pytest.mark.parametrize(
    ("family", "gate"),
    [("gdn", "log"), ("gdn", "raw"), ("kda", "log"), ("kda", "raw"), ("kda", "bounded")],
)
@pytest.mark.parametrize("stage", ["prefill", "decode"])
def test_reference_agrees_with_the_library(stage, family, gate, l2_norm):
    definition = json.loads((DATASET / f"definitions/{family}/{family}_{stage}.json").read_text())
    raw_gates = gate != "log"
    axes = {"total_seq_len": 70, "num_seqs": 3, "len_cu_seqlens": 4, "batch_size": 3}
    axes |= {"num_k_heads": 2, "num_v_heads": 6, "key_size": 96, "value_size": 128}
    torch.manual_seed(0)
    x = {"scale": 0.3, "raw_gates": raw_gates, "l2_norm": l2_norm, "lower_bound": 0.0}
    for name, spec in definition["inputs"].items():
        if spec["shape"]:  # in float32, so that rounding hides nothing
            x[name] = torch.randn([axes[axis] for axis in spec["shape"]])
    x["k"] /= 12
    x["cu_seqlens"] = torch.tensor([0, 67, 67, 70], dtype=torch.int32)
    options = {"offsets": x["cu_seqlens"]} if stage == "prefill" else {}
    if raw_gates:
        options |= {"a_log": x["a_log"], "dt_bias": x["dt_bias"]}
        options |= {"decay_form": gate, "beta_form": "sigmoid"}
        x["a_log"] -= 3
        if gate == "bounded":
            x["lower_bound"] = options["lower_bound"] = -0.2
    else:
        x["g"], x["beta"] = -x["g"].abs() / 20, x["beta"].sigmoid()

    scope = {}
    exec(definition["reference"], scope)
    expected = scope["run"](*(x[name] for name in definition["inputs"]))

    state = torch.full_like(x["state"], torch.nan)
    shared = {name: x[name] for name in ("q", "k", "v", "g", "beta", "state", "scale", "l2_norm")}
    out = getattr(gdn, stage)(**shared, final_state=state, **options)
    for result, spec in zip(expected, definition["outputs"].values(), strict=True):
        assert list(result.shape) == [axes[axis] for axis in spec["shape"]]
    assert worst_head(out, expected[0], 1) < 1e-5
    assert worst_head(state, expected[1], 2) < 1e-5


@pytest.mark.parametrize("stage", ["prefill", "decode"])
def test_in_place_references_agree_with_the_library(stage):
    definition = json.loads((DATASET / f"definitions/gdn/gdn_{stage}_in_place.json").read_text())
    torch.manual_seed(0)
    tokens = 70 if stage == "prefill" else 3
    q, k, v = torch.randn(tokens, 8, 64).split([2, 2, 4], dim=1)
    x = {"q": q, "k": k, "v": v, "g": torch.randn(tokens, 4), "beta": torch.randn(tokens, 4)}
    x |= {"a_log": torch.randn(4) - 3, "dt_bias": torch.randn(4), "scale": 0.3, "l2_norm": True}
    x |= {"state": torch.randn(6, 4, 64, 64), "state_indices": torch.tensor([4, 0, 3]).int()}
    offsets = torch.tensor([0, 67, 67, 70], dtype=torch.int32)
    if stage == "prefill":
        x["has_initial_state"] = torch.tensor([True, True, False])

    scope, given = {}, x | {"raw_gates": True, "cu_seqlens": offsets}
    exec(definition["reference"], scope)
    expected = scope["run"](*(given[name] for name in definition["inputs"]))

    options = {"offsets": offsets} if stage == "prefill" else {}
    out = getattr(gdn, stage)(**x, **options, decay_form="raw", beta_form="sigmoid")
    assert worst_head(out, expected[0], 1) < 1e-5
    assert worst_head(x["state"], expected[1], 2) < 1e-5


@pytest.mark.parametrize("with_beta", [False, True])
def test_the_examples_reference_agrees_with_the_library(with_beta):
    file = DATASET.parent / "examples/dataset/definitions/gdn/gdn_decode_pooled.json"
    scope = {}
    exec(json.loads(file.read_text())["reference"], scope)
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 8, 128).split([2, 2, 4], dim=1)
    g, beta = -torch.rand(3, 4), torch.rand(3, 4) if with_beta else None
    pool, slots = torch.randn(6, 4, 128, 128), torch.tensor([4, 0, 3], dtype=torch.int32)
    expected = scope["run"](q, k, v, g, beta, pool, slots)
    out = gdn.decode(q=q, k=k, v=v, g=g, beta=beta, state=pool, state_indices=slots, l2_norm=True)
    assert worst_head(out, expected[0], 1) < 1e-5
    assert worst_head(pool, expected[1], 2) < 1e-5


@pytest.mark.parametrize(
    ("stage", "axes"), [("prefill", ["total_seq_len", "num_seqs"]), ("decode", ["batch_size"])]
)
def test_contest_workloads_have_the_contests_axes(stage, axes):
    table = real_data(f"corpus/contest-shapes/gdn_{stage}_qk4_v8_d128_k_last.csv")
    theirs = csv.DictReader(table.read_text().splitlines())
    lines = (DATASET / f"workloads/gdn/gdn_{stage}.jsonl").read_text().splitlines()
    workloads = [json.loads(line)["workload"] for line in lines]
    assert {
        w["uuid"][-8:]: [w["axes"][axis] for axis in axes]
        for w in workloads
        if "contest" in w["dropforge"]["tags"]
    } == {row["uuid"][:8]: [int(row[axis]) for axis in axes] for row in theirs}
