"""Every switch at once, on transformers' own model classes with seeded weights."""

import copy
import subprocess
import sys
from collections import Counter

import pytest
import torch
from torch import nn

from dropforge import attention, dense, gdn, moe, rowwise
from dropforge.engines import transformers as fused
from reference import TENSOR_CORE_BOUND, assert_within
from test_transformers import (
    FP32,
    _plain_inference,  # noqa: F401
    bare,  # noqa: F401
    build,
    every_family,
    generate,
    left_padded,
    logits_in_pieces,
    transformers,
)
from test_transformers_block import with_weighty_norms

EVERYTHING = {"attention": True, "mlps": True, "norms": True, "projections": True}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")


def stock_and_switched(device="cpu", family="qwen3_5", dtype=torch.float32):
    stock = with_weighty_norms(build(device, family, **HEADS)).to(dtype)
    ours = copy.deepcopy(stock)
    assert fused.enable(ours, **EVERYTHING)
    return stock, ours


def storages(model):
    return len({x.untyped_storage().data_ptr() for x in model.parameters()})


@every_family
@pytest.mark.parametrize("static", [False, True], ids=["dynamic", "static"])
def test_fp32_matches_on_one_cache(device, family, static):
    """Pieces of more and of fewer than 64 tokens take different products."""
    models = stock_and_switched(device, family)
    tokens, mask = left_padded([48, 31], device)
    wanted, actual = (
        logits_in_pieces(
            model,
            *(tokens, mask, [40, 1, 5, 1, 1]),
            transformers.StaticCache(model.config, 64) if static else None,
        )[mask.bool()]
        for model in models
    )
    assert_within(actual, wanted, FP32, -1)


@every_family
def test_bf16_is_as_close_to_fp32_as_the_models_own(device, family):
    """A few tokens have much of the error, so it takes many to tell two models apart."""
    stock, ours = stock_and_switched(device, family, torch.bfloat16)
    tokens, mask = left_padded([60] * 32, device)
    wanted, theirs, actual = (
        logits_in_pieces(model, tokens, mask, [44, *[1] * 16])
        for model in (copy.deepcopy(stock).float(), stock, ours)
    )
    for stage in (slice(0, 44), slice(44, None)):
        our_errors, their_errors = ((x - wanted)[:, stage].norm(dim=-1) for x in (actual, theirs))
        assert our_errors.mean() <= their_errors.mean()


@pytest.mark.parametrize(
    ("family", "feed_forward"),
    [("qwen3_5", {"dense.multiply": 12}), ("qwen3_5_moe", {"dense.multiply": 9, "moe.layer": 3})],
)
def test_a_decode_step_leaves_pytorch_only_the_head(device, family, feed_forward, monkeypatch):
    _, model = stock_and_switched(device, family, torch.bfloat16)
    tokens, _ = left_padded([5, 5], device)
    cache, seen = model(tokens[:, :-1], use_cache=True)[1], Counter()

    def watch(owner, name):
        function, label = getattr(owner, name), f"{owner.__name__.split('.')[-1]}.{name}"
        monkeypatch.setattr(owner, name, lambda *a, **k: seen.update([label]) or function(*a, **k))

    watch(nn.functional, "linear"), watch(dense, "multiply"), watch(moe, "layer")
    watch(rowwise, "rms_norm"), watch(gdn, "layer")
    watch(attention, "attend"), watch(attention, "rope_and_append")
    model(tokens[:, -1:], past_key_values=cache)
    mixers = {"gdn.layer": 2, "attention.attend": 1, "attention.rope_and_append": 1}
    assert seen == {"functional.linear": 1, "rowwise.rms_norm": 9} | mixers | feed_forward


@every_family
def test_joined_weights_keep_their_state_and_come_apart(family, tmp_path):
    stock, model = stock_and_switched("cpu", family, torch.bfloat16)
    parameters, state = [*model.parameters()], stock.state_dict()
    addresses = [x.data_ptr() for x in parameters]
    assert storages(model) < storages(stock)
    assert fused.enable(model, **EVERYTHING)
    assert [x.data_ptr() for x in parameters] == addresses
    model.save_pretrained(tmp_path)
    for each in (model, type(model).from_pretrained(tmp_path)):
        torch.testing.assert_close(each.state_dict(), state, rtol=0, atol=0, check_dtype=False)

    fused.disable(model)
    assert all(x is y for x, y in zip(parameters, model.parameters(), strict=True))
    assert all(x.untyped_storage().nbytes() == x.nbytes for x in parameters)
    assert not any("forward" in vars(module) for module in model.modules())
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_weights_come_apart_after_one_was_replaced():
    _, model = stock_and_switched()
    replace_weight(model.model.layers[0].linear_attn.in_proj_b)
    fused.disable(model)
    assert all(x.untyped_storage().nbytes() == x.nbytes for x in model.parameters())


def test_a_pickled_model_keeps_its_masks_in_a_new_process(tmp_path):
    _, model = stock_and_switched()
    inputs, path = left_padded([9, 4], "cpu"), tmp_path / "model.pt"
    torch.save((model, inputs), path)
    script = """
import sys, torch
model, inputs = torch.load(sys.argv[1], weights_only=False)
with torch.no_grad():
    torch.save(model(*inputs).logits, sys.argv[1])
"""
    subprocess.run([sys.executable, "-c", script, path], check=True)
    assert_within(torch.load(path)[:, -1], model(*inputs).logits[:, -1], FP32, -1)


def doubled(_, __, result):
    return (2 * result[0], None) if isinstance(result, tuple) else 2 * result


def replace_weight(module):
    module.weight = nn.Parameter(2 * module.weight)


def wrap(module):
    module.forward = lambda *args, inner=module.forward: 2 * inner(*args)


def hook(module):
    module.register_forward_hook(doubled)


@pytest.mark.parametrize(
    ("path", "change"),
    [
        *(
            (path, change)
            for path in ("0.linear_attn.in_proj_b", "0.linear_attn.out_proj", "1.self_attn.k_proj")
            for change in (replace_weight, hook, lambda module: module.weight.mul_(2))
        ),
        *(
            (path, hook)
            for path in ("1.self_attn", "1.self_attn.q_norm", "2.post_attention_layernorm", "2.mlp")
        ),
        ("2.mlp.down_proj", hook),
        *((path, wrap) for path in ("0.linear_attn.norm", "2.mlp.act_fn")),
        *((path, wrap) for path in ("1.self_attn.k_norm", "2.post_attention_layernorm", "2.mlp")),
    ],
)
def test_a_change_made_after_the_switch_counts(path, change):
    models = stock_and_switched()
    tokens, _ = left_padded([9], "cpu")
    for model in models:
        change(model.model.layers.get_submodule(path))
    wanted, actual = (model(tokens).logits for model in models)
    assert_within(actual, wanted, FP32, -1)


@pytest.mark.parametrize("path", ["shared_expert", "shared_expert.up_proj", "shared_expert_gate"])
def test_a_hook_on_the_shared_expert_still_fires(path):
    _, model = stock_and_switched("cpu", "qwen3_5_moe", torch.bfloat16)
    block, fired = model.model.layers[0].mlp, []
    block.get_submodule(path).register_forward_hook(lambda *_: fired.append(path))
    block(torch.randn(1, 3, 64).bfloat16())
    assert fired == [path]


@pytest.mark.parametrize("path", ["gate", "experts", "shared_expert", "shared_expert.act_fn"])
def test_a_wrapper_in_a_block_of_experts_still_runs(path):
    _, model = stock_and_switched("cpu", "qwen3_5_moe", torch.bfloat16)
    block, ran = model.model.layers[0].mlp, []
    part = block.get_submodule(path)
    part.forward = lambda *args, inner=part.forward: ran.append(path) or inner(*args)
    block(torch.randn(1, 3, 64).bfloat16())
    assert ran == [path]


class Adapter(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *args):
        return self.inner(*args)


@pytest.mark.parametrize("name", ["gate", "experts"])
def test_an_adapter_put_on_a_switched_block_hands_it_back(name, caplog):
    stock, model = stock_and_switched("cpu", "qwen3_5_moe", torch.bfloat16)
    block, x = model.model.layers[0].mlp, torch.randn(1, 3, 64).bfloat16()
    setattr(block, name, Adapter(getattr(block, name)))
    assert_within(block(x), stock.model.layers[0].mlp(x), TENSOR_CORE_BOUND, (0, 1, 2))
    assert "Adapter" in caplog.text
    assert fused.enable(model, **EVERYTHING)
    fused.disable(model)
    assert all(x.untyped_storage().nbytes() == x.nbytes for x in model.parameters())


def test_a_convolution_of_another_class_put_on_a_switched_layer_hands_it_back(caplog):
    models = stock_and_switched()
    conv = models[1].model.layers[0].linear_attn.conv1d
    conv.__class__ = type("Adapted", (nn.Conv1d,), {})
    tokens, _ = left_padded([9], "cpu")
    wanted, actual = (model(tokens).logits for model in models)
    assert_within(actual, wanted, FP32, -1)
    assert "Adapted" in caplog.text


@pytest.mark.parametrize("offload", [False, True])
def test_accelerates_wrappers_count_only_if_they_offload(offload, monkeypatch):
    hooks = pytest.importorskip("accelerate.hooks")
    stock, model = stock_and_switched("cpu", "qwen3_5_moe", torch.bfloat16)
    hooks.attach_align_device_hook(
        model, "cpu", offload, weights_map=stock.state_dict() if offload else None
    )
    fused_calls = []
    for owner in (gdn, moe):
        watched = lambda *a, run=owner.layer, **k: fused_calls.append(run) or run(*a, **k)  # noqa: E731
        monkeypatch.setattr(owner, "layer", watched)
    tokens, _ = left_padded([9], "cpu")
    assert_within(model(tokens).logits, stock(tokens).logits, 0.05, (0, 1, 2))
    assert len(fused_calls) == (0 if offload else 5)


def test_a_wrapper_around_accelerates_counts():
    hooks = pytest.importorskip("accelerate.hooks")
    models = stock_and_switched()
    for model in models:
        hooks.attach_align_device_hook(model, "cpu")
        wrap(model.model.layers[2].post_attention_layernorm)
    tokens, _ = left_padded([9], "cpu")
    wanted, actual = (model(tokens).logits for model in models)
    assert_within(actual, wanted, FP32, -1)


def test_a_hook_on_every_module_sees_them_all():
    tokens, _ = left_padded([9], "cpu")
    seen = [Counter(), Counter()]
    for model, counts in zip(stock_and_switched(), seen, strict=True):
        with nn.modules.module.register_module_forward_hook(
            lambda module, *_, counts=counts: counts.update([type(module)])
        ):
            model(tokens)
    assert seen[0] == seen[1]


def test_the_most_choices_leave_no_room_for_a_shared_expert():
    stock = build("cpu", "qwen3_5_moe", num_experts=32, num_experts_per_tok=32).bfloat16()
    ours, x = copy.deepcopy(stock), torch.randn(1, 3, 64).bfloat16()
    assert fused.enable(ours, **EVERYTHING)
    wanted = stock.model.layers[0].mlp.float()(x.float())
    assert_within(ours.model.layers[0].mlp(x), wanted, TENSOR_CORE_BOUND, (0, 1, 2))


def test_gradients_reach_what_a_hook_adds_to_a_frozen_model():
    tokens, _ = left_padded([9], "cpu")
    vectors = [torch.zeros(64, requires_grad=True) for _ in range(2)]
    for model, vector in zip(stock_and_switched(), vectors, strict=True):
        projection = model.requires_grad_(False).model.layers[0].linear_attn.out_proj
        projection.register_forward_hook(lambda _, __, y, vector=vector: y + vector)
        with torch.enable_grad():
            model(tokens).logits.square().sum().backward()
    assert_within(vectors[1].grad, vectors[0].grad, FP32, -1)


def test_hidden_states_are_not_overwritten():
    models = stock_and_switched()
    tokens, _ = left_padded([9], "cpu")
    wanted, actual = (
        torch.stack(m(tokens, output_hidden_states=True).hidden_states) for m in models
    )
    assert_within(actual, wanted, FP32, -1)


def test_gradients_reach_joined_weights():
    models = stock_and_switched()
    tokens, _ = left_padded([9], "cpu")
    with torch.enable_grad():
        for model in models:
            model(tokens).logits.square().sum().backward()
    wanted, actual = (torch.cat([x.grad.flatten() for x in m.parameters()]) for m in models)
    assert_within(actual, wanted, FP32, -1)


def test_generate_with_beams(device):
    prompt = left_padded([12, 7], device)
    wanted, actual = (generate(m, *prompt, num_beams=2) for m in stock_and_switched(device))
    assert torch.equal(actual.sequences, wanted.sequences)


def test_a_model_made_in_inference_mode():
    with torch.inference_mode():
        model = build(**HEADS)
        tokens, _ = left_padded([9], "cpu")
        wanted = model(tokens).logits
    assert fused.enable(model, **EVERYTHING)
    with torch.inference_mode():
        assert_within(model(tokens).logits, wanted, FP32, -1)
    fused.disable(model)


def test_it_compiles_without_a_break(device):
    stock, ours = stock_and_switched(device)
    tokens, _ = left_padded([9], device)
    torch.compiler.reset()
    actual = torch.compile(ours, backend="aot_eager", fullgraph=True)(tokens, use_cache=False)
    assert_within(actual.logits, stock(tokens).logits, FP32, -1)
