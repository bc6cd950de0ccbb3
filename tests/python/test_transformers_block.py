"""The switch on the MLPs and norms of transformers' own model classes, with seeded weights."""

import copy
from collections import Counter
from unittest.mock import patch

import pytest
import torch
from torch import nn

from dropforge import dense, rowwise
from dropforge.engines import transformers as fused
from mixture import compiled
from reference import TENSOR_CORE_BOUND, assert_within
from rowing import assert_rows
from test_transformers import FP32, VOCABULARY, build, every_family, modeling, transformers


@pytest.fixture(autouse=True)
def _inference():
    fused._log_once.cache_clear()
    with torch.no_grad():
        yield


@pytest.fixture
def calls(monkeypatch):
    """Counts the calls of each operator. A gated product counts as "mlp"."""
    seen = Counter()

    def watch(module, name):
        function = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a, **k: seen.update([name]) or function(*a, **k))

    def multiply(*args, stock=dense.multiply, **kwargs):
        seen.update(["mlp"] if "gate" in kwargs else [])
        return stock(*args, **kwargs)

    monkeypatch.setattr(dense, "multiply", multiply)
    watch(rowwise, "activate"), watch(rowwise, "rms_norm")
    return seen


def with_weighty_norms(model):
    for name, x in model.named_parameters():
        if name.endswith("norm.weight"):
            x.normal_(0.5, 0.3)
    return model


def mlp_of(device="cpu", **changes):
    """Stock, and switched."""
    model = build(device, **changes)
    stock = copy.deepcopy(model.model.layers[0].mlp)
    assert fused.enable(model, mlps=True)
    return stock, model.model.layers[0].mlp


@every_family
def test_a_model_is_switched_as_asked_and_back(device, family, calls):
    model = with_weighty_norms(build(device, family))
    tokens = torch.randint(VOCABULARY, (2, 9), device=device)
    assert fused.enable(model)
    wanted = model(tokens).logits
    assert not calls

    # Three layers have two norms each, attention two more, and the model one.
    for options, counts in [
        ({"mlps": True, "norms": True}, {"mlp": 3, "rms_norm": 9}),
        ({"mlps": True}, {"mlp": 3}),
        ({"norms": True}, {"rms_norm": 9}),
    ]:
        assert fused.enable(model, **options)
        assert_within(model(tokens).logits, wanted, FP32, (-1,))
        assert calls == counts
        calls.clear()
    fused.disable(model)
    assert not any("forward" in vars(module) for module in model.modules())


def test_by_default_they_are_switched_only_where_that_is_faster(device, calls):
    model = build(device).bfloat16()
    assert fused.enable(model)
    model(torch.randint(VOCABULARY, (2, 9), device=device))
    hopper = device == "cuda" and torch.cuda.get_device_capability() == (9, 0)
    assert calls == ({"mlp": 3, "rms_norm": 9, "activate": 1} if hopper else {})
    calls.clear()
    assert fused.enable(model, mlps=False, norms=False, projections=False)
    model(torch.randint(VOCABULARY, (2, 9), device=device))
    assert not calls


def test_the_norms_of_gpt_oss(device, calls):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "vocab_size": 8, "num_hidden_layers": 1}
    config = transformers.GptOssConfig(num_local_experts=4, rms_norm_eps=0.5, **sizes)
    model = with_weighty_norms(modeling("gpt_oss").GptOssModel(config)).to(device, torch.bfloat16)
    x = torch.randn(3, 128, device=device).bfloat16()
    wanted = copy.deepcopy(model.norm).float()(x.float())
    assert fused.enable(model, norms=True)
    assert_rows(model.norm(x), wanted.double())
    assert calls == {"rms_norm": 1}


@pytest.mark.parametrize(
    "name", ["silu", "swish", "relu", "relu2", "gelu", "gelu_new", "gelu_pytorch_tanh"]
)
def test_each_activation(device, name, calls):
    model = build(device)
    mlp = model.model.layers[0].mlp
    mlp.act_fn, x = transformers.activations.ACT2FN[name], 3 * torch.randn(2, 5, 64, device=device)
    wanted = copy.deepcopy(mlp).double()(x.double())
    assert fused.enable(model, mlps=True)
    assert_rows(mlp(x), wanted)
    assert calls == {"mlp": 1}


class Adapted(nn.Linear):
    def forward(self, x):
        return super().forward(x) + x.roll(1, -1)


@pytest.mark.parametrize(
    "change",
    [
        lambda mlp: setattr(mlp.up_proj, "__class__", Adapted),
        lambda mlp: mlp.gate_proj.register_forward_hook(lambda _, __, y: 2 * y),
        lambda mlp: setattr(mlp.down_proj, "bias", nn.Parameter(mlp.down_proj.weight[0].clone())),
    ],
    ids=["adapter", "hook", "bias"],
)
def test_other_projections_keep_their_products(device, change, calls):
    (stock, mlp), x = mlp_of(device), torch.randn(4, 64, device=device)
    change(stock), change(mlp)
    assert_rows(mlp(x), stock.double()(x.double()))
    assert calls == {"activate": 1}


def test_autocast_keeps_its_dtype(device, calls):
    (stock, mlp), x = mlp_of(device), torch.randn(4, 64, device=device)
    with torch.autocast(device, torch.bfloat16):
        out, wanted = mlp(x), stock(x)
    assert out.dtype == wanted.dtype
    assert_within(out, wanted, TENSOR_CORE_BOUND, (0, 1))
    assert calls == {"activate": 1}


def test_gradients_and_unknown_activations_stay_with_transformers(calls, caplog):
    (stock, mlp), x = mlp_of(), torch.randn(4, 64)
    with torch.enable_grad():
        assert mlp(x).requires_grad
    with patch.object(stock, "act_fn", nn.Tanh()), patch.object(mlp, "act_fn", nn.Tanh()):
        assert torch.equal(mlp(x), stock(x))
    assert not calls
    assert "it needs gradients" in caplog.text
    assert "its MLP's activation is a Tanh" in caplog.text


def test_they_compile_whole(device):
    model = build(device)
    assert fused.enable(model, mlps=True, norms=True)
    layer, x = model.model.layers[0], torch.randn(2, 5, 64, device=device)

    def half_block(x):
        return x + layer.mlp(layer.post_attention_layernorm(x))

    assert torch.equal(compiled(half_block)(x), half_block(x))
