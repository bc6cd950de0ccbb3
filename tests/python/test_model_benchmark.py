"""benchmarks/model.py, on models small enough for a test."""

import json
import math
import os
import runpy
import sys
from pathlib import Path

import pytest
import torch

from dropforge import gdn

SCRIPT = Path(__file__).resolve().parents[2] / "benchmarks" / "model.py"
TINY = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 4}
TINY |= {"num_attention_heads": 1, "num_key_value_heads": 1}
TINY |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2}
EXPERTS |= {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")


@pytest.fixture
def script(monkeypatch):
    pytest.importorskip("transformers")
    script = runpy.run_path(str(SCRIPT))
    script["MODELS"]["dense"] = "qwen3_5_text", TINY | {"intermediate_size": 32}
    script["MODELS"]["sparse"] = "qwen3_5_moe_text", TINY | EXPERTS
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    def run(*options):
        monkeypatch.setattr(sys, "argv", ["", "--repeats=1", *options])
        return script["main"]()

    with torch.no_grad():
        yield script | {"run": run}
    torch.backends.cuda.enable_cudnn_sdp(True)


@pytest.mark.parametrize("weights", ["seeded", "trained"])
def test_saves_a_figure_for_each_variant_and_case(tmp_path, script, weights):
    name, saved = "sparse", tmp_path / "times.json"
    if weights == "trained":
        script["load"]("dense", "cpu").save_pretrained(name := str(tmp_path / "checkpoint"))
    assert script["run"](f"--model={name}", f"--save={saved}") == 0

    report = json.loads(saved.read_text("utf-8"))
    assert (report["version"], report["model"], report["weights"]) == (1, name, weights)
    assert [(r["variant"], r["stage"], r["batch"], r["tokens"]) for r in report["results"]] == [
        (variant, *case) for variant in ("stock", "dropforge") for case in script["CASES"]["cpu"]
    ]
    for result in report["results"]:
        assert result["ms"] > 0
        assert result["distance"] < 0.05
    assert any(result["distance"] for result in report["results"]), "both ran the same code"
    for errors in report["errors"].values():
        assert [*errors] == ["prefill", "decode"]
        assert all(1e-3 < error < 0.05 for error in errors.values())


def test_the_peer_keeps_every_kernel_that_transformers_found_and_stock_none(script, monkeypatch):
    model, found = script["load"]("dense", "cpu"), object()
    own, names = sys.modules[type(model).__module__], script["OPTIONAL_KERNELS"]
    for name in names:
        monkeypatch.setattr(own, name, found)
    variants = script["variants_of"](model, [*script["PEERS"]])
    with variants["fla"]():
        assert all(getattr(own, name) is found for name in names)
    with variants["stock"]():
        assert not any(getattr(own, name) is found for name in names)


def test_only_eager_steps_go_without_cudnn(script):
    model = script["load"]("dense", "cpu")
    for stage, allowed in ("decode", False), ("prefill", True):
        script["prepare"](model, script["Case"](stage, 1, 4), 1)
        assert torch.backends.cuda.cudnn_sdp_enabled() == allowed
    script["choose_attention"]("graph")
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_peers_are_found_only_with_fla_and_a_broken_one_is_refused(
    script, tmp_path, monkeypatch, capsys
):
    (tmp_path / "broken_peer.py").write_text("raise ImportError('undefined symbol')")
    monkeypatch.syspath_prepend(tmp_path)
    for fla, conv, found in [
        ("absent_peer", "json", []),
        ("json.decoder", "absent_peer", ["fla-core"]),
        ("json.decoder", "json", ["fla-core", "causal-conv1d"]),
    ]:
        script["PEERS"].update({"fla-core": fla, "causal-conv1d": conv})
        assert script["installed_peers"]() == found
    script["PEERS"]["causal-conv1d"] = "broken_peer"
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert script["run"]("--model=dense") == 2
    assert "cannot be imported: undefined symbol" in capsys.readouterr().err


def test_wrong_logits_fail_it(script, monkeypatch, capsys):
    layer = gdn.layer
    monkeypatch.setattr(gdn, "layer", lambda *a, **k: 0.5 * layer(*a, **k))
    assert script["run"]("--model=dense") == 1
    assert "times stock's in ['prefill', 'decode']" in capsys.readouterr().err


def test_one_wrong_layer_of_experts_shows_in_a_deep_seeded_model(script):
    deep = {"num_hidden_layers": 16, "initializer_range": 0.16, "num_experts": 32}
    script["MODELS"]["deep"] = "qwen3_5_moe_text", TINY | EXPERTS | deep
    model = script["load"]("deep", "cpu")
    exact = script["exact_logits"](model)
    right = script["error_of"](script["logits_by_stage"](model, "prefill"), exact)
    model.model.layers[8].mlp.experts.down_proj.neg_()
    wrong = script["error_of"](script["logits_by_stage"](model, "prefill"), exact)
    assert wrong > script["MOST_ERROR"] * right


@pytest.mark.parametrize(
    ("wrong", "counts"),
    [((2, 5), False), (2, True), ((slice(None), 5), True)],
    ids=["token", "sequence", "position"],
)
def test_a_wrong_sequence_or_position_counts_but_not_a_lone_token(script, wrong, counts):
    exact = torch.ones(8, 16, 4)
    logits = 1.01 * exact
    logits[wrong] = 2
    assert script["error_of"](logits, exact) == pytest.approx(1 if counts else 0.01, rel=1e-3)
    logits[wrong] = torch.nan
    assert math.isnan(script["error_of"](logits, exact))


def truncated(script, folder):
    script["load"]("dense", "cpu").save_pretrained(folder)
    os.truncate(folder / "model.safetensors", 4096)


def llama(script, folder):
    script["MODELS"]["llama"] = "llama", TINY | {"intermediate_size": 32}
    script["load"]("llama", "cpu").save_pretrained(folder)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda _, folder: None, "config.json"),
        (lambda _, folder: folder.rmdir(), "no such folder"),
        (truncated, "header"),
        (llama, "declined"),
    ],
)
def test_a_model_that_cannot_run_is_refused_at_once(script, tmp_path, capsys, make, cause):
    make(script, tmp_path)
    assert script["run"](f"--model={tmp_path}") == 2
    out, err = capsys.readouterr()
    assert not out
    assert cause in err.partition(f"--model: {tmp_path}: ")[2]


def test_a_file_that_cannot_be_saved_is_refused_at_once(script, tmp_path, capsys):
    with pytest.raises(SystemExit):
        script["run"]("--model=dense", f"--save={tmp_path}/absent/times.json")
    assert "--save: expected" in capsys.readouterr().err
