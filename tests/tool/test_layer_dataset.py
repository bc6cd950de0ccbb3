"""The definitions of the layer and its parts agree with the library, in Python and in the judge."""

import json
import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest
import torch

from dropforge.gdn import Conv, Norm, causal_conv, gated_rms_norm, layer

DATASET = Path(__file__).parents[2] / "dataset"
SEARCH = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
AXES = {
    **{"total_seq_len": 70, "num_tokens": 70, "num_seqs": 4, "len_cu_seqlens": 5, "batch_size": 4},
    **{"num_k_heads": 2, "num_v_heads": 6, "num_heads": 6, "key_size": 16, "value_size": 32},
    **{"channels": 256, "width": 4, "history": 3, "num_slots": 6},
}


def batch(x):
    return {"offsets": x.get("cu_seqlens")} | {
        name: x.get(name) for name in ("state_indices", "has_initial_state")
    }


def run_conv(x):
    conv = Conv(x["conv_weight"], x["conv_state"])
    return causal_conv(x["x"], conv, **batch(x)), conv.state


def run_norm(x):
    return (gated_rms_norm(x["x"], Norm(x["z"], x["norm_weight"], x["eps"])),)


def run_layer(x):
    conv = Conv(x["conv_weight"], x["conv_state"])
    out = layer(
        x["qkv"],
        conv,
        Norm(x["z"], x["norm_weight"], x["eps"]),
        **batch(x),
        **{name: x[name] for name in ("state", "a_log", "dt_bias")},
        g=x["a"],
        beta=x["b"],
        decay_form="raw",
        beta_form="sigmoid",
        l2_norm=True,
        decodes=0 if "cu_seqlens" in x else len(x["qkv"]),
    )
    return out, conv.state, x["state"]


@pytest.mark.parametrize("pooled", [False, True])
@pytest.mark.parametrize(
    ("name", "run"),
    [
        ("gdn_causal_conv", run_conv),
        ("gdn_gated_rms_norm", run_norm),
        ("gdn_layer_prefill", run_layer),
        ("gdn_layer_decode", run_layer),
    ],
)
def test_reference_agrees_with_the_library(name, run, pooled):
    definition = json.loads((DATASET / f"definitions/gdn/{name}.json").read_text())
    torch.manual_seed(0)
    given = {
        "eps": 0.01,
        "cu_seqlens": torch.tensor([0, 67, 67, 68, 70]),
        "state_indices": torch.tensor([4, 0, 3, 1]) if pooled else None,
        "has_initial_state": torch.tensor([True, False, True, False]) if pooled else None,
    }
    x = {  # in float32, so that rounding hides nothing
        key: given[key] if key in given else torch.randn([AXES[axis] for axis in spec["shape"]])
        for key, spec in definition["inputs"].items()
    }
    scope = {}
    exec(definition["reference"], scope)
    expected = scope["run"](*x.values())
    torch.testing.assert_close(
        run(x), expected if isinstance(expected, tuple) else (expected,), rtol=1e-4, atol=2e-5
    )


def test_the_judge_passes_the_library():
    chosen = "layer-decode-h4,layer-prefill-h4,conv-c2560,norm-h15"
    program = shutil.which("dropforge", path=SEARCH)
    command = [program, "bench", DATASET, "--device", "cpu", "--filter", chosen, "--json"]
    report = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert (report["passed"], report["failed"]) == (4, 0)
