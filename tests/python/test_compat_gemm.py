"""aiter's and DeepGEMM's products, under their own conventions."""

import inspect

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from dropforge.compat.aiter import gemm_a16wfp4_preshuffle
from dropforge.compat.deep_gemm import fp8_gemm_nt
from narrow import (
    E4M3,
    FP8_BOUND,
    assert_rows_within,
    assert_same_bits,
    golden,
    product,
    random_matrix,
    shuffle,
)


def aiter_args(device):
    x = torch.randn(5, 320, device=device).bfloat16()
    b = random_matrix("mxfp4", (144, 320), device)
    _, codes, scales, *_ = shuffle(b)
    args = {"x": x, "w": codes.view(9, -1), "w_scales": scales.view(8, -1)}
    return args, product(x, b, quantize="mxfp4")


def deep_gemm_args(device, block_a=(1, 128), block_b=(128, 128)):
    a = random_matrix("fp8", (5, 384), device, block_a)
    b = random_matrix("fp8", (136, 384), device, block_b)
    d = torch.full((5, 136), torch.nan, dtype=torch.bfloat16, device=device)
    return {"a": (a.codes, a.scales), "b": (b.codes, b.scales), "d": d}, product(a, b)


def test_signatures_are_the_peers():
    def spelled(function):
        parameters = inspect.signature(function).parameters.values()
        return ", ".join(str(p.replace(annotation=p.empty)) for p in parameters)

    assert spelled(gemm_a16wfp4_preshuffle) == (
        "x, w, w_scales, prequant=True, dtype=torch.bfloat16, y=None, config=None, "
        "skip_reduce=False"
    )
    assert spelled(fp8_gemm_nt) == (
        "a, b, d, c=None, recipe=None, recipe_a=None, recipe_b=None, compiled_dims='nk', "
        "disable_ue8m0_cast=False"
    )


def test_aiter_golden(device):
    data = golden("mxfp4_mm", device)
    w, w_scales = data["b_shuffle"].view(3, -1), data["b_scale_sh"].view(8, -1)
    assert_same_bits(gemm_a16wfp4_preshuffle(data["a"], w, w_scales), data["c"])


def test_aiter_options(device):
    args, wanted = aiter_args(device)
    out = gemm_a16wfp4_preshuffle(**args, dtype=torch.float16, config={}, skip_reduce=True)
    assert out.dtype == torch.float16
    assert_rows_within(out, wanted)
    y = torch.full_like(out, torch.nan)
    args["w_scales"] = args["w_scales"][:5]  # without the rows that pad it to 256
    assert gemm_a16wfp4_preshuffle(**args, y=y) is y
    assert_same_bits(y, out)


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("prequant", lambda _: False, "^prequant: "),
        ("w", lambda w: w.view(144, 160), r"^x, w: .*\[N / 16, 8 K\], got \[5, 320\] and \[144"),
        ("w", lambda w: w.repeat(1, 2)[:, ::2], "^w: expected a contiguous"),
        ("w_scales", lambda s: s.view(256, 16), r"^w_scales: .*got \[256, 16\]"),
        ("w_scales", lambda s: s[:4], r"scales: expected shape \[160, 16\], got \[128, 16\]"),
    ],
)
def test_aiter_refuses(device, name, spoil, message):
    args, _ = aiter_args(device)
    with pytest.raises(ValueError, match=message):
        gemm_a16wfp4_preshuffle(**args | {name: spoil(args.get(name))})


@pytest.mark.parametrize("prefix", ["f32", "pow2"])
def test_deep_gemm_golden(device, prefix):
    data = golden("fp8_block", device)
    a, b = ((data[f"{prefix}.{x}_q"].view(E4M3), data[f"{prefix}.{x}_s"]) for x in "aw")
    d = torch.full((5, 136), torch.nan, device=device)
    assert fp8_gemm_nt(a, b, d) is None
    assert_rows_within(d, data[f"{prefix}.c"].double(), FP8_BOUND)


def test_deep_gemm_takes_scales_aligned_for_tma(device):
    args, wanted = deep_gemm_args(device)
    codes, scales = args["a"]
    aligned = torch.full((3, 8), torch.nan, device=device).T[:5].copy_(scales)
    fp8_gemm_nt(**args | {"a": (codes, aligned)})
    assert_rows_within(args["d"], wanted, FP8_BOUND)


@pytest.mark.parametrize(
    ("block_a", "block_b", "recipes"),
    [
        ((1, 128), (1, 128), {"recipe": (1, 1, 128)}),
        ((1, 32), (128, 128), {"recipe_a": (1, 32), "recipe_b": (128, 128)}),
    ],
)
def test_deep_gemm_recipes(device, block_a, block_b, recipes):
    args, wanted = deep_gemm_args(device, block_a, block_b)
    fp8_gemm_nt(**args, **recipes)
    assert_rows_within(args["d"], wanted, FP8_BOUND)


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("c", lambda _: torch.zeros(5, 136), "^c: "),
        ("recipe_a", lambda _: (1, 128), "^recipe: "),
        ("b", lambda b: (b[0].view(torch.int8), b[1]), "^b: .*got torch.int8"),
        ("b", lambda b: (b[0], b[1].int()), r"b\.scales: .*got int32"),
        ("b", lambda b: (b[0], b[1][:1]), r"b\.scales: .*\[2, 3\], got \[1, 3\]"),
    ],
)
def test_deep_gemm_refuses(device, name, spoil, message):
    args, _ = deep_gemm_args(device)
    with pytest.raises(ValueError, match=message):
        fp8_gemm_nt(**args | {name: spoil(args.get(name))})
    assert args["d"].isnan().all()


def test_weights_reach_the_library_where_they_lie(device):
    seen = []

    class Addresses(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.namespace == "dropforge":
                seen.append({x.data_ptr() for x in args if isinstance(x, torch.Tensor)})
            return operator(*args, **(kwargs or {}))

    (aiter, _), (deep_gemm, _) = aiter_args(device), deep_gemm_args(device)
    with Addresses():
        gemm_a16wfp4_preshuffle(**aiter)
        fp8_gemm_nt(**deep_gemm)
    for addresses, tensors in zip(seen, (aiter.values(), deep_gemm["b"]), strict=True):
        assert addresses >= {x.data_ptr() for x in tensors}


def test_both_compile(device):
    args, wanted = aiter_args(device)
    out = torch.compile(gemm_a16wfp4_preshuffle, backend="aot_eager", fullgraph=True)(**args)
    assert_rows_within(out, wanted)
    args, wanted = deep_gemm_args(device)
    torch.compile(fp8_gemm_nt, backend="aot_eager", fullgraph=True)(**args)
    assert_rows_within(args["d"], wanted, FP8_BOUND)
