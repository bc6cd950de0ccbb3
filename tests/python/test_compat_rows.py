"""The row-wise functions of compat.tilegym and compat.flashinfer."""

from types import SimpleNamespace

import pytest
import torch

from attending import nans, randn
from dropforge import rowwise
from dropforge.compat import flashinfer, tilegym
from dropforge.compat.tilegym import liger, unsloth
from narrow import assert_same_bits
from rowing import ACTIVATIONS, assert_losses, assert_rows, labels_for, losses, normalized

silu, gelu, gelu_tanh = (ACTIVATIONS[name] for name in ("silu", "gelu", "gelu_tanh"))


def joined(function):
    return lambda a, b: function(torch.cat([a, b], -1))


@pytest.mark.parametrize(
    ("function", "wanted"),
    [
        (joined(flashinfer.silu_and_mul), lambda a, b: silu(a) * b),
        (joined(flashinfer.gelu_and_mul), lambda a, b: gelu(a) * b),
        (joined(flashinfer.gelu_tanh_and_mul), lambda a, b: gelu_tanh(a) * b),
        (joined(tilegym.silu_and_mul), lambda a, b: silu(a) * b),
        (joined(tilegym.geglu), lambda a, b: a * gelu(b)),
        (
            lambda a, b: tilegym.geglu(torch.cat([a, b], 1), 1, "tanh"),
            lambda a, b: a * gelu_tanh(b),
        ),
        (lambda a, _: tilegym.relu(a), lambda a, _: a.relu()),
        (lambda a, _: tilegym.gelu(a), lambda a, _: gelu(a)),
        (lambda a, _: tilegym.gelu(a, "tanh"), lambda a, _: gelu_tanh(a)),
        (lambda a, _: tilegym.relu_squared(a), lambda a, _: a.relu() ** 2),
        (lambda a, b: tilegym.swiglu(a, b, 0.5, 3), lambda a, b: silu(a / 2) * b * 3),
        (tilegym.get_swiglu(), lambda a, b: silu(a) * b),
        (liger.geglu, lambda a, b: gelu_tanh(a) * b),
        (unsloth.swiglu_fg, lambda a, b: silu(a) * b),
        (unsloth.geglu_exact_forward, lambda a, b: gelu(a) * b),
        (unsloth.geglu_approx_forward, lambda a, b: gelu_tanh(a) * b),
    ],
)
def test_activations(device, function, wanted):
    a, b = 2 * torch.randn(2, 2, 3, 256, device=device)  # In 16 bits the two GELUs look alike.
    assert_rows(function(a, b), wanted(a.double(), b.double()))


@pytest.mark.parametrize(
    ("function", "offset"),
    [
        (flashinfer.rmsnorm, 0),
        (flashinfer.gemma_rmsnorm, 1),
        (lambda x, w, eps: tilegym.rms_norm(x, None, w, eps), 0),
        (
            lambda x, w, eps: tilegym.rms_norm(x, None, w, eps, mode="static_persistent", offset=1),
            1,
        ),
        (lambda x, w, eps: liger.rms_norm(x, w, eps, 2.0), 2),
        (unsloth.rms_layernorm, 0),
        (lambda x, w, eps: unsloth.rms_layernorm(x, w, eps, gemma=True), 1),
    ],
)
def test_norms(device, function, offset):
    x, weight = torch.randn(3, 4, 128, device=device), torch.randn(128, device=device)
    assert_rows(function(x, weight, 0.5), normalized(x, 0.5) * (offset + weight.double()))


def test_given_outputs_are_written_and_returned(device):
    x, weight = randn(3, 256, device=device), randn(256, device=device)
    for function, others, width in [
        (flashinfer.silu_and_mul, (), 128),
        (flashinfer.gelu_and_mul, (), 128),
        (flashinfer.gelu_tanh_and_mul, (), 128),
        (tilegym.silu_and_mul, (), 128),
        (flashinfer.rmsnorm, (weight,), 256),
        (flashinfer.gemma_rmsnorm, (weight,), 256),
    ]:
        out = nans(3, width, device=device)
        assert function(x, *others, out=out) is out
        assert_same_bits(out, function(x, *others))


@pytest.mark.parametrize("offset", [0, 1])
def test_flashinfer_overwrites_both_and_liger_neither(device, offset):
    x, residual = randn(2, 5, 3584, device=device)
    weight = randn(3584, device=device)
    exact, rounded = x.double() + residual.double(), x + residual

    out, total = tilegym.fused_add_rms_norm(x, residual, weight, offset=offset)
    assert_same_bits(total, rounded)
    assert_rows(out, normalized(rounded).bfloat16() * (offset + weight.double()))

    function = flashinfer.gemma_fused_add_rmsnorm if offset else flashinfer.fused_add_rmsnorm
    assert function(x, residual, weight) is None
    assert_same_bits(residual, rounded)
    assert_rows(x, normalized(exact) * (offset + weight.double()))


@pytest.mark.parametrize("mode", ["llama", "gemma", "none", 0, 1, -1])
def test_casting_modes(device, mode):
    rounds = mode in ("llama", 0)
    x, (weight, scale, shift) = randn(2, 128, 512, device=device), randn(3, 512, device=device)
    options = {"weight_offset": 1.0, "eps": 0.5, "round_normalized": rounds}
    assert_same_bits(
        tilegym.modulated_rms_norm(x, weight, scale, shift, 0.5, 1.0, mode),
        rowwise.rms_norm(x, weight, scale=scale, shift=shift, **options),
    )
    assert_same_bits(
        liger.rms_norm(x, weight, 0.5, 1.0, mode), rowwise.rms_norm(x, weight, **options)
    )
    residual = torch.randn_like(x)
    assert_same_bits(
        liger.fused_add_rms_norm(x, residual, weight, 0.5, 1.0, mode)[0],
        rowwise.rms_norm(x, weight, residual=residual, round_sum=True, **options),
    )


def test_unsloth_rounds_to_the_dtype_of_the_weight(device):
    x, weight = randn(8, 512, device=device), randn(512, device=device)
    rounded, exact = (rowwise.rms_norm(x, weight, round_normalized=r) for r in (True, False))
    assert not torch.equal(rounded, exact)
    assert_same_bits(unsloth.rms_layernorm(x, weight), rounded)
    assert torch.equal(unsloth.rms_layernorm(x, weight.float()), exact)


@pytest.mark.parametrize(("model", "offset"), [("llama", 0), ("gemma3", 1)])
def test_a_norm_module(device, model, offset):
    x, weight = torch.randn(3, 128, device=device), torch.randn(128, device=device)
    norm = tilegym.get_rms_norm_module(model)(128, eps=0.5).to(device)
    assert_rows(norm(x), normalized(x, 0.5))
    norm.load_state_dict({"weight": weight})
    assert_rows(norm(x), normalized(x, 0.5) * (offset + weight.double()))


@pytest.mark.parametrize("getter", [tilegym.get_swiglu_module, tilegym.get_fused_swiglu_module])
def test_an_mlp_module(device, getter):
    config = SimpleNamespace(hidden_size=128, intermediate_size=7, hidden_act="silu")
    mlp, x = (
        getter()(config, intermediate_size=40).to(device),
        torch.randn(2, 3, 128, device=device),
    )
    gate, up, down = torch.randn(3, 40, 128, device=device)
    mlp.load_state_dict(
        {"gate_proj.weight": gate, "up_proj.weight": up, "down_proj.weight": down.T}
    )
    wanted = (silu(x.double() @ gate.double().T) * (x.double() @ up.double().T)) @ down.double()
    assert_rows(mlp(x), wanted)
    assert not mlp(x).requires_grad
    with pytest.raises(ValueError, match=r"^hidden_act: "):
        getter()(SimpleNamespace(hidden_act="gelu"))


def test_the_bias_of_a_norm(device):
    x, (weight, bias) = randn(4, 256, device=device), randn(2, 256, device=device)
    wanted = normalized(x) * weight.double() + bias.double()
    assert_rows(tilegym.rms_norm(x, (256,), weight, 1e-6, bias), wanted)


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_ligers_losses(device, reduction):
    hidden, weight = (torch.randint(-1, 2, (n, 16), device=device).bfloat16() for n in (20, 50))
    logits, weights = hidden @ weight.T, torch.rand(50, device=device)
    labels = labels_for(logits)
    options = {"label_smoothing": 0.1, "lse_square_scale": 0.2, "softcap": 9.0}
    options |= {"reduction": reduction, "return_z_loss": True, "return_predicted_tokens": True}
    wanted = losses(9 * (logits.double() / 9).tanh(), labels, weights, reduction, 0.1, 0.2)

    plain = tilegym.cross_entropy(logits, labels, weight=weights, **options)
    fused = liger.fused_linear_cross_entropy(hidden, weight, labels, ce_weight=weights, **options)
    for (loss, z_loss, accuracy, predicted), dtype in [(plain, logits.dtype), (fused, torch.float)]:
        assert (loss.dtype, z_loss.dtype, accuracy) == (dtype, logits.dtype, None)
        assert_losses(loss, wanted[0])
        assert_losses(z_loss, wanted[1])
        assert torch.equal(predicted, torch.where(labels == -100, -1, logits.argmax(-1)))


def test_logits_that_need_no_gradient(device):
    logits, labels = torch.randn(4, 3, device=device), torch.tensor([0, 2, 1, 1], device=device)
    assert_losses(tilegym.cross_entropy(logits, labels), losses(logits, labels)[0])
    accuracy = tilegym.cross_entropy(logits, labels, return_token_accuracy=True)[2]
    assert accuracy == (logits.argmax(-1) == labels).float().mean()


def test_batched_losses(device):
    hidden, weight = torch.randn(2, 5, 16, device=device), torch.randn(50, 16, device=device)
    logits = (hidden.double() @ weight.double().T).float()
    labels = labels_for(logits)
    fused = tilegym.fused_linear_cross_entropy(hidden, weight, labels, chunk_size=4)
    assert_losses(fused, losses(logits, labels)[0])
    assert_losses(unsloth.cross_entropy_loss(logits, labels), losses(logits, labels)[0])
    total = losses(5 * (logits.double() * 2 / 5).tanh(), labels, reduction="sum")[0]
    assert_losses(unsloth.cross_entropy_loss(logits, labels, 5, 2, n_items=3), total / 3)


def test_a_bias_gives_the_fused_loss_the_dtype_of_the_states(device):
    hidden, weight = (torch.randint(-1, 2, (n, 16), device=device).half() for n in (20, 50))
    bias = torch.randint(-3, 4, (50,), device=device).half()
    logits = hidden.double() @ weight.double().T + bias
    labels = labels_for(logits)
    loss = tilegym.fused_linear_cross_entropy(hidden, weight, labels, bias, reduction="sum")
    assert loss.dtype == torch.float16
    assert_losses(loss, losses(logits, labels, reduction="sum")[0])
    assert tilegym.fused_linear_cross_entropy(hidden, weight, labels).dtype == torch.float32


X, LABELS = torch.zeros(4, 6), torch.zeros(4, dtype=torch.int64)


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda: flashinfer.silu_and_mul(X[:, :5]), "input"),
        (lambda: tilegym.geglu(X[:3], 0), "input"),
        (lambda: tilegym.gelu(X, "sigmoid"), "approximate"),
        (lambda: tilegym.silu_and_mul(X, backend="cutile"), "backend"),
        (lambda: liger.rms_norm(X, None, 1e-6, casting_mode="olmo"), "casting_mode"),
        (lambda: tilegym.fused_linear_cross_entropy(X, X, LABELS, reduction="none"), "reduction"),
        (
            lambda: liger.fused_linear_cross_entropy(X, X, LABELS, use_token_scaling=True),
            "use_token_scaling",
        ),
    ],
)
def test_refusals_name_the_option(call, name):
    with pytest.raises(ValueError, match=f"^{name}: "):
        call()
