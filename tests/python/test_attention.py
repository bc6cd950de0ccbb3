"""dropforge.attention's attend and merge: what Python adds, and failures that others have had."""

import json
import math

import pytest
import torch

from attending import (
    E4M3,
    all_attended,
    assert_lse,
    assert_rows,
    attended,
    nans,
    paged,
    randn,
    requests,
    shuffled_table,
    zeros,
)
from dropforge.attention import CAUSAL, LseForm, PageLists, PageTable, Ragged, attend, merge
from mixture import compiled, replay
from real_data import real_data
from reference import ints, offsets_of


def laid_out(layout, ks, vs):
    """k, v, keys and k_lengths."""
    lengths, device = [len(k) for k in ks], ks[0].device
    if layout == "ragged":
        return torch.cat(ks), torch.cat(vs), Ragged(offsets_of(lengths, device)), None
    if layout == "batched":
        table = torch.arange(len(ks), device=device)[:, None]
        return *(paged(x, table, 160) for x in (ks, vs)), None, ints(lengths, device)
    table = shuffled_table(len(ks), 10, device)
    k, v = (paged(x, table, 16) for x in (ks, vs))
    if layout == "heads first":
        k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (k, v))
    if layout != "lists":
        return k, v, PageTable(table), ints(lengths, device)
    counts = [-(-n // 16) for n in lengths]
    pages = torch.cat([row[:count] for row, count in zip(table, counts, strict=True)])
    last = ints([(n - 1) % 16 + 1 for n in lengths], device)
    return k, v, PageLists(offsets_of(counts, device), pages, last), None


@pytest.mark.parametrize("layout", ["batched", "ragged", "table", "heads first", "lists"])
@pytest.mark.parametrize("queries", [[1, 2, 1, 1], [70, 5, 0, 3]], ids=["decode", "prefill"])
def test_layouts(device, layout, queries):
    qs = requests(queries, 6, 128, device)
    ks, vs = (requests([150, 2, 33, 0], 2, 128, device) for _ in range(2))
    k, v, keys, k_lengths = laid_out(layout, ks, vs)
    lse = nans(sum(queries), 6, device=device, dtype=torch.float32)
    options = {"window": (40, 0), "softcap": 3.0, "scale": 0.1, "sinks": torch.randn(6).to(device)}
    lengths = {"q_offsets": offsets_of(queries, device), "max_q_length": max(queries)}
    out = attend(torch.cat(qs), k, v, keys, k_lengths=k_lengths, lse=lse, **lengths, **options)
    wanted, wanted_lse = all_attended(qs, ks, vs, **options)
    assert_rows(out, wanted)
    assert_lse(lse, wanted_lse)


@pytest.mark.parametrize("limits", [{}, {"max_sms": 3}, {"backend": "general"}], ids=str)
def test_the_other_options(device, limits):
    q = randn(2, 3, 4, 128, device=device)
    ks, vs = (requests([90, 2], 2, 128, device, E4M3) for _ in range(2))
    k, v, keys, k_lengths = laid_out("table", ks, vs)
    k_scales, v_scales = torch.rand(2, 2, 2, device=device) + 0.5
    out, lse = nans(*q.shape, device=device), nans(2, 3, 4, device=device, dtype=torch.float32)
    result = attend(
        *(q, k, v, keys),
        q_lengths=ints([2, 3], device),
        k_lengths=k_lengths - 1,
        new_keys=1,
        window=CAUSAL,
        k_scales=k_scales,
        v_scales=v_scales,
        out_scale=0.25,
        out=out,
        lse=lse,
        lse_form=LseForm(base_2=True, empty=7.0),
        **limits,
    )
    assert result is out
    assert out[0, 2].isnan().all()
    ks, vs = (
        [x.double() * s[:, None] for x, s in zip(*pair, strict=True)]
        for pair in [(ks, k_scales), (vs, v_scales)]
    )
    wanted, wanted_lse = all_attended([q[0, :2], q[1]], ks, vs, window=CAUSAL)
    assert_rows(torch.cat([out[0, :2], out[1]]), wanted / 4)
    assert_lse(torch.cat([lse[0, :2], lse[1]]), wanted_lse / math.log(2), empty=7.0)


@pytest.mark.parametrize("joined", [True, False])
def test_mla(device, joined):
    q, ks = randn(2, 1, 16, 576, device=device), requests([13, 100], 1, 576, device)
    table, lengths = shuffled_table(2, 25, device), ints([13, 100], device)
    k, options = paged(ks, table, 4), {"k_lengths": lengths}
    if joined:
        out = attend(q, k, k[..., :512], PageTable(table), **options)
    else:
        (own, q_rotary), (latent, k_rotary) = (
            [y.clone() for y in x.split(512, -1)] for x in (q, k)
        )
        out = attend(own, latent, latent, PageTable(table), rotary=(q_rotary, k_rotary), **options)
    assert_rows(out, all_attended(q, ks, [x[..., :512] for x in ks])[0])


@pytest.mark.parametrize("mode", ["graph", pytest.param("inductor", marks=pytest.mark.inductor)])
def test_two_halves_and_their_merge_follow_lengths_and_tables(device, mode):
    q, sinks = randn(3, 1, 4, 128, device=device), torch.randn(4, device=device)
    k, v = randn(2, 24, 16, 2, 128, device=device)
    table, lengths = shuffled_table(3, 8, device), ints([0, 0, 0], device)

    def run(q, table, lengths):
        partials = []
        for pages, count in [(table[:, :4], lengths), (table[:, 4:], lengths - 64)]:
            lse = q.new_empty(q.shape[:-1], dtype=torch.float32)
            partials.append((attend(q, k, v, PageTable(pages), k_lengths=count, lse=lse), lse))
        lse = torch.empty_like(partials[0][1])
        out = torch.empty_like(q, dtype=torch.float32)
        return merge(partials, sinks=sinks, out=out, lse=lse), lse

    def change():
        table.copy_(shuffled_table(3, 8, device))
        lengths.copy_(ints([0, torch.randint(1, 64, ()), 128], device)[torch.randperm(3)])

    if mode == "graph":
        run(q, table, lengths)
        results = replay(device, lambda: run(q, table, lengths), change)
    else:
        function = compiled(run, mode)
        results = replay("cpu", lambda: function(q, table, lengths), change)
    for out, lse in results:
        ks, vs = (
            [x[row].flatten(0, 1)[:n] for row, n in zip(table, lengths, strict=True)]
            for x in (k, v)
        )
        wanted, wanted_lse = all_attended(q, ks, vs, sinks=sinks)
        assert_rows(out, wanted)
        assert_lse(lse, wanted_lse)


@pytest.mark.parametrize(
    ("queries", "heads", "width"), [(8, 2, 128), (8, 32, 128), (8, 2, 576), (8, 16, 576)], ids=str
)
def test_nan_that_an_earlier_call_left_in_shared_memory(device, queries, heads, width):
    def call(q, k, **options):
        return attend(q, k, k[..., :512], window=CAUSAL, **options)

    count = 300 if device == "cuda" else 1  # enough to reach every SM
    poison = (nans(count, *shape, width, device=device) for shape in [(queries, heads), (512, 1)])
    q, k = randn(1, queries, heads, width, device=device), randn(1, 77, 1, width, device=device)
    call(*poison)
    assert_rows(call(q, k), attended(q[0], k[0], k[0, ..., :512], window=CAUSAL)[0])


@pytest.mark.parametrize("queries", [1, 29])
def test_interleaved_pages_on_both_sides_of_2_to_the_31(device, queries):
    cache = torch.empty(65537, 2, 16, 8, 128, dtype=torch.bfloat16, device=device)
    assert 65536 * cache.stride(0) == 1 << 31
    q, (k, v) = randn(1, queries, 32, 128, device=device), randn(2, 29, 8, 128, device=device)
    cache[0] = cache[65535:] = math.nan
    for half, x in enumerate((k, v)):
        cache[65536, half], cache[65535, half, :13] = x.split(16)
    keys, lengths = PageTable(ints([[65536, 65535]], device)), ints([29], device)
    out = attend(q, *cache.unbind(1), keys, k_lengths=lengths, window=CAUSAL)
    assert_rows(out, attended(q[0], k, v, window=CAUSAL)[0])


@pytest.mark.parametrize("length", [1 << 10, 1 << 17])
def test_one_dominant_key_in_a_long_fp8_cache(device, length):
    """It has about half the weight, so the others' small ones must all count."""
    q = randn(1, 1, 1, 128, device=device).expand(1, 1, 4, 128).contiguous()
    k, v = torch.randn(2, 1, length, 1, 128, device=device)
    k[0, 5] = q[0, 0, 0] * (math.log(length) + 0.5) * 128**0.5 / q[0, 0, 0].float().square().sum()
    k, v = k.to(E4M3), (v + 1).to(E4M3)
    wanted, wanted_lse = attended(q[0], k[0], v[0])
    share = (q[0, 0, 0].double() @ k[0, 5, 0].double() / 128**0.5 - wanted_lse[0, 0]).exp()
    assert 0.3 < share < 0.7
    for max_sms in (0, 1):
        assert_rows(attend(q, k, v, max_sms=max_sms), wanted)


def recorded(operation):
    """The integer tensors of each workload."""
    load_file = pytest.importorskip("safetensors.torch").load_file
    root = real_data("corpus/legacy-with-blobs")
    [path] = (root / "workloads" / operation).glob("*.jsonl")
    inputs = [json.loads(line)["workload"]["inputs"] for line in path.read_text().splitlines()]
    assert inputs
    return [load_file(root / each["kv_indptr"]["path"]) for each in inputs]


def test_recorded_page_lists(device):
    """The CPU takes two requests of each batch."""
    for tensors in recorded("decode"):
        offsets, pages, last = (tensors[x] for x in ("kv_indptr", "kv_indices", "last_page_len"))
        if device == "cpu":
            offsets, last = offsets[-3:], last[-2:]
        lists = pages[offsets[0] : offsets[-1]].long().split(offsets.diff().tolist())
        used, size = torch.cat(lists).unique(), int(pages.max()) + 1
        k, v = torch.empty(2, size, 1, 8, 128, dtype=torch.bfloat16, device=device).fill_(math.nan)
        k[used], v[used] = randn(2, len(used), 1, 8, 128, device=device)
        q = randn(len(last), 1, 32, 128, device=device)
        out = attend(q, k, v, PageLists(*(x.to(device) for x in (offsets, pages, last))))
        assert_rows(out, all_attended(q, *([x[i, 0] for i in lists] for x in (k, v)))[0])


def test_recorded_offsets(device):
    for tensors in recorded("prefill"):
        offsets = tensors["qo_indptr"], tensors["kv_indptr"]
        qs = requests(offsets[0].diff().tolist(), 32, 128, device)
        ks, vs = (requests(offsets[1].diff().tolist(), 8, 128, device) for _ in range(2))
        keys, q_offsets = Ragged(offsets[1].to(device)), offsets[0].to(device)
        out = attend(*map(torch.cat, (qs, ks, vs)), keys, q_offsets=q_offsets, window=CAUSAL)
        assert_rows(out, all_attended(qs, ks, vs, window=CAUSAL)[0])


@pytest.mark.cuda
@pytest.mark.parametrize("width", [128, 64])
@pytest.mark.parametrize("queries", [6144, 24576])
@pytest.mark.parametrize("text", [None, 1024], ids=["self", "cross"])
def test_ltx_2(width, queries, text):
    q = randn(1, queries, 32, width, device="cuda")
    k, v = randn(2, 1, text or queries, 32, width, device="cuda")
    out = attend(q, k, v, out=nans(*q.shape, device="cuda"))
    assert out.isfinite().all()
    rows = [0, 127, 128, 191, 192, queries - 1, *torch.randint(queries, (42,)).tolist()]
    assert_rows(out[0, rows], attended(q[0, rows], k[0], v[0])[0])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": zeros(2, 1, 4, 640), "k": zeros(2, 8, 2, 640)}, "q: .*head size.*640"),
        ({"v": zeros(2, 8, 2, 520)}, "v: .*head size.*520"),
        ({"q": zeros(2, 1, 4, 64, dtype=E4M3)}, "q: .*float8"),
        ({"k": zeros(2, 8, 2, 64, dtype=torch.float8_e5m2)}, "k: .*e5m2"),
        ({"keys": PageTable(zeros(3, 1, dtype=torch.int32))}, "keys.pages: "),
        ({"keys": PageTable(zeros(2, dtype=torch.int32))}, "keys.pages: "),
        ({"keys": PageTable(zeros(2, 1))}, "keys.pages: "),
        ({"keys": PageLists(ints([0, 1], "cpu"), ints([0], "cpu"))}, "keys.offsets: "),
        ({"keys": zeros(2, 1, dtype=torch.int32)}, "keys: .*got Tensor"),
        ({"rotary": (zeros(2, 1, 4, 8), None)}, r"rotary\[1\]: "),
        ({"rotary": (None, zeros(2, 8, 2, 8))}, r"rotary\[0\]: "),
        ({"window": (-2, 0)}, "window.left: "),
        ({"lse": zeros(2, 4, 1, dtype=torch.float32)}, "lse: "),
        ({"backend": "fast"}, "backend: "),
    ],
)
def test_errors(changes, message):
    args = {"q": zeros(2, 1, 4, 64), "k": zeros(2, 8, 2, 64), "v": zeros(2, 8, 2, 64)}
    with pytest.raises(ValueError, match=rf"^attention\.attend: {message}"):
        attend(**args | changes)


@pytest.mark.parametrize("count", [0, 33])
def test_too_few_or_too_many_partials(count):
    with pytest.raises(ValueError, match=r"^attention\.merge: partials: "):
        merge([(zeros(1, 2, 8), zeros(1, 2, dtype=torch.float32))] * count)
