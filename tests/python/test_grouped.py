"""dropforge.grouped against a product for each row, in fp64."""

import pytest
import torch

from dropforge import gemm, grouped, moe
from mixture import GPT_OSS, activate, compiled, replay, seeded_matrix, stack, values
from narrow import (
    E4M3,
    FP8_BOUND,
    activations,
    as_fp8,
    assert_rows_within,
    assert_same_bits,
    product,
    random_matrix,
)
from reference import ROUNDED_BOUND

E, N, K = 5, 256, 256
COUNTS = [3, 0, 19, 1, 0]


def in_runs(device, alignment):
    """The expert of each row, or -1, and where each expert's rows end."""
    owners, ends = [], []
    for expert, count in enumerate(COUNTS):
        owners += [-1] * (-len(owners) % alignment) + [expert] * count
        ends.append(len(owners))
    return torch.tensor([*owners, -1], device=device), torch.tensor(ends, device=device).int()


# Each gives the layout, a's leading sizes, and the expert of each row of the result.


def contiguous(device):
    owners, _ = in_runs(device, 16)
    return grouped.Contiguous(owners, 16), owners.shape, owners


def prefix_sums(device):
    owners, ends = in_runs(device, 128)
    return grouped.PrefixSums(ends), owners.shape, owners


def offsets(device):
    owners, ends = in_runs(device, 1)
    return grouped.Offsets(torch.cat([ends.new_zeros(1), ends])), owners.shape, owners


def masked(device):
    counts = torch.tensor(COUNTS, device=device)
    owned = torch.arange(20, device=device) < counts[:, None]
    return grouped.Masked(counts), (E, 20), torch.arange(E, device=device)[:, None].where(owned, -1)


def gathered(device):
    ids, size = torch.randint(-1, E + 2, (7, 3), device=device), grouped.suitable_block_size(4)
    layout = grouped.Gathered(*moe.align(ids, E + 2, moe.Blocks(size)), size, 3, first_expert=2)
    return layout, (7,), ids.flatten() - 2


def choices(device):
    ids = torch.randint(E + 2, (7, 3), device=device)
    return grouped.Choices(ids, first_expert=2), (7,), ids.flatten() - 2


def mapped_choices(device):
    ids = torch.randint(7, (7, 3), device=device)
    places = torch.tensor([4, -1, 0, 2, -1, 1, 3], device=device)
    return grouped.Choices(ids, places), (21,), places[ids.flatten()]


LAYOUTS = [contiguous, prefix_sums, offsets, masked, gathered, choices, mapped_choices]


def random_bank(format, device):
    return stack(E, lambda expert: seeded_matrix(format, N, K, 5, expert, device))


def expected(x, bank, owners, bias=None):
    """For the rows that have an expert."""
    x, owners = x.flatten(0, -2), owners.flatten()
    rows = (owners >= 0).nonzero()[:, 0]
    y = (x[rows // (len(owners) // len(x))] @ values(bank).mT)[owners[rows], range(len(rows))]
    return y if bias is None else y + bias[owners[rows]]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("format", "packed_for", "given", "quantize"),
    [
        (torch.bfloat16, None, None, "none"),
        (torch.float16, None, None, "none"),
        ("mxfp4", torch.bfloat16, None, "none"),
        ("nvfp4", torch.bfloat16, None, "none"),
        ("nvfp4", None, None, "none"),
        ("fp8", None, None, "fp8_per_128"),
        ("fp8", E4M3, None, "fp8_per_128"),
        ("fp8", None, "none", "none"),
        ("fp8", None, 128, None),
        ("mxfp4", E4M3, None, "fp8_per_128"),
        ("mxfp4", E4M3, "fp8_per_token", "fp8_per_token"),
        ("mxfp4", E4M3, 32, None),
    ],
    ids=str,
)
def test_every_layout_and_format(device, layout, format, packed_for, given, quantize):
    """`given` is the option, or the columns of a quantised a. `quantize` is what must follow."""
    groups, leading, owners = layout(device)
    bank, bias = random_bank(format, device), torch.randn(E, N, device=device)
    a = torch.randn(*leading, K, device=device).to(
        format if format == torch.float16 else torch.bfloat16
    )
    if leading == owners.shape:
        a[owners < 0] = torch.nan
    if isinstance(given, int):
        a, given = as_fp8(a, given), None
    b = bank if packed_for is None else gemm.pack(bank, activations=packed_for)
    out = torch.full((*owners.shape, N), 7.0, device=device, dtype=torch.bfloat16)
    assert grouped.multiply(a, b, groups, bias=bias, quantize=given, out=out) is out
    wanted = expected(activations(a, quantize), bank, owners, bias)
    assert_rows_within(out[owners >= 0], wanted, ROUNDED_BOUND if quantize == "none" else FP8_BOUND)
    assert (out[owners < 0] == 7).all()

    new = grouped.multiply(a, b, groups, bias=bias, quantize=given)
    assert new.dtype == (torch.float16 if format == torch.float16 else torch.bfloat16)
    assert_rows_within(new[owners >= 0], wanted, ROUNDED_BOUND if quantize == "none" else FP8_BOUND)


@pytest.mark.parametrize("backend", ["auto", "general"])
@pytest.mark.parametrize("order", ["interleaved", "gate_first", "up_first"])
def test_a_gate_and_input_weights(device, order, backend):
    groups, _, owners = choices(device)
    bank, bias = random_bank(torch.bfloat16, device), torch.randn(E, N, device=device)
    a, factors = torch.randn(7, K, device=device).bfloat16(), torch.rand(7, 3, device=device) + 0.5
    out = grouped.multiply(
        a, bank, groups, bias=bias, gate=grouped.Gate(order, *GPT_OSS), input_weights=factors,
        expected_rows=100, dtype=torch.float32, backend=backend,
    )  # fmt: skip
    y = expected(a.double()[:, None] * factors[..., None], bank, owners, bias)
    first, second = (y[:, ::2], y[:, 1::2]) if order == "interleaved" else y.chunk(2, -1)
    gate, up = (second, first) if order == "up_first" else (first, second)
    assert out.dtype == torch.float32
    assert_rows_within(out[owners >= 0], activate(gate, up, *GPT_OSS))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_compiles(device, layout):
    groups, leading, owners = layout(device)
    a = torch.randn(*leading, K, device=device).bfloat16()
    b = gemm.pack(random_bank("mxfp4", device))

    def run(a, groups):
        return grouped.multiply(a, b, groups, gate=grouped.Gate("interleaved"))

    assert_same_bits(compiled(run)(a, groups)[owners >= 0], run(a, groups)[owners >= 0])


def test_a_graph_follows_the_counts(device):
    a, bank = torch.randn(E, 20, K, device=device).bfloat16(), random_bank("fp8", device)
    counts = torch.zeros(E, dtype=torch.int32, device=device)
    for out in replay(
        device,
        lambda: grouped.multiply(a, bank, grouped.Masked(counts)),
        lambda: counts.random_(21),
    ):
        owned = torch.arange(20, device=device) < counts[:, None]
        assert_rows_within(out[owned], product(a, bank, quantize="fp8_per_128")[owned], FP8_BOUND)


def problems(device, shapes=((3, 128, 256), (40, 256, 64), (0, 128, 128), (9, 384, 512))):
    a = [random_matrix("nvfp4", (m, k), device) for m, _, k in shapes]
    return a, [random_matrix("nvfp4", (n, k), device) for _, n, k in shapes]


@pytest.mark.parametrize("count", [0, 4, 16])  # So many arguments are converted, not borrowed.
def test_a_list_whose_shapes_all_differ(device, count):
    a, b = ((each * 4)[:count] for each in problems(device))
    results = grouped.multiply_list(a, [gemm.pack(each) for each in b], dtype=torch.float16)
    for out, x, weights in zip(results, a, b, strict=True):
        assert out.dtype == torch.float16
        assert_rows_within(out, product(x, weights))


def test_a_list_with_options_compiles_and_replays(device):
    a = [torch.randn(m, k, device=device).bfloat16() for m, k in ((3, 256), (5, 128))]
    b = [random_matrix("nvfp4", (256, 256), device), random_matrix("fp8", (512, 128), device)]
    bias = [torch.randn(256, device=device), None]

    def run():
        return grouped.multiply_list(a, b, bias=bias, gated=True, dtype=torch.float32)

    for results in (compiled(run)(), *replay(device, run, lambda: None)):
        assert_rows_within(results[0], product(a[0], b[0], bias[0], True))
        assert_rows_within(results[1], product(a[1], b[1], None, True, "fp8_per_128"), FP8_BOUND)


def test_a_list_is_checked_before_any_of_it_runs(device):
    a, b = problems(device)
    out = [torch.zeros(x.shape[0], y.shape[0], device=device) for x, y in zip(a, b, strict=True)]
    with pytest.raises(ValueError, match=r"out: expected .*\(in product 3\)"):
        grouped.multiply_list(a, b, out=[*out[:3], out[0]])
    assert not out[0].any()


A, B = torch.zeros(4, 32).bfloat16(), torch.zeros(2, 8, 32).bfloat16()
ROWS = grouped.Offsets(torch.tensor([0, 1, 4]))
INDEX = torch.zeros(4, dtype=torch.int32)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"a": None}, "a: expected a tensor or Quantized, got None$"),
        ({"a": A[None]}, r"a: expected 2 axes, got shape \[1, 4, 32\]"),
        ({"a": A.float()}, "a: expected dtype bfloat16 or float16"),
        ({"b": None}, "b: expected Packed, Quantized or a tensor, got None"),
        ({"b": None, "out": A[:, :8]}, "b: expected Packed, Quantized or a tensor, got None"),
        ({"b": B[0, 0]}, "b: expected 2 or 3 axes"),
        ({"quantize": "fp8_per_128"}, "b: expected quantised weights"),
        ({"quantize": "fp8"}, "quantize: expected one of"),
        ({"groups": INDEX}, "groups: expected Contiguous, .* got Tensor"),
        ({"groups": grouped.Offsets(None)}, "groups.offsets: expected a tensor"),
        ({"groups": grouped.Offsets(INDEX)}, "offsets: expected"),
        ({"groups": grouped.Masked(INDEX)}, "a: expected 3 axes"),
        ({"groups": grouped.Contiguous(INDEX, None)}, "groups.alignment: expected an integer"),
        ({"groups": grouped.PrefixSums(INDEX[:2], 2**40)}, "alignment: expected a 32-bit integer"),
        ({"groups": grouped.Choices(INDEX)}, "ids: expected 2 axes"),
        ({"groups": grouped.Choices(INDEX[:, None].expand(4, 600))}, "ids: expected .*2048"),
        ({"groups": grouped.Gathered(INDEX, INDEX, INDEX[:1], 4, -1)}, "top_k: expected"),
        ({"gate": True}, "gate: expected Gate, got bool"),
        ({"gate": grouped.Gate("halves")}, "gate.order: expected one of"),
        ({"gate": grouped.Gate(None)}, "gate.order: expected a string"),
        ({"gate": grouped.Gate("up_first", limit=0)}, "gate.limit: expected a positive number"),
        ({"input_weights": A}, "input_weights: expected none"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises(ValueError, match=f"^grouped.multiply: {message}"):
        grouped.multiply(**{"a": A, "b": B, "groups": ROWS} | changes)


def test_refusals_of_a_list():
    b = gemm.quantize(B[0], "mxfp4")
    with pytest.raises(ValueError, match="b: expected 2 elements, got 1"):
        grouped.multiply_list([A, A], [b])
    with pytest.raises(ValueError, match=r"b\[0\]: expected Packed or Quantized, got Tensor"):
        grouped.multiply_list([A], [B[0]])
    with pytest.raises(ValueError, match=r"bias: expected .*got float64 \(in product 1\)"):
        grouped.multiply_list([A, A], [b, b], bias=[None, A[0].double()])
