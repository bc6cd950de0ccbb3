"""dropforge.experts on checkpoints that are written here as each family's are."""

import pytest
import torch

from dropforge import experts, gemm, moe
from mixture import DEEPSEEK_V4, GPT_OSS, Model, join, stack
from narrow import E4M3, E8M0, swizzle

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
