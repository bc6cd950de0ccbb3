"""The switch on the expert blocks of transformers' own model classes, with seeded weights."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import linear, silu

from dropforge import moe
from dropforge.engines import transformers as fused
from mixture import GPT_OSS, Model, compiled, replay
from narrow import assert_same_bits

transformers = pytest.importorskip("transformers")

BF16 = torch.bfloat16
E, TOP_K, H, I = 6, 2, 256, 128  # noqa: E741
KINDS = ["gpt_oss", "gpt_oss_mxfp4", "qwen3_5", "qwen3_5_fp8", "qwen3_next"]


@pytest.fixture(autouse=True)
def _plain_inference():
    fused._log_once.cache_clear()
    with torch.no_grad():
        yield


@pytest.fixture
def calls(monkeypatch):
    """Grows with each call of the fused layer."""
    seen, layer = [], moe.layer
    monkeypatch.setattr(moe, "layer", lambda *a, **k: seen.append(None) or layer(*a, **k))
    return seen


def build(kind, device="cpu", **changes):
    """Two layers, with no linear attention."""
    sizes = {"vocab_size": 97, "hidden_size": H, "num_hidden_layers": 2, "head_dim": 64}
    sizes |= {"num_attention_heads": 1, "num_key_value_heads": 1, "num_experts_per_tok": TOP_K}
    sizes |= {"layer_types": ["full_attention"] * 2, "pad_token_id": 0}
    sizes |= {"experts_implementation": "eager", "attn_implementation": "eager"}
    if kind.startswith("gpt_oss"):
        model = transformers.GptOssForCausalLM
        sizes |= {"num_local_experts": E, "intermediate_size": I}
    else:
        model = transformers.Qwen3_5MoeForCausalLM
        sizes |= {
            "num_experts": E,
            "moe_intermediate_size": I,
            "shared_expert_intermediate_size": 32,
        }
    if kind == "qwen3_next":
        model, sizes["norm_topk_prob"] = transformers.Qwen3NextForCausalLM, False
    return model(model.config_class(**sizes | changes)).to(device, BF16).eval()


class Reversed:
    """Stands in for a layout of Triton's, whose package comes from the Hub."""

    def unswizzle_data(self, data):
        return data.flip(-1)


def as_tritons(x):
    return SimpleNamespace(storage=SimpleNamespace(data=x.mT.flip(-1), layout=Reversed()))


def with_mxfp4(block, config, built):
    from transformers.integrations import mxfp4

    own = block.experts = mxfp4.Mxfp4GptOssExperts(config).to(built.down_bias.device)
    for name, bank in zip(("gate_up_proj", "down_proj"), built[:2], strict=True):
        delattr(own, name)
        setattr(own, name, as_tritons(bank.codes))
        setattr(
            own, f"{name}_precision_config", SimpleNamespace(weight_scale=as_tritons(bank.scales))
        )
    return mxfp4.Mxfp4GptOssMLP(block.router, own) if hasattr(mxfp4, "Mxfp4GptOssMLP") else block


def seeded_block(kind, device):
    """A block, and the Model whose experts it has."""
    whole = build(kind, device)
    block, gpt_oss = whole.model.layers[0].mlp, kind.startswith("gpt_oss")
    if gpt_oss:
        model = Model("mxfp4" if "mxfp4" in kind else BF16, device, activation=GPT_OSS, biased=True)
    else:
        model = (
            Model("fp8", device, quantize="fp8_per_128") if "fp8" in kind else Model(BF16, device)
        )
    built = model.build(order="interleaved" if gpt_oss else "gate_first")
    stored = {"gate_up_proj": built.gate_up, "down_proj": built.down}
    if "mxfp4" in kind:
        block, stored = with_mxfp4(block, whole.config, built), {}
    elif "fp8" in kind:
        from transformers.integrations.finegrained_fp8 import FP8Experts

        block.experts = FP8Experts(whole.config, (128, 128)).to(device)
        scales = {f"{name}_scale_inv": bank.scales for name, bank in stored.items()}
        stored = scales | {name: bank.codes for name, bank in stored.items()}
    if gpt_oss:
        stored = {name: bank.mT for name, bank in stored.items()}
        stored |= {"gate_up_proj_bias": built.gate_up_bias, "down_proj_bias": built.down_bias}
    block.experts.load_state_dict(stored)
    for name, x in block.named_parameters():
        if not name.startswith("experts."):
            x.normal_(0, 1 if name.endswith("bias") else 0.08)
    return block, model


def check(block, model, kind, x, out):
    """The router's logits are the block's own, in 16 bits, and ties go to the lower id."""
    gpt_oss, x = kind.startswith("gpt_oss"), x.flatten(0, 1)
    router = block.router if gpt_oss else block.gate
    logits = linear(x, router.weight, getattr(router, "bias", None)).double()
    weights, ids = (y[:, :TOP_K] for y in logits.softmax(-1).sort(descending=True, stable=True))
    if kind != "qwen3_next":
        weights = weights / weights.sum(-1, keepdim=True)
    expected = model.expected(x, weights, ids)
    if not gpt_oss:
        own = {name: x.double() for name, x in block.named_parameters() if "shared" in name}
        gate, up, down = (own[f"shared_expert.{n}_proj.weight"] for n in ("gate", "up", "down"))
        y = x.double()
        share = linear(y, own["shared_expert_gate.weight"]).sigmoid()
        expected += share * linear(silu(linear(y, gate)) * linear(y, up), down)
    model.assert_close((out[0] if gpt_oss else out).flatten(0, 1), expected)


@pytest.mark.parametrize("kind", KINDS)
def test_a_block_eagerly_compiled_and_in_a_graph(device, kind):
    block, model = seeded_block(kind, device)
    assert fused.enable(block)
    x = model.tokens(2, 8)
    check(block, model, kind, x, block(x))
    for out in replay(device, lambda: block(x), x.normal_):
        check(block, model, kind, x, out)
    check(block, model, kind, x, compiled(block)(x))


@pytest.mark.parametrize("kind", ["gpt_oss", "qwen3_5", "qwen3_next"])
def test_logits_are_as_close_to_fp32_as_the_models_own(device, kind, calls):
    """Every expert is chosen, since a flipped choice would swamp any kernel's error."""
    stock = build(kind, device, num_experts_per_tok=E)
    for name, x in stock.named_parameters():
        if "mlp" in name:
            x.normal_(0, 0.1)
    ours, tokens = copy.deepcopy(stock), torch.randint(97, (2, 24), device=device)
    assert fused.enable(ours)
    wanted = copy.deepcopy(stock).float()(tokens, use_cache=False).logits
    our_error, their_error = (
        (m(tokens, use_cache=False).logits - wanted).norm() for m in (ours, stock)
    )
    assert our_error <= their_error
    assert len(calls) == 2


@pytest.mark.parametrize("kind", ["gpt_oss", "qwen3_5"])
def test_router_logits_are_still_recorded(kind, calls):
    model, options = build(kind), {"output_router_logits": True, "use_cache": False}
    tokens = torch.randint(97, (1, 5))
    wanted = copy.deepcopy(model)(tokens, **options).router_logits
    assert fused.enable(model)
    actual = model(tokens, **options).router_logits
    assert len(actual) == len(calls) == 2
    assert_same_bits(actual[0], wanted[0])


def test_gpt_oss_keeps_its_state_and_one_copy_of_its_banks(tmp_path, calls):
    model, tokens = build("gpt_oss"), torch.randint(97, (1, 5))
    own, state = model.model.layers[0].mlp.experts, copy.deepcopy(model.state_dict())
    bank, wanted = own.gate_up_proj, model.generate(tokens, max_new_tokens=2, do_sample=False)
    assert fused.enable(model)
    address = bank.data_ptr()
    assert fused.enable(model)
    assert own.gate_up_proj is bank
    assert bank.data_ptr() == address
    assert bank.mT.is_contiguous()
    assert bank.untyped_storage().nbytes() == 2 * bank.numel()
    model.save_pretrained(tmp_path)
    for each in (model, type(model).from_pretrained(tmp_path)):
        torch.testing.assert_close(each.state_dict(), state, rtol=0, atol=0, check_dtype=False)
    assert torch.equal(model.generate(tokens, max_new_tokens=2, do_sample=False), wanted)
    assert len(calls) == 4

    fused.disable(model)
    assert bank.is_contiguous()
    assert not any("forward" in vars(module) for module in model.modules())
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_tritons_copy_waits_on_the_host(device):
    block, _ = seeded_block("gpt_oss_mxfp4", device)
    storage = block.experts.down_proj.storage
    before = storage.data.clone()
    assert fused.enable(block)
    assert fused.enable(block)
    assert storage.data.is_cpu
    fused.disable(block)
    assert "forward" not in vars(block)
    assert torch.equal(storage.data, before)


def our_lines(caplog):
    return [record.getMessage() for record in caplog.records if record.name == fused.__name__]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda block: torch.set_grad_enabled(True), "gradients"),
        (lambda block: block.experts.register_forward_hook(lambda *_: None), "hook"),
        (lambda block: block.float(), "float32"),
        (
            lambda block: block.load_state_dict(
                {name: x.contiguous() for name, x in block.state_dict().items()}, assign=True
            ),
            "call enable again",
        ),
    ],
)
def test_other_calls_go_to_transformers_with_one_line(caplog, calls, change, reason):
    block, model = seeded_block("gpt_oss", "cpu")
    assert fused.enable(block)
    change(block)
    x = model.tokens(1, 3).to(block.router.weight.dtype)
    for _ in range(2):
        assert_same_bits(block(x)[0], type(block).forward(block, x)[0])
    [line] = our_lines(caplog)
    assert reason in line
    assert not calls


def altered(kind, **changes):
    block, _ = seeded_block(kind, "cpu")
    vars(block.experts).update(changes)
    return block


def with_other_experts():
    model = build("gpt_oss")
    model.model.layers[1].mlp.experts = torch.nn.Identity()
    return model


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: build("gpt_oss").float(), "float32"),
        (lambda: build("gpt_oss", "meta"), "meta"),
        (lambda: build("qwen3_5", hidden_act="gelu"), "gelu"),
        (lambda: build("gpt_oss", num_local_experts=33, num_experts_per_tok=33), "33 of 33"),
        (with_other_experts, "Identity"),
        (lambda: altered("qwen3_5", _is_hooked=True), "sharded"),
        (lambda: altered("qwen3_5_fp8", block_size=None), "128 x 128"),
        (lambda: altered("qwen3_5_fp8", activation_scheme="static"), "static"),
        (lambda: altered("qwen3_5_fp8", limit=10), "clamp"),
        (lambda: altered("gpt_oss_mxfp4", down_proj_precision_config=None), "not been loaded"),
    ],
)
def test_other_models_are_declined_with_one_line(caplog, make, reason):
    model = make()
    assert not fused.enable(model)
    [line] = our_lines(caplog)
    assert reason in line
    assert not any("forward" in vars(module) for module in model.modules())


def test_linear_layers_are_switched_even_if_the_experts_cannot_be(caplog):
    model = build("qwen3_5", layer_types=["linear_attention", "full_attention"]).float()
    assert fused.enable(model)
    [line] = our_lines(caplog)
    assert "leaves the model's experts as they are" in line
    switched = [name for name, module in model.named_modules() if "forward" in vars(module)]
    assert switched == ["model.layers.0.linear_attn"]
