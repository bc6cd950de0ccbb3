"""Checkpoints load with their own meaning, and come back bit for bit."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from dropforge import gemm, weights
from narrow import (
    E8M0,
    assert_rows_within,
    assert_same_bits,
    product,
    random_matrix,
    shuffle,
    swizzle,
)

N, K = 130, 288


def gpt_oss(separator):
    q = random_matrix("mxfp4", (3, N, K), "cpu")
    return q, {f"{separator}blocks": q.codes.view(3, N, -1, 16), f"{separator}scales": q.scales}


def nvfp4(codes, tensor_scale, shape, divides):
    q = random_matrix("nvfp4", (N, K), "cpu", divides=divides)
    return q, {codes: q.codes, ".weight_scale": q.scales, tensor_scale: q.tensor_scale.view(shape)}


def mxfp4(codes, scales, dtypes=(torch.uint8, torch.uint8)):
    q = random_matrix("mxfp4", (N, K), "cpu")
    return q, {codes: q.codes.view(dtypes[0]), scales: q.scales.view(dtypes[1])}


def fp8(scales, side, dtype):
    q = random_matrix("fp8", (N, K), "cpu", (side, side))
    q = q._replace(scales=q.scales.to(dtype))
    return q, {".weight": q.codes, scales: q.scales}


CHECKPOINTS = {
    "gpt_oss": lambda: gpt_oss("."),
    "gpt_oss_hf": lambda: gpt_oss("_"),
    "modelopt nvfp4": lambda: nvfp4(".weight", ".weight_scale_2", [], False),
    "modelopt mxfp4": lambda: mxfp4(".weight", ".weight_scale"),
    "compressed_tensors nvfp4": lambda: nvfp4(".weight_packed", ".weight_global_scale", [1], True),
    "compressed_tensors mxfp4": lambda: mxfp4(".weight_packed", ".weight_scale"),
    "deepseek_v3": lambda: fp8(".weight_scale_inv", 128, torch.float32),
    "deepseek_v4 experts": lambda: mxfp4(".weight", ".scale", (torch.int8, E8M0)),
    "deepseek_v4 128": lambda: fp8(".scale", 128, E8M0),
    "deepseek_v4 32": lambda: fp8(".scale", 32, E8M0),
}


def checkpoint(kind, prefix="mlp.w"):
    q, tensors = CHECKPOINTS[kind]()
    return q, {prefix + suffix: x for suffix, x in tensors.items()}


def assert_same_tensors(actual, wanted):
    assert {name: x.dtype for name, x in actual.items()} == {
        name: x.dtype for name, x in wanted.items()
    }
    for name, x in wanted.items():
        assert_same_bits(actual[name], x)


def assert_multiplies_as(packed, q, device):
    a = torch.randn(*q.shape[:-2], 2, q.shape[-1], device=device).bfloat16()
    assert_rows_within(gemm.multiply(a, packed, quantize="none"), product(a, q.to(device)))


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_load_and_export(device, kind, tmp_path):
    q, tensors = checkpoint(kind)
    _, sibling = checkpoint(kind, "mlp.w2")
    save_file(tensors | sibling, tmp_path / "shard")
    packed = weights.load(load_file(tmp_path / "shard"), "mlp.w", device=device)
    assert_multiplies_as(packed, q, device)
    assert_same_tensors(weights.export(packed, "mlp.w", kind.split()[0]), tensors)


def test_16_bit_scales_of_fp8_are_widened(device):
    q, tensors = fp8(".weight_scale_inv", 128, torch.bfloat16)
    packed = weights.load({f"w{suffix}": x for suffix, x in tensors.items()}, "w", device=device)
    assert_same_bits(gemm.unpack(packed).scales, q.scales.float())


def test_a_pair_keeps_each_tensor_scale(device):
    tensors = checkpoint("modelopt nvfp4", "gate")[1] | checkpoint("modelopt nvfp4", "up")[1]
    packed = weights.load(tensors, "gate", up="up", device=device)
    assert_same_tensors(weights.export(packed, "gate", "modelopt", up="up"), tensors)


@pytest.mark.parametrize(
    ("kind", "prefix", "bias"),
    [("gpt_oss", "mlp1_weight", "mlp1_bias"), ("gpt_oss_hf", "gate_up_proj", "gate_up_proj_bias")],
)
def test_one_expert_of_gpt_oss(device, kind, prefix, bias):
    q, tensors = checkpoint(kind, prefix)
    tensors[bias] = torch.randn(3, N)
    assert torch.equal(weights.find_bias(tensors, prefix, expert=2), tensors[bias][2])
    gate, up = gemm.unpack_pair(weights.load(tensors, prefix, expert=2, device=device))
    for part, first in [(gate, 0), (up, 1)]:
        assert_same_bits(part.codes, q.codes[2, first::2])
        assert_same_bits(part.scales, q.scales[2, first::2])


def test_an_expert_has_its_own_tensor_scale(device):
    q = random_matrix("nvfp4", (3, N, K), device)
    tensors = {"weight": q.codes, "weight_scale": q.scales, "weight_scale_2": q.tensor_scale}
    one = q._replace(codes=q.codes[1], scales=q.scales[1], tensor_scale=q.tensor_scale[1])
    assert_multiplies_as(weights.load(tensors, "", expert=1), one, device)
    assert_same_tensors(weights.export(weights.load(tensors, ""), "", "modelopt"), tensors)


@pytest.mark.parametrize("shape", [(256, 20), (-1,)])
def test_swizzled_scales(device, shape):
    q, tensors = checkpoint("modelopt nvfp4", "w")
    stored = tensors | {"w.weight_scale": swizzle(q.scales).view(shape)}
    packed = weights.load(stored, "w", layout="swizzled_scales", device=device)
    assert_same_tensors(weights.export(packed, "w", "modelopt"), tensors)
    back = weights.export(packed, "w", "modelopt", layout="swizzled_scales")
    assert_same_tensors(back, tensors | {"w.weight_scale": swizzle(q.scales, fill=0)})


def test_aiters_bytes(device):
    def named(q):
        return {"w.weight": q.codes, "w.weight_scale": q.scales}

    q = random_matrix("mxfp4", (2, 144, 320), device)
    packed = weights.load(named(shuffle(q)), "w.", layout="aiter")
    assert_same_tensors(weights.export(packed, "w", "modelopt"), named(q))
    back = weights.export(packed, "w", "modelopt", layout="aiter")
    assert_same_tensors(back, named(shuffle(q, fill=0)))


def test_scales_of_activations_are_passed_over():
    q, tensors = checkpoint("modelopt nvfp4", "w")
    tensors |= {"w.input_scale": torch.tensor(3.0), "w.k_scale": torch.tensor(3.0)}
    assert_multiplies_as(weights.load(tensors, "w"), q, "cpu")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight_scale": None}, r"names that end in .*got w\.weight, w\.weight_scale_2$"),
        ({"weight_scale_2": None}, r"w\.weight_scale_2 beside .*got w\.weight, w\.weight_scale$"),
        ({"pre_quant_scale": torch.ones(K)}, r"tensors of modelopt, got w\.pre_quant_scale too"),
        ({"weight_scale": torch.ones(N, 9).byte()}, r"scales: .*\[130, 18\], got \[130, 9\]"),
    ],
)
def test_bad_checkpoint(changes, message):
    tensors = checkpoint("modelopt nvfp4", "w")[1] | {f"w.{k}": x for k, x in changes.items()}
    with pytest.raises(ValueError, match=rf"^weights\.load: w: .*{message}"):
        weights.load({name: x for name, x in tensors.items() if x is not None}, "w")


def test_bad_prefix_or_expert():
    _, tensors = checkpoint("gpt_oss", "w")
    with pytest.raises(ValueError, match="got no name with that prefix among 2"):
        weights.load(tensors, "model.w")
    with pytest.raises(ValueError, match=r"a batch that has expert 3, got codes \[3, 130, 144\]"):
        weights.load(tensors, "w", expert=3)


@pytest.mark.parametrize(
    ("kind", "source", "message"),
    [
        ("modelopt nvfp4", "compressed_tensors", "tensor scale multiplies"),
        ("modelopt nvfp4", "gpt_oss", "stores nvfp4"),
        ("modelopt nvfp4", "awq", "one of"),
        ("deepseek_v3", "deepseek_v4", "E8M0 cannot hold"),
    ],
)
def test_no_export_would_be_exact(kind, source, message):
    packed = weights.load(checkpoint(kind, "w")[1], "w")
    with pytest.raises(ValueError, match=message):
        weights.export(packed, "w", source)
