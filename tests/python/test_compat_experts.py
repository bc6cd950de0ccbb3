"""vLLM's fused_experts and DeepGEMM's grouped products, against fp64."""

import gc
import weakref
from dataclasses import dataclass
from enum import Enum

import pytest
import torch

from dropforge import gemm
from dropforge.compat import deep_gemm
from dropforge.compat.vllm import fused_experts
from dropforge.gemm import Quantized
from mixture import DEEPSEEK_V4, GPT_OSS, Model, compiled, replay, seeded_matrix, stack, values
from narrow import E4M3, FP8_BOUND, as_fp8, assert_rows_within, assert_same_bits
from reference import ROUNDED_BOUND

BF16 = torch.bfloat16


class Activation(Enum):
    SWIGLUOAI = "swigluoai"


@dataclass
class Config:
    """What is read of a FusedMoEQuantConfig. The tests of the engines pass the real one."""

    quant_dtype: object = None
    weight_quant_dtype: object = None
    block_shape: object = None
    per_out_ch_quant: bool = False
    w1_scale: object = None
    w2_scale: object = None
    w1_bias: object = None
    w2_bias: object = None
    w1_zp: object = None
    w2_zp: object = None
    a1_scale: object = None
    a2_scale: object = None
    gemm1_alpha: object = None
    gemm1_beta: object = None
    gemm1_clamp_limit: object = None


class CoarseFp8(Model):
    """One scale for each row, or for all of an expert's w1 or w2."""

    per_channel = True

    def matrix(self, expert, which):
        q = super().matrix(expert, which)
        rows, columns = q.shape
        if self.per_channel:
            scales = q.scales[0, 0] * torch.linspace(0.5, 1.5, rows, device=self.device)
        else:
            scales = super().matrix(expert, which & 2).scales[0, 0].repeat(rows)
        return q._replace(scales=scales[:, None], block_rows=1, block_columns=columns)


def vllm_case(scheme, device, ids=None):
    """The model, and the arguments that hold its weights."""
    activation, order, config = "silu", "gate_first", Config()
    if scheme in ("plain", "biased"):
        model = Model(BF16, device, biased=scheme == "biased")
    elif scheme == "block":
        model, config = Model("fp8", device, quantize="fp8_per_128"), Config(E4M3, E4M3, [128, 128])
    elif scheme in ("channel", "tensor"):
        model = CoarseFp8("fp8", device, quantize="fp8_per_token", biased=True)
        model.per_channel = scheme == "channel"
        config = Config(E4M3, E4M3, per_out_ch_quant=model.per_channel)
    else:
        gate = DEEPSEEK_V4 if scheme == "clamped" else GPT_OSS
        model, config = Model("mxfp4", device, activation=gate, biased=True), Config(None, "mxfp4")
        if scheme == "gpt_oss":
            activation, order = Activation.SWIGLUOAI, "interleaved"
        elif scheme == "clamped":
            config.gemm1_clamp_limit = 10.0
        else:
            activation = "swigluoai_uninterleave"
            config.gemm1_alpha, config.gemm1_clamp_limit, config.gemm1_beta = GPT_OSS
    w1, w2, _, config.w1_bias, config.w2_bias, *_ = model.build(ids, order)
    if isinstance(w1, Quantized):
        scales = (q.scales[:, 0, 0] if scheme == "tensor" else q.scales for q in (w1, w2))
        (config.w1_scale, config.w2_scale), w1, w2 = scales, w1.codes, w2.codes
    config = None if scheme == "plain" else config
    return model, {"w1": w1, "w2": w2, "activation": activation, "quant_config": config}


def call(args, x, weights, ids, **options):
    return fused_experts(x, topk_weights=weights, topk_ids=ids, **args, **options)


@pytest.fixture
def packs(monkeypatch):
    """Weak references to the bytes that each `gemm.pack` made."""
    seen, pack = [], gemm.pack

    def watched(*args, **options):
        packed = pack(*args, **options)
        seen.append(weakref.ref(packed.bytes))
        return packed

    monkeypatch.setattr(gemm, "pack", watched)
    return seen


@pytest.mark.parametrize(
    "scheme", ["plain", "biased", "block", "channel", "tensor", "gpt_oss", "clamped", "halves"]
)
def test_fused_experts(device, scheme):
    model, args = vllm_case(scheme, device)
    x, (weights, ids) = model.tokens(16), model.choices(16)
    model.check(call(args, x, weights, ids), x, weights, ids)

    _, args = vllm_case(scheme, device, [4, 1, 2])
    places = torch.tensor([-1, 1, 2, -1, 0, -1], dtype=torch.int32, device=device)
    options = {"global_num_experts": 6, "expert_map": places, "apply_router_weight_on_input": True}
    out = call(args, x, weights, ids, **options)
    model.check(out, x, weights, ids.where(places[ids] >= 0, -1), weigh_inputs=True)


@pytest.mark.parametrize("shape", [(6, -1), (6, -1, 1)])
def test_the_scales_size_shows_channels(device, shape):
    model, args = vllm_case("channel", device)
    config = args["quant_config"]
    config.per_out_ch_quant = False
    config.w1_scale, config.w2_scale = config.w1_scale.view(shape), config.w2_scale.view(shape)
    inputs = model.tokens(16), *model.choices(16)
    model.check(call(args, *inputs), *inputs)


@pytest.mark.parametrize("scheme", ["biased", "block", "tensor", "clamped"])
def test_fused_experts_compiles_and_replays(device, scheme, packs):
    model, args = vllm_case(scheme, device)
    x, (weights, ids) = model.tokens(16), model.choices(16)

    def run():
        return call(args, x, weights, ids)

    assert_same_bits(run(), compiled(run)())
    for out in replay(device, run, lambda: ids.random_(6)):
        model.check(out, x, weights, ids)
    assert len(packs) == (2 if scheme == "clamped" else 0)


def test_a_packed_copy_follows_its_weights(device, packs):
    model, args = vllm_case("clamped", device)
    inputs = model.tokens(2), *model.choices(2)
    args["quant_config"].w2_bias = None
    before = call(args, *inputs)
    assert_same_bits(call(args | {"w1": args["w1"][:]}, *inputs), before)
    assert len(packs) == 2
    args["quant_config"].w2_scale += 1
    assert_same_bits(call(args, *inputs), 2 * before)
    assert [each() is not None for each in packs] == [False, False, True, True]
    args.clear()
    gc.collect()
    assert all(each() is None for each in packs)


def test_weights_from_inference_mode_are_packed_once(packs):
    with torch.inference_mode():
        model, args = vllm_case("gpt_oss", "cpu")
        inputs = model.tokens(2), *model.choices(2)
        assert_same_bits(call(args, *inputs), call(args, *inputs))
    assert len(packs) == 2


ONE = torch.ones(1)


@pytest.mark.parametrize(
    ("scheme", "changes", "message"),
    [
        ("biased", {"activation": "gelu"}, "^activation: expected one of .*got 'gelu'"),
        ("halves", {"gemm1_clamp_limit": None}, "^gemm1_clamp_limit: "),
        ("tensor", {"a1_scale": ONE}, "^a1_scale: "),
        ("tensor", {"a2_scale": ONE}, "^a2_scale: "),
        ("tensor", {"w1_zp": ONE}, "^w1_zp: "),
        ("tensor", {"w2_zp": ONE}, "^w2_zp: "),
        ("tensor", {"w2_scale": None}, "^w2_scale: expected a tensor"),
        ("tensor", {"per_out_ch_quant": True}, "^w1_scale: expected 256 for each expert"),
        ("tensor", {"quant_dtype": None}, "^quant_dtype, weight_quant_dtype: "),
        ("biased", {"weight_quant_dtype": "int4"}, "got None and int4"),
        ("gpt_oss", {"quant_dtype": "mxfp8"}, "got mxfp8 and mxfp4"),
        ("block", {"block_shape": [64, 64]}, "^block_shape: "),
        ("block", {"block_shape": [1, 128]}, "^block_shape: .*1 x 128"),
        ("block", {"block_shape": [64, 128]}, "^block_shape: .*64 x 128"),
        ("tensor", {"w1_scale": torch.ones(6, 2)}, "^w1_scale: expected 1 or 256 for each"),
    ],
)
def test_fused_experts_refuses(scheme, changes, message):
    model, args = vllm_case(scheme, "cpu")
    for name, value in changes.items():
        (args if name in args else vars(args["quant_config"]))[name] = value
    with pytest.raises(ValueError, match=message):
        call(args, model.tokens(1), *model.choices(1))


G, N, K = 3, 128, 256


def deep_gemm_case(kind, layout, device):
    """The function, its arguments, which rows of d have a group, and what those must be."""
    counts = torch.tensor([5, 0, 20], dtype=torch.int32, device=device)
    groups = torch.full((G, 128), -1, dtype=torch.int32, device=device)
    groups[0, :5], groups[2, :20] = 0, 2
    if layout == "masked":
        groups, args = groups[:, :24], {"masked_m": counts, "expected_m": 8}
    else:
        groups = groups[[0, 2]].flatten()
        args = {"grouped_layout": groups}
    if layout == "psum":
        ends = torch.tensor([5, 128, 148], dtype=torch.int32, device=device)
        args = {"grouped_layout": ends, "use_psum_layout": True, "expected_m_for_psum_layout": 8}

    a = torch.randn(*groups.shape, K, device=device).bfloat16()
    format = {"bf16": BF16, "fp8": "fp8"}.get(kind, "mxfp4")
    b = stack(G, lambda group: seeded_matrix(format, N, K, 1, group, device))
    if kind == "bf16":
        args |= {"a": a, "b": b}
    else:
        a = as_fp8(a, 32 if kind == "fp4_per_32" else 128)
        args |= {"a": (a.codes, a.scales), "b": (b.codes, b.scales)}
    if format == "mxfp4":
        step = 4 if kind == "fp4_per_128" else 1
        b = b._replace(scales=b.scales[..., ::step].repeat_interleave(step, -1))
        floats = (b.scales[..., ::step].int() << 23).view(torch.float32)
        args["b"] = b.codes.view(torch.int8), b.scales if kind == "fp4_per_32" else floats
        args |= {"recipe_a": (1, a.block_columns), "recipe_b": (1, 32 * step)}
    args["d"] = torch.full((*groups.shape, N), torch.nan, dtype=BF16, device=device)
    owned = groups >= 0
    wanted = torch.einsum("mk,mnk->mn", values(a)[owned], values(b)[groups[owned]])
    dtypes = kind if kind in ("bf16", "fp8") else "fp8_fp4"
    name = f"m_grouped_{dtypes}_gemm_nt_{'masked' if layout == 'masked' else 'contiguous'}"
    return getattr(deep_gemm, name), args, owned, wanted


@pytest.mark.parametrize("layout", ["contiguous", "psum", "masked"])
@pytest.mark.parametrize("kind", ["bf16", "fp8", "fp4", "fp4_per_32", "fp4_per_128"])
def test_deep_gemms_grouped_products(device, kind, layout, packs):
    function, args, owned, wanted = deep_gemm_case(kind, layout, device)
    assert function(**args) is None
    for _ in replay(device, lambda: function(**args), lambda: args["d"].fill_(torch.nan)):
        assert_rows_within(args["d"][owned], wanted, ROUNDED_BOUND if kind == "bf16" else FP8_BOUND)
        assert args["d"][~owned].isnan().all()
    assert len(packs) == ("fp4" in kind)


@pytest.mark.parametrize(("kind", "layout"), [("fp8", "psum"), ("fp4", "masked")])
def test_deep_gemms_grouped_products_compile(device, kind, layout):
    function, args, owned, wanted = deep_gemm_case(kind, layout, device)
    compiled(function)(**args)
    assert_rows_within(args["d"][owned], wanted, FP8_BOUND)


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("b", lambda b: (b[0], b[1] * 0.857), "^b: expected FP4 scales that are powers of two"),
        ("b", lambda b: (b[0], b[1].int()), "^b: expected scales in float32 or E8M0"),
        ("b", lambda b: (b[0], b[1][..., :2]), r"^b: expected scales of shape \[3, 128, 8\]"),
        ("b", lambda b: (b[0][0], b[1][0]), "^b: expected codes of 3 axes"),
        ("a", lambda a: (a[0].view(torch.int8), a[1]), "^a: expected float8_e4m3fn"),
        ("recipe_b", lambda _: (1, 16), "^recipe_b: "),
        ("recipe_b", lambda _: None, "^recipe: "),
        ("masked_m", lambda counts: counts[:2], "counts: expected"),
    ],
)
def test_deep_gemm_refuses(name, spoil, message):
    function, args, _, _ = deep_gemm_case("fp4", "masked", "cpu")
    with pytest.raises(ValueError, match=message):
        function(**args | {name: spoil(args[name])})
    assert args["d"].isnan().all()
