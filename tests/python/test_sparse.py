"""Attention over chosen keys, and its caches."""

import itertools
import math

import pytest
import torch

from attending import E4M3, nans, randn
from choosing import WIDTHS, attended, chosen_keys, packed, some_slots, stacked, with_gaps
from dropforge import attention
from dropforge.compat import flash_mla
from dropforge.sparse import Selection, append, attend, pool
from mixture import compiled, replay
from reference import TENSOR_CORE_BOUND, assert_within, ints
from rowing import assert_rows

every_format = pytest.mark.parametrize("size", WIDTHS)


def assert_attended(out, wanted):
    assert_within(out, wanted, TENSOR_CORE_BOUND, (-1,))


def assert_logarithms(actual, wanted):
    torch.testing.assert_close(actual.double(), wanted, rtol=1e-5, atol=1e-5)


@every_format
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("page_size", [1, 2, 64])
def test_packed_tokens_have_the_references_bytes(device, size, dtype, page_size):
    count = 3 * page_size
    x = torch.randn(count, WIDTHS[size]) * torch.logspace(-7, 5, count)[:, None]
    x[1, :128], x[2, :16] = 0, torch.tensor([448, 3.5, 2.5, 0.25] * 4)
    x = x.to(device, dtype)
    wanted, held = packed(x.view(3, page_size, -1), size)
    cache, order = with_gaps(torch.full_like(wanted, 0xFF)), torch.randperm(count, device=device)
    append(x[order], order, cache)
    assert torch.equal(cache, wanted)
    assert torch.equal(cache._base, with_gaps(wanted)._base)
    read = pool(cache, order[:, None], out=torch.empty(count, 1, WIDTHS[size], device=device))
    assert torch.equal(read, held.flatten(0, 1)[order].float())


@every_format
def test_slots_out_of_range_are_not_written_and_nan_stays_nan(device, size):
    cache = torch.zeros(2, 4, 1, size, dtype=torch.uint8, device=device)
    x = randn(4, WIDTHS[size], device=device)
    append(x, ints([-1, 8, 1 << 32, -(1 << 40)], device, torch.int64), cache)
    assert not cache.any()
    x[0, 3], x[1, 3] = math.nan, math.inf
    slots = ints([0, 1, 2, 7], device)
    append(x, slots, cache)
    read = pool(cache, slots[:, None], out=torch.empty_like(x[:, None]))
    assert read.isnan().any(-1).flatten().tolist() == [True, True, False, False]


def test_pooling_skips_what_is_out_of_range(device):
    cache = randn(3, 2, 5, 128, device=device).transpose(1, 2)
    slots = ints([[0, 1, 2, 3], [14, -1, 15, 6], [-1] * 4], device)
    wanted = [chosen_keys(cache, row).mean(0).nan_to_num() for row in slots]
    assert_rows(pool(cache, slots), torch.stack(wanted))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_every_key_is_dense_attention(device, dtype):
    q = randn(2, 9, 6, 128, device=device, dtype=dtype)
    k, v = randn(2, 2, 70, 2, 128, device=device, dtype=dtype)
    order = some_slots(2, 9, 2, 70, among=70, device=device)
    starts = ints([[0], [70]], device).expand(2, 9)
    ends = starts + torch.arange(62, 71, device=device)
    out = attend(q, Selection(k, order, v, starts=starts, ends=ends))
    wanted = attention.attend(q.float(), k.float(), v.float(), window=attention.CAUSAL)
    assert_attended(out, wanted.double())


@pytest.mark.parametrize(("heads", "count"), [(8, 1), (16, 100), (128, 33), (3, 2048)])
@pytest.mark.parametrize("width", [576, 512])
def test_prefill_skips_indices_that_are_no_slot(device, heads, count, width):
    q, kv = randn(4, heads, width, device=device), randn(2100, 1, width, device=device)
    indices, sinks = (
        some_slots(4, 1, count, among=2099, device=device),
        torch.randn(heads, device=device),
    )
    indices[1, 0, ::3], indices[2, 0, 1::2], indices[3] = -1, 2100, -1
    lengths = ints([count // 2, count + 9, count, count], device)
    indices[0, 0, count // 2 :], kv[2099] = 2099, math.nan
    sinks[0], sinks[1] = math.inf, -math.inf
    out, peak, lse = flash_mla.flash_mla_sparse_fwd(q, kv, indices, 0.1, 512, sinks, lengths)
    keys = [chosen_keys(kv[None], row[0, :n]) for row, n in zip(indices, lengths, strict=True)]
    wanted = stacked(attended(x, k, k[..., :512], 0.1, sinks) for x, k in zip(q, keys, strict=True))
    assert_attended(out, wanted[0])
    assert_logarithms(lse, wanted[1].where(wanted[1].isfinite(), math.inf))
    assert_logarithms(peak, wanted[2])


@pytest.mark.parametrize(
    ("sizes", "batch", "queries", "heads", "count"),
    [
        ((656,), 2, 2, 16, 130),
        ((584,), 7, 1, 32, 256),
        ((584,), 7, 1, 32, 192),
        ((584, 584), 33, 2, 8, 20),
        ((528, 528), 2, 1, 64, 40),
        ((528, 288), 2, 3, 8, 70),
    ],
)
def test_decode_over_packed_caches(device, sizes, batch, queries, heads, count):
    """Indices past a length name a token that is NaN."""
    q, sinks = (
        randn(batch, queries, heads, WIDTHS[sizes[0]], device=device),
        torch.randn(heads, device=device),
    )
    given, keys = [], []
    for size, page_size in zip(sizes, [64, 2], strict=False):
        x = torch.randn(320 // page_size, page_size, WIDTHS[size], device=device)
        x[-1, -1] = math.nan
        cache, held = packed(x, size)
        lengths = torch.randint(count + 1, (batch,), dtype=torch.int32, device=device)
        lengths[0], lengths[1] = count, 0
        indices = some_slots(batch, queries, count, among=319, device=device)
        indices[..., 4::7] = -1
        stale = torch.arange(count, device=device) >= lengths[:, None, None]
        given += [with_gaps(cache).view(E4M3), indices.masked_fill(stale, 319), lengths]
        keys.append(
            [chosen_keys(held, row) for row in indices.masked_fill(stale, -1).flatten(0, 1)]
        )
    names = "k_cache indices topk_length extra_k_cache extra_indices_in_kvcache extra_topk_length"
    out, lse = flash_mla.flash_mla_with_kvcache(
        q,
        block_table=None,
        cache_seqlens=None,
        head_dim_v=512,
        tile_scheduler_metadata=flash_mla.get_mla_metadata()[0],
        is_fp8_kvcache=True,
        attn_sink=sinks,
        **dict(zip(names.split(), given, strict=False)),
    )
    rows = zip(q.flatten(0, 1), map(torch.cat, zip(*keys, strict=True)), strict=True)
    wanted, wanted_lse, _ = stacked(attended(x, k, k[..., :512], None, sinks) for x, k in rows)
    assert_attended(out.flatten(0, 1), wanted)
    assert_logarithms(lse.mT.flatten(0, 1), wanted_lse.where(wanted_lse.isfinite(), math.inf))


@pytest.mark.parametrize("heads", [8, 64])
def test_scales_that_are_no_powers_of_two(device, heads):
    """The format allows them. Hopper's kernel for many heads then rounds each value to bfloat16."""
    cache, held = packed(torch.randn(2, 64, 576, device=device), 656)
    factors = 1 + torch.rand(2, 64, 1, 4, device=device)
    cache[..., 512:528].view(torch.float32).mul_(factors)
    held[..., :512] *= factors.repeat_interleave(128, -1)
    q, indices = randn(1, heads, 576, device=device), some_slots(1, 1, 99, among=128, device=device)
    rounds = heads > 16 and device == "cuda" and torch.cuda.get_device_capability() == (9, 0)
    k = chosen_keys(held.float().bfloat16() if rounds else held, indices[0, 0])
    lse, wanted = torch.empty(1, heads, device=device), attended(q[0], k, k[..., :512])
    assert_attended(attend(q, Selection(cache, indices), lse=lse)[0], wanted[0])
    assert_logarithms(lse[0], wanted[1])


@pytest.mark.parametrize("size", [656, 584, 528, 288])
@pytest.mark.parametrize("heads", [4, 20])
def test_packed_tokens_are_read_exactly(device, size, heads):
    """A query with one key returns its value: here codes of all sizes, under scales far apart."""
    x = torch.randn(1, 16, WIDTHS[size]) * torch.logspace(-30, 30, 16)[:, None]
    cache, held = packed((x * torch.rand_like(x) ** 8).to(device), size)
    q = torch.zeros(16, heads, WIDTHS[size], dtype=torch.bfloat16, device=device)
    out = attend(q, Selection(cache, torch.arange(16, device=device).view(16, 1, 1)))
    assert torch.equal(out.double(), held[0, ..., :512].expand_as(out))


@pytest.mark.parametrize("heads", [16, 64])
@pytest.mark.parametrize("place", [0, 150, 299])
def test_a_huge_value_of_no_weight_hides_no_small_ones(device, heads, place):
    x = torch.randn(1, 300, 576) * torch.tensor([1e-3] * 512 + [1] * 64)
    x[0, place, :512], x[0, place, 512] = 1e30, -1e4
    cache, held = packed(x.to(device), 656)
    q = randn(1, heads, 576, device=device)
    q[..., :512], q[..., 512] = 0, 1
    out = attend(q, Selection(cache, torch.arange(300, device=device)[None, None]))
    assert_attended(out[0], attended(q[0], held[0], held[0, ..., :512])[0])


def test_a_peak_that_creeps_up_over_keys_whose_scales_are_zero(device):
    place = torch.arange(56320, device=device)
    cache = torch.zeros(1, len(place), 1, 656, dtype=torch.uint8, device=device)
    cache[..., :512] = 0x38  # 1.0
    values = (place % 7040 < 64).float()
    cache[0, :, 0, 512:528].view(torch.float32)[:] = values[:, None]
    rotary = cache[0, :, 0, 528:].view(torch.bfloat16)
    rotary[:, 0], rotary[:, 1] = place // 256, place % 256 / 256
    q = torch.zeros(1, 1, 576, dtype=torch.bfloat16, device=device)
    q[..., 512:514] = 1
    peak = torch.empty(1, 1, device=device)
    out = attend(q, Selection(cache, place[None, None]), scale=0.01, max_logits=peak)
    wanted = (place.double() * 0.01 / 256).softmax(0) @ values.double()
    assert_attended(out, wanted.expand_as(out))


@pytest.mark.parametrize("size", [656, 584, 528])
def test_a_nan_code_shows_only_where_it_is_chosen(device, size):
    cache, _ = packed(torch.randn(1, 2, WIDTHS[size], device=device), size)
    cache[0, 0, 0, 77] = 0x7F
    out = attend(
        randn(2, 8, WIDTHS[size], device=device), Selection(cache, ints([[[0]], [[1]]], device))
    )
    assert out[0].isnan().all()
    assert out[1].isfinite().all()


def test_runs_of_many_tokens_some_of_which_have_none(device):
    """Enough for neighbours to share a block on Hopper. Slots that no token has hold NaN."""
    q, k = randn(1600, 2, 64, device=device), randn(1, 300, 1, 64, device=device)
    v = randn(1, 300, 1, 40, device=device)
    k[:, 250:], v[:, 250:] = math.nan, math.nan
    indices = some_slots(1600, 1, 2, among=7, device=device).long()
    indices[100:150], indices[150:160], indices[-30:] = -1, 1 << 32, -1
    ends = torch.randint(251, (1600,), device=device)
    out = attend(q, Selection(k, indices, v, ends=ends, run=40))
    slots = torch.arange(250, device=device)
    seen = (slots // 40 == indices.mT).any(1) & (slots < ends[:, None])
    scores = (q.double() @ k[0, :250, 0].double().T / 8).where(seen[:, None], -math.inf)
    assert_attended(out, scores.softmax(-1).nan_to_num() @ v[0, :250, 0].double())


@pytest.mark.parametrize("run", [2, 3, 64, 100, 1 << 28])
def test_runs_between_starts_and_ends(device, run):
    q, (k, v) = randn(5, 32, 128, device=device), randn(2, 50, 9, 2, 128, device=device)
    indices = ints([[[2, 0, -1, 1], [1, 1, 4, 1 << 30]]] * 5, device)
    starts, ends = [0, 7, 440, -1, 30], [999, 230, 999, 999, 20]
    keys = Selection(k, indices, v, starts=ints(starts, device), ends=ints(ends, device), run=run)
    out = attend(q, keys).unflatten(1, (2, 16))
    for token, head in itertools.product(range(5), range(2)):
        start, end = starts[token], min(ends[token], 450) if starts[token] >= 0 else 0
        firsts = [start + i * run for i in indices[token, head].tolist() if i >= 0]
        slots = ints([j for i in firsts for j in range(i, min(i + run, end))], device)
        own = [chosen_keys(x[:, :, head : head + 1], slots) for x in (k, v)]
        assert_attended(out[token, head], attended(q[token].chunk(2)[head], *own)[0])


@pytest.mark.parametrize("heads", [16, 64])
@pytest.mark.parametrize("falling", [False, True])
def test_scores_that_keep_rising_or_falling(device, heads, falling):
    q, kv = randn(1, heads, 576, device=device), randn(1, 700, 1, 576, device=device)
    q[..., -1], kv[0, :, 0, -1] = 8, torch.linspace(-300, 300, 700)
    order = torch.arange(700, device=device)
    out = attend(q, Selection(kv, (order.flip(0) if falling else order)[None, None]))
    k = kv[0].double()
    assert_attended(out[0], attended(q[0], k, k[..., :512])[0])


@pytest.mark.parametrize("heads", [16, 40])
def test_rotary_columns_apart_and_the_lse_in_base_2(device, heads):
    q, kv = randn(3, heads, 576, device=device), randn(5, 64, 1, 576, device=device)
    indices, lse = (
        some_slots(3, 1, 90, among=320, device=device),
        torch.empty(3, heads, device=device),
    )
    keys = Selection(kv[..., :512].clone(), indices, k_rotary=kv[..., 512:].clone())
    form = attention.LseForm(base_2=True)
    out = attend(q[..., :512], keys, q_rotary=q[..., 512:], lse=lse, lse_form=form)
    rows = [(x, chosen_keys(kv, row[0])) for x, row in zip(q, indices, strict=True)]
    wanted = stacked(attended(x, k, k[..., :512]) for x, k in rows)
    assert_attended(out, wanted[0])
    assert_logarithms(lse, wanted[1] / math.log(2))


@pytest.mark.parametrize("heads", [16, 40])
@pytest.mark.parametrize(("width", "value_width"), [(64, 512), (320, 384), (512, 64)])
def test_keys_and_values_that_start_together(device, heads, width, value_width):
    q, kv = randn(1, heads, width, device=device), randn(1, 50, 1, 512, device=device)
    k, v = kv[..., :width], kv[..., :value_width]
    out = attend(q, Selection(k, torch.arange(50, device=device)[None, None], v))
    assert_attended(out[0], attended(q[0], k[0].double(), v[0].double())[0])


def test_plain_values_that_are_a_packed_caches_codes(device):
    cache, held = packed(torch.randn(1, 50, 576, device=device), 656)
    q, v = randn(1, 8, 576, device=device), cache.view(E4M3)[..., :512]
    out = attend(q, Selection(cache, torch.arange(50, device=device)[None, None], v))
    assert_attended(out[0], attended(q[0], held[0], v[0].double())[0])


@pytest.mark.parametrize("dtype", [torch.bfloat16, E4M3])
def test_grouped_heads_with_an_output_gate(device, dtype):
    q, gate = randn(2, 2, 24, 256, device=device)
    k, v = randn(2, 40, 64, 2, 256, device=device).to(dtype)
    indices = some_slots(2, 1, 2051, among=2560, device=device)
    out = attend(q, Selection(k, indices, v), scale=0.1, out_scale=3.0, gate=gate, sigmoid=True)
    rows = zip(q, indices[:, 0], strict=True)
    wanted = stacked(attended(x, chosen_keys(k, i), chosen_keys(v, i), 0.1) for x, i in rows)[0]
    assert_attended(out, 3 * wanted * gate.double().sigmoid())


def test_slots_on_both_sides_of_2_to_the_31(device):
    cache = torch.empty(51151, 64, 1, 656, dtype=torch.uint8, device=device)
    x, q = randn(2, 576, device=device), randn(1, 8, 576, device=device)
    slots = ints([51149 * 64, 51151 * 64 - 1], device)
    append(x, slots, cache)
    k = packed(x[None], 656)[1][0]
    assert_attended(
        attend(q, Selection(cache, slots[None, None]))[0], attended(q[0], k, k[..., :512])[0]
    )


def test_nothing_to_attend_to(device):
    q, none = randn(2, 4, 64, device=device), ints([[[]], [[]]], device)
    assert not attend(q, Selection(nans(3, 4, 1, 64, device=device), none)).any()
    assert not attend(
        q, Selection(nans(0, 4, 1, 64, device=device), ints([[[0]]] * 2, device))
    ).any()
    assert attend(q[:0], Selection(nans(3, 4, 1, 64, device=device), none[:0])).shape == (0, 4, 64)


@pytest.mark.parametrize("mode", ["graph", "aot_eager"])
def test_captured_and_compiled_calls_follow_their_indices(device, mode):
    x, q = randn(32, 512, device=device), randn(3, 8, 512, device=device)
    cache = torch.zeros(4, 8, 1, 584, dtype=torch.uint8, device=device)
    slots, indices = torch.arange(32, device=device), some_slots(3, 1, 9, among=32, device=device)

    def step():
        append(x, slots, cache)
        return attend(q, Selection(cache, indices))

    def change():
        x.normal_()
        indices.random_(-1, 32)

    step()
    for out in replay(
        device if mode == "graph" else "cpu", step if mode == "graph" else compiled(step), change
    ):
        keys = [chosen_keys(packed(x[None], 584)[1], row[0]) for row in indices]
        assert_attended(out, stacked(attended(y, k, k) for y, k in zip(q, keys, strict=True))[0])


Q, K, INDICES = torch.zeros(3, 4, 128), torch.zeros(2, 5, 2, 128), torch.zeros(3, 1, 6).int()
BYTES = torch.zeros(2, 5, 1, 264, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": Q[0]}, "q: expected 3 to 4 axes"),
        ({"q": torch.zeros(3, 4, 640)}, "q: expected 1 to 576 columns, got 640"),
        ({"keys": Selection(K[..., :64], INDICES)}, "keys.k: expected heads of 128 columns"),
        ({"keys": Selection(K[:, :, :1].expand(2, 5, 3, 128), INDICES)}, "keys.k: .* divide q's 4"),
        ({"keys": Selection(BYTES, INDICES)}, "keys.k: expected a packed cache"),
        ({"keys": Selection(BYTES[..., :132], INDICES)}, "keys.k: expected pages without gaps"),
        ({"keys": Selection(BYTES[:, :1, :, 1:133], INDICES)}, "keys.k: expected pages aligned"),
        ({"keys": Selection(K, INDICES[:, 0])}, "keys.indices: expected 3 axes"),
        (
            {"keys": Selection(K, INDICES.expand(3, 4, 6))},
            r"keys.indices: expected shape \[3, 2, 6\]",
        ),
        ({"keys": Selection(K, INDICES, K[:1])}, "keys.v: expected shape"),
        (
            {"keys": Selection(K, INDICES, k_rotary=K)},
            "keys.k_rotary: expected a tensor exactly if",
        ),
        ({"keys": Selection(K, INDICES, lengths=INDICES[:, 0, 0])}, "keys.lengths: expected shape"),
        ({"keys": Selection(K, INDICES, run=0)}, "keys.run: expected 1 to"),
        ({"extra_keys": Selection(K[:, :, :1], INDICES)}, "extra_keys.k: .* as many in each cache"),
        ({"out": torch.zeros(3, 4, 256)}, "out: expected 1 to 128 columns, as k has the values"),
        ({"gate": Q[..., :1]}, "gate: expected shape"),
        ({"accumulate": True}, "out: expected a tensor to accumulate in"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises(ValueError, match=f"^sparse.attend: {message}"):
        attend(**{"q": Q, "keys": Selection(K, INDICES)} | changes)


def test_refusals_of_the_writers():
    cache = BYTES[..., :132].contiguous()
    with pytest.raises(ValueError, match=r"^sparse.append: x: expected shape \[3, 128\]"):
        append(Q[:, 0, :64], INDICES[:, 0, 0], cache)
    with pytest.raises(ValueError, match=r"^sparse.append: cache: expected dtype uint8"):
        append(Q[:, 0], INDICES[:, 0, 0], K)
    with pytest.raises(ValueError, match=r"^sparse.pool: slots: expected 2 axes"):
        pool(K, INDICES)
