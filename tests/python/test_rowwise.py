"""dropforge.rowwise: activations and RMSNorm."""

import math
import random

import pytest
import torch

from attending import nans, randn
from dropforge.rowwise import activate, rms_norm
from mixture import compiled, replay
from narrow import assert_same_bits
from rowing import ACTIVATIONS, LAYOUTS, assert_rows, every_dtype, normalized, scattered

WIDTHS = [1, 7, 8, 123, 128, 1000, 3584, 4104, 16384, 40008]


@every_dtype
@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_activation_alone_and_as_a_gate(device, dtype, name, layout):
    x, up = (LAYOUTS[layout](3 * randn(2, 3, 1001, device=device, dtype=dtype)) for _ in range(2))
    wanted = ACTIVATIONS[name](x.double())
    assert_rows(activate(x, activation=name), wanted)
    assert_rows(activate(x, up, activation=name), wanted * up.double())


@every_dtype
@pytest.mark.parametrize("width", WIDTHS)
def test_the_halves_of_a_projection_of_any_width(device, dtype, width):
    gate, up = randn(131, 2 * width, device=device, dtype=dtype)[: 2 + 4000 // width].chunk(2, -1)
    wanted = ACTIVATIONS["silu"](0.5 * gate.double()) * up.double() * 3
    assert_rows(activate(gate, up, x_scale=0.5, out_scale=3.0), wanted)


@every_dtype
def test_the_gate_of_gpt_oss_on_interleaved_columns(device, dtype):
    both = 6 * randn(5, 2880, 2, device=device, dtype=dtype)
    gate, up = both.double().unbind(-1)
    gate = gate.clamp(max=7)
    wanted = gate * torch.sigmoid(1.702 * gate) * (up.clamp(-7, 7) + 1)
    out = activate(*both.unbind(-1), x_scale=1.702, out_scale=1 / 1.702, limit=7.0, up_offset=1.0)
    assert_rows(out, wanted)


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_finite_16_bit_number(device, dtype, name):
    x = torch.arange(1 << 16, dtype=torch.int32).to(torch.int16).view(dtype)
    x = x[x.isfinite()].to(device)
    wanted = ACTIVATIONS[name](x.double()).to(dtype)
    torch.testing.assert_close(
        activate(x, activation=name), wanted, rtol=torch.finfo(dtype).eps, atol=1e-6
    )


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_a_nan_passes_the_clamps(device, name):
    x, up = torch.tensor([[math.nan, 1, 1], [1, math.nan, math.inf]], device=device)
    out = activate(x, up, activation=name, limit=2.0)
    assert out.isnan().tolist() == [True, True, False]


def test_activations_in_place_and_of_a_scalar(device):
    x, up = randn(2, 5, 300, device=device)
    wanted = activate(x, up)
    assert activate(x, up, out=up) is up
    assert_same_bits(up, wanted)
    assert activate(torch.tensor(-2.0, device=device), activation="relu_squared").item() == 0
    assert activate(torch.tensor(3.0, device=device), activation="relu_squared").item() == 9


@every_dtype
@pytest.mark.parametrize("width", WIDTHS)
def test_norms_of_any_width(device, dtype, width):
    x, residual = randn(2, 2 + 400 // width, width, device=device, dtype=dtype)
    weight = randn(width, device=device, dtype=dtype)
    assert_rows(rms_norm(x, weight), normalized(x) * weight.double())

    total = x.double() + residual.double()
    rms_norm(x, weight, weight_offset=1.0, residual=residual, out=x, sum_out=residual)
    assert_rows(x, normalized(total) * (1 + weight.double()))
    assert torch.equal(residual, total.to(dtype))


@every_dtype
@pytest.mark.parametrize("layout", LAYOUTS)
def test_heads_are_normalized_in_place_and_nothing_beside_them(device, dtype, layout):
    qkv = LAYOUTS[layout](randn(37, 3, 6, 128, device=device, dtype=dtype))
    before, weight = qkv.clone(), torch.randn(128, device=device)
    rms_norm(qkv[:, 1], weight, eps=0.25, out=qkv[:, 1])
    assert_rows(qkv[:, 1], normalized(before[:, 1], 0.25) * weight.double())
    assert torch.equal(qkv[:, ::2], before[:, ::2])


@pytest.mark.parametrize("shape", [(), (1,), (5,), (5, 1), (15,), (5, 123)], ids=str)
@pytest.mark.parametrize("width", [123, 512])
def test_rows_take_their_modulation(device, shape, width):
    x = randn(5, 123, width, device=device)
    scale, _, shift = randn(*shape, 3, width, device=device).unbind(-2)
    each = [
        t.double().reshape(-1, width).repeat_interleave(615 // math.prod(shape), 0).view(x.shape)
        for t in (scale, shift)
    ]
    assert_rows(rms_norm(x, scale=scale, shift=shift), normalized(x) * (1 + each[0]) + each[1])
    assert_rows(rms_norm(x, scale=scale.float()), normalized(x) * (1 + each[0]))
    assert_rows(rms_norm(x, shift=shift.half()), normalized(x) + each[1].half().double())


@pytest.mark.parametrize("round_sum", [False, True])
@pytest.mark.parametrize("round_normalized", [False, True])
def test_roundings_are_where_they_are_asked_for(device, round_sum, round_normalized):
    x, residual = randn(2, 64, 512, device=device)
    weight = randn(512, device=device)
    total = (x + residual) if round_sum else x.double() + residual.double()
    n = normalized(total).bfloat16() if round_normalized else normalized(total)
    out = rms_norm(
        x, weight, residual=residual, round_sum=round_sum, round_normalized=round_normalized
    )
    # Any other choice changes a quarter of the results. fp32 changes only those near a tie.
    assert (out != (n.double() * weight.double()).bfloat16()).float().mean() < 1e-3


def test_a_row_depends_on_no_other(device):
    x = randn(300, 1024, device=device, dtype=torch.float32)
    x[1], x[3] = math.nan, 0
    out = rms_norm(x)
    assert_same_bits(out[2:3], rms_norm(x[2:3]))
    assert out[1].isnan().all()
    assert not out[3].any()


def test_squares_past_float16_do_not_overflow(device):
    x = (2e4 * torch.randn(4, 256, device=device)).clamp(-6e4, 6e4).half()
    assert_rows(rms_norm(x), normalized(x))


@pytest.mark.parametrize("seed", range(40))
def test_tensors_of_random_rank_and_strides(device, seed):
    draw = random.Random(seed)
    shape = [draw.choice([1, 2, 3]) for _ in range(draw.randrange(6))] + [draw.choice([130, 256])]
    dtype = draw.choice([torch.float32, torch.bfloat16, torch.float16])
    x, other, out, total = (
        scattered(randn(*shape, device=device, dtype=dtype), draw) for _ in range(4)
    )
    scale = scattered(randn(*shape[:-2], 1, shape[-1], device=device), draw)
    unused = out._base.isnan().sum()
    assert_rows(activate(x, other, out=out), ACTIVATIONS["silu"](x.double()) * other.double())
    rms_norm(x, residual=other, scale=scale, out=out, sum_out=total)
    wanted = normalized(x.double() + other.double()) * (1 + scale.double())
    assert_rows(out, wanted.view(shape))
    assert torch.equal(total, x + other)
    assert out._base.isnan().sum() == unused


def test_a_batch_stride_past_2_to_the_31(device):
    whole = torch.empty(2, 139811, 15360, dtype=torch.bfloat16, device=device)
    x = whole[:, -2:, :5120].copy_(randn(2, 2, 5120, device=device))
    wanted = normalized(x)
    assert_rows(rms_norm(x, out=x), wanted)
    wanted = ACTIVATIONS["gelu"](x.double())
    assert_rows(activate(x, activation="gelu", out=x), wanted)


@pytest.mark.cuda
def test_more_than_2_to_the_32_elements():
    x, residual = (torch.randn(1048641, 4096, dtype=torch.bfloat16, device="cuda") for _ in "xr")
    rows = [0, 524287, 524288, 1048576, 1048640]
    wanted = ACTIVATIONS["silu"](x[rows].double())
    assert_rows(activate(x, out=x)[rows], wanted)
    wanted = normalized(x[rows].double() + residual[rows].double())
    assert_rows(rms_norm(x, residual=residual, out=x, sum_out=residual)[rows], wanted)


@pytest.mark.parametrize(("rows", "width"), [(700, 4104), (5, 900_000)])
def test_long_rows_with_gaps_beyond_what_a_card_holds_at_once(device, rows, width):
    x, residual = randn(2, rows, width + 8, device=device)[..., :width]
    assert_rows(rms_norm(x, residual=residual), normalized(x.double() + residual.double()))


@pytest.mark.parametrize("shape", [(0, 8), (3, 0, 8), (3, 0)])
def test_empty_tensors(device, shape):
    x, weight = nans(*shape, device=device), nans(shape[-1], device=device)
    assert activate(x, x).shape == shape
    assert rms_norm(x, weight, scale=weight).shape == shape


@pytest.mark.parametrize("mode", ["graph", pytest.param("inductor", marks=pytest.mark.inductor)])
def test_captured_and_compiled_calls(device, mode):
    x, first_residual = randn(2, 5, 512, device=device)
    residual, weight = first_residual.clone(), randn(512, device=device)

    def step(x, residual):
        return activate(*rms_norm(x, weight, residual=residual, sum_out=residual).chunk(2, -1))

    def change():
        x.normal_()
        residual.copy_(first_residual)

    step(x, residual)
    function = step if mode == "graph" else compiled(step, mode)
    for out in replay(device if mode == "graph" else "cpu", lambda: function(x, residual), change):
        assert_same_bits(out, step(x, first_residual.clone()))
        assert_same_bits(residual, x + first_residual)


X = torch.ones(6, 8)


@pytest.mark.parametrize(
    ("function", "changes", "message"),
    [
        (activate, {"x": X.int()}, "x: expected dtype"),
        (activate, {"up": X[:5]}, r"up: expected shape \[6, 8\], got \[5, 8\]"),
        (activate, {"up": X.half()}, "up: expected dtype float32, got float16"),
        (activate, {"out": X[:1].expand(6, 8)}, "out: expected strides"),
        (activate, {"activation": "swish"}, "activation: .*swish"),
        (activate, {"limit": 0.0}, "limit: expected a positive number"),
        (activate, {"x_scale": math.inf}, "x_scale: expected a finite number"),
        (activate, {"up_offset": 1.0}, "up_offset: expected 0, as there is no up"),
        (rms_norm, {"x": X[0, 0]}, "x: expected 1 to 6 axes, got 0"),
        (rms_norm, {"x": X[:1].expand(1 << 31, 8)}, "x: expected 0 to 1073741824 rows"),
        (rms_norm, {"weight": X[0, :7]}, r"weight: expected shape \[8\], got \[7\]"),
        (rms_norm, {"residual": X.mT}, "residual: expected shape"),
        (rms_norm, {"sum_out": X.clone()}, "residual: expected a tensor, as there is sum_out"),
        (rms_norm, {"residual": X, "sum_out": X, "out": X}, "sum_out: expected memory of its own"),
        (rms_norm, {"scale": X[:4]}, "scale: expected a number of rows that divides x's 6, got 4"),
        (rms_norm, {"shift": X[:0]}, "shift: expected a number of rows that divides x's 6, got 0"),
        (rms_norm, {"shift": X[:, :4]}, "shift: expected shape"),
        (rms_norm, {"scale": X[0, 0]}, "scale: expected shape"),
        (rms_norm, {"eps": -1.0}, "eps: expected a finite number, at least 0"),
    ],
)
def test_refusals(function, changes, message):
    out = torch.full_like(X, math.nan)
    with pytest.raises(ValueError, match=f"^rowwise.{function.__name__}: {message}"):
        function(**{"x": X, "out": out} | changes)
    assert out.isnan().all()
