"""NSA, against the definition a token at a time, and against FLA's own."""

import itertools
import math

import pytest
import torch

from attending import randn
from choosing import attended, best
from dropforge.compat.fla import parallel_nsa
from dropforge.sparse import nsa
from mixture import compiled, replay
from reference import FP32_BOUND, TENSOR_CORE_BOUND, assert_within, offsets_of

BLOCK, WINDOW = 8, 11
SIZES = {"block_size": BLOCK, "window_size": WINDOW}


def draw(batch, tokens, device, dtype=torch.float32, heads=(6, 2)):
    q = randn(batch, tokens, heads[0], 32, device=device, dtype=dtype)
    k, v = randn(2, batch, tokens, heads[1], 32, device=device, dtype=dtype)
    return 3 * q, k, v, *torch.rand(3, *q.shape[:-1], device=device).to(dtype)


def one_head(q, k, v, gates, count, dtype):
    """The last token of k and v, [n, 1, D], for its group's queries."""
    complete, own = len(k) // BLOCK, (len(k) - 1) // BLOCK
    pooled = [x[: complete * BLOCK].unflatten(0, (complete, BLOCK)).mean(1) for x in (k, v)]
    pooled = [x.to(dtype).double() for x in pooled]
    ranks = torch.zeros(own + 1, dtype=torch.float64)
    ranks[:complete] = (q @ pooled[0][:, 0].T * 32**-0.5).softmax(1).mean(0)
    ranks[[0, max(own - 1, 0), own]] = 2
    chosen = torch.isin(torch.arange(len(k)) // BLOCK, torch.tensor(best(ranks, count)))
    branches = [pooled, (k[chosen], v[chosen]), (k[-WINDOW:], v[-WINDOW:])]
    return sum(g[:, None] * attended(q, *x)[0] for g, x in zip(gates, branches, strict=True))


def expected(inputs, lengths, counts):
    q, k, v, *gates = (x.cpu().double().flatten(0, 1) for x in inputs)
    out, heads = q.new_zeros(*q.shape[:2], v.shape[2]), k.shape[1]
    for start, end in itertools.pairwise([0, *itertools.accumulate(lengths)]):
        for t, h in itertools.product(range(start, end), range(heads)):
            group = slice(h * q.shape[1] // heads, (h + 1) * q.shape[1] // heads)
            keys = (x[start : t + 1, h : h + 1] for x in (k, v))
            count = counts if isinstance(counts, int) else counts.flatten(0, 1)[t, h]
            own = [g[t, group] for g in gates]
            out[t, group] = one_head(q[t, group], *keys, own, count, inputs[0].dtype)
    return out.unflatten(0, inputs[0].shape[:2]).to(inputs[0].device)


@pytest.mark.parametrize("wrap", [lambda run: run, compiled], ids=["eager", "aot_eager"])
def test_a_batch_with_a_count_for_each_token(device, wrap):
    inputs, counts = draw(2, 75, device), torch.randint(3, 7, (2, 75, 2), device=device)
    out = wrap(parallel_nsa)(*inputs, block_counts=counts, block_size=BLOCK, window_size=WINDOW)
    assert_within(out, expected(inputs, [75, 75], counts), FP32_BOUND, (2, 3))


@pytest.mark.parametrize(
    ("dtype", "heads", "width"),
    [(torch.bfloat16, (32, 2), 32), (torch.float16, (5, 1), 72), (torch.bfloat16, (4, 4), 36)],
)
def test_16_bits_and_values_of_their_own_width(device, dtype, heads, width):
    q, k, _, *gates = draw(2, 43, device, dtype, heads)
    inputs = q, k, randn(2, 43, heads[1], width, device=device, dtype=dtype), *gates
    out = nsa(*inputs, max_blocks=4, **SIZES)
    assert_within(out, expected(inputs, [43, 43], 4), TENSOR_CORE_BOUND, (2, 3))


@pytest.mark.parametrize(("batch", "tokens"), [(3, 41), (3, 1), (0, 5), (2, 0)])
def test_a_batch_of_any_strides_and_size(device, batch, tokens):
    dense = draw(batch, tokens, device)
    inputs = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in dense]
    counts = torch.randint(5, (batch, 1, 1), device=device).expand(batch, tokens, 1)
    out = torch.full((batch, tokens + 1, 6, 32), math.nan, device=device)
    nsa(*inputs, block_counts=counts, out=out[:, 1:], **SIZES)
    wanted = expected(dense, [tokens] * batch, counts.expand(-1, -1, 2))
    assert_within(out[:, 1:], wanted, FP32_BOUND, (2, 3))
    assert out[:, 0].isnan().all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_padding_gives_zeros_and_reaches_no_sequence(device, dtype):
    inputs = [x[0] for x in draw(1, 90, device, dtype)]
    for x in inputs[:3]:
        x[:19] = x[70:] = math.nan
    offsets, out = offsets_of([42, 9], device), torch.full_like(inputs[0], math.nan)
    nsa(*inputs, offsets=offsets + 19, max_blocks=4, out=out, **SIZES)
    wanted = torch.zeros_like(out, dtype=torch.float64)
    wanted[19:70] = expected([x[None, 19:70] for x in inputs], [42, 9], 4)[0]
    assert_within(out, wanted, TENSOR_CORE_BOUND if dtype.itemsize == 2 else FP32_BOUND, (1, 2))


@pytest.mark.parametrize("offsets", [[0], [-5, 1 << 40], [30, 9, 40, -1, 22]])
def test_offsets_out_of_order_or_range_write_only_the_result(device, offsets):
    inputs = [x[0] for x in draw(1, 40, device, torch.bfloat16)]
    out = torch.ones(3, *inputs[0].shape, dtype=torch.bfloat16, device=device)
    nsa(*inputs, offsets=torch.tensor(offsets, device=device), out=out[1], **SIZES)
    assert (out[::2] == 1).all()


def test_each_branch_alone_adds_up_to_all(device):
    q, k, v, g_cmp, g_slc, g_swa = draw(2, 30, device)
    blocks = torch.randint(-1, 4, (2, 30, 2, 3), device=device)
    none = {"block_indices": blocks[..., :0], "block_size": BLOCK}
    parts = nsa(q, k, v, g_cmp, max_blocks=0, block_size=BLOCK)
    assert torch.equal(parts, nsa(q, k, v, g_cmp, g_swa=g_swa, **none))
    parts += nsa(q, k, v, g_swa=g_swa, window_size=WINDOW, **none)
    parts += g_slc[..., None] * nsa(q, k, v, block_indices=blocks, block_size=BLOCK)
    out = nsa(q, k, v, g_cmp, g_slc, g_swa, block_indices=blocks, **SIZES)
    assert_within(out, parts.double(), FP32_BOUND, (2, 3))


@pytest.mark.parametrize("mode", ["graph", "aot_eager"])
def test_packed_sequences_whose_lengths_change(device, mode):
    inputs, offsets = draw(1, 100, device), offsets_of([25] * 4, device)
    lengths = [[61, 0, 7, 32], [1, 1, 97, 1], [9, 57, 17, 17]]
    coming = iter(lengths)

    def run():
        options = {"block_size": BLOCK, "window_size": WINDOW, "cu_seqlens": offsets}
        return parallel_nsa(*inputs, block_counts=4, **options)

    def change():
        offsets.copy_(offsets_of(next(coming), device))

    run()
    results = replay(
        device if mode == "graph" else "cpu", run if mode == "graph" else compiled(run), change
    )
    for out, each in zip(results, lengths, strict=True):
        assert_within(out, expected(inputs, each, 4), FP32_BOUND, (2, 3))


def test_given_blocks_that_are_all_of_them_are_a_window(device):
    q, k, v, _, gate, _ = draw(2, 20, device, torch.bfloat16)
    blocks = torch.tensor([2, -1, 0, 1], device=device).expand(2, 20, 2, 4)
    out = parallel_nsa(q, k, v, g_slc=gate, block_indices=blocks, block_size=BLOCK)
    window = parallel_nsa(q, k, v, g_swa=gate, block_indices=blocks[..., 1:2], window_size=20)
    assert_within(out, window.double(), TENSOR_CORE_BOUND, (2, 3))


def test_flas_plain_version(device):
    naive = pytest.importorskip("fla.ops.nsa.naive")
    q, k, v, g_cmp, g_slc, _ = draw(2, 96, device, heads=(32, 2))
    pooled = [x.unflatten(1, (-1, BLOCK)).mean(2) for x in (k, v)]
    blocks = naive.naive_nsa_topk(q, pooled[0], 5, BLOCK, 0.2)
    wanted = g_cmp[..., None] * naive.naive_nsa_compression(q, *pooled, BLOCK, 0.2)[0]
    wanted += g_slc[..., None] * naive.naive_nsa_selection(q, k, v, blocks, BLOCK, 0.2)
    out = parallel_nsa(q, k, v, g_cmp, g_slc, block_counts=5, block_size=BLOCK, scale=0.2)
    assert_within(out, wanted.double(), FP32_BOUND, (2, 3))


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"g_cmp": None}, "block_indices"),
        ({"window_size": 4}, "g_swa"),
        ({"block_size": 0}, "block_size"),
        ({"k": torch.zeros(2, 9, 2, 32)}, "k"),
        ({"k": torch.zeros(2, 8, 4, 32)}, "k"),
        ({"v": torch.zeros(2, 8, 2, 32).half()}, "v"),
        ({"v": torch.zeros(2, 8, 2, 513)}, "v"),
        ({"g_slc": torch.zeros(2, 8, 2)}, "g_slc"),
        ({"block_indices": torch.zeros(2, 8, 2, 1)}, "block_indices"),
        ({"block_counts": torch.ones(2, 8, 3).int()}, "block_counts"),
        ({"block_counts": -1}, "block_counts"),
        ({"scale": 0.0}, "scale"),
        ({"cu_seqlens": torch.tensor([0, 8])}, "q"),
        ({"cu_seqlens": (torch.tensor([0, 8]),) * 2}, "cu_seqlens"),
    ],
)
def test_refusals(changes, name):
    given = dict(zip(["q", "k", "v", "g_cmp"], draw(2, 8, "cpu"), strict=False))
    with pytest.raises(ValueError, match=f"^(sparse.nsa: )?{name}: "):
        parallel_nsa(**given | changes)


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"out": torch.ones(8, 6, 32).half()}, "out"),
        ({"out": torch.ones(1, 6, 32).expand(8, 6, 32)}, "out"),
        ({"offsets": torch.tensor([0.0, 8.0])}, "offsets"),
        ({"offsets": torch.tensor([], dtype=torch.int32)}, "offsets"),
        ({"offsets": None}, "q"),
        ({"max_blocks": -1}, "max_blocks"),
        ({"window_size": -1}, "window_size"),
        ({"block_indices": torch.zeros(8, 2, 17).int(), "block_size": 1 << 26}, "block_indices"),
    ],
)
def test_a_refusal_comes_before_any_write(changes, name):
    given = {"offsets": torch.tensor([0, 8]), "out": torch.ones(8, 6, 32)} | changes
    with pytest.raises(ValueError, match=f"^sparse.nsa: {name}: "):
        nsa(*(x[0] for x in draw(1, 8, "cpu")), **given)
    assert (given["out"] == 1).all()
