"""Dropforge's attention in transformers' models, against their eager attention."""

import copy

import pytest
import torch

from attending import all_attended, assert_rows, randn
from dropforge import attention
from dropforge.engines import transformers as fused
from mixture import replay
from reference import assert_within, offsets_of

transformers = pytest.importorskip("transformers")
own = pytest.importorskip("dropforge.engines._transformers_attention")

FP32 = 1e-4  # between two fp32 runs of a whole model, for each token's logits
SIZES = {
    **{"vocab_size": 97, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16},
    **{"initializer_range": 0.2, "pad_token_id": 0, "bos_token_id": None, "eos_token_id": None},
}
MODELS = {
    "llama": {},
    "mistral": {"sliding_window": 6},
    "gemma2": {"sliding_window": 6, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 4},
    "gpt_oss": {"sliding_window": 6, "num_local_experts": 2, "num_experts_per_tok": 2},
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        **{"linear_num_key_heads": 1, "linear_num_value_heads": 1},
    },
}
MASKS = {
    "none": None,
    "full": ["111111111111"] * 2,
    "left": ["111111111111", "000111111111", "000000001111"],
    "right": ["111111111111", "111111111000", "011100000000"],
}
pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")


@pytest.fixture(autouse=True)
def _inference():
    own._log_once.cache_clear()
    with torch.no_grad():
        yield


@pytest.fixture
def calls(monkeypatch):
    """Grows with each call of the kernel."""
    seen, attend = [], attention.attend
    monkeypatch.setattr(attention, "attend", lambda *a, **k: seen.append(None) or attend(*a, **k))
    return seen


def build(kind, device="cpu", implementation="eager", **changes):
    config = transformers.AutoConfig.for_model(kind, **SIZES | MODELS[kind] | changes)
    options = {"attn_implementation": implementation, "experts_implementation": "eager"}
    return transformers.AutoModelForCausalLM.from_config(config, **options).to(device).eval()


def pair(kind, device="cpu", **changes):
    stock = build(kind, device, **changes)
    ours = build(kind, device, fused.register_attention(), **changes)
    ours.load_state_dict(stock.state_dict())
    return ours, stock


def prompt(rows, device="cpu"):
    mask = rows and torch.tensor([[*map(int, row)] for row in rows], device=device)
    return torch.randint(1, 97, (len(rows or "ab"), 12), device=device), mask


def our_lines(caplog):
    return [record.getMessage() for record in caplog.records if record.name == fused.__name__]


def logits_in_pieces(model, tokens, mask, pieces, static):
    config = model.config
    cache = (
        transformers.StaticCache(config, 20) if static else transformers.DynamicCache(config=config)
    )
    logits, end = [], 0
    for piece in tokens.split(pieces, dim=1):
        end += piece.shape[1]
        seen = None if mask is None else mask[:, :end]
        logits.append(model(piece, attention_mask=seen, past_key_values=cache).logits)
    return torch.cat(logits, dim=1)


@pytest.mark.parametrize("kind", ["gemma2", "gpt_oss"])
@pytest.mark.parametrize("rows", MASKS.values(), ids=MASKS)
@pytest.mark.parametrize("static", [False, True], ids=["dynamic", "static"])
def test_prefills_and_decodes_on_one_cache(device, kind, rows, static, calls):
    """Tokens that are decoded after a right-padded prompt leave holes."""
    ours, stock = pair(kind, device)
    tokens, mask = prompt(rows, device)
    tokens = torch.cat([tokens, tokens[:, :3]], dim=1)
    real = torch.ones_like(tokens, dtype=torch.bool)
    if mask is not None:
        mask = torch.nn.functional.pad(mask, (0, 3), value=1)
        real = mask.bool()
    pieces = [3, 1, 8, 1, 1, 1]
    actual, wanted = (logits_in_pieces(m, tokens, mask, pieces, static) for m in (ours, stock))
    assert actual.isfinite().all()
    assert_within(actual[real], wanted[real], FP32, -1)
    assert len(calls) == 2 * len(pieces)


@pytest.mark.parametrize("kind", ["llama", "mistral", "gpt_oss"])
@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 2},
        {"cache_implementation": "static", "disable_compile": True},
        {"use_cache": False},
    ],
    ids=lambda options: next(iter(options)),
)
def test_generate(device, kind, options, calls):
    tokens, mask = prompt(MASKS["left"], device)
    options = options | {
        "max_new_tokens": 4,
        "return_dict_in_generate": True,
        "output_logits": True,
    }
    actual, wanted = (
        m.generate(tokens, attention_mask=mask, **options) for m in pair(kind, device)
    )
    assert_within(torch.stack(actual.logits), torch.stack(wanted.logits), FP32, -1)
    assert len(calls) == 2 * 4


@pytest.mark.parametrize("queries", [1, 150])
def test_padded_rows_in_bf16_with_nan_for_padding(device, queries):
    """At a size for the tensor cores."""
    runs = [(0, 200), (77, 200), (199, 200)]
    q = randn(3, queries, 8, 128, device=device)
    k, v = randn(2, 3, 2, 256, 128, device=device)
    is_key = torch.tensor([[a <= t < b for t in range(256)] for a, b in runs], device=device)
    k, v = (x.masked_fill(~is_key[:, None, :, None], torch.nan) for x in (k, v))
    sizes = {"batch_size": 3, "q_length": queries, "kv_length": 256, "q_offset": 200 - queries}
    mask = own.make_mask(**sizes, attention_mask=is_key[:, :200], device=device)
    out, _ = own.forward(None, q.transpose(1, 2), k, v, mask)
    ks, vs = ([x[i, :, a:b].transpose(0, 1) for i, (a, b) in enumerate(runs)] for x in (k, v))
    assert_rows(out, all_attended(q, ks, vs, window=attention.CAUSAL)[0])


@pytest.mark.parametrize("rows", [None, MASKS["left"]], ids=["no mask", "padded"])
@pytest.mark.parametrize("mode", ["graph", "compiled"])
def test_decode_reads_nothing_on_the_host(device, rows, mode):
    ours, stock = pair("llama", device, num_hidden_layers=1)
    tokens, mask = prompt(rows, device)
    wanted, real = stock(tokens, attention_mask=mask).logits, mask
    cache, token = transformers.StaticCache(ours.config, 12), tokens[:, 8:9].clone()
    ours(tokens[:, :8], attention_mask=real, past_key_values=cache)

    def step():
        return ours(token, attention_mask=mask, past_key_values=cache).logits

    step()
    rest = iter(tokens[:, 9:].split(1, dim=1))
    if mode == "compiled":
        torch.compiler.reset()
        device, step = "cpu", torch.compile(step, fullgraph=True, backend="aot_eager")
    for t, logits in enumerate(replay(device, step, lambda: token.copy_(next(rest))), 9):
        assert_within(logits[:, 0], wanted[:, t], FP32, -1)


@pytest.mark.parametrize("gradients", [False, True])
def test_packed_sequences_stay_apart(device, gradients, calls):
    ours, stock = pair("gemma2", device)
    tokens, lengths = prompt(None, device)[0][:1], [8, 1, 3]
    wanted = torch.cat([stock(piece).logits for piece in tokens.split(lengths, dim=1)], dim=1)
    positions = torch.cat([torch.arange(n, device=device) for n in lengths])[None]
    offsets = dict.fromkeys(["cu_seq_lens_q", "cu_seq_lens_k"], offsets_of(lengths, device))
    with torch.set_grad_enabled(gradients):
        assert_within(ours(tokens, position_ids=positions, **offsets).logits, wanted, FP32, -1)
        by_position = ours(tokens, position_ids=positions, use_cache=False).logits
    assert_within(by_position, wanted, FP32, -1)
    assert len(calls) == (0 if gradients else 2)


def test_an_encoder(device):
    sizes = {"vocab_size": 97, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.BertModel(transformers.BertConfig(**sizes)).to(device).eval()
    for rows in (None, MASKS["right"]):
        outputs, inputs = [], prompt(rows, device)
        for name in (fused.register_attention(), "eager"):
            model.set_attn_implementation(name)
            outputs.append(model(*inputs).last_hidden_state)
        assert_within(*outputs, FP32, -1)


@pytest.mark.parametrize("kind", ["mistral", "gpt_oss"])
@pytest.mark.parametrize("reason", ["holes", "4-D", "output_attentions", "gradients", "bias"])
def test_other_calls_go_to_the_models_own_attention(caplog, calls, kind, reason):
    ours, stock = pair(kind)
    tokens, mask = prompt(["111001111111"] * 2 if reason == "holes" else MASKS["left"])
    options = {
        "4-D": {"attention_mask": torch.randn(len(tokens), 1, 12, 12)},
        "output_attentions": {"output_attentions": True},
        "bias": {"bias": torch.zeros(1)},
    }.get(reason, {})
    with torch.set_grad_enabled(reason == "gradients"):
        actual, wanted = (m(tokens, **{"attention_mask": mask} | options) for m in (ours, stock))
    assert_within(actual.logits[mask.bool()], wanted.logits[mask.bool()], FP32, -1)
    if reason == "output_attentions":
        torch.testing.assert_close(actual.attentions, wanted.attentions)
    if reason == "gradients":
        for output in (actual, wanted):
            output.logits.backward(wanted.logits * mask[..., None])
        for a, b in zip(ours.parameters(), stock.parameters(), strict=True):
            assert_within(a.grad.flatten(), b.grad.flatten(), FP32, 0)
    [line] = our_lines(caplog)
    assert {"holes": "attention_mask", "4-D": "attention_mask"}.get(reason, reason) in line
    assert not calls


def test_dropout_is_not_skipped(caplog):
    ours, stock = pair("llama", attention_dropout=0.5)
    tokens, _ = prompt(None)
    assert not torch.allclose(ours.train()(tokens).logits, stock(tokens).logits, atol=0.1)
    [line] = our_lines(caplog)
    assert "dropout" in line


def test_chunked_attention_is_not_taken_for_a_window():
    config = transformers.AutoConfig.for_model("mistral", sliding_window=4, attention_chunk_size=4)
    masks = []
    for name in (fused.register_attention(), "eager"):
        config._attn_implementation = name
        create = transformers.masking_utils.create_chunked_causal_mask
        masks.append(create(config, torch.zeros(1, 9, 1), None, None))
    assert torch.equal(*masks)


def test_autocast(device, calls):
    ours, stock = pair("llama", device)
    tokens, _ = prompt(None, device)
    wanted = stock(tokens).logits
    with torch.autocast(device, torch.bfloat16):
        errors = [(m(tokens).logits - wanted).norm() for m in (ours, stock)]
    # The projections' rounding is nearly all of either error, so which is the smaller is chance.
    assert errors[0] <= 1.25 * errors[1]
    assert len(calls) == 2


@pytest.mark.parametrize(("kind", "layers"), [("qwen3_5_text", 1), ("gpt_oss", 2)])
def test_the_switch(device, kind, layers, calls):
    model = build(kind, device).bfloat16()
    tokens, mask = prompt(MASKS["left"], device)
    hopper = device == "cuda" and torch.cuda.get_device_capability() == (9, 0)
    for wish, switches in [
        (None, hopper),
        (True, True),
        (True, True),
        (False, False),
        (True, True),
    ]:
        calls.clear()
        assert fused.enable(model, attention=wish)
        model.generate(tokens, attention_mask=mask, max_new_tokens=2)
        assert len(calls) == 2 * layers * switches
    for each in (copy.deepcopy(model), model):
        assert each.config._attn_implementation == "dropforge"
        assert "dropforge" not in each.config.to_json_string()
        fused.disable(each)
        assert each.config._attn_implementation == "eager"


def test_a_switched_hybrid_on_a_static_cache(device, calls):
    model = build("qwen3_5_text", device)
    tokens, mask = prompt(MASKS["left"], device)
    options = {"attention_mask": mask, "max_new_tokens": 4, "disable_compile": True}
    options |= {"return_dict_in_generate": True, "output_logits": True}
    logits = []
    for wish in (True, False):
        assert fused.enable(model, attention=wish)
        logits.append(model.generate(tokens, cache_implementation="static", **options).logits)
    assert_within(*map(torch.stack, logits), FP32, -1)
    assert len(calls) == 4
