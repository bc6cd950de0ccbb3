"""The indexer's scores and choices, under our names and DeepGEMM's."""

import math

import pytest
import torch

from attending import E4M3, nans, randn, shuffled_table
from choosing import best, packed, padded, scored, with_gaps, within
from dropforge.compat import deep_gemm
from dropforge.sparse import Indexer, Slots, score, select, topk
from mixture import compiled
from reference import FP32_BOUND, assert_within, ints


def assert_scores(actual, wanted):
    assert torch.equal(actual == -math.inf, wanted == -math.inf)
    assert_within(
        actual.nan_to_num(math.nan, neginf=0), wanted.nan_to_num(neginf=0), FP32_BOUND, (1,)
    )


def queries(*shape, device):
    """With their weights, of either sign."""
    return randn(*shape, 128, device=device).to(E4M3), torch.randn(shape, device=device).flatten(
        0, -2
    )


@pytest.mark.parametrize("heads", [1, 17, 64])
def test_prefill(device, heads):
    q, weights = queries(5, heads, device=device)
    k, scales = randn(700, 128, device=device).to(E4M3), torch.rand(700, device=device)
    starts, ends = ints([0, 100, -3, 300, 40], device), ints([700, 400, 290, 9999, 30], device)
    wanted = within(scored(q, k.double() * scales[:, None], weights), starts, ends)
    assert_scores(deep_gemm.fp8_mqa_logits(q, (k, scales), weights, starts, ends), wanted)

    short = deep_gemm.fp8_mqa_logits(q, (k, scales), weights, starts, ends, max_seqlen_k=350)
    rows = [row[max(start, 0) :][:350] for row, start in zip(wanted, starts, strict=True)]
    assert_scores(short, torch.stack(rows))


@pytest.mark.parametrize("next_n", [1, 2, 3])
@pytest.mark.parametrize("each", [False, True], ids=["last lengths", "all lengths"])
def test_paged_decode(device, next_n, each):
    q, weights = queries(3, next_n, 32, device=device)
    table, lengths = shuffled_table(3, 5, device), [320, 131, 200]
    keys = torch.randn(15, 64, 128, device=device)
    keys[table[1, 2], 3:], keys[table[1, 3:]] = math.nan, math.nan
    cache, held = packed(keys, 132)
    ends = ints([[n - next_n + 1 + i for i in range(next_n)] for n in lengths], device)
    given = ends if each else ends[:, -1]
    plan = deep_gemm.get_paged_mqa_logits_metadata(given, 64, 132)
    out = deep_gemm.fp8_paged_mqa_logits(
        q, with_gaps(cache), weights, given, table, plan, 320, True
    )
    rows = [
        scored(*x)
        for x in zip(q, held[table.long()].view(3, 320, 128), weights.view(3, -1, 32), strict=True)
    ]
    assert_scores(out, within(torch.cat(rows), 0 * ends.flatten(), ends.flatten()))


def test_columns_outside_a_range_may_be_left_alone(device):
    indexer = Indexer(randn(2, 4, 64, device=device), randn(3, 8, 1, 64, device=device))
    out = nans(2, 30, device=device, dtype=torch.float32)
    score(indexer, out, ints([99, 22], device), starts=ints([0, 8], device), group=4, clean=False)
    assert (~out.isnan()).nonzero().tolist() == [[0, j] for j in range(24)] + [
        [1, 2],
        [1, 3],
        [1, 4],
    ]


def test_a_page_that_does_not_exist_scores_minus_infinity(device):
    table = ints([[1, -1, 2, 0]], device)
    indexer = Indexer(
        randn(1, 4, 64, device=device), randn(2, 3, 1, 64, device=device), page_table=table
    )
    out = score(indexer, torch.empty(1, 12, device=device))
    assert out.isfinite()[0].tolist() == [True] * 3 + [False] * 6 + [True] * 3


def test_a_choice_of_pooled_keys_through_two_tables(device):
    q, k = randn(7, 4, 128, device=device), randn(20, 16, 1, 128, device=device)
    pooled_table, token_table = shuffled_table(2, 10, device), shuffled_table(2, 20, device)
    requests, lengths = (
        ints([1, 1, 0, 1, 0, 0, 0], device),
        ints([640, 639, 2, 130, 131, 132, 401], device),
    )
    indexer = Indexer(q, k, page_table=pooled_table, requests=requests, scale=128**-0.5)
    scores = score(indexer, torch.empty(7, 160, device=device), lengths, group=4)
    rows = [
        scored(x[None], k[pooled_table[r].long()].view(160, 128))
        for x, r in zip(q, requests, strict=True)
    ]
    assert_scores(scores, within(torch.cat(rows) * 128**-0.5, 0 * lengths, lengths // 4))

    options = {"group": 4, "slots": Slots(token_table, 32, requests)}
    wanted = topk(scores, 32, lengths, **options)
    assert torch.equal(select(indexer, 32, lengths, **options), wanted)
    assert torch.equal(compiled(lambda: select(indexer, 32, lengths, **options))(), wanted)


def test_scores_are_made_in_pieces(device):
    """Rows have room for 2^24 keys, so two fit in a piece."""
    q, k = randn(5, 2, 16, device=device), randn(1, 1 << 12, 1, 16, device=device)
    table = torch.zeros(5, 1 << 12, dtype=torch.int32, device=device)
    starts, lengths = ints([0, 7, 100, 0, 9], device), ints([300, 400, 500, 5, 700], device)
    weights, counts = torch.rand(5, 2, device=device), ints([20, 20, 9, 20, 1], device)
    indexer = Indexer(q, k, weights=weights, page_table=table)
    rows = zip(scored(q, k.view(-1, 16), weights), starts, lengths, counts, strict=True)
    wanted = [padded(best(row[start:end], count), 20) for row, start, end, count in rows]
    assert select(indexer, 20, lengths, starts=starts, counts=counts).tolist() == wanted


Q, K = torch.zeros(4, 2, 8), torch.zeros(3, 5, 1, 8)


@pytest.mark.parametrize(
    ("indexer", "message"),
    [
        (Indexer(Q[:, 0], K), "q: expected 3 axes"),
        (Indexer(Q, K[..., :4]), "k: expected one head of q's 8 columns"),
        (Indexer(Q, K.expand(3, 5, 2, 8)), "k: expected one head"),
        (Indexer(Q, K.byte()), "k: expected a packed cache"),
        (Indexer(Q, K, k_scales=Q[0]), r"k_scales: expected shape \[3, 5\]"),
        (Indexer(Q, K, weights=Q[0]), r"weights: expected shape \[4, 2\]"),
        (Indexer(Q, K, page_table=Q[0, 0].int()), "page_table: expected 2 axes"),
        (Indexer(Q, K, page_table=Q[0].int(), requests=Q[0, 0].int()), "requests: expected shape"),
        (Indexer(Q, K, scale=math.nan), "scale: expected a finite number"),
    ],
)
def test_refusals(indexer, message):
    with pytest.raises(ValueError, match=f"^sparse.score: {message}"):
        score(indexer, torch.empty(4, 15))
    with pytest.raises(ValueError, match=f"^sparse.select: {message}"):
        select(indexer, 3)
