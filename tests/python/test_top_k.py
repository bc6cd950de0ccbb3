"""sparse.top_k."""

import math
import random

import pytest
import torch

from attending import shuffled_table
from choosing import best, padded
from dropforge.sparse import Slots, top_k
from mixture import compiled, replay
from reference import ints

SPECIALS = [0.0, -0.0, math.inf, -math.inf, math.nan, -math.nan, 1e-45, -1e-45, 3e38]
DISTRIBUTIONS = {
    "normal": torch.randn,
    "equal": torch.ones,
    "negative": lambda n: -torch.rand(n),
    "rising": lambda n: torch.arange(n).float(),
    "few values": lambda n: torch.randint(-2, 3, (n,)).float(),
    "last bits": lambda n: 1 + torch.randint(3000, (n,)) * 2.0**-23,
    "any bits": lambda n: torch.randint(-(1 << 31), 1 << 31, (n,)).int().view(torch.float32),
    "lowest": lambda n: torch.full((n,), -math.inf),
    "burst": lambda n: torch.randn(n) + 1e4 * torch.rand(n) * (torch.arange(n) * 50 // n == 20),
    "specials": lambda n: torch.tensor(SPECIALS)[torch.randint(len(SPECIALS), (n,))],
}


# A width and a k for each of the ways in which an H100 or H200 takes one or two rows.
WAYS = {
    "all": (1, 1),
    "a warp": (33, 5),
    "a warp, more than its lanes": (1024, 300),
    "a block": (2049, 2048),
    "two blocks": (8320, 2048),
    "five blocks": (21001, 17000),
    "eight blocks, sifted": (80003, 300),
}
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.mark.parametrize("name", DISTRIBUTIONS)
@pytest.mark.parametrize("way", WAYS)
def test_any_distribution(device, name, way):
    width, k = WAYS[way]
    scores = torch.stack([DISTRIBUTIONS[name](width) for _ in range(2)]).to(device)
    indices = top_k(scores, k)
    assert indices.dtype == torch.int32
    assert indices.tolist() == [best(row, k) for row in scores]


def check_ranges(scores, k, starts, ends):
    """With NaN, which would win, everywhere else."""
    wanted = []
    for row, start, end in zip(scores, starts, ends, strict=True):
        row[:start], row[end:] = math.nan, math.nan
        wanted.append(padded(best(row[start:end], k), k))
    device = scores.device
    assert top_k(scores, k, ints(ends, device), starts=ints(starts, device)).tolist() == wanted


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_short_rows_of_every_size(device, dtype):
    sizes = [16, 17, 32, 128, 129, 256, 257, 512, 513, 1021]
    scores = torch.randn(len(sizes), 1024, device=device).to(dtype)
    scores[range(len(sizes)), [2 + size for size in sizes]] = 9
    check_ranges(scores, 16, [3] * len(sizes), [3 + size for size in sizes])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("step", [1, 3])
@pytest.mark.parametrize(("width", "k"), [(1101, 3), (75001, 40)], ids=["whole", "sifted"])
def test_rows_begin_and_end_anywhere(device, dtype, step, width, k):
    scores = torch.randn(4, width * step + 2, device=device).to(dtype)[:, 2::step]
    starts, ends = [0, 5, 14, 21], [width, width - 2, 19, 1090]
    scores[range(4), starts] = scores[range(4), [end - 1 for end in ends]] = 9
    check_ranges(scores, k, starts, ends)


@pytest.mark.parametrize("name", ["normal", "few values", "rising", "lowest"])
@pytest.mark.parametrize(
    ("rows", "width", "k"), [(64, 45000, 2048), (140, 12000, 64), (140, 35000, 2048)]
)
def test_rows_that_fill_the_card(device, name, rows, width, k):
    """Such rows get few blocks. All but four are empty, to be quick."""
    scores = torch.empty(rows, width, device=device)
    scores[-4:] = DISTRIBUTIONS[name](width)
    ends = [3] * (rows - 4) + [width, width * 2 // 3, k + 4, k + 3]
    check_ranges(scores, k, [3] * rows, ends)


@pytest.mark.parametrize("name", ["normal", "few values"])
@pytest.mark.parametrize(("width", "k"), [(300_000, 40_000), (3_000_000, 8)])
def test_more_than_shared_memory_holds(device, name, width, k):
    check_ranges(DISTRIBUTIONS[name](width)[None].to(device), k, [1], [width - 2])


def test_mostly_zeros_give_distinct_valid_indices(device):
    scores = torch.zeros(1, 8320, device=device)
    scores[0, 8220:] = 1 + torch.rand(100)
    assert top_k(scores, 2048).tolist() == [[*range(1948), *range(8220, 8320)]]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_row_of_a_million(device, dtype):
    scores = torch.randn(1, 1 << 20, device=device).to(dtype)
    assert top_k(scores, 2048).tolist() == [best(scores[0], 2048)]


@pytest.mark.parametrize("seed", range(40))
def test_random_ranges_groups_counts_and_pins(device, seed):
    draw = random.Random(seed)
    width, k = draw.choice([9, 70, 1500, 9000]), draw.choice([0, 3, 8, 40])
    group, pinned = draw.choice([1, 1, 3, 4]), draw.choice([(0, 0), (0, 0), (1, 2), (6, 5)])
    starts = [group * draw.choice([0, draw.randrange(width)]) for _ in range(8)]
    lengths = [-5, 0, 1 << 40, *(draw.randrange(group * width + 1) for _ in range(5))]
    counts = [draw.choice([-1, 1, 5, 99, 99]) for _ in range(8)]
    scores = torch.randn(width, 16, device=device).T[::2]
    wanted = []
    for row, start, length, count in zip(scores, starts, lengths, counts, strict=True):
        end = min(max(length, start), group * width)
        own = row[start // group : end // group].clone()
        row[: start // group], row[end // group :] = math.nan, math.nan
        own[: pinned[0]], own[max(len(own) - pinned[1], 0) :] = math.inf, math.inf
        keys = best(own, max(min(k, count), 0))
        tokens = [key * group + i for key in keys for i in range(group)]
        wanted.append(padded([*tokens, *range(len(own) * group, end - start)], (k + 1) * group - 1))
    options = {"starts": ints(starts, device), "counts": ints(counts, device), "pinned": pinned}
    indices = top_k(scores, k, ints(lengths, device, torch.int64), group=group, **options)
    assert indices.tolist() == wanted


@pytest.mark.parametrize("group", [1, 3, 4])
@pytest.mark.parametrize("page", [16, 18])
@pytest.mark.parametrize("width", [96, 1100])
@pytest.mark.parametrize("named", [False, True], ids=["in order", "requests"])
def test_indices_become_slots(device, group, page, width, named):
    scores, table = torch.randn(6, width, device=device), shuffled_table(3, 5, device)
    table[1, 0] = -1
    requests = [2, 0, 3, 1, -1, 1] if named else [0, 0, 1, 1, 2, 2]
    lengths = ints([95, 7, 50, 30, 0, 79], device)
    slots = Slots(table, page, ints(requests, device) if named else None)

    def slot(request, index):
        known = 0 <= request < 3 and 0 <= index < 5 * page
        first = table[request, index // page] * page if known else -1
        return first + index % page if first >= 0 else -1

    indices = top_k(scores, 10, lengths, group=group).tolist()
    wanted = [[slot(r, i) for i in row] for r, row in zip(requests, indices, strict=True)]
    assert top_k(scores, 10, lengths, group=group, slots=slots).tolist() == wanted


def test_no_rows_and_no_columns(device):
    assert top_k(torch.empty(0, 9, device=device), 4).shape == (0, 4)
    assert top_k(torch.empty(2, 0, device=device), 2).tolist() == [[-1, -1]] * 2


@pytest.mark.parametrize("mode", ["graph", "aot_eager"])
def test_captured_and_compiled_calls_follow_their_lengths(device, mode):
    scores, lengths = torch.randn(3, 500, device=device), ints([0, 0, 0], device)

    def run():
        return top_k(scores, 64, lengths)

    run()
    function = run if mode == "graph" else compiled(run, mode)
    for indices in replay(
        device if mode == "graph" else "cpu", function, lambda: lengths.random_(500)
    ):
        wanted = [padded(best(row[:n], 64), 64) for row, n in zip(scores, lengths, strict=True)]
        assert indices.tolist() == wanted


SCORES, TABLE = torch.zeros(4, 9), torch.zeros(3, 2, dtype=torch.int32)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"scores": SCORES[0]}, "scores: expected 2 axes"),
        ({"scores": SCORES.int()}, "scores: expected dtype"),
        ({"k": -1}, "k: expected at least 0, got -1"),
        ({"group": 0}, "group: expected at least 1, got 0"),
        ({"lengths": TABLE[0]}, r"lengths: expected shape \[4\], got \[2\]"),
        ({"starts": SCORES[:, 0]}, "starts: expected dtype int32 or int64"),
        ({"pinned": (-1, 0)}, "pinned_first: expected 0 to"),
        ({"out": torch.zeros(4, 2, dtype=torch.int64)}, "out: expected dtype int32"),
        ({"out": TABLE}, r"out: expected shape \[4, 2\], got \[3, 2\]"),
        ({"slots": Slots(TABLE, 16)}, "slots.page_table: expected a number of rows that divides 4"),
        ({"slots": Slots(TABLE[:2], 0)}, "page_size: expected 1 to"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises(ValueError, match=f"^sparse.top_k: {message}"):
        top_k(**{"scores": SCORES, "k": 2} | changes)
