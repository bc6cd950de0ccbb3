"""moe.layer and moe.masked_layer against the layer in fp64."""

import pytest
import torch

from dropforge import moe
from mixture import DEEPSEEK_V4, GPT_OSS, Model, compiled, replay
from narrow import as_fp8, assert_rows_within, assert_same_bits

BF16, PER_128 = torch.bfloat16, "fp8_per_128"
KINDS = {
    "bfloat16": {"format": BF16},
    "float16": {"format": torch.float16},
    "gpt_oss": {"format": "mxfp4", "activation": GPT_OSS, "biased": True, "intermediate": 96},
    "nvfp4": {"format": "nvfp4"},
    "fp8": {"format": "fp8", "quantize": PER_128, "biased": True},
    "deepseek_v4": {"format": "mxfp4", "quantize": PER_128, "activation": DEEPSEEK_V4},
}


@pytest.fixture(params=KINDS)
def model(request, device):
    return Model(device=device, **KINDS[request.param])


@pytest.mark.parametrize("weigh_inputs", [False, True])
def test_given_weights_and_ids(model, weigh_inputs):
    x, (weights, ids) = model.tokens(9), model.choices(9, 3)
    ids[1, 0], ids[2], ids[3, 1], ids[4] = -1, -1, 77, 5
    out = moe.layer(x, model.build(), (weights, ids), weigh_inputs=weigh_inputs)
    assert out.dtype == x.dtype
    model.check(out, x, weights, ids, weigh_inputs)


@pytest.mark.parametrize(
    ("format", "order"),
    [(BF16, "interleaved"), (BF16, "up_first"), ("fp8", "up_first"), ("mxfp4", "gate_first")],
    ids=str,
)
def test_banks_as_they_are(device, format, order):
    model = Model(format, device, biased=True, quantize=PER_128 if format == "fp8" else "none")
    x, choices = model.tokens(5), model.choices(5)
    model.check(moe.layer(x, model.build(order=order), choices), x, *choices)


@pytest.mark.parametrize("quantize", ["none", "fp8_per_token"])
def test_another_rounding_of_the_inputs(device, quantize):
    model = Model("fp8", device, quantize=quantize)
    x, choices = model.tokens(16), model.choices(16)
    model.check(moe.layer(x, model.build()._replace(quantize=quantize), choices), x, *choices)


def test_a_quantised_input(device):
    model = Model("fp8", device, quantize=PER_128)
    x, choices = as_fp8(model.tokens(16), 128), model.choices(16)
    out = moe.layer(x, model.build(), choices)
    assert out.dtype == BF16
    model.check(out, x, *choices)


@pytest.mark.parametrize("tokens", [0, 7])
def test_routing_for_itself_in_place(device, tokens):
    model = Model("mxfp4", device, experts=9)
    x, experts = model.tokens(tokens), model.build()
    router = moe.Router(
        torch.randn(tokens, 8, device=device), 3, "sigmoid", torch.randn(8, device=device) / 4,
        groups=4, top_groups=2, renormalize=True, scale=2.5, shared_weight=0.5,
        is_padding=torch.arange(tokens, device=device) == 2,
    )  # fmt: skip
    routing = moe.route(**router._asdict())
    apart = moe.layer(x, experts, routing)
    model.check(apart, x, routing.weights, routing.ids)
    assert moe.layer(x, experts, router, out=x) is x
    assert_same_bits(x, apart)


def test_the_masked_layer(model):
    counts = torch.tensor([0, 8, 3, 0, 1, 5], device=model.device)
    owned = torch.arange(8, device=model.device) < counts[:, None]
    x = model.tokens(6, 8).masked_fill(~owned[..., None], torch.nan)
    out, experts = torch.full_like(x, 7), model.build()
    assert moe.masked_layer(x, experts, counts, expected_rows=3, out=out) is out
    ids = owned.nonzero()[:, :1]
    model.check(out[owned], x[owned], torch.ones_like(ids), ids)
    assert (out[~owned] == 7).all()
    if model.quantize == PER_128:
        out = moe.masked_layer(as_fp8(x, 128), experts, counts)
        model.check(out[owned], x[owned], torch.ones_like(ids), ids)


@pytest.mark.parametrize("tokens", [5, 700])
@pytest.mark.parametrize("mapped", [False, True])
def test_shards_add_up_to_the_whole(device, mapped, tokens):
    model = Model("mxfp4", device, hidden=128, biased=True)
    x, choices = model.tokens(tokens), model.choices(tokens, 3)
    total = 0
    for rank in range(3):
        ids = [rank + 3, rank] if mapped else [2 * rank, 2 * rank + 1]
        places = torch.full((6,), -1, device=device)
        places[ids] = torch.arange(2, device=device)
        where = {"expert_map": places} if mapped else {"first_expert": ids[0], "all_experts": 6}
        total += moe.layer(x, model.build(ids), choices, **where, dtype=torch.float32)
    model.check(total, x, *choices)
    assert_rows_within(total, moe.layer(x, model.build(), choices, dtype=torch.float32))


@pytest.mark.parametrize("tokens", [4, 1100])
def test_a_graph_follows_the_routing(device, tokens):
    model = Model("mxfp4", device, hidden=128)
    x, experts, logits = model.tokens(tokens), model.build(), torch.zeros(tokens, 6, device=device)
    router = moe.Router(logits, 2, renormalize=True)
    for out in replay(device, lambda: moe.layer(x, experts, router), logits.normal_):
        chosen, ids = logits.double().topk(2)
        model.check(out, x, chosen.softmax(-1), ids)


@pytest.mark.parametrize(
    ("kind", "backend"),
    [
        ("bfloat16", "aot_eager"),
        ("fp8", "aot_eager"),
        pytest.param("gpt_oss", "inductor", marks=pytest.mark.inductor),
    ],
)
def test_it_compiles_once_for_any_number_of_tokens(device, kind, backend):
    model = Model(device=device, **KINDS[kind])
    experts = model.build()

    def run(x, logits, batches, counts):
        routed = moe.layer(x, experts, moe.Router(logits, 2))
        given = moe.layer(x, experts, moe.route(logits, 2), first_expert=1)
        return routed, given, moe.masked_layer(batches, experts, counts)

    function = compiled(run, backend)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for tokens in (3, 11):
            logits, counts = torch.randn(tokens, 7), torch.full((6,), tokens)
            args = (
                model.tokens(tokens),
                logits.to(device),
                model.tokens(6, tokens),
                counts.to(device),
            )
            torch.testing.assert_close(function(*args), run(*args), rtol=0, atol=0)


def test_experts_move_between_devices(device):
    model = Model(device="cpu", **KINDS["gpt_oss"])
    x, (weights, ids) = model.tokens(3), model.choices(3)
    out = moe.layer(x.to(device), model.build().to(device), (weights.to(device), ids.to(device)))
    model.check(out.cpu(), x, weights, ids)


# H, I, routed experts, top-k, whether there is a shared one, and the rest of Model.
MODELS = {
    "small": (128, 64, 7, 2, True, KINDS["deepseek_v4"]),
    "gpt_oss_120b": (2880, 2880, 128, 4, False, KINDS["gpt_oss"]),
    "deepseek_v3": (7168, 2048, 256, 8, True, {"format": "fp8", "quantize": PER_128}),
    "deepseek_v4_flash": (4096, 2048, 256, 6, True, KINDS["deepseek_v4"]),
    "deepseek_v4_pro": (7168, 3072, 384, 6, True, KINDS["deepseek_v4"]),
    "deepseek_v4_1_flash": (5120, 2304, 384, 6, True, KINDS["deepseek_v4"]),
    "kimi_k2": (7168, 2048, 384, 8, False, KINDS["nvfp4"]),
    "qwen3_5_397b": (4096, 1024, 512, 10, False, {"format": "fp8", "quantize": PER_128}),
}


@pytest.fixture(
    scope="class",
    params=[pytest.param(name, marks=[pytest.mark.cuda] * (name != "small")) for name in MODELS],
)
def whole_model(request):
    device = "cpu" if request.param == "small" else "cuda"
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    torch.cuda.empty_cache()
    hidden, intermediate, routed, top_k, shared, options = MODELS[request.param]
    sizes = {"experts": routed + shared, "hidden": hidden, "intermediate": intermediate}
    model = Model(device=device, **options | sizes)
    return model, model.build(), routed, top_k


def check_samples(model, experts, x, weights, ids):
    out = moe.layer(x, experts, (weights, ids), out=torch.full_like(x, torch.nan))
    assert out.isfinite().all()
    rows = sorted({0, len(x) - 1, *torch.randint(len(x), (8,)).tolist()})
    model.check(out[rows], x[rows], weights[rows], ids[rows])


class TestAtAModelsShape:
    @pytest.mark.parametrize("slots", [40, 2000, 4000])
    @pytest.mark.parametrize("routing", ["uniform", "skewed", "last"])
    def test_the_layer(self, whole_model, routing, slots):
        model, experts, routed, top_k = whole_model
        shared = model.experts - routed
        tokens = slots // (top_k + shared)
        logits = torch.randn(tokens, routed, device=model.device)
        if routing == "skewed":
            logits -= 1.5 * torch.randperm(routed, device=model.device).log1p()
        weights, ids, _ = moe.route(logits, top_k, renormalize=True, shared_weight=shared or None)
        if routing == "last":
            ids[:, :top_k] = routed - 1
        check_samples(model, experts, model.tokens(tokens), weights, ids)


@pytest.mark.parametrize("kind", ["bfloat16", "deepseek_v4"])
def test_more_results_than_32_bits_count(device, kind):
    torch.cuda.empty_cache()
    tokens, hidden = (56_000, 7168) if device == "cuda" else (20, 128)
    model = Model(device=device, experts=16, hidden=hidden, **KINDS[kind])
    check_samples(model, model.build(), model.tokens(tokens), *model.choices(tokens, 8))


SMALL = Model(BF16, "cpu", experts=2, hidden=32, intermediate=8)
X, EXPERTS, CHOICES, LOGITS = SMALL.tokens(3), SMALL.build(), SMALL.choices(3), torch.zeros(3, 2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": X[None]}, "x: expected 2 axes"),
        ({"x": X.float()}, "x: expected dtype bfloat16 or float16"),
        ({"x": X[:, :16]}, r"x: expected values of shape \[3, 32\]"),
        ({"experts": EXPERTS[:2]}, "experts: expected Experts, got tuple"),
        ({"experts": EXPERTS._replace(gate="gate_first")}, "experts.gate: expected Gate, got str"),
        ({"experts": EXPERTS._replace(gate=moe.Gate(None))}, "gate.order: expected a string"),
        (
            {"experts": EXPERTS._replace(down=None)},
            "experts.down: expected Packed, Quantized or a tensor",
        ),
        ({"experts": EXPERTS._replace(down=EXPERTS.down.mT)}, "down: expected values of shape"),
        ({"experts": EXPERTS._replace(down_bias=X)}, "down.*bias: expected"),
        ({"routing": LOGITS}, "routing: expected Router, Routing or a pair, got Tensor"),
        ({"routing": CHOICES[::-1]}, "ids: expected"),
        ({"routing": moe.Router(LOGITS[0], 1)}, "logits: expected 2 axes"),
        ({"routing": moe.Router(LOGITS, 10**9)}, "top_k: expected 1 to 32"),
        ({"routing": moe.Router(LOGITS, 3)}, "top_k: expected 1 to 2"),
        ({"routing": moe.Router(LOGITS[:2], 1)}, "ids: expected"),
        ({"first_expert": -1}, "first_expert: expected"),
    ],
)
def test_refusals_write_nothing(changes, message):
    args = {"x": X, "experts": EXPERTS, "routing": CHOICES} | changes
    with pytest.raises(ValueError, match=message):
        moe.layer(**args)
    out = torch.zeros_like(X)
    with pytest.raises(ValueError, match=r"^moe\."):
        moe.layer(**args, out=out)
    assert not out.any()


def test_refusals_of_the_masked_layer():
    with pytest.raises(ValueError, match="x: expected 3 axes"):
        moe.masked_layer(X, EXPERTS, torch.tensor([1, 1]))
    with pytest.raises(ValueError, match="counts: expected"):
        moe.masked_layer(SMALL.tokens(2, 4), EXPERTS, torch.tensor([1]))
