"""dropforge.gemm against the golden vectors and an fp64 product of decoded operands."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import pad, silu

from dropforge import gemm
from dropforge.gemm import Packed, Quantized
from narrow import (
    E4M3,
    E8M0,
    FP4,
    FP8_BOUND,
    as_mxfp4,
    assert_rows_within,
    assert_same_bits,
    decode,
    golden,
    product,
    random_matrix,
    shuffle,
    swizzle,
)

formats = pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "fp8"])
fp4_formats = pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])


def assert_same_matrix(actual, wanted):
    assert_same_bits(actual.codes, wanted.codes)
    assert_same_bits(actual.scales, wanted.scales)
    if wanted.tensor_scale is not None:
        assert_same_bits(actual.tensor_scale, wanted.tensor_scale)
        assert actual.divides == wanted.divides


@pytest.mark.parametrize("rule", ["floor", "even", "ceil"])
def test_golden_mxfp4(device, rule):
    data = golden("mxfp4_rounding", device)
    # In row 12 aiter's ceil departs from the formula, for a subnormal maximum.
    rows = [row for row in range(64) if (rule, row) != ("ceil", 12)]
    q = gemm.quantize(data["x"][rows], "mxfp4", rule)
    assert_same_matrix(q, Quantized("mxfp4", data[f"{rule}.q"][rows], data[f"{rule}.s"][rows]))


@fp4_formats
def test_a_large_matrix_gives_the_bytes_of_its_halves(device, format):
    x = torch.randn(2048, 2048, device=device).bfloat16()
    scale = {"tensor_scale": x.new_ones(1, dtype=torch.float32)} if format == "nvfp4" else {}
    whole, *halves = (gemm.quantize(part, format, **scale) for part in (x, *x.chunk(2)))
    for name in ("codes", "scales"):
        parts = [getattr(half, name).view(torch.uint8) for half in halves]
        assert_same_bits(getattr(whole, name), torch.cat(parts))


def test_golden_nvfp4(device):
    data = golden("nvfp4", device)
    q = gemm.quantize(data["x"], "nvfp4")
    assert q.divides
    assert q.tensor_scale.item() == data["global_scale"].item()
    assert_same_bits(q.scales, data["s"])
    # FlashInfer's reference keeps no sign on a zero.
    assert torch.equal(decode(q), decode(q._replace(codes=data["q"])))
    swizzled = gemm.quantize(data["x"], "nvfp4", layout="swizzled_scales")
    assert_same_bits(swizzled.scales.flatten(), data["s_128x4"])


@pytest.mark.parametrize(("prefix", "rule"), [("f32", "free"), ("pow2", "ceil")])
@pytest.mark.parametrize(("name", "block"), [("a", (1, 128)), ("w", (128, 128))])
def test_golden_fp8(device, prefix, rule, name, block):
    data = golden("fp8_block", device)
    wanted = Quantized("fp8", data[f"{prefix}.{name}_q"], data[f"{prefix}.{name}_s"])
    assert_same_matrix(gemm.quantize(data[name], "fp8", rule, block=block), wanted)


def test_golden_decoding_and_the_tests_own_layouts(device):
    data = golden("mxfp4_mm", device)
    plain = Quantized("mxfp4", data["b_q"], data["b_s"])
    shuffled = Quantized("mxfp4", data["b_shuffle"], data["b_scale_sh"], "aiter")
    for q in (plain, shuffled):
        assert_same_bits(gemm.dequantize(q), data["b_dequant"])
    assert torch.equal(decode(plain), data["b_dequant"].double())
    assert_same_matrix(as_mxfp4(data["b"]), plain)
    assert_same_matrix(shuffle(plain), shuffled)
    data = golden("nvfp4", device)
    assert_same_bits(swizzle(data["s"], fill=0).flatten(), data["s_128x4"])


def test_quantizing_a_strided_batch_into_each_layout(device):
    x = torch.randn(2, 320, 48, device=device).half().mT
    wanted = as_mxfp4(x)
    assert_same_matrix(gemm.quantize(x, "mxfp4"), wanted)
    assert_same_matrix(gemm.quantize(x, "mxfp4", layout="aiter"), shuffle(wanted, fill=0))
    swizzled = wanted._replace(scales=swizzle(wanted.scales, fill=0))
    assert_same_matrix(gemm.quantize(x, "mxfp4", layout="swizzled_scales"), swizzled)


def test_a_given_tensor_scale_multiplies(device):
    x = torch.tensor([[1.5, -0.75, *[0.25] * 14]], device=device)
    q = gemm.quantize(x, "nvfp4", tensor_scale=torch.tensor(0.125, device=device))
    assert q.scales.float().item() == 2
    assert torch.equal(gemm.dequantize(q, dtype=torch.float32), x)


@formats
def test_dequantize(device, format):
    q = random_matrix(format, (2, 130, 288), device)
    out = torch.full((2, 288, 130), torch.nan, device=device).mT
    assert gemm.dequantize(q, out=out) is out
    torch.testing.assert_close(out, decode(q).float(), rtol=2e-7, atol=0)


@pytest.mark.parametrize("codes", [torch.int8, FP4])
@pytest.mark.parametrize("scales", [torch.uint8, E8M0])
def test_every_dtype_of_bytes(device, codes, scales):
    whole = random_matrix("mxfp4", (10, 128), device)
    q = Quantized("mxfp4", whole.codes.view(codes)[1::2, 16:], whole.scales.view(scales)[1::2, 1:])
    assert torch.equal(gemm.dequantize(q).double(), decode(whole)[1::2, 32:])


@formats
@pytest.mark.parametrize("batch", [(), (1,), (3,)])
def test_unpack_returns_every_bit(device, format, batch):
    q = random_matrix(format, (*batch, 130, 288), device, divides=True)
    packed = gemm.pack(q)
    assert packed.shape == q.shape == (*batch, 130, 288)
    assert_same_matrix(gemm.unpack(packed), q)


@formats
def test_packed_weights_are_the_checkpoints_size(device, format):
    q = random_matrix(format, (256, 1024), device)
    assert gemm.pack(q).bytes.nbytes <= 1.02 * (q.codes.nbytes + q.scales.nbytes)


@formats
def test_packed_weights_survive_a_file(device, format, tmp_path):
    q = random_matrix(format, (130, 288), "cpu")
    packed = gemm.pack(q)
    save_file(packed.state_dict("w."), tmp_path / "w")
    stored = load_file(tmp_path / "w")
    # A mapped file can leave the bytes at any address.
    stored["w.packed"] = pad(stored["w.packed"], (1, 0))[1:]
    loaded = Packed.from_state_dict(stored, "w.").to(device)
    assert loaded.packing == packed.packing
    assert_same_bits(gemm.pack(q.to(device)).bytes, packed.bytes)
    a = torch.randn(3, 288, device=device).bfloat16()
    assert_rows_within(gemm.multiply(a, loaded, quantize="none"), product(a, q.to(device)))


def test_version_1_stays_readable(device):
    text = (
        "version=1 format=fp8 activations=bfloat16 batch=1 rows=1 columns=16 block_rows=128 "
        "block_columns=128 divides=0 lowest_scale=0 highest_scale=0 has_nan=0 fits_float16=1 "
        "folded=0 batched=0"
    )
    values = torch.arange(16.0)[None]
    data = torch.cat([values[0].to(E4M3).view(torch.uint8), torch.tensor([0.5]).view(torch.uint8)])
    stored = {"packed": data, "packing": torch.tensor([*text.encode()]).byte()}
    q = gemm.unpack(Packed.from_state_dict(stored).to(device))
    assert torch.equal(decode(q).cpu(), values.double() / 2)


@formats
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("m", "n", "k"), [(1, 130, 64), (17, 2112, 288), (70, 130, 2880)])
def test_16_bit_activations(device, format, dtype, m, n, k):
    a = torch.randn(m, k, device=device).to(dtype)
    b, bias = random_matrix(format, (n, k), device), torch.randn(n, device=device)
    out = gemm.multiply(a, gemm.pack(b, activations=dtype), bias=bias, quantize="none")
    assert out.dtype == dtype
    assert_rows_within(out, product(a, b, bias))


@formats
@pytest.mark.parametrize("backend", ["auto", "general"])
@pytest.mark.parametrize("prepare", [gemm.pack, lambda b: b], ids=["packed", "as stored"])
def test_a_batch_into_a_strided_output(device, format, backend, prepare):
    a = torch.randn(5, 3, 288, device=device).bfloat16().transpose(0, 1)
    b, bias = random_matrix(format, (3, 130, 288), device), torch.randn(3, 130, device=device)
    room = torch.full((5, 131, 3), torch.nan, device=device, dtype=torch.bfloat16)
    out = room.permute(2, 0, 1)[..., :130]
    assert gemm.multiply(a, prepare(b), bias=bias, quantize="none", out=out, backend=backend) is out
    assert_rows_within(out, product(a, b, bias))
    assert room[:, 130].isnan().all()


@fp4_formats
def test_gated_pair(device, format):
    a = torch.randn(9, 288, device=device).bfloat16() / 16
    gate, up = (random_matrix(format, (130, 288), device) for _ in range(2))
    packed = gemm.pack(gate, up)
    out = gemm.multiply(a, packed, gated=True, dtype=torch.float16)
    assert out.dtype == torch.float16
    assert_rows_within(out, silu(product(a, gate)) * product(a, up))
    for actual, wanted in zip(gemm.unpack_pair(packed), (gate, up), strict=True):
        assert_same_matrix(actual, wanted)


@pytest.mark.parametrize("format", ["mxfp4", "fp8"])
@pytest.mark.parametrize("quantize", ["fp8_per_token", "fp8_per_128"])
def test_fp8_activations(device, format, quantize):
    a = torch.randn(9, 2880, device=device).bfloat16()
    b = random_matrix(format, (130, 2880), device)
    packed, wanted = gemm.pack(b, activations=E4M3), product(a, b, quantize=quantize)
    assert_rows_within(gemm.multiply(a, packed, quantize=quantize), wanted, FP8_BOUND)
    early = gemm.quantize(a, "fp8", block=(1, 128 if quantize == "fp8_per_128" else 2880))
    assert_rows_within(gemm.multiply(early, packed), wanted, FP8_BOUND)


def test_mxfp4_activations(device):
    a = torch.randn(9, 288, device=device).bfloat16()
    b = random_matrix("mxfp4", (130, 288), device)
    out = gemm.multiply(a, gemm.pack(b), quantize="mxfp4")
    assert_rows_within(out, product(a, b, quantize="mxfp4"))


@pytest.mark.parametrize(("low", "high"), [(3, 128), (120, 129), (3, 252)])
def test_an_identity_returns_every_code_and_scale(device, low, high):
    scales = torch.arange(low, high + 1, device=device).byte()[:, None]
    codes = (torch.arange(16, device=device) * 17).byte().expand(len(scales), 16)
    b = Quantized("mxfp4", codes, scales)
    out = gemm.multiply(torch.eye(32, device=device).bfloat16(), gemm.pack(b))
    assert torch.equal(out.double(), decode(b).T)


def test_no_tokens(device):
    packed = gemm.pack(random_matrix("mxfp4", (130, 64), device))
    assert gemm.multiply(torch.ones(0, 64, device=device).bfloat16(), packed).shape == (0, 130)
