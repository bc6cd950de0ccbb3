"""dropforge.dense, and TileGym's functions over it, against products in fp64."""

from functools import partial

import pytest
import torch
from torch.nn.functional import gelu, relu, silu

from dropforge import dense
from dropforge.compat import tilegym
from narrow import FP8_BOUND, assert_same_bits
from reference import FP32_BOUND, ROUNDED_BOUND, TENSOR_CORE_BOUND, assert_within

BF16, FP16, FP32, E4M3 = torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn
ACTIVATIONS = {
    "silu": silu,
    "relu": relu,
    "gelu": gelu,
    "gelu-tanh": partial(gelu, approximate="tanh"),
}

backends = pytest.mark.parametrize("backend", ["auto", "general"])


def randn(device, *shape, dtype=BF16, scale=1.0):
    return (torch.randn(*shape, device=device) * scale).to(dtype)


def product(a, b):
    return a.double() @ b.double().T


def assert_rows_within(actual, wanted, bound=ROUNDED_BOUND):
    """Rows of fewer than 128 values are judged four at a time."""
    if wanted.shape[-1] < 128:
        actual, wanted = (x.reshape(-1, 4 * x.shape[-1]) for x in (actual, wanted))
    assert_within(actual, wanted, bound, -1)


def mlp_weights(device, hidden, inner, dtype=BF16):
    gate, up = randn(device, 2, inner, hidden, dtype=dtype, scale=hidden**-0.5)
    return gate, up, randn(device, hidden, inner, dtype=dtype, scale=inner**-0.5)


def mlp_reference(x, gate, up, down, activation=silu):
    def stored(y):
        return y.to(x.dtype).double()

    gated = stored(activation(stored(product(x, gate)))) * stored(product(x, up))
    return product(stored(gated), down)


@pytest.mark.parametrize("trans_a", [False, True])
@pytest.mark.parametrize("trans_b", [False, True])
@pytest.mark.parametrize(("alpha", "beta"), [(1, 0), (1.5, 2)])
@pytest.mark.parametrize("dtype", [BF16, FP16, E4M3])
def test_gemm_alpha_beta(device, dtype, alpha, beta, trans_a, trans_b):
    a, b = randn(device, 80, 272, dtype=dtype), randn(device, 144, 272, dtype=dtype)
    c = randn(device, 80, 144, dtype=FP16 if dtype == FP16 else BF16, scale=10)
    wanted = alpha * product(a, b) + beta * c.double()
    a, b = a.T.contiguous() if trans_a else a, b if trans_b else b.T.contiguous()
    assert tilegym.gemm_alpha_beta(a, b, c, trans_a, trans_b, alpha, beta) is c
    assert_rows_within(c, wanted, FP8_BOUND if dtype == E4M3 else ROUNDED_BOUND)


@pytest.mark.parametrize("trans_a", [None, True])
@pytest.mark.parametrize("trans_b", [None, True])
def test_matmul(device, trans_a, trans_b):
    a, b = randn(device, 2, 136, 136, dtype=FP16)
    out = tilegym.matmul(a, b, trans_a, trans_b, static_persistent=False, kernel_configs={})
    assert out.dtype == FP16
    assert_rows_within(out, product(a.T if trans_a else a, b if trans_b else b.T))


# Wide: slim, in pairs and with a short K. Then narrow on each side, and in parts.
SHAPES = [(1300, 904, 200), (1100, 1600, 330), (1500, 3000, 64)]
SHAPES += [(700, 64, 1100), (1, 900, 2100), (16, 520, 1024)]


@pytest.mark.parametrize(("m", "n", "k"), SHAPES)
def test_shapes(device, m, n, k):
    a, b, bias = randn(device, m, k), randn(device, n, k), randn(device, n, dtype=FP32, scale=9)
    assert_rows_within(dense.multiply(a, b, bias=bias), product(a, b) + bias)


@pytest.mark.parametrize(
    ("m", "n", "k"), [(1100, 1000, 200), (1100, 1600, 330), (200, 64, 1104), (3, 520, 2104)]
)
def test_num_sms_changes_no_bit_and_beta_0_reads_no_nan(device, m, n, k):
    a, b = randn(device, m, k), randn(device, n, k)
    wanted = dense.multiply(a, b, alpha=1.5)
    assert_rows_within(wanted, 1.5 * product(a, b))
    for num_sms in (1, 2, 7, 16, 66, 132, 200):
        c = torch.full_like(wanted, torch.nan)
        assert_same_bits(tilegym.gemm_alpha_beta(a, b, c, alpha=1.5, num_sms=num_sms), wanted)


@backends
@pytest.mark.parametrize(("offset", "stride"), [(0, 1023), (0, 1024), (1, 1024), (3, 1031)])
def test_k_1023_at_any_alignment_among_nans(device, backend, offset, stride):
    def placed(values):
        memory = values.new_full((len(values) + 1, stride), torch.nan)
        return memory, memory.as_strided(values.shape, (stride, 1), offset).copy_(values)

    (_, a), (_, b) = placed(randn(device, 20, 1023)), placed(randn(device, 131, 1023))
    memory, out = placed(a.new_full((20, 131), torch.nan))
    assert_rows_within(dense.multiply(a, b, out=out, backend=backend), product(a, b))
    assert (~memory.isnan()).sum() == out.numel()


@pytest.mark.cuda
def test_odd_rows_get_the_bits_of_padded_ones():
    """So they reach the same kernel: the general one adds in another order."""
    x, (gate, up, down) = randn("cuda", 300, 1032), mlp_weights("cuda", 1032, 520)
    padded = x[:, :1027], gate[:515, :1027], up[:515, :1027], down[:, :515]
    odd = [t.contiguous() for t in padded]
    assert_same_bits(dense.mlp(*odd), dense.mlp(*padded))
    assert torch.equal(*(dense.multiply(*pair[:2], dtype=FP32) for pair in (odd, padded)))


def test_float32_is_not_rounded(device):
    a, b = randn(device, 5, 1000, dtype=FP32), randn(device, 130, 1000, dtype=FP32)
    assert_rows_within(dense.multiply(a, b), product(a, b), FP32_BOUND)


def test_a_broadcast_row(device):
    a, b = randn(device, 1, 64).expand(5, 64), randn(device, 128, 64)
    assert_rows_within(dense.multiply(a, b), product(a, b))


@pytest.mark.parametrize("act_type", ACTIVATIONS)
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
@pytest.mark.parametrize("leading", [(), (2, 8), (3, 30)])
def test_linear_gluact_linear(device, leading, dtype, act_type):
    x, weights = randn(device, *leading, 136, dtype=dtype), mlp_weights(device, 136, 203, dtype)
    out = tilegym.linear_gluact_linear(x, *weights, act_type)
    assert (out.shape, out.dtype) == (x.shape, dtype)
    # Only float32's bound tells the two GELUs apart.
    bound = FP32_BOUND if dtype == FP32 else TENSOR_CORE_BOUND
    assert_rows_within(out, mlp_reference(x, *weights, ACTIVATIONS[act_type]), bound)


@pytest.mark.parametrize(
    ("rows", "hidden", "inner"), [(16, 1024, 1536), (600, 256, 1024), (70, 259, 521)]
)
def test_an_mlp_under_a_cap(device, rows, hidden, inner):
    x, weights = randn(device, rows, hidden), mlp_weights(device, hidden, inner)
    out = dense.mlp(x, *weights)
    assert_rows_within(out, mlp_reference(x, *weights), TENSOR_CORE_BOUND)
    assert_same_bits(dense.mlp(x, *weights, max_sms=7), out)


@backends
def test_a_gate_rounds_as_separate_operators_do(device, backend):
    x, gate, up = torch.randint(-9, 10, (3, 128, 256), device=device).to(BF16)
    out = dense.multiply(x, up, gate=gate, activation="relu_squared", backend=backend)
    wanted = relu(product(x, gate).to(BF16)).square() * product(x, up).to(BF16)
    assert torch.equal(out, wanted)
    assert not torch.equal(out, (relu(product(x, gate)).square() * product(x, up)).to(BF16))


def test_empty_axes(device):
    weights = mlp_weights(device, 16, 24)
    assert tilegym.linear_gluact_linear(randn(device, 2, 0, 16), *weights).shape == (2, 0, 16)
    gate, up, down = weights
    assert not dense.mlp(randn(device, 3, 16), gate[:0], up[:0], down[:, :0]).any()


def block(x, c, gate, up, down):
    y = tilegym.linear_gluact_linear(x, gate, up, down, "gelu")
    tilegym.gemm_alpha_beta(y, gate, c, alpha=0.5, beta=2.0, num_sms=7)
    return tilegym.matmul(c, up)


def test_it_compiles_once_for_any_number_of_rows(device):
    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")
    weights = mlp_weights(device, 32, 48)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for rows in (3, 7, 50):
            x, c = randn(device, rows, 32), randn(device, rows, 48)
            twin = c.clone()
            assert_same_bits(compiled(x, c, *weights), block(x, twin, *weights))
            assert_same_bits(c, twin)


@pytest.mark.cuda
@pytest.mark.parametrize(("rows", "hidden"), [(1, 1024), (1200, 1024), (70, 1027)])
def test_a_graph_replays_as_the_input_changes(rows, hidden):
    x, weights = randn("cuda", rows, hidden), mlp_weights("cuda", hidden, 2048)
    c = x.new_zeros(rows, 2048)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = block(x, c, *weights)
    for _ in range(3):
        twin = c.clone()
        x.normal_()
        graph.replay()
        assert_same_bits(out, block(x, twin, *weights))


X = torch.zeros(4, 4, dtype=BF16)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dense.multiply(X[0], X), r"dense.multiply: a: expected 2 axes, got shape \[4\]"),
        (lambda: dense.multiply(X, None), "b: expected a tensor, got None$"),
        (lambda: dense.multiply(X, X.half()), "b: expected dtype bfloat16, got float16"),
        (lambda: dense.multiply(X, X, beta=1), "out: expected a tensor, as beta is 1"),
        (lambda: dense.multiply(X, X, max_sms=-1), "max_sms: expected 0 to"),
        (lambda: tilegym.gemm_alpha_beta(X, X, X.clone(), num_sms=0), "num_sms: expected at least"),
        (lambda: dense.multiply(X, X, gate=X, activation="tanh"), "activation: expected one of"),
        (lambda: dense.multiply(X, X, activation="relu"), "gate: expected a tensor for 'relu'"),
        (lambda: dense.multiply(X, X.clone(), out=X), "out: expected memory of its own"),
        (lambda: dense.mlp(None, X, X, X), "dense.mlp: x: expected a tensor, got None$"),
        (lambda: dense.mlp(X, X, X, X[:, :3]), r"down: expected shape \[4, 4\], got \[4, 3\]"),
        (lambda: tilegym.linear_gluact_linear(X, X, X, X, "mish"), "act_type: expected one of"),
        (lambda: tilegym.matmul(X.to(E4M3), X.to(E4M3)), "a: Dropforge has no FP8 results"),
        (lambda: tilegym.matmul(X, X, bias=X), "bias: Dropforge does not support"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()
