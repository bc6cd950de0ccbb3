"""compat.fla.parallel_nsa, against the definition a token at a time, and against FLA's own."""

import itertools

import pytest
import torch

from attending import randn
from choosing import attended, best
from dropforge.compat.fla import parallel_nsa
from mixture import compiled, replay
from reference import FP32_BOUND, TENSOR_CORE_BOUND, assert_within, offsets_of

BLOCK, WINDOW = 8, 11


def draw(batch, tokens, device, dtype=torch.float32, heads=(6, 2)):
    q = randn(batch, tokens, heads[0], 32, device=device, dtype=dtype)
    k, v = randn(2, batch, tokens, heads[1], 32, device=device, dtype=dtype)
    return 3 * q, k, v, *torch.rand(3, *q.shape[:-1], device=device).to(dtype)


def one_head(q, k, v, gates, count):
    """The last token of k and v, [n, 1, D], for its group's queries."""
    complete, own = len(k) // BLOCK, (len(k) - 1) // BLOCK
    pooled = [x[: complete * BLOCK].view(complete, BLOCK, 1, 32).mean(1) for x in (k, v)]
    ranks = torch.zeros(own + 1, dtype=torch.float64)
    ranks[:complete] = (q @ pooled[0][:, 0].T * 32**-0.5).softmax(1).mean(0)
    ranks[[0, max(own - 1, 0), own]] = 2
    chosen = torch.isin(torch.arange(len(k)) // BLOCK, torch.tensor(best(ranks, count)))
    branches = [pooled, (k[chosen], v[chosen]), (k[-WINDOW:], v[-WINDOW:])]
    return sum(g[:, None] * attended(q, *x)[0] for g, x in zip(gates, branches, strict=True))


def expected(inputs, lengths, counts):
    q, k, v, *gates = (x.cpu().double().flatten(0, 1) for x in inputs)
    out, heads = torch.empty_like(q), k.shape[1]
    for start, end in itertools.pairwise([0, *itertools.accumulate(lengths)]):
        for t, h in itertools.product(range(start, end), range(heads)):
            group = slice(h * q.shape[1] // heads, (h + 1) * q.shape[1] // heads)
            keys = (x[start : t + 1, h : h + 1] for x in (k, v))
            count = counts if isinstance(counts, int) else counts.flatten(0, 1)[t, h]
            out[t, group] = one_head(q[t, group], *keys, [g[t, group] for g in gates], count)
    return out.view(inputs[0].shape).to(inputs[0].device)


def test_a_batch_with_a_count_for_each_token(device):
    inputs, counts = draw(2, 75, device), torch.randint(3, 7, (2, 75, 2), device=device)
    out = parallel_nsa(*inputs, block_counts=counts, block_size=BLOCK, window_size=WINDOW)
    assert_within(out, expected(inputs, [75, 75], counts), FP32_BOUND, (2, 3))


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
        ({"cu_seqlens": torch.tensor([0, 8])}, "q"),
        ({"cu_seqlens": (torch.tensor([0, 8]),) * 2}, "cu_seqlens"),
    ],
)
def test_refusals(changes, name):
    given = dict(zip(["q", "k", "v", "g_cmp"], draw(2, 8, "cpu"), strict=False))
    with pytest.raises(ValueError, match=f"^{name}: "):
        parallel_nsa(**given | changes)
