"""The indexer's scores and choices, under our names and DeepGEMM's."""

import math

import pytest
import torch

from attending import E4M3, nans, randn, shuffled_table
from choosing import best, packed, padded, scored, with_gaps, within
from dropforge.compat import deep_gemm
from dropforge.sparse import Indexer, Slots, score, select, top_k
from mixture import compiled
from narrow import FP8_BOUND
from reference import FP32_BOUND, TENSOR_CORE_BOUND, assert_within, ints

BF16, FP16 = torch.bfloat16, torch.float16
HOPPER_BOUNDS = {E4M3: FP8_BOUND, BF16: TENSOR_CORE_BOUND, FP16: TENSOR_CORE_BOUND}


def assert_scores(actual, wanted, products=E4M3):
    """`products` is the dtype that Hopper's tensor cores take, or None if they do not serve."""
    hopper = actual.is_cuda and torch.cuda.get_device_capability() == (9, 0)
    limit = HOPPER_BOUNDS.get(products, FP32_BOUND) if hopper else FP32_BOUND
    actual, wanted = actual.cpu(), wanted.cpu()
    assert torch.equal(actual == -math.inf, wanted == -math.inf)
    assert torch.equal(actual.isnan(), wanted.isnan())
    assert_within(actual.nan_to_num(neginf=0), wanted.nan_to_num(neginf=0), limit, (1,))


def expected_row(indexer, held, row, keys):
    """The scores of some of a row's keys. `held` is the cache's values, with their scales."""
    q, _, _, weights, lse, table, requests, scale = indexer
    pages, rows = keys // held.shape[1], keys % held.shape[1]
    if table is not None:
        request = row // (len(q) // len(table)) if requests is None else int(requests[row])
        pages = table[request].cpu()[pages] if 0 <= request < len(table) else pages * 0 - 1
    exists = (pages >= 0) & (pages < len(held))
    s = scale * held[pages * exists, rows, 0] @ q[row].cpu().double().T
    heads = s.relu() if lse is None else (s - lse[row].cpu()).exp()
    return (heads * (1 if weights is None else weights[row].cpu())).sum(1).where(exists, -math.inf)


def check(indexer, starts, ends, *, held=None, columns=None, general=False, **options):
    """Compares all of `out`, and the NaN around it. Ranges are lists. Returns the scores."""
    q, k, table, device = indexer.q, indexer.k, indexer.page_table, indexer.q.device
    if held is None:
        scales = 1 if indexer.k_scales is None else indexer.k_scales[..., None, None]
        held = k.double() * scales
    held, keys = held.cpu(), k.shape[1] * (len(k) if table is None else table.shape[1])
    columns, group = columns or keys, options.get("group", 1)
    wanted = torch.full((len(q) + 2, columns + 3), math.nan, dtype=torch.float64)
    if options.get("clean", True):
        wanted[1:-1, 1:-2] = -math.inf
    for row, (start, end) in enumerate(zip(starts, ends, strict=True)):
        first = max(start // group, 0)
        origin = first if options.get("from_start") else 0
        seen = torch.arange(first, max(min(end // group, keys, origin + columns), first))
        wanted[1 + row, 1 + seen - origin] = expected_row(indexer, held, row, seen)
    whole = nans(*wanted.shape, device=device, dtype=torch.float32)
    out = whole[1:-1, 1:-2]
    score(indexer, ints(ends, device), starts=ints(starts, device), **options, out=out)
    assert_scores(whole, wanted, None if general else q.dtype)
    return out


def contiguous(rows, heads, keys, dtype, device, width=128):
    return Indexer(
        randn(rows, heads, width, device=device, dtype=dtype),
        randn(1, keys, 1, width, device=device, dtype=dtype),
        weights=torch.randn(rows, heads, device=device),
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


@pytest.mark.parametrize(
    ("dtype", "heads", "rows"),
    [
        *((E4M3, heads, 1) for heads in (3, 32, 64, 100)),
        *((E4M3, *shape) for shape in [(16, 4), (16, 35), (20, 17), (64, 9), (128, 4)]),
        *((BF16, *shape) for shape in [(1, 5), (4, 70), (7, 27), (16, 19), (20, 9), (64, 4)]),
        (FP16, 4, 21),
    ],
    ids=str,
)
def test_rows_of_any_heads_share_keys(device, dtype, heads, rows):
    starts, ends = [69 - 7 * t % 70 for t in range(rows)], [150 - t for t in range(rows)]
    check(contiguous(rows, heads, 150, dtype, device), starts, ends)


@pytest.mark.parametrize("form", ["packed", "scaled", "bf16"])
@pytest.mark.parametrize(("page_size", "next_n"), [(1, 1), (3, 2), (4, 7), (24, 3), (256, 5)])
def test_pages_of_any_size_among_junk(device, form, page_size, next_n):
    lengths, width = [250, 70, 131], -(-260 // page_size)
    table = shuffled_table(3, width, "cpu").long()
    keys = torch.full((3 * width, page_size, 128), math.nan)
    for pages, length in zip(table, lengths, strict=True):
        t = torch.arange(length)
        keys[pages[t // page_size], t % page_size] = torch.randn(length, 128)
    table[0, 100 // page_size], table[0, 200 // page_size], table[2, 1] = -1, 1 << 32, len(keys)
    keys, held, scales = keys.to(device), None, None
    dtype = BF16 if form == "bf16" else E4M3
    if form == "packed":
        k, held = packed(keys, 132)
    else:
        k = keys[:, :, None].to(dtype)
        scales = keys[..., 0].clone() if form == "scaled" else None
    q, _, _, weights, *_ = contiguous(3 * next_n, 17, 1, dtype, device)
    ends = [length - i for length in lengths for i in range(next_n)]
    indexer = Indexer(q, k, scales, weights, page_table=table.to(device))
    check(indexer, [0] * len(ends), ends, held=held)


@pytest.mark.parametrize("dtype", [E4M3, BF16], ids=str)
def test_rows_of_any_requests(device, dtype):
    requests = [2, 2, 2, 0, 1, 1, -1, 3, 1, 0, 0, 0, 0, 0, 0, 0, 2]
    indexer = contiguous(len(requests), 4, 1, dtype, device)._replace(
        k=randn(30, 16, 1, 128, device=device, dtype=dtype),
        page_table=shuffled_table(10, 3, device).T,
        requests=ints(requests, device),
    )
    ends = [640, 300, 641, 500, 0, 201, 99, 99, 9999, *range(400, 407), -5]
    check(indexer, [0] * 10 + [256] * 7, ends, group=4)


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize(("heads", "width"), [(16, 128), (3, 40)])
def test_probabilities_of_one_key_head(device, dtype, heads, width):
    q = randn(30, 2 * heads, width, device=device, dtype=dtype)[:, heads:]
    k = randn(1, 200, 3, width, device=device, dtype=dtype)[:, :, 1:2]
    lse = torch.randn(30, 2 * heads, device=device)[:, heads:]
    indexer = Indexer(q, k, lse=lse, scale=width**-0.5)
    starts, ends = [0] * 17 + [90] * 13, [*range(73, 90), *range(188, 201)]
    check(indexer, starts, ends)
    check(indexer._replace(lse=lse.to(dtype), weights=torch.randn_like(lse)), starts, ends)


@pytest.mark.parametrize("dtype", [E4M3, BF16], ids=str)
@pytest.mark.parametrize("page_size", [5, 32])
def test_scales_of_any_sign_and_dtype(device, dtype, page_size):
    """With no table, the pages follow one another."""
    q, _, _, weights, *_ = contiguous(3, 5, 1, dtype, device, width=48)
    k = randn(7, page_size, 1, 64, device=device, dtype=dtype)
    k[..., 48:] = nans(1, device=device, dtype=dtype)
    scales = randn(page_size, 7, device=device, dtype=FP16).T
    check(Indexer(q, k[..., :48], scales, weights.to(BF16), scale=-0.3), [0] * 3, [999] * 3)


@pytest.mark.parametrize("dtype", [E4M3, BF16], ids=str)
def test_nan_shows_only_where_it_is_used(device, dtype):
    indexer = contiguous(4, 5, 100, dtype, device)
    scales = torch.ones(1, 100, device=device)
    indexer.k[0, 70, 0, 9] = indexer.q[3, 4, 0] = nans(1, device=device, dtype=dtype)[0]
    scales[0, 11] = math.nan
    out = check(indexer._replace(k_scales=scales), [0, 12, 0, 0], [100, 70, 70, 50])
    assert out.isnan().sum(1).tolist() == [2, 0, 1, 50]


@pytest.mark.parametrize("clean", [False, True])
@pytest.mark.parametrize("from_start", [False, True])
@pytest.mark.parametrize("columns", [90, 9000])
def test_any_number_of_columns(device, clean, from_start, columns):
    starts, ends = [0, 30, 150, 60, 300, -1], [200, 180, 999, 20, 400, 64]
    indexer = contiguous(6, 4, 200, BF16, device)
    check(indexer, starts, ends, columns=columns, clean=clean, from_start=from_start)


@pytest.mark.parametrize(("dtype", "heads"), [(E4M3, 33), (BF16, 17)], ids=str)
def test_long_rows_beside_short_ones(device, dtype, heads):
    """On Hopper, each block laps its ring of keys, with one, two or three panels of queries."""
    starts = [0] * 18
    ends = [50_000, 20, 0, 0, 0, 0, 30, 40, 50_000, 0, 0, 0, 50, 60, 70, 80, 50_000, 90]
    check(contiguous(18, heads, 50_000, dtype, device, width=16), starts, ends, clean=False)


def test_long_ragged_decode(device):
    cache, held = packed(torch.randn(9, 64, 128, device=device), 132)
    q, weights = queries(4, 2, device=device)
    table = torch.randint(-1, 9, (4, 1500), dtype=torch.int32, device=device)
    indexer = Indexer(q, cache, weights=weights, page_table=table)
    check(indexer, [0] * 4, [96_000, 100, 0, 33_333], held=held)


@pytest.mark.parametrize("apart", [False, True], ids=["causal", "apart"])
def test_many_rows(device, apart):
    """More than a block looks at. Where neighbours share no key, a block makes many passes."""
    starts = [t % 3 * 40 * apart for t in range(1300)]
    ends = [start + 40 if apart else 20 + t // 8 for t, start in enumerate(starts)]
    check(contiguous(1300, 3, 190, BF16, device, width=16), starts, ends)


@pytest.mark.parametrize(("dtype", "heads"), [(E4M3, 32), (E4M3, 64), (BF16, 16)], ids=str)
def test_a_row_has_the_same_bits_alone(device, dtype, heads):
    indexer = contiguous(7, heads, 130, dtype, device)
    together = check(indexer, [0] * 7, [130] * 7)
    for rows in slice(5, 6), slice(3, 7):
        some = indexer._replace(q=indexer.q[rows], weights=indexer.weights[rows])
        assert torch.equal(score(some, out=torch.empty_like(together[rows])), together[rows])


@pytest.mark.parametrize("page_size", [3, 8])
def test_offsets_past_32_bits(device, page_size):
    cache, held = packed(torch.randn(2, page_size, 128, device=device), 132)
    memory = torch.empty((1 << 32) + 4096, dtype=torch.uint8, device=device)
    far = memory.as_strided(cache.shape, (1 << 32, 132, 132, 1)).copy_(cache)
    out = memory[2048:].view(torch.float32).as_strided((2, 2 * page_size), (1 << 30, 1))
    q, weights = queries(2, 16, device=device)
    score(Indexer(q, far, weights=weights), out=out)
    assert_scores(out, scored(q, held.view(-1, 128), weights))


def test_what_tensor_cores_do_not_take(device):
    fp8, bf16 = (contiguous(2, 4, 70, dtype, device) for dtype in (E4M3, BF16))
    cache, held = packed(torch.randn(1, 70, 128, device=device), 132)
    scales, ranges = torch.randn(1, 70, device=device), ([0, 5], [70, 60])
    for indexer in [
        contiguous(2, 4, 70, torch.float32, device),
        contiguous(2, 129, 70, E4M3, device, width=16),
        contiguous(2, 65, 70, BF16, device, width=16),
        contiguous(2, 4, 70, BF16, device, width=136),
        contiguous(2, 4, 70, BF16, device, width=12),
        bf16._replace(k=fp8.k),
        bf16._replace(k=randn(1, 70, 1, 256, device=device)[..., ::2]),
        bf16._replace(q=randn(2, 4, 129, device=device)[..., 1:]),
        fp8._replace(lse=fp8.weights, scale=0.1),
    ]:
        check(indexer, *ranges, general=True)
    scaled = held * scales[..., None, None]
    check(fp8._replace(k=cache, k_scales=scales), *ranges, held=scaled, general=True)
    by_columns = score(bf16, out=torch.empty(70, 2, device=device).T)
    assert_scores(by_columns, scored(bf16.q, bf16.k[0, :, 0], bf16.weights), None)


def test_a_cache_that_repeats_itself(device):
    indexer = contiguous(2, 4, 64, BF16, device)
    check(indexer._replace(k=indexer.k.expand(3, -1, -1, -1)), [0, 5], [192, 150])


def test_columns_outside_a_range_may_be_left_alone(device):
    indexer = Indexer(randn(2, 4, 64, device=device), randn(3, 8, 1, 64, device=device))
    out = nans(2, 30, device=device, dtype=torch.float32)
    score(
        indexer, ints([99, 22], device), starts=ints([0, 8], device), group=4, clean=False, out=out
    )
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
    out = score(indexer, out=torch.empty(1, 12, device=device))
    assert out.isfinite()[0].tolist() == [True] * 3 + [False] * 6 + [True] * 3


def test_a_choice_of_pooled_keys_through_two_tables(device):
    q, k = randn(7, 4, 128, device=device), randn(20, 16, 1, 128, device=device)
    pooled_table, token_table = shuffled_table(2, 10, device), shuffled_table(2, 20, device)
    requests, lengths = (
        ints([1, 1, 0, 1, 0, 0, 0], device),
        ints([640, 639, 2, 130, 131, 132, 401], device),
    )
    indexer = Indexer(q, k, page_table=pooled_table, requests=requests, scale=128**-0.5)
    scores = score(indexer, lengths, group=4, out=torch.empty(7, 160, device=device))
    rows = [
        scored(x[None], k[pooled_table[r].long()].view(160, 128))
        for x, r in zip(q, requests, strict=True)
    ]
    assert_scores(scores, within(torch.cat(rows) * 128**-0.5, 0 * lengths, lengths // 4), BF16)

    options = {"group": 4, "slots": Slots(token_table, 32, requests)}
    wanted = top_k(scores, 32, lengths, **options)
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
        score(indexer, out=torch.empty(4, 15))
    with pytest.raises(ValueError, match=f"^sparse.select: {message}"):
        select(indexer, 3)
