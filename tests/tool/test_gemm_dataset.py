"""The definitions of GEMM and the quantisers: references, library and judge all agree."""

import json

import pytest
import torch
from safetensors.torch import load_file

from dropforge import gemm
from judging import CUDA, DATASET, WRONG, Arena, read_lines, statuses
from real_data import real_data


def documents(*patterns):
    files = (file for pattern in patterns for file in sorted(DATASET.glob(pattern)))
    return {file.stem: json.loads(file.read_text()) for file in files}


DEFINITIONS = documents("definitions/gemm/*.json", "definitions/quantize/*.json")
SOLUTIONS = documents("solutions/*/gemm/*/*.json")
SCALES = {"mxfp4_scales": (120, 131), "nvfp4_scales": (0x60, 0x7F)}


def workloads(name):
    lines = read_lines(DATASET / f"workloads/{DEFINITIONS[name]['op_type']}/{name}.jsonl")
    return [x["workload"] for x in lines if "awkward" in x["workload"]["dropforge"]["tags"]]


def draw(spec, axes):
    shape, dtype = [axes.get(axis, 1) for axis in spec["shape"]], getattr(torch, spec["dtype"])
    recipe = spec.get("dropforge", {})
    if "low" in recipe:
        return torch.empty(shape).uniform_(recipe["low"], recipe["high"])
    if dtype == torch.int8 or recipe.get("fill") in SCALES:
        low, high = SCALES.get(recipe["fill"], (0, 256))
        return torch.randint(low, high, shape, dtype=torch.uint8).view(dtype)
    return torch.randn(shape).to(dtype)


def calls(name):
    """For each small workload, its inputs by name and what the definition's reference gives."""
    torch.manual_seed(0)
    for workload in workloads(name):
        x = dict.fromkeys(DEFINITIONS[name]["inputs"])
        for key, given in workload["inputs"].items():
            spec = DEFINITIONS[name]["inputs"][key]
            x[key] = draw(spec, workload["axes"]) if spec["shape"] else given["value"]
        yield x, reference(name, *x.values())


def error(result, expected):
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    return (result.cpu().double() - expected.double()).norm() / expected.double().norm()


@pytest.mark.parametrize("name", [name for name in DEFINITIONS if name.startswith("gemm")])
def test_a_products_reference_agrees_with_the_library(name):
    def operand(x, side, **options):
        tensors = x[f"{side}_codes"], x[f"{side}_scales"]
        scale = x.get(f"{side}_tensor_scale")
        return gemm.Quantized(name.split("_")[1], *tensors, tensor_scale=scale, **options)

    for x, expected in calls(name):
        options = {"bias": x.get("bias"), "gated": "up_codes" in x, "dtype": expected.dtype}
        if "per_token" in x:
            options["quantize"] = "fp8_per_token" if x["per_token"] else "fp8_per_128"
        if "shuffled_codes" in x:
            b, options["quantize"] = operand(x, "shuffled", layout="aiter"), "mxfp4"
        elif "up_codes" in x:
            b = gemm.pack(operand(x, "b"), operand(x, "up"))
        else:
            b = operand(x, "b", block_rows=128 if name == "gemm_fp8_block" else 1)
        result = gemm.multiply(x["a"] if "a" in x else operand(x, "a"), b, **options)
        assert error(result, expected) < 1e-4  # Both round the same sums.


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "fp8"])
def test_a_quantisers_reference_agrees_with_the_library(format):
    for x, expected in calls(f"quantize_{format}"):
        rule = ["floor", "even", "ceil"][x["rule"]] if "rule" in x else "free"
        scale = {"tensor_scale": x["global_scale"], "divides": True} if format == "nvfp4" else {}
        result = gemm.quantize(x["x"], format, "ceil" if x.get("power_of_two") else rule, **scale)
        assert same_bytes([result.codes, result.scales], expected)


@pytest.mark.parametrize(
    "name", [name for name, x in SOLUTIONS.items() if "CPU" in x["spec"]["target_hardware"]]
)
def test_a_wrapper_agrees_with_the_reference(name):
    solution, scope = SOLUTIONS[name], {}
    exec(solution["sources"][0]["content"], scope)
    for x, expected in calls(solution["definition"]):
        out, (first, *rest) = torch.full_like(expected, torch.nan), x.values()
        if solution["author"] == "baseline":
            scope["run"](first, *rest, out)()
        elif "dropforge" in solution:  # It packs.
            scope["run"](*rest)(first, out)
        else:
            scope["run"](first, *rest, out)
        assert error(out, expected) < 8e-3


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_the_judge_passes_the_library(device):
    once = "--warmup-runs", 0, "--iterations", 1
    report = Arena(DATASET, device).judge("--tag", "awkward", *once)
    assert (report["passed"], report["accepted"]) == (32, True), report


def test_the_judge_holds_activations_to_their_rule(tmp_path):
    name, arena = "gemm_mxfp4_aiter", Arena(tmp_path)
    arena.define(DEFINITIONS[name], workloads(name))
    floor_if_few = DEFINITIONS[name]["reference"].replace("0x200000", "0x200000 * (len(x) > 3)")
    arena.add("plain", "main.py::run", text=floor_if_few, returns=True)
    assert statuses(arena.judge("--solution", "plain"), "plain") == ["PASSED", WRONG, "PASSED"]


def golden(name):
    return load_file(real_data(f"golden/{name}.safetensors"))


def reference(name, *inputs):
    scope = {}
    exec(DEFINITIONS[name]["reference"], scope)
    signed = (x.view(torch.int8) if getattr(x, "dtype", None) == torch.uint8 else x for x in inputs)
    return scope["run"](*signed)


def same_bytes(results, expected):
    pairs = zip(results, expected, strict=True)
    return all(torch.equal(x.view(torch.uint8), y.view(torch.uint8)) for x, y in pairs)


def test_aiters_product():
    x = golden("mxfp4_mm")
    assert torch.equal(
        reference("gemm_mxfp4_aiter", x["a"], x["b_shuffle"], x["b_scale_sh"]), x["c"]
    )


@pytest.mark.parametrize(("rule", "name"), [*enumerate(["floor", "even", "ceil"])])
def test_aiters_mxfp4(rule, name):
    x = golden("mxfp4_rounding")
    rows = [row for row in range(2, 64) if row != 12]  # It has its own ways with zeros and 2^-130.
    results = reference("quantize_mxfp4", x["x"][rows], rule)
    assert same_bytes(results, [x[f"{name}.q"][rows], x[f"{name}.s"][rows]])


def test_flashinfers_nvfp4():
    x = golden("nvfp4")
    codes, scales = reference("quantize_nvfp4", x["x"], x["global_scale"].view(1))
    assert same_bytes([codes & 0x77, scales], [x["q"] & 0x77, x["s"]])  # Its zeros have no sign.


@pytest.mark.parametrize("kind", ["f32", "pow2"])
def test_deepgemms_fp8(kind):
    x = golden("fp8_block")
    a, w = (
        [x[f"{kind}.{side}_q"].view(torch.float8_e4m3fn), x[f"{kind}.{side}_s"]] for side in "aw"
    )
    assert same_bytes(reference("quantize_fp8", x["a"], kind == "pow2"), a)
    assert torch.equal(reference("gemm_fp8_block", *a, *w), x[f"{kind}.c"].bfloat16())
