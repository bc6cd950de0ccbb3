"""dropforge.linear.Linear as a module, and the family under PyTorch's compiler and graphs."""

import copy
import pickle

import pytest
import torch
from safetensors.torch import load_model, save_model
from torch import nn
from torch.nn.functional import silu

from dropforge import gemm, grouped
from dropforge.linear import Linear
from narrow import FP8_BOUND, assert_rows_within, assert_same_bits, product, random_matrix
from reference import TENSOR_CORE_BOUND

N, K = 130, 288
backends = pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.inductor)]
)


def named(prefix, q, bias=None):
    scales = "weight_scale_inv" if q.format == "fp8" else "weight_scale"
    tensors = {"weight": q.codes, scales: q.scales, "weight_scale_2": q.tensor_scale, "bias": bias}
    return {f"{prefix}.{name}": x for name, x in tensors.items() if x is not None}


def new_layer(device, format="mxfp4", shape=(N, K), **options):
    """A layer, and what it should compute."""
    q, bias = random_matrix(format, shape, device), torch.randn(shape[0], device=device).bfloat16()
    layer = Linear.from_checkpoint(named("w", q, bias), "w", **options)
    quantize = layer.quantize or ("fp8_per_128" if format == "fp8" else "none")
    return layer, lambda x: product(x, q, bias, quantize=quantize)


def tokens(device, *leading):
    return torch.randn(*leading, K, device=device).bfloat16()


def assert_computes(layer, wanted, x):
    assert_rows_within(layer(x), wanted(x))


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "fp8"])
@pytest.mark.parametrize("leading", [(), (3,), (2, 3), (2, 1, 3)])
def test_any_leading_axes(device, format, leading):
    layer, wanted = new_layer(device, format, quantize="none")
    x = tokens(device, *leading)
    assert_rows_within(layer(x), wanted(x.view(-1, K)).view(*leading, N))


def test_autocast_narrows_a_float32_input(device):
    layer, _ = new_layer(device)
    x = torch.randn(3, K, device=device)
    with torch.autocast(device, torch.float16):
        assert_same_bits(layer(x), layer(x.half()))
    with pytest.raises(ValueError, match="bfloat16 or float16, got float32"):
        layer(x)


def test_odd_inputs(device):
    layer, wanted = new_layer(device)
    assert_computes(layer, wanted, tokens(device, 2, 3).transpose(0, 1))
    assert layer(tokens(device, 2, 0)).shape == (2, 0, N)
    with pytest.raises(ValueError, match=r"x: expected \[\.\.\., 288\], got \[2, 2, 144\]"):
        layer(tokens(device, 2).view(2, 2, 144))


@pytest.mark.parametrize(("format", "quantize"), [("mxfp4", "fp8_per_128"), ("fp8", None)])
def test_fp8_activations(device, format, quantize):
    layer, wanted = new_layer(device, format, quantize=quantize)
    x = tokens(device, 5)
    assert_rows_within(layer(x), wanted(x), FP8_BOUND)


@pytest.mark.parametrize(
    ("format", "block", "activations", "default"),
    [
        ("fp8", (128, 128), torch.bfloat16, "fp8_per_128"),
        ("fp8", (1, 128), torch.bfloat16, "fp8_per_128"),
        ("mxfp4", None, torch.float8_e4m3fn, "fp8_per_128"),
        ("mxfp4", None, torch.bfloat16, "none"),
    ],
)
def test_every_product_has_one_default(device, format, block, activations, default):
    b = gemm.pack(random_matrix(format, (N, K), device, block), activations=activations)
    x = tokens(device, 5)
    wanted = gemm.multiply(x, b, quantize=default)
    for actual in (gemm.multiply(x, b), Linear(b)(x), *grouped.multiply_list([x], [b])):
        assert_same_bits(actual, wanted)


@pytest.mark.parametrize("wrong", [{"bias": torch.zeros(N + 1)}, {"quantize": "fp8"}])
def test_a_wrong_option_is_refused_before_any_call(wrong):
    with pytest.raises(ValueError, match=f"^Linear: {next(iter(wrong))}: expected"):
        Linear(new_layer("cpu")[0].weight, **wrong)


@pytest.mark.parametrize("biased", ["", "gate", "up", "gate up"])
def test_gated_pair(device, biased):
    parts = {
        name: (random_matrix("nvfp4", (N, K), "cpu"), torch.randn(N) if name in biased else None)
        for name in ("gate", "up")
    }
    tensors = named("gate", *parts["gate"]) | named("up", *parts["up"])
    layer = Linear.from_checkpoint(tensors, "gate", up="up", device=device)
    assert (layer.in_features, layer.out_features) == (K, N)
    x = tokens("cpu", 2, 3) / 16
    wanted = silu(product(x, *parts["gate"])) * product(x, *parts["up"])
    assert_rows_within(layer(x.to(device)).cpu(), wanted)


def test_a_batch_of_experts_is_refused(device):
    tensors = named("w", random_matrix("mxfp4", (2, N, K), device))
    with pytest.raises(ValueError, match=r"one matrix, got \[2, 130, 288\]"):
        Linear.from_checkpoint(tensors, "w")
    assert Linear.from_checkpoint(tensors, "w", expert=1).weight.shape == (N, K)


@pytest.mark.parametrize("format", ["nvfp4", "fp8"])
def test_casts_and_moves_keep_the_bytes(device, format):
    layer, wanted = new_layer("cpu", format, quantize="none")
    before, x = layer.packed.clone(), tokens("cpu", 3)
    layer.half().to(device).float().to(device, torch.float16).bfloat16()
    assert_same_bits(layer.packed, before)
    assert_rows_within(layer(x.to(device)).cpu(), wanted(x))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_copies_own_their_weights(device, clone):
    layer, wanted = new_layer(device)
    twin = clone(layer)
    layer.packed.zero_()
    assert_computes(twin, wanted, tokens(device, 3))


def test_a_state_dict_brings_its_packing(device, tmp_path):
    q = random_matrix("nvfp4", (N, K), device, divides=True)
    source, target = (
        Linear(gemm.pack(q), torch.zeros(N, device=device)),
        new_layer(device, "nvfp4")[0],
    )
    save_model(nn.Sequential(source), tmp_path / "model")
    load_model(nn.Sequential(target), tmp_path / "model")
    assert_computes(target, lambda x: product(x, q), tokens(device, 3))


def test_loading_into_a_module_on_meta(device):
    source, wanted = new_layer(device)
    target, state = new_layer(device)[0].to("meta"), source.state_dict()
    target.load_state_dict(state, assign=True)
    assert set(state) == {"packed", "packing", "bias"}
    assert_computes(target, wanted, tokens(device, 3))


def test_a_refused_state_dict_changes_nothing(device):
    layer, wanted = new_layer(device)
    other = new_layer(device)[0].state_dict()
    future = other["packing"].clone()
    future[len("version=")] = ord("2")
    for state, message in [
        (other | {"packing": future}, "got version 2"),
        ({"packed": other["packed"]}, "packing: .*no such name"),
        (new_layer(device, shape=(N + 2, K))[0].state_dict(), r"got mxfp4 \[132, 288\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            layer.load_state_dict(state, strict=False)
    assert_computes(layer, wanted, tokens(device, 3))


def new_model(device):
    """An embedding and a gated MLP, and what they should compute."""
    gate, up = (random_matrix("nvfp4", (160, K), device) for _ in range(2))
    down = random_matrix("mxfp4", (N, 160), device)
    tensors = named("gate", gate) | named("up", up) | named("down", down)
    model = nn.Sequential(
        nn.Embedding(50, K, device=device),
        Linear.from_checkpoint(tensors, "gate", up="up"),
        Linear.from_checkpoint(tensors, "down"),
    ).bfloat16()

    def wanted(ids):
        x = model[0](ids).detach()
        return product((silu(product(x, gate)) * product(x, up)).bfloat16(), down)

    return model, wanted


def test_in_a_model_that_records_gradients(device):
    model, wanted = new_model(device)
    ids = torch.randint(50, (2, 7), device=device)
    assert not model(ids).requires_grad
    assert_same_bits(torch.compile(model, backend="aot_eager", fullgraph=True)(ids), model(ids))
    assert_rows_within(model(ids), wanted(ids), TENSOR_CORE_BOUND)


@backends
def test_a_model_compiles_once_for_all_sizes(device, backend):
    model, _ = new_model(device)
    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
    for shape, stance in [((2, 7), "default"), ((3, 40), "fail_on_recompile")]:
        ids = torch.randint(50, shape, device=device)
        with torch.compiler.set_stance(stance), torch.no_grad():
            assert_same_bits(compiled(ids), model(ids))


def test_layers_with_different_scales_share_compiled_code(device):
    run = torch.compile(lambda layer, x: layer(x), backend="aot_eager", fullgraph=True)
    q, x = random_matrix("mxfp4", (N, K), device), tokens(device, 3)
    for lower, stance in [(0, "default"), (5, "fail_on_recompile")]:
        other = q._replace(scales=q.scales - lower)
        with torch.compiler.set_stance(stance):
            assert_rows_within(run(Linear(gemm.pack(other)), x), product(x, other))


def quantize_and_multiply(x, b, packed):
    a = gemm.quantize(x, "nvfp4", layout="swizzled_scales")
    values = gemm.dequantize(a)
    return values, *(gemm.multiply(left, right) for left in (x, a) for right in (b, packed))


@backends
def test_every_operator_compiles(device, backend):
    b = random_matrix("nvfp4", (N, K), device)
    args = tokens(device, 5), b, gemm.pack(b)
    compiled = torch.compile(quantize_and_multiply, backend=backend, fullgraph=True)
    for actual, wanted in zip(compiled(*args), quantize_and_multiply(*args), strict=True):
        assert_same_bits(actual, wanted)


@pytest.mark.cuda
@pytest.mark.parametrize("quantize", ["none", "mxfp4", "fp8_per_128"])
def test_a_graph_replays_with_new_inputs(quantize):
    layer, _ = new_layer("cuda", quantize=quantize)
    x = tokens("cuda", 5)
    layer(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = layer(x)
    for _ in range(2):
        x.normal_()
        graph.replay()
        assert_same_bits(out, layer(x))


@pytest.mark.cuda
def test_runs_on_the_current_stream():
    """The input arrives late on a side stream; a kernel on any other would read NaN."""
    layer, wanted = new_layer("cuda")
    x = tokens("cuda", 5)
    late = torch.full_like(x, torch.nan)
    layer(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        out = layer(late.copy_(x))
    torch.cuda.synchronize()
    assert_rows_within(out, wanted(x))
