"""The definitions of the grouped product and the layer: references, library and judge all agree."""

import shutil

import pytest
import torch
from torch.nn.functional import silu

from judging import (
    CUDA,
    DATASET,
    PASSED,
    WRONG,
    Arena,
    quick_workloads,
    random_inputs,
    statuses,
    stored_definition,
)
from judging import definition as make_definition

ONCE = "--warmup-runs", 0, "--iterations", 1
FP8_LAYER_BOUND, CONTEST_BOUND = 1.2e-2, 5e-2

# For each definition, words of its reference and a slip in them.
SLIPS = {
    "grouped_mxfp4": ("slots // ids.shape[1]", "slots % len(ids)"),
    "grouped_mxfp4_fp8": ("a.shape[1] if per_token else 128", "128 if per_token else a.shape[1]"),
    "grouped_mxfp4_fp8_contiguous": ("(row_experts == e) & ", ""),
    "grouped_nvfp4_offsets": ("b_tensor_scale[e]", "b_tensor_scale[0]"),
    "grouped_nvfp4_nvfp4_offsets": ("[codes & 15, codes >> 4 & 15]", "[codes & 15, codes & 15]"),
    "grouped_fp8_block_masked": ("counts.tolist()", "(counts - 1).tolist()"),
    "grouped_bf16_offsets": ("b[e]", "b[e - 1]"),
    "moe_mxfp4": ("pairs[:, 0::2].clamp(max=limit)", "pairs[:, 0::2]"),
    "moe_fp8_block": ("through_fp8(x, 128) @", "x.double() @"),
    "moe_bf16": ("first_expert + e", "e"),
}


def bound_of(report, solution):
    (output,) = report["of"][solution][0]["correctness"]["extra"]["outputs"].values()
    return output["bound"]


def scope_of(name):
    scope = {}
    exec(stored_definition(name)["reference"], scope)
    return scope


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_the_judge_passes_the_library(device):
    report = Arena(DATASET, device).judge("--tag", "quick", "--definition", ",".join(SLIPS), *ONCE)
    assert (report["passed"], report["accepted"]) == (16, True), report


@pytest.mark.parametrize("name", SLIPS)
def test_the_judge_passes_the_reference_but_no_slip(tmp_path, name):
    arena, text, workloads = (
        Arena(tmp_path),
        stored_definition(name)["reference"],
        quick_workloads(name),
    )
    arena.define(stored_definition(name), workloads)
    arena.add("plain", "main.py::run", text=text, returns=True)
    arena.add("slip", "main.py::run", text=text.replace(*SLIPS[name]), returns=True)
    report = arena.judge("--solution", "plain,slip", *ONCE)
    assert statuses(report, "plain") == [PASSED] * len(workloads), report
    assert statuses(report, "slip") == [WRONG] * len(workloads), report
    assert (bound_of(report, "plain") == FP8_LAYER_BOUND) == (name == "moe_fp8_block")


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_pytorchs_grouped_product(tmp_path, device):
    arena, name = Arena(tmp_path, device), "grouped_bf16_offsets"
    arena.define(stored_definition(name), quick_workloads(name))
    shutil.copytree(DATASET / f"solutions/baseline/moe/{name}", tmp_path / "solutions")
    report = arena.judge("--solution", "baseline", *ONCE)
    assert statuses(report, "pytorch-grouped-bf16") == [PASSED], report


def with_bank(lengths):
    """One of 41 MB, whose experts 16 and 32 lie across the ends of its periods."""
    axes = {"m": sum(lengths), "n": 512, "k": 1000, "experts": 40, "cuts": 41}
    inputs = {name: {"type": "random"} for name in ("a", "b")}
    inputs["offsets"] = {"type": "random", "dropforge": {"fill": "offsets", "lengths": lengths}}
    return {"uuid": "bank", "axes": axes, "inputs": inputs}


def test_a_bank_that_repeats_is_whole_for_each_solution(tmp_path):
    arena, made = Arena(tmp_path), stored_definition("grouped_bf16_offsets")
    arena.define(made, [with_bank([2 * (e in (0, 16, 32, 39)) for e in range(40)])])
    text = made["reference"]
    texts = {"plain": text, "wraps": text.replace("b[e]", "b[e % 32]")}
    texts["writes"] = text.replace("    rows =", "    b[1] = 0\n    rows =")
    for name, source in texts.items():
        arena.add(name, "main.py::run", text=source, returns=True)
    report = arena.judge("--solution", "all", "--all", *ONCE)
    assert statuses(report, "dropforge") == statuses(report, "plain") == [PASSED], report
    assert "at expert 3" in report["of"]["wraps"][0]["log"]
    assert "it changed the input b" in report["of"]["writes"][0]["log"]


@pytest.mark.parametrize(
    ("name", "input", "recipe", "message"),
    [
        ("grouped_mxfp4", "a", {"fill": "choices"}, "needs int32 or int64, got bfloat16"),
        ("grouped_mxfp4", "ids", {"fill": "choices", "skew": -1}, "a number from 0 to 16"),
        *(
            ("grouped_mxfp4_fp8_contiguous", "row_experts", {"fill": "runs"} | recipe, message)
            for recipe, message in [
                ({"lengths": [3, 0, 5], "alignment": 4}, "gives 12 rows"),
                ({"lengths": [3], "alignment": 0}, "1 to 2^22"),
                ({"lengths": [2**40], "alignment": 1}, "more than 2^22 rows"),
            ]
        ),
    ],
)
def test_a_bad_fill_is_refused(tmp_path, name, input, recipe, message):
    arena, workload = Arena(tmp_path), quick_workloads(name)[0]
    workload["inputs"][input]["dropforge"] = recipe
    arena.define(stored_definition(name), [workload])
    done = arena.run()
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr


CONTEST_REFERENCE = """
def run(
    routing_logits, routing_bias, hidden_states, hidden_states_scale, gemm1_weights,
    gemm1_weights_scale, gemm2_weights, gemm2_weights_scale, local_expert_offset,
    routed_scaling_factor,
):
    weights, ids = route(routing_logits, routing_bias, 1, 8, 8, 4, True, routed_scaling_factor)
    x = from_fp8(hidden_states, hidden_states_scale.T, 1)
    out = torch.zeros_like(x)
    for e in range(len(gemm1_weights)):
        up, gate = (x @ from_fp8(gemm1_weights[e], gemm1_weights_scale[e], 128).T).chunk(2, 1)
        results = (up * silu(gate)) @ from_fp8(gemm2_weights[e], gemm2_weights_scale[e], 128).T
        out += (weights * (ids == local_expert_offset + e)).sum(1, keepdim=True) * results
    return out.bfloat16()
"""


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize(("order", "status"), [("up, gate =", PASSED), ("gate, up =", WRONG)])
def test_the_library_serves_the_contests_layer(tmp_path, device, order, status):
    helpers = stored_definition("moe_fp8_block")["reference"].partition("def run(")[0]
    made = make_definition(
        "moe_fp8_block_scale_ds_routing_topk8_ng8_kg4_e8_h384_i128",
        {"t": None, "all": 64, "e": 8, "h": 384, "i": 128, "p": 256, "hb": 3, "ib": 1, "pb": 2},
        {
            "routing_logits": "float32 t all",
            "routing_bias": "bfloat16 all",
            "hidden_states": "float8_e4m3fn t h",
            "hidden_states_scale": "float32 hb t",
            "gemm1_weights": "float8_e4m3fn e p h",
            "gemm1_weights_scale": "float32 e pb hb",
            "gemm2_weights": "float8_e4m3fn e h i",
            "gemm2_weights_scale": "float32 e hb ib",
            "local_expert_offset": "int32",
            "routed_scaling_factor": "float32",
        },
        {"output": "bfloat16 t h"},
        helpers + CONTEST_REFERENCE.replace("up, gate =", order),
    )
    scalars = {"local_expert_offset": 48, "routed_scaling_factor": 2.5}
    inputs = random_inputs(made) | {x: {"type": "scalar", "value": scalars[x]} for x in scalars}
    arena = Arena(tmp_path, device)
    arena.define(made, [{"uuid": f"t{t}", "axes": {"t": t}, "inputs": inputs} for t in (7, 300)])
    tolerance = "--atol", 1, "--rtol", 0.3, "--required-matched-ratio", 0.9
    report = arena.judge("--all", *tolerance, *ONCE)
    assert statuses(report, "dropforge") == [status] * 2, report
    assert bound_of(report, "dropforge") == CONTEST_BOUND


def cut(x, exponents):
    """Towards zero, to 14 bits below these powers of two."""
    return torch.ldexp(torch.ldexp(x, 14 - exponents).trunc(), exponents - 14)


def hopper_product(a, b):
    """a b^T in FP8 blocks. Each 32 terms and the sum so far are cut to the largest of them."""
    out = 0
    for x, w in zip(a.split(128, 1), b.split(128, 1), strict=True):
        scales = x.abs().amax(1, keepdim=True) / 448, w.abs().max() / 448
        x, w = ((y / s).to(torch.float8_e4m3fn) for y, s in zip((x, w), scales, strict=True))
        sums = torch.zeros(len(x), len(w), 1)
        for terms in (x.float()[:, None] * w.float()).split(32, 2):
            terms = torch.cat([terms, sums], 2)
            sums = cut(terms, terms.abs().amax(2, keepdim=True).frexp().exponent).sum(2, True)
            sums = cut(sums, sums.frexp().exponent)
        out = out + sums[..., 0].double() * scales[0] * scales[1]
    return out


def test_the_bounds_of_the_fp8_layers_are_at_most_twice_an_emulations_error():
    torch.manual_seed(0)
    through_fp8 = scope_of("moe_fp8_block")["through_fp8"]
    x = through_fp8(torch.randn(64, 512) / 20, 128).float()
    codes = (torch.randn(4096, 512) * 128).clamp(-448, 448).to(torch.float8_e4m3fn)
    gate_up, down = codes.float() / 128, torch.randn(2048, 512, dtype=torch.float64)

    def gated(pairs):
        return silu(pairs[:, :2048]) * pairs[:, 2048:]

    def results(pairs):
        return (through_fp8(gated(pairs).bfloat16(), 128) @ down).bfloat16().double()

    def worst(result, expected):
        return ((result.bfloat16() - expected).norm(dim=1) / expected.norm(dim=1)).max()

    exact = x.double() @ gate_up.double().T
    sums = (results(y).view(8, 8, -1).sum(1) for y in (hopper_product(x, gate_up), exact))
    assert 1 < FP8_LAYER_BOUND / worst(*sums) <= 2  # Each of 8 tokens has 8 experts.
    assert 1 < CONTEST_BOUND / worst(results(exact), gated(exact) @ down) <= 2
