"""A refused call raises ValueError, names the argument, and writes nothing."""

import pytest
import torch

from dropforge import gemm
from dropforge.gemm import Packed, Quantized
from narrow import E4M3, random_matrix, swizzle


def with_text(packed, old, new):
    text = packed.packing.text.replace(old, new)
    return packed._replace(packing=packed.packing._replace(text=text))


def stored(**changes):
    """Spoils the fields of weights that are not packed."""

    def spoil(packed):
        q = gemm.unpack(packed)
        return q._replace(**{name: change(getattr(q, name)) for name, change in changes.items()})

    return spoil


CASES = {
    "K": ("a", lambda a: a[:, :32], r"a: .*\[3, 64\].*got \[3, 32\]"),
    "float32": ("a", lambda a: a.float(), "a: .*bfloat16 or float16, got float32"),
    "bare FP8": ("a", lambda a: a.to(E4M3), "a: .*got float8_e4m3fn"),
    "meta": ("a", lambda a: a.to("meta"), "a: .*on meta"),
    "list": ("a", lambda a: a.tolist(), "a: expected a tensor"),
    "bare bytes": ("b", lambda b: b.bytes, "b: expected Packed or Quantized, got Tensor"),
    "cut short": ("b", lambda b: b._replace(bytes=b.bytes[:-16]), "b.bytes: expected shape"),
    "converted": ("b", lambda b: b._replace(bytes=b.bytes.half()), "b.bytes: .*got float16"),
    "version": ("b", lambda b: with_text(b, "version=1", "version=2"), "b.packing: .*version 2"),
    "field": ("b", lambda b: with_text(b, "rows=130", "rows=x"), "b.packing: .*rows=x"),
    "overflow": ("b", lambda b: with_text(b, "=130", "=" + "9" * 20), "b.packing: expected"),
    "fnuz": (
        "b",
        stored(scales=lambda s: s.view(torch.float8_e4m3fnuz)),
        "b.scales: .*got float8_e4m3fnuz",
    ),
    "e5m2": ("b", stored(codes=lambda c: c.view(torch.float8_e5m2)), "b.codes: .*got float8_e5m2"),
    "E4M3 for E8M0": ("b", stored(scales=lambda s: s.view(E4M3)), "b.scales: .*got float8_e4m3fn"),
    "scales": ("b", stored(scales=lambda s: s.T), r"b.scales: .*\[130, 2\], got \[2, 130\]"),
    "flat scales": (
        "b",
        stored(scales=lambda s: swizzle(s).flatten()[4:], layout=lambda _: "swizzled_scales"),
        r"b.scales: .*\[256, 4\], got \[1020\]",
    ),
    "cut block": ("b", stored(codes=lambda c: c[:, :20]), "b.codes: .*cuts no scale block.*K = 40"),
    "format": ("b", stored(format=lambda _: "int4"), "b.format: .*got 'int4'"),
    "block": ("b", stored(block_rows=lambda _: 0), "b.block_rows: expected at least 1, got 0"),
    "bias": ("bias", lambda bias: bias[1:], r"bias: .*\[130\], got \[129\]"),
    "gated": ("gated", lambda _: True, r"out: .*\[3, 65\], got \[3, 130\]"),
    "word": ("quantize", lambda _: "fp8", "quantize: .*'fp8_per_128', got 'fp8'"),
}


def valid_args(device):
    return {
        "a": torch.randn(3, 64, device=device).bfloat16(),
        "b": gemm.pack(random_matrix("mxfp4", (130, 64), device)),
        "bias": torch.randn(130, device=device),
        "out": torch.ones(3, 130, device=device),
    }


@pytest.mark.parametrize(("name", "spoil", "message"), CASES.values(), ids=CASES)
def test_bad_argument(device, name, spoil, message):
    args = valid_args(device)
    with pytest.raises(ValueError, match=rf"^gemm\.multiply: {message}"):
        gemm.multiply(**args | {name: spoil(args.get(name))})
    assert (args["out"] == 1).all()


@pytest.mark.parametrize("a", [None, torch.ones(64), Quantized("fp8", None, None)])
def test_too_little_to_shape_the_output(a):
    with pytest.raises(ValueError, match=r"^gemm\.multiply: a(\.codes)?: expected"):
        gemm.multiply(a, valid_args("cpu")["b"])


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["b", "bias", "out"])
def test_one_argument_left_on_the_cpu(name):
    args = valid_args("cuda")
    with pytest.raises(ValueError, match=rf"{name}.*: expected device cuda:0, got cpu"):
        gemm.multiply(**args | {name: args[name].to("cpu")})


@pytest.mark.parametrize(
    ("k", "args", "message"),
    [
        (360, ["mxfp4"], "cuts no scale block.*360"),
        (33, ["nvfp4"], "cuts no scale block.*33"),
        (64, ["nvfp4", "even"], "rule: expected"),
        (64, ["int4"], "format: .*got 'int4'"),
    ],
)
def test_bad_quantize(device, k, args, message):
    with pytest.raises(ValueError, match=rf"^gemm\.quantize: .*{message}"):
        gemm.quantize(torch.ones(2, k, device=device), *args)


def test_weights_that_float16_cannot_hold(device):
    b = random_matrix("mxfp4", (2, 64), device)
    b.scales[1, 1] = 150
    with pytest.raises(ValueError, match=r"^gemm\.pack: .*float16"):
        gemm.pack(b, activations=torch.float16)
    with pytest.raises(ValueError, match="weights that float16 cannot hold"):
        gemm.multiply(torch.ones(1, 64, device=device).half(), gemm.pack(b))


def test_bad_activations_to_pack_for(device):
    with pytest.raises(ValueError, match=r"^gemm\.pack: activations: .*got 'float32'"):
        gemm.pack(random_matrix("mxfp4", (2, 64), device), activations=torch.float32)


def test_bad_stored_weights():
    packed = valid_args("cpu")["b"]
    future = with_text(packed, "version=1 format", "version=7 kind")
    with pytest.raises(ValueError, match="packed in version 1, got version 7; pack the checkpoint"):
        Packed.from_state_dict(future.state_dict())
    with pytest.raises(ValueError, match="the packing that pack returned"):
        Packed.from_state_dict(packed.state_dict() | {"packing": packed.bytes[:64]})
    with pytest.raises(ValueError, match=r"w\.packing: .*no such name"):
        Packed.from_state_dict({"w.packed": packed.bytes}, "w.")
