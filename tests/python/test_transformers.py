"""dropforge.engines.transformers on transformers' own model classes, with seeded weights."""

import copy
import io
import math
import sys
from importlib import import_module
from importlib.util import module_from_spec
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from dropforge import gdn
from dropforge.engines import transformers as fused
from reference import assert_within, offsets_of

transformers = pytest.importorskip("transformers")

FAMILIES = {"qwen3_5": "Qwen3_5", "qwen3_5_moe": "Qwen3_5Moe", "qwen3_next": "Qwen3Next"}
OPTIONAL_KERNELS = (
    "causal_conv1d_fn",
    "causal_conv1d_update",
    "torch_chunk_gated_delta_rule",
    "torch_recurrent_gated_delta_rule",
)
RELEASE = tuple(map(int, transformers.__version__.split(".")[:2]))
VOCABULARY = 97
FP32 = 1e-4  # between two fp32 runs of a whole model, for each token's logits

every_family = pytest.mark.parametrize("family", FAMILIES)
can_crop = pytest.mark.skipif(RELEASE < (5, 25), reason="transformers cannot crop these caches")
pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")


def modeling(family):
    return import_module(f"transformers.models.{family}.modeling_{family}")


@pytest.fixture(scope="module")
def bare():
    """Qwen3.5's module as it loads where no package offers it kernels."""
    module = module_from_spec(modeling("qwen3_5").__spec__)
    with patch.dict(sys.modules, fla=None, causal_conv1d=None):
        module.__spec__.loader.exec_module(module)
    return module


@pytest.fixture(autouse=True)
def _plain_inference(monkeypatch, bare):
    """Stock means transformers' own PyTorch, whatever else is installed, and fp32 means fp32."""
    for module in map(modeling, FAMILIES):
        for name in OPTIONAL_KERNELS:
            monkeypatch.setattr(module, name, getattr(bare, name))
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)
    fused._log_once.cache_clear()
    with torch.no_grad(), torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        yield


@pytest.fixture
def calls(monkeypatch):
    """Grows with each call of the fused layer."""
    seen, layer = [], gdn.layer
    monkeypatch.setattr(gdn, "layer", lambda *a, **k: seen.append(None) or layer(*a, **k))
    return seen


def text_config(family, **changes):
    sizes = {
        "vocab_size": VOCABULARY,
        "hidden_size": 64,
        "num_hidden_layers": 3,
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 24,
        "initializer_range": 0.1,
        "pad_token_id": 0,
    }
    if family == "qwen3_5":
        sizes["intermediate_size"] = 64
    else:  # Every expert is chosen, since a flipped choice would swamp any kernel's error.
        sizes |= {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
        sizes |= {"shared_expert_intermediate_size": 32}
    config = getattr(modeling(family), f"{FAMILIES[family]}ForCausalLM").config_class
    return config(**sizes | changes)


def seeded(model):
    """As initialised, heads forget within a token and norms weigh all alike, which hides faults."""
    for name, x in model.named_parameters():
        if name.endswith("dt_bias"):
            x.uniform_(math.log(0.001), math.log(0.1))
        elif name.endswith("linear_attn.norm.weight"):
            x.uniform_(0.5, 1.5)
        elif name.endswith("conv1d.weight"):
            x.normal_(0, 0.5)
    return model.eval()


def build(device="cpu", family="qwen3_5", **changes):
    model = getattr(modeling(family), f"{FAMILIES[family]}ForCausalLM")
    return seeded(model(text_config(family, **changes))).to(device)


def switched(model):
    model = copy.deepcopy(model)
    assert fused.enable(model)
    return model


def left_padded(lengths, device):
    mask = torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]
    return (torch.randint(1, VOCABULARY, mask.shape) * mask).to(device), mask.long().to(device)


def logits_in_pieces(model, tokens, mask, pieces, cache=None, between=lambda: None):
    logits, end = [], 0
    for piece in tokens.split(pieces, dim=1):
        end += piece.shape[1]
        output = model(piece, attention_mask=mask[:, :end], past_key_values=cache, use_cache=True)
        logits.append(output.logits)
        cache = output[1]
        between()
    return torch.cat(logits, dim=1).float()


def generate(model, tokens, mask, count=12, **options):
    options = {"do_sample": False, "return_dict_in_generate": True, "output_logits": True} | options
    return model.generate(tokens, attention_mask=mask, max_new_tokens=count, **options)


def assert_same_generation(actual, wanted):
    assert torch.equal(actual.sequences, wanted.sequences)
    assert_within(torch.stack(actual.logits), torch.stack(wanted.logits), FP32, -1)


@pytest.mark.parametrize(
    ("family", "dtype"),
    [*((f, torch.bfloat16) for f in FAMILIES), ("qwen3_5", torch.float16)],
    ids=str,
)
def test_logits_are_as_close_to_fp32_as_the_models_own(device, family, dtype, calls):
    """A padded prompt, more of it on the same cache, then the 64 tokens that fp32 generates."""
    stock = build(device, family, linear_key_head_dim=128, linear_value_head_dim=128).to(dtype)
    exact = copy.deepcopy(stock).float()
    prompt, mask = left_padded([150, 101, 42], device)
    tokens = generate(exact, prompt, mask, 64).sequences
    mask = torch.nn.functional.pad(mask, (0, 64), value=1)
    pieces = [110, 40, *[1] * 64]
    wanted, theirs, ours = (
        logits_in_pieces(model, tokens, mask, pieces) for model in (exact, stock, switched(stock))
    )
    assert len(calls) == 2 * len(pieces)
    for stage in (slice(0, 110), slice(110, 150), slice(150, None)):
        our_error, their_error = (
            (x - wanted)[:, stage][mask[:, stage].bool()].norm() for x in (ours, theirs)
        )
        assert our_error <= their_error, stage


@every_family
@pytest.mark.parametrize("pieces", [[70, 1, 1, 5, 1], [1, 1, 2, 1, 70], [2, 1, 1, 1]], ids=str)
def test_fp32_matches_with_the_model_switched_at_every_call(device, family, pieces, calls):
    model = build(device, family)
    tokens, mask = left_padded([sum(pieces), sum(pieces) - pieces[0] + 1], device)
    wanted = logits_in_pieces(model, tokens, mask, pieces)
    for first, second in [(fused.enable, fused.disable), (fused.disable, fused.enable)]:
        turns = iter([second, first] * len(pieces))
        first(model)
        actual = logits_in_pieces(model, tokens, mask, pieces, None, lambda t=turns: next(t)(model))
        assert_within(actual[mask.bool()], wanted[mask.bool()], FP32, -1)
    assert len(calls) == 2 * len(pieces)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_beams": 3, "num_return_sequences": 2},
        {"cache_implementation": "static", "disable_compile": True},
        {"use_cache": False},
        {"prefill_chunk_size": 7},
    ],
    ids=lambda options: next(iter(options), "greedy"),
)
def test_generate(device, options, calls):
    model = build(device)
    prompt = left_padded([20, 18], device)
    assert_same_generation(
        generate(switched(model), *prompt, **options), generate(model, *prompt, **options)
    )
    assert len(calls) >= 2 * 12


@pytest.mark.parametrize("width", [2, 3, 8])
def test_other_convolutions(device, width):
    model = build(device, linear_conv_kernel_dim=width)
    prompt = left_padded([5, 3], device)
    assert_same_generation(generate(switched(model), *prompt), generate(model, *prompt))


def test_a_cache_that_is_reset_and_a_copied_one(device):
    model = build(device)
    ours = switched(model)
    cache = transformers.StaticCache(model.config, 64)
    ours(left_padded([9, 9], device)[0], past_key_values=cache)
    cache.reset()
    tokens, mask = left_padded([20, 20], device)
    ours(tokens[:, :11], past_key_values=cache)
    for _ in range(2):
        actual = generate(
            ours, tokens, mask, past_key_values=copy.deepcopy(cache), disable_compile=True
        )
        assert_same_generation(actual, generate(model, tokens, mask))


@can_crop
@pytest.mark.parametrize(
    "steps",
    [
        [(20, 3), (4, 4), (4, 0), (1, 1), (3, 2)],
        [(2, 1), (1, 0), (4, 3)],
        [(9, 0), (1, None), (1, None), (2, 3), (6, 4)],
    ],
    ids=["drafts", "shorter than the convolution", "several calls to a crop"],
)
def test_a_cropped_cache_forgets_the_rejected_tokens(device, steps, calls):
    model = build(device)
    ours = switched(model)
    cache = transformers.DynamicCache(config=model.config)
    cache.activate_past_recording(recurrent_states_to_keep=4)
    kept = torch.zeros(2, 0, dtype=torch.int64, device=device)
    for length, rejected in [*steps, (2, 0)]:
        tokens, _ = left_padded([length] * 2, device)
        kept = torch.cat([kept, tokens], dim=1)
        wanted = model(kept).logits[:, -length:]
        assert_within(ours(tokens, past_key_values=cache).logits, wanted, FP32, -1)
        if rejected is not None:
            cache.crop(-rejected)
            kept = kept[:, : kept.shape[1] - rejected]
    assert len(calls) == 2 * (len(steps) + 1)


@can_crop
def test_assisted_generation(device):
    model = build(device)
    assistant = switched(model)
    assistant.lm_head.weight.mul_(1 + 0.3 * torch.randn_like(assistant.lm_head.weight))
    assistant.generation_config.update(num_assistant_tokens=4, assistant_confidence_threshold=0)
    prompt = left_padded([20], device)
    actual = generate(switched(model), *prompt, 24, assistant_model=assistant)
    assert_same_generation(actual, generate(model, *prompt, 24))


@pytest.mark.parametrize("use_cache", [False, True])
def test_packed_sequences_stay_apart(device, use_cache):
    model = build(device)
    layer, ours = (m.model.layers[0].linear_attn for m in (model, switched(model)))
    lengths = [70, 1, 9]
    x = torch.randn(1, sum(lengths), 64, device=device)
    cache = transformers.DynamicCache(config=model.config) if use_cache else None
    wanted = torch.cat([layer(piece) for piece in x.split(lengths, dim=1)], dim=1)
    assert_within(ours(x, cache, cu_seq_lens_q=offsets_of(lengths, device)), wanted, FP32, -1)


def test_the_multimodal_class(device, calls):
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1}
    config = transformers.Qwen3_5Config(
        text_config=text_config("qwen3_5").to_dict(), vision_config=vision | {"out_hidden_size": 64}
    )
    model = seeded(transformers.Qwen3_5ForConditionalGeneration(config)).to(device)
    prompt = left_padded([20, 6], device)
    assert_same_generation(generate(switched(model), *prompt), generate(model, *prompt))
    assert len(calls) == 2 * 12


def test_autocast(device):
    model = build(device)
    tokens, mask = left_padded([40, 40], device)
    wanted = logits_in_pieces(model, tokens, mask, [38, 1, 1])
    with torch.autocast(device, torch.bfloat16):
        ours, theirs = (
            logits_in_pieces(m, tokens, mask, [38, 1, 1]) for m in (switched(model), model)
        )
    # The projections' rounding is nearly all of either error, so which is the smaller is chance.
    assert (ours - wanted).norm() <= 1.1 * (theirs - wanted).norm()


def test_compiles_without_a_break_and_follows_the_switch(device):
    torch.compiler.reset()
    model = build(device)
    tokens, _ = left_padded([12, 12], device)
    wanted = model(tokens).logits
    fused_calls = []

    def backend(graph, inputs):
        fused_calls.append(sum("dropforge" in str(node.target) for node in graph.graph.nodes))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(model, backend=backend, fullgraph=True)
    cache = transformers.StaticCache(model.config, 16)
    model(tokens[:, :8], past_key_values=cache)
    for t, switch in enumerate([fused.disable, fused.enable, fused.enable, fused.disable], 8):
        switch(model)
        logits = compiled(tokens[:, t : t + 1].clone(), past_key_values=cache).logits
        assert_within(logits[:, 0], wanted[:, t], FP32, -1)
    assert fused_calls == [0, 2]


@pytest.mark.cuda
@pytest.mark.inductor
def test_generate_compiles_to_cuda_graphs():
    torch.compiler.reset()
    model = build("cuda")
    prompt = left_padded([20, 18], "cuda")
    config = transformers.CompileConfig(fullgraph=True)
    ours = copy.deepcopy(model)
    assert fused.enable(ours, attention=True)
    actual = generate(ours, *prompt, cache_implementation="static", compile_config=config)
    assert_same_generation(actual, generate(model, *prompt))


def test_switching_back_leaves_no_trace(calls):
    model = build()
    tokens, _ = left_padded([9], "cpu")
    wanted, names = model(tokens).logits, list(model.state_dict())
    fused.disable(model)
    assert fused.enable(model)
    assert fused.enable(model)
    assert list(model.state_dict()) == names
    fused.disable(model)
    assert not any("forward" in vars(module) for module in model.modules())
    assert torch.equal(model(tokens).logits, wanted)
    assert not calls


def test_copies_of_a_switched_model_use_their_own_weights(calls):
    model = switched(build())
    tokens, _ = left_padded([9], "cpu")
    saved = io.BytesIO()
    torch.save(model, saved)
    copies = [copy.deepcopy(model), torch.load(io.BytesIO(saved.getvalue()), weights_only=False)]
    wanted = model(tokens).logits
    model.model.layers[0].linear_attn.A_log.fill_(torch.nan)
    for twin in copies:
        assert torch.equal(twin(tokens).logits, wanted)
        fused.disable(twin)
        assert_within(twin(tokens).logits, wanted, FP32, -1)
    assert len(calls) == 2 * 3


def test_accelerates_hooks_stay_outermost(calls):
    hooks = pytest.importorskip("accelerate.hooks")

    class Doubling(hooks.ModelHook):
        def post_forward(self, module, output):
            return 2 * output

    model = build()
    hooks.add_hook_to_module(model.model.layers[0].linear_attn, Doubling())
    tokens, _ = left_padded([9], "cpu")
    wanted = model(tokens).logits
    assert fused.enable(model)
    assert_within(model(tokens).logits, wanted, FP32, -1)
    fused.disable(model)
    assert torch.equal(model(tokens).logits, wanted)
    assert len(calls) == 2


def our_lines(caplog):
    return [record.getMessage() for record in caplog.records if record.name == fused.__name__]


def test_gradients_go_to_transformers_with_one_line(caplog, calls):
    model = build()
    ours = switched(model)
    tokens, _ = left_padded([9], "cpu")
    with torch.enable_grad():
        for each in (model, ours):
            each(tokens, labels=tokens).loss.backward()
    for a, b in zip(model.parameters(), ours.parameters(), strict=True):
        assert torch.equal(a.grad, b.grad)
    [line] = our_lines(caplog)
    assert "gradients" in line
    assert not calls


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"seq_idx": torch.zeros(2, 5, dtype=torch.int32)}, "seq_idx"),
        ({"cu_seq_lens_q": offsets_of([5, 5], "cpu")}, "several rows"),
        ({"cache": SimpleNamespace(layers=[object()])}, "its cache"),
        ({"hidden_states": torch.zeros(2, 5, 64, dtype=torch.float64)}, "float64"),
    ],
)
def test_other_calls_go_to_the_forward_that_was_there(caplog, changes, reason):
    layer = build().model.layers[0].linear_attn
    layer.forward = theirs = lambda x, cache, mask, **rest: dict(
        hidden_states=x, cache=cache, **rest
    )
    assert fused.enable(layer)
    args = {"hidden_states": torch.zeros(2, 5, 64), "cache": None} | changes
    assert layer(**args) == layer(**args) == args
    [line] = our_lines(caplog)
    assert reason in line
    fused.disable(layer)
    assert layer.forward is theirs


@pytest.mark.parametrize("register", ["register_forward_hook", "register_forward_pre_hook"])
def test_hooks_on_the_norm_still_fire(caplog, calls, register):
    model, fired = switched(build()), []
    getattr(model.model.layers[0].linear_attn.norm, register)(lambda *_: fired.append(None))
    model(left_padded([9], "cpu")[0])
    [line] = our_lines(caplog)
    assert "hook" in line
    assert len(fired) == len(calls) == 1


def with_another_norm():
    model = build()
    model.model.layers[2].linear_attn.norm = torch.nn.RMSNorm(24)
    return model


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: torch.nn.Linear(1, 1), "Linear has no Gated DeltaNet layer"),
        (lambda: build(hidden_act="gelu"), "gelu"),
        (lambda: build(linear_conv_kernel_dim=9), "width is 9"),
        (lambda: build(linear_value_head_dim=272), "272"),
        (lambda: build().double(), "float64"),
        (lambda: build("meta"), "meta"),
        (with_another_norm, "RMSNorm"),
    ],
)
def test_other_models_are_declined_with_one_line(caplog, make, reason):
    model = make()
    assert not fused.enable(model)
    [line] = our_lines(caplog)
    assert reason in line
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("release", ["4.57.1", "5.16.1", "5.28.0.dev0", "6.17.0"])
def test_other_releases_are_declined_with_one_line(caplog, monkeypatch, release):
    monkeypatch.setattr(fused, "version", lambda _: release)
    assert not fused.enable(build())
    [line] = our_lines(caplog)
    assert f"transformers {release} is not one of 5.17 to 5.27" in line
