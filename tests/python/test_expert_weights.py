"""dropforge.experts on checkpoints that are written here as each family's are."""

import pytest
import torch

from dropforge import experts, gemm, moe
from dropforge.weights import load as load_matrix
from mixture import DEEPSEEK_V4, GPT_OSS, Model, compiled, join, stack, values
from narrow import E4M3, E8M0, assert_same_bits, swizzle

pytestmark = pytest.mark.filterwarnings("error:.*general kernel")

BF16, PER_128 = torch.bfloat16, "fp8_per_128"
PREFIX = "layers.1.mlp.experts"
LONG, SHORT = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")

# Each gives what follows the name of a matrix or a bank.


def plain(x):
    return {".weight": x}


def bare(x):
    return {"": x}


def transposed(x):
    return {"": x.mT}


def blocks(separator):
    return lambda q: {
        f"{separator}blocks": q.codes.unflatten(-1, (-1, 16)),
        f"{separator}scales": q.scales,
    }


def deepseek_v3(q):
    return {".weight": q.codes, ".weight_scale_inv": q.scales}


def deepseek_v4(q):
    return {".weight": q.codes.view(torch.int8), ".scale": q.scales.view(E8M0)}


def modelopt(q):
    names = {".weight": q.codes, ".weight_scale": q.scales, ".input_scale": torch.ones(())}
    return names | ({} if q.tensor_scale is None else {".weight_scale_2": q.tensor_scale})


def compressed(q):
    names = {".weight_packed": q.codes, ".weight_scale": q.scales}
    if q.tensor_scale is None:
        return names
    return names | {".weight_global_scale": 1 / q.tensor_scale.view(1)}


def apart(projections, spell):
    def write(model):
        tensors = {}
        for expert in range(model.experts):
            for which, projection in enumerate(projections):
                parts = spell(model.matrix(expert, which))
                parts |= {".bias": model.bias(expert, which)} if model.biased else {}
                tensors |= {f"{expert}.{projection}{end}": x for end, x in parts.items()}
        return tensors

    return write


def stacked(order, spell, names=("gate_up_proj", "down_proj")):
    def write(model):
        built, tensors = model.build(order=order), {}
        for name, bank, bias in zip(names, built[:2], built[3:5], strict=True):
            tensors |= {name + end: x for end, x in spell(bank).items()}
            if bias is not None:
                end = ".bias" if f"{name}.weight" in tensors else "_bias"
                tensors[name.removesuffix("_weight") + end] = bias
        return tensors

    return write


OSS = {"activation": GPT_OSS, "biased": True, "intermediate": 96}
MLP = "mlp1_weight", "mlp2_weight"
V4 = {"activation": DEEPSEEK_V4}
UP_FIRST = {"gate": moe.Gate("up_first")}
# The weights' format, the rest of Model, the writer, and what `load` must be told.
FAMILIES = {
    "gpt_oss": ("mxfp4", OSS, stacked("interleaved", blocks("."), MLP), {}),
    "gpt_oss_hf": ("mxfp4", OSS, stacked("interleaved", blocks("_")), {}),
    "gpt_oss_bf16": (BF16, OSS, stacked("interleaved", bare, MLP), {}),
    "gpt_oss_hf_bf16": (BF16, OSS, stacked("interleaved", transposed), {}),
    "deepseek_v3": ("fp8", {"quantize": PER_128}, apart(LONG, deepseek_v3), {}),
    "deepseek_v4": ("mxfp4", V4, apart(SHORT, deepseek_v4), {}),
    "deepseek_v4_a8": (
        "mxfp4",
        V4 | {"quantize": PER_128},
        apart(SHORT, deepseek_v4),
        {"quantize": PER_128},
    ),
    "modelopt_nvfp4": ("nvfp4", {}, apart(LONG, modelopt), {}),
    "modelopt_mxfp4": ("mxfp4", {"biased": True}, apart(LONG, modelopt), {}),
    "compressed_nvfp4": ("nvfp4", {}, apart(LONG, compressed), {}),
    "compressed_mxfp4": ("mxfp4", {}, apart(SHORT, compressed), {}),
    "qwen_stacked": (BF16, {}, stacked("gate_first", bare), {}),
    "qwen_apart": (BF16, {}, apart(LONG, plain), {}),
    "float16_apart": (torch.float16, {"biased": True}, apart(SHORT, plain), {}),
    "mxfp4_gate_first": ("mxfp4", {"biased": True}, stacked("gate_first", modelopt), {}),
    "mxfp4_up_first": ("mxfp4", {"biased": True}, stacked("up_first", modelopt), UP_FIRST),
    "fp8_up_first": ("fp8", {"quantize": PER_128}, stacked("up_first", deepseek_v3), UP_FIRST),
}


def checkpoint(family, device="cpu"):
    """On the host, beside another layer whose prefix starts alike."""
    format, options, write, told = FAMILIES[family]
    model = Model(format, device, experts=4, **options)
    tensors = {f"{PREFIX}.{name}": x.contiguous().cpu() for name, x in write(model).items()}
    return model, tensors | {f"{PREFIX}0.9.w1.weight": torch.zeros(1)}, told


def assert_on_the_fast_path(loaded, model):
    for bank in loaded[:2]:
        if model.format in ("mxfp4", "nvfp4"):
            assert loaded.gate.order == "interleaved"
            assert ("activations=float8" in bank.packing.text) == (model.quantize == PER_128)
        else:
            assert getattr(bank, "codes", bank).stride(-1) == 1


@pytest.mark.parametrize("family", FAMILIES)
def test_a_familys_checkpoint_whole_and_in_part(device, family):
    model, tensors, told = checkpoint(family, device)
    x, (weights, ids) = model.tokens(12), model.choices(12)
    whole = experts.load(tensors, PREFIX, device=device, **told)
    assert_on_the_fast_path(whole, model)
    model.check(moe.layer(x, whole, (weights, ids)), x, weights, ids)

    part = experts.load(tensors, f"{PREFIX}.", ids=range(1, 3), device=device, **told)
    assert_on_the_fast_path(part, model)
    out = moe.layer(x, part, (weights, ids), first_expert=1)
    model.check(out, x, weights, ids.where((ids == 1) | (ids == 2), -1))


def test_a_shared_expert_and_ids_in_any_order():
    model, tensors, _ = checkpoint("deepseek_v3")
    tensors = {name.replace(f"{PREFIX}.3", "mlp.shared_experts"): x for name, x in tensors.items()}
    loaded = experts.load(tensors, PREFIX, ids=[2, 0, 1], shared="mlp.shared_experts")
    x, (weights, ids, _) = model.tokens(5), moe.route(torch.randn(5, 3), 2, shared_weight=1.0)
    out = moe.layer(x, loaded, (weights, ids), expert_map=torch.tensor([1, 2, 0, 3]))
    model.check(out, x, weights, ids)


@pytest.mark.parametrize("family", ["qwen_stacked", "fp8_up_first"])
def test_whole_banks_stay_in_place_and_parts_let_go_of_them(family):
    _, tensors, told = checkpoint(family)
    stored = {x.untyped_storage().data_ptr() for x in tensors.values()}
    for ids in (None, range(2)):
        for bank in experts.load(tensors, PREFIX, ids=ids, **told)[:2]:
            address = getattr(bank, "codes", bank).untyped_storage().data_ptr()
            assert (address in stored) == (ids is None)


@pytest.mark.parametrize("form", ["swizzled", "packed"])
def test_packing_halves_that_cannot_be_cut_as_they_are(device, form):
    model = Model("mxfp4", device, experts=2, intermediate=96, biased=True)
    given = model.build(order="up_first")
    swizzled = given.gate_up._replace(
        scales=swizzle(given.gate_up.scales), layout="swizzled_scales"
    )
    packed = given._replace(gate_up=gemm.pack(swizzled) if form == "packed" else swizzled).pack()
    assert_on_the_fast_path(packed, model)
    x, choices = model.tokens(3), model.choices(3)
    model.check(moe.layer(x, packed.pack(), choices), x, *choices)


def test_a_part_of_an_nvfp4_bank_keeps_its_tensor_scales():
    model = Model("nvfp4", "cpu", experts=3)
    own = model.matrix
    model.matrix = lambda e, which: own(e, which)._replace(
        tensor_scale=own(e, which & 2).tensor_scale
    )
    banks = {
        "gate_up_proj": stack(
            3, lambda e: join(model.matrix(e, 0), model.matrix(e, 1), "gate_first")
        ),
        "down_proj": stack(3, lambda e: model.matrix(e, 2)),
    }
    tensors = {name + end: x for name, bank in banks.items() for end, x in modelopt(bank).items()}
    x, (weights, ids) = model.tokens(6), model.choices(6)
    out = moe.layer(x, experts.load(tensors, "", ids=range(1, 3)), (weights, ids), first_expert=1)
    model.check(out, x, weights, ids.where(ids > 0, -1))


def with_shared():
    """Three routed experts, a shared one, and a router for them."""
    model, tensors, _ = checkpoint("qwen_apart")
    tensors = {name.replace(f"{PREFIX}.3", "shared"): x for name, x in tensors.items()}
    return model, tensors, moe.Router(torch.randn(5, 3), 2, shared_weight=1.0)


def test_maps_place_a_shared_expert_among_ranks():
    model, tensors, router = with_shared()
    x, total = model.tokens(5), 0
    for ids, shared, places in ([0, 1], "shared", [0, 1, -1, 2]), ([2], None, [-1, -1, 0, -1]):
        bank = experts.load(tensors, PREFIX, ids=ids, shared=shared)
        total += moe.layer(x, bank, router, expert_map=torch.tensor(places), dtype=torch.float32)
    model.check(total, x, *moe.route(**router._asdict())[:2])
    whole = experts.load(tensors, PREFIX, shared="shared")
    run = compiled(lambda x, logits: moe.layer(x, whole, router._replace(logits=logits)))
    model.check(run(x, router.logits), x, *moe.route(**router._asdict())[:2])


@pytest.mark.parametrize(
    ("told", "routing", "where", "name"),
    [
        ({"ids": [0, 1], "shared": "shared"}, "router", {}, "expert_map"),
        ({"ids": [0, 1], "shared": "shared"}, "given", {}, "expert_map"),
        ({"ids": [1], "shared": "shared"}, "given", {"first_expert": 1}, "expert_map"),
        ({"shared": "shared"}, "given", {"first_expert": 3}, "expert_map"),
        ({"shared": "shared"}, "given", {"all_experts": 6}, "expert_map"),
        ({"shared": "shared"}, "wider", {}, "expert_map"),
        ({"shared": "shared"}, "router", {"expert_map": torch.arange(3)}, "expert_map"),
        ({}, "router", {}, "shared_weight"),
        ({"ids": [1, 2]}, "router", {"first_expert": 1}, "shared_weight"),
    ],
)
def test_a_shared_expert_is_never_misplaced(told, routing, where, name):
    model, tensors, router = with_shared()
    bank = experts.load(tensors, PREFIX, **told).to("cpu").pack()
    routings = {
        "router": router,
        "given": moe.route(**router._asdict()),
        "wider": moe.Router(torch.randn(5, 6), 2),
    }
    with pytest.raises(ValueError, match=rf"^moe\.layer: {name}: .*shared"):
        moe.layer(model.tokens(5), bank, routings[routing], **where)


@pytest.mark.parametrize("order", ["interleaved", "gate_first"])
def test_packing_again_for_other_activations(device, order):
    given = Model("mxfp4", device, experts=2).build(order=order)
    wide, narrow = given.pack(), given._replace(quantize=PER_128).pack()
    halves = given._replace(gate_up=gemm.pack(given.gate_up, activations=E4M3), down=narrow.down)
    for got, wanted in (
        (wide._replace(quantize=PER_128), narrow),
        (narrow._replace(quantize="none"), wide),
        (halves, narrow),
    ):
        for bank, other in zip(got.pack()[:2], wanted[:2], strict=True):
            assert bank.packing == other.packing
            assert_same_bits(bank.bytes, other.bytes)
    assert narrow._replace(quantize=None).pack().down is narrow.down
    assert wide.pack(torch.float16).down is wide.down


def test_packed_banks_refuse_the_activations_that_others_do():
    with pytest.raises(ValueError, match=r"quantize: .*NVFP4"):
        Model("nvfp4", "cpu", experts=1).build()._replace(quantize=PER_128).pack()
    bank = Model("mxfp4", "cpu", experts=1).build(order="interleaved")
    bank.down.scales.fill_(90)
    with pytest.raises(ValueError, match=r"dtype: .*float16 cannot hold"):
        bank.pack().pack(torch.float16)


def fp8_checkpoint(scales, name="weight_scale", projections=LONG):
    """Two experts of 256 x 256."""
    tensors = {}
    for stem in (f"{expert}.{each}" for expert in range(2) for each in projections):
        tensors |= {f"{stem}.weight": torch.randn(256, 256).to(E4M3), f"{stem}.{name}": scales()}
    return tensors


@pytest.mark.parametrize(
    ("shape", "quantize", "why"),
    [
        ((8, 8), None, "32 x 32"),
        ((256, 8), None, "1 x 32"),
        ((256, 2), None, "1 x 128"),
        ((2, 2), "none", "quantize='none'"),
    ],
)
def test_loading_warns_once_of_the_general_kernel(shape, quantize, why):
    with pytest.warns(RuntimeWarning, match=f"general kernel.*{why}") as seen:
        experts.load(fp8_checkpoint(lambda: torch.ones(shape)), "", quantize=quantize)
    assert len(seen) == 1


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("block", "size", "why"),
    [((64, 128), 128, "64 x 128"), ((128, 128), 192, "192 rows cut"), ((1, 256), 24, "K = 24")],
)
def test_packing_warns_of_the_general_kernel(block, size, why, packed):
    shapes = (1, 2 * size, 256), (1, 256, size)
    banks = [gemm.quantize(torch.randn(shape), "fp8", block=block) for shape in shapes]
    with pytest.warns(RuntimeWarning, match=why):
        moe.Experts(*(map(gemm.pack, banks) if packed else banks), moe.Gate("gate_first")).pack()


@pytest.mark.parametrize(("scale", "why"), [(255, "a NaN scale"), (200, "far apart")])
def test_packing_warns_of_fp4_scales(scale, why):
    bank = Model("mxfp4", "cpu", experts=1).build(order="interleaved")
    bank.down.scales[0, 0, 0] = scale
    with pytest.warns(RuntimeWarning, match=f"down has .*{why}"):
        bank.pack()


@pytest.mark.parametrize("shape", [(), (1,), (1, 1), (256,), (256, 1)], ids=str)
def test_fp8_scales_for_each_matrix_or_row(shape):
    tensors = fp8_checkpoint(lambda: (torch.rand(shape) + 0.5).bfloat16())

    def wanted(stem):
        scales = tensors[f"{stem}.weight_scale"].double().view(-1, 1)
        return tensors[f"{stem}.weight"].double() * scales

    bank = experts.load(tensors, "")
    assert (bank.gate_up.block_rows, bank.gate_up.block_columns) == (1, 256)
    for e in range(2):
        gate, up, down = (wanted(f"{e}.{each}") for each in LONG)
        assert torch.equal(values(bank.gate_up)[e], torch.cat([gate, up]))
        assert torch.equal(values(bank.down)[e], down)
    alone = gemm.dequantize(gemm.unpack(load_matrix(tensors, "0.up_proj")), dtype=torch.float32)
    assert torch.equal(alone.double(), wanted("0.up_proj"))


@pytest.mark.parametrize("shape", [(), (3,), (3, 1), (3, 1, 1), (3, 256), (3, 256, 1)], ids=str)
def test_such_scales_of_stacked_banks(shape):
    tensors = {}
    for name, columns in ("gate_up_proj", 256), ("down_proj", 128):
        tensors[f"{name}.weight"] = torch.randn(3, 256, columns).to(E4M3)
        tensors[f"{name}.weight_scale"] = (torch.rand(shape) + 0.5).bfloat16()
    bank = experts.load(tensors, "", ids=[2, 0])
    for name, got in zip(("gate_up_proj", "down_proj"), bank[:2], strict=True):
        scales = tensors[f"{name}.weight_scale"].double().view(3 if shape else 1, -1, 1)
        assert torch.equal(values(got), (tensors[f"{name}.weight"].double() * scales)[[2, 0]])


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, None), (BF16, None), (E8M0, 10)])
def test_the_name_scale_alone_does_not_clamp(dtype, limit):
    tensors = fp8_checkpoint(lambda: torch.ones(2, 2).to(dtype), "scale", SHORT)
    assert experts.load(tensors, "").gate.limit == limit


ROW = torch.zeros(1, 256, dtype=BF16)
HALF_BLOCK = {".weight": torch.zeros(64, 256).to(E4M3), ".weight_scale_inv": torch.ones(1, 2)}


@pytest.mark.parametrize(
    ("family", "changes", "told", "message"),
    [
        ("qwen_apart", {}, {"prefix": "mlp"}, "expected names that go on with .* got none"),
        ("qwen_apart", {}, {"ids": []}, "ids: expected at least one"),
        ("qwen_apart", {}, {"ids": [4]}, r"4\.gate_proj: expected names that end in"),
        ("qwen_apart", {"2.up_proj.weight": None}, {}, r"2\.up_proj: expected names"),
        (
            "qwen_apart",
            {"2.up_proj.weight": ROW},
            {},
            r"2\.up_proj: expected the like of .*\[1, 256\]",
        ),
        ("qwen_apart", {"2.up_proj.bias": ROW[0]}, {}, "expected all 8 such biases, got 1"),
        ("qwen_apart", {"2.up_proj.scale": ROW}, {}, "expected unquantised weights alone"),
        ("qwen_apart", {}, {"quantize": PER_128}, "b: expected quantised weights"),
        ("qwen_stacked", {}, {"ids": [4]}, "ids: expected ids from 0 to 3"),
        ("qwen_stacked", {}, {"shared": "mlp.shared"}, "shared: expected none"),
        ("qwen_stacked", {"down_proj": None}, {}, "down_proj: expected names"),
        ("qwen_stacked", {"down_proj": ROW}, {}, "expected a bank of 3 axes"),
        ("qwen_stacked", {"down_proj": ROW[None]}, {}, "down: expected values of shape"),
        ("modelopt_nvfp4", {"1.up_proj.weight_scale_2": None}, {}, "weight_scale_2 beside"),
        ("modelopt_nvfp4", {"1.up_proj.pre_quant_scale": ROW}, {}, "may change the weights"),
        ("modelopt_nvfp4", {}, {"quantize": PER_128}, "activations"),
        (
            "deepseek_v3",
            {f"0.gate_proj{k}": x for k, x in HALF_BLOCK.items()},
            {},
            "whole blocks of 128",
        ),
    ],
)
def test_refusals(family, changes, told, message):
    tensors = checkpoint(family)[1] | {f"{PREFIX}.{name}": x for name, x in changes.items()}
    tensors = {name: x for name, x in tensors.items() if x is not None}
    with pytest.raises(ValueError, match=rf"^experts\.load: .*{message}"):
        experts.load(tensors, **{"prefix": PREFIX} | told)
