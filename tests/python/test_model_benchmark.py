"""benchmarks/model.py, on a model small enough for a test."""

import json
import runpy
import sys
from pathlib import Path

import pytest
import torch

SCRIPT = Path(__file__).resolve().parents[2] / "benchmarks" / "model.py"
TINY = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 4}
TINY |= {"num_attention_heads": 1, "num_key_value_heads": 1}
TINY |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
def test_saves_a_figure_for_each_variant_and_case(tmp_path, monkeypatch):
    pytest.importorskip("transformers")
    script = runpy.run_path(str(SCRIPT))
    script["MODELS"]["tiny"] = TINY
    saved = tmp_path / "times.json"
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(sys, "argv", ["", "--model=tiny", "--repeats=1", f"--save={saved}"])
    with torch.no_grad():
        script["main"]()

    report = json.loads(saved.read_text("utf-8"))
    assert (report["version"], report["model"]) == (1, "tiny")
    assert [(r["variant"], r["stage"], r["batch"], r["tokens"]) for r in report["results"]] == [
        (variant, *case) for variant in ("stock", "dropforge") for case in script["CASES"]["cpu"]
    ]
    for result in report["results"]:
        assert result["ms"] > 0
        assert result["distance"] < 0.05
    assert any(result["distance"] for result in report["results"]), "both ran the same code"
