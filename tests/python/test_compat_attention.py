"""dropforge.compat's flash_attn, flash_mla and tilegym."""

import math

import pytest
import torch

from attending import (
    E4M3,
    all_attended,
    angles,
    assert_lse,
    assert_rows,
    attended,
    nans,
    paged,
    randn,
    requests,
    shuffled_table,
    turned,
)
from dropforge.attention import CAUSAL, merge
from dropforge.compat.flash_attn import (
    flash_attn_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
)
from dropforge.compat.flash_mla import flash_mla_with_kvcache, get_mla_metadata
from dropforge.compat.tilegym import decode_mla_kv_paged
from mixture import compiled, replay
from narrow import assert_same_bits
from reference import ROUNDED_BOUND, assert_within, ints, offsets_of


@pytest.mark.parametrize(
    ("options", "window"),
    [
        ({}, (-1, -1)),
        ({"causal": True, "dropout_p": 0.0, "sm_margin": 8}, CAUSAL),
        ({"window_size": (9, 3)}, (9, 3)),
        ({"window_size": (9, 3), "causal": True}, (9, 0)),
    ],
    ids=str,
)
def test_batched_with_more_queries_than_keys(device, options, window):
    q, k, v = (
        randn(2, *shape, device=device) for shape in [(40, 4, 192), (33, 2, 192), (33, 2, 128)]
    )
    out, lse = flash_attn_func(q, k, v, 0.1, softcap=4.0, return_attn_probs=True, **options)
    wanted, wanted_lse = all_attended(q, k, v, scale=0.1, softcap=4.0, window=window)
    assert (out.shape, lse.shape) == ((2, 40, 4, 128), (2, 4, 40))
    assert lse.is_contiguous()
    assert_rows(out, wanted)
    assert_lse(lse.mT, wanted_lse)
    assert torch.equal(flash_attn_func(q, k, v, 0.1, softcap=4.0, **options), out)


@pytest.mark.parametrize("layout", ["seqused_k", "block_table"])
def test_varlen_with_nan_in_unused_rows(device, layout):
    lengths, queries = [32, 64, 96, 48], [20, 1, 96, 7]
    qs, ks, vs = (requests(n, 8, 64, device) for n in (queries, lengths, lengths))
    if layout == "seqused_k":
        slots = torch.arange(4, device=device)[:, None]
        k, v = (paged(x, slots, 128).flatten(0, 1) for x in (ks, vs))
        k_offsets, options = offsets_of([128] * 4, device), {layout: ints(lengths, device)}
    else:
        options = {layout: shuffled_table(4, 3, device)}
        k, v = (paged(x, options[layout], 64) for x in (ks, vs))
        k_offsets = offsets_of(lengths, device)
    args = torch.cat(qs), k, v, offsets_of(queries, device), k_offsets, 96, 128
    out, lse = flash_attn_varlen_func(*args, causal=True, return_attn_probs=True, **options)
    wanted, wanted_lse = all_attended(qs, ks, vs, window=CAUSAL)
    assert lse.shape == (8, sum(queries))
    assert_rows(out, wanted)
    assert_lse(lse.T, wanted_lse)

    fewer = flash_attn_varlen_func(*args, ints([20, 1, 96, 3], device), causal=True, **options)
    assert_rows(fewer[-7:-4], attended(qs[3][:3], ks[3], vs[3], window=CAUSAL)[0])


def cached(layout, device, *tensors):
    """Caches with room for 64 tokens a request, and the arguments that address them."""
    count = len(tensors[0])
    if layout in ("page_table", "block_table"):
        table = shuffled_table(count, 4, device)
        return [paged(x, table, 16) for x in tensors], table, {layout: table}
    rows = torch.arange(count, dtype=torch.int32, device=device)
    options = {layout: (rows := rows.roll(1))} if layout == "cache_batch_idx" else {}
    return [paged(x, rows[:, None], 64) for x in tensors], rows[:, None], options


@pytest.mark.parametrize("layout", ["plain", "cache_batch_idx", "page_table", "block_table"])
@pytest.mark.parametrize(
    ("queries", "new", "window", "interleaved"),
    [
        (1, 1, (-1, -1), True),
        (3, 3, CAUSAL, False),
        (3, 3, (-1, -1), False),
        (2, 4, (9, 1), True),
        (3, 3, CAUSAL, None),
    ],
    ids=["decode", "causal", "not causal", "window", "not turned"],
)
def test_appending(device, layout, queries, new, window, interleaved):
    lengths = [15, 0, 40]
    ks, vs = (requests(lengths, 2, 128, device) for _ in range(2))
    (k_cache, v_cache), table, options = cached(layout, device, ks, vs)
    q, (k, v) = randn(3, queries, 4, 128, device=device), randn(2, 3, new, 2, 128, device=device)
    first, wanted_q, wanted_k, inputs = ints(lengths, device), q, k, [q.clone(), k.clone()]
    if interleaved is not None:
        cos, sin = angles(64, 32, device, torch.bfloat16)
        options |= {"rotary_cos": cos, "rotary_sin": sin, "rotary_interleaved": interleaved}
        rising = first[:, None] + torch.arange(new, device=device)
        positions = first[:, None] if window == (-1, -1) else rising[:, :queries]
        wanted_q = turned(q, positions, cos, sin, interleaved).bfloat16()
        wanted_k = turned(k, rising, cos, sin, interleaved).bfloat16()
    options |= {"causal": True} if window == CAUSAL else {"window_size": window}
    out = flash_attn_with_kvcache(q, k_cache, v_cache, k, v, cache_seqlens=first, **options)

    ks, vs = ([torch.cat(pair) for pair in zip(*x, strict=True)] for x in [(ks, wanted_k), (vs, v)])
    assert_rows(out, all_attended(wanted_q, ks, vs, window=window)[0])
    wanted_cache = paged(ks, table, k_cache.shape[1])
    assert torch.equal(k_cache.isnan(), wanted_cache.isnan())
    assert_within(k_cache.nan_to_num(), wanted_cache.nan_to_num(), ROUNDED_BOUND, (-2, -1))
    assert_same_bits(v_cache, paged(vs, table, v_cache.shape[1]))
    assert first.tolist() == lengths
    assert all(map(torch.equal, (q, k), inputs))


def test_an_integer_length_and_ragged_queries(device):
    qs, ks, vs = (requests(n, 2, 128, device) for n in ([1, 4], [21, 21], [21, 21]))
    caches, _, options = cached("page_table", device, ks, vs)
    options |= {"cu_seqlens_q": offsets_of([1, 4], device), "max_seqlen_q": 4, "causal": True}
    out, lse = flash_attn_with_kvcache(
        torch.cat(qs), *caches, cache_seqlens=21, return_softmax_lse=True, **options
    )
    wanted, wanted_lse = all_attended(qs, ks, vs, window=CAUSAL)
    assert_rows(out, wanted)
    assert_lse(lse.T, wanted_lse)


def test_descales_of_an_fp8_cache_apply_to_appended_tokens_too(device):
    ks, vs = (requests([15, 40], 2, 128, device, E4M3) for _ in range(2))
    caches, _, options = cached("page_table", device, ks, vs)
    q, k, v = randn(3, 2, 1, 2, 128, device=device)
    for name, scale in [("k_descale", 0.5), ("v_descale", 4.0)]:
        options[name] = torch.tensor(scale, device=device).expand(2, 2)
    out = flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=ints([15, 40], device), **options)
    ks, vs = (
        [torch.cat([a.double(), (b / s).to(E4M3).double()]) * s for a, b in zip(*x, strict=True)]
        for x, s in [((ks, k), 0.5), ((vs, v), 4.0)]
    )
    assert_rows(out, all_attended(q, ks, vs)[0])


def mla(adapter, q, ks, causal=False):
    """Returns the output and any LSE, of q [B, Lq, H, 576], through an adapter."""
    lengths, device = [len(k) for k in ks], q.device
    table = shuffled_table(len(ks), max(lengths) // 64 + 1, device)
    cache, counts, scale = paged(ks, table, 64), ints(lengths, device), 192**-0.5
    if adapter == "flash_mla":
        plan = get_mla_metadata(counts, q.shape[1] * q.shape[2], 1)
        return flash_mla_with_kvcache(q, cache, table, counts, 512, *plan, scale, causal)
    (own, q_rope), (latent, k_rope) = ([y.clone() for y in x.split(512, -1)] for x in (q, cache))
    if adapter == "tilegym":
        tensors = own[:, 0], q_rope[:, 0], latent[:, :, 0], k_rope[:, :, 0], counts, table
        outputs = nans(*own[:, 0].shape, device=device)
        assert decode_mla_kv_paged(*tensors, scale, 2.0, outputs=outputs) is outputs
        assert torch.equal(decode_mla_kv_paged(*tensors, scale, 2.0), outputs)
        return outputs / 2, None
    options = {"page_table": table, "cache_seqlens": counts, "return_softmax_lse": True}
    return flash_attn_with_kvcache(
        q_rope, k_rope, latent, qv=own, softmax_scale=scale, causal=causal, **options
    )


@pytest.mark.parametrize(
    ("adapter", "queries", "empty"),
    [("flash_mla", 2, math.inf), ("flash_attn", 2, -math.inf), ("tilegym", 1, None)],
)
@pytest.mark.parametrize("heads", [8, 128])
def test_mla(device, adapter, queries, empty, heads):
    q, ks = randn(4, queries, heads, 576, device=device), requests([13, 0, 1, 130], 1, 576, device)
    out, lse = mla(adapter, q, ks, causal=True)
    vs = [k[..., :512] for k in ks]
    wanted, wanted_lse = all_attended(q, ks, vs, scale=192**-0.5, window=CAUSAL)
    assert_rows(out, wanted)
    if empty is not None:
        assert lse.shape == (4, heads, queries)
        assert_lse(lse.mT, wanted_lse, empty)


@pytest.mark.parametrize("adapter", ["func", "varlen", "kvcache", "flash_mla", "flash_attn"])
def test_a_prefix_and_a_suffix_merge_into_one_pass(device, adapter):
    """An empty part, in the adapter's convention, goes between them."""
    width = 576 if adapter.startswith("flash") else 128
    q, k = randn(1, 2, 8, width, device=device), randn(3136, 1, width, device=device)
    v, scale = k[..., :512] if width == 576 else torch.randn_like(k), 192**-0.5

    def partial(start, end, causal):
        options = {"softmax_scale": scale, "causal": causal}
        keys, values = k[start:end], v[start:end]
        if adapter == "func":
            out, lse = flash_attn_func(
                q, keys[None], values[None], return_attn_probs=True, **options
            )
        elif adapter == "varlen":
            offsets = ints([0, 2], device), ints([start, end], device), 2, end - start
            results = flash_attn_varlen_func(
                q[0], k, v, *offsets, return_attn_probs=True, **options
            )
            out, lse = (x[None] for x in results)
        elif adapter == "kvcache":
            options |= {"cache_seqlens": end - start, "return_softmax_lse": True}
            out, lse = flash_attn_with_kvcache(q, k[None, start:], v[None, start:], **options)
        else:
            out, lse = mla(adapter, q, [keys], causal)
        return out, lse.mT

    partials = [partial(0, 3072, False), partial(3072, 3072, False), partial(3072, 3136, True)]
    out = merge(partials, out=nans(*partials[0][0].shape, device=device, dtype=torch.float32))
    assert_rows(out, attended(q[0], k, v, scale, CAUSAL)[0])
    assert_same_bits(merge(partials), out.bfloat16())
    assert not merge([partials[1]] * 2).any()


@pytest.mark.parametrize("mode", ["graph", "compiled"])
def test_steps_of_decode(device, mode):
    (q, k, v), lengths = randn(3, 2, 1, 2, 128, device=device), ints([-1, -1], device)
    q, k, v = q.clone(), k.clone(), v.clone()
    k_cache, v_cache = (nans(2, 8, 2, 128, device=device) for _ in range(2))
    cos, sin = angles(8, 64, device)

    def step():
        options = {"rotary_cos": cos, "rotary_sin": sin, "return_softmax_lse": True}
        return flash_attn_with_kvcache(q, k_cache, v_cache, k, v, cache_seqlens=lengths, **options)

    def change():
        lengths.add_(1)
        for x in (q, k, v):
            x.normal_()

    step()
    steps = (
        replay(device, step, change) if mode == "graph" else replay("cpu", compiled(step), change)
    )
    for count, (out, _) in enumerate(steps, 1):
        wanted_q = turned(q, lengths[:, None], cos, sin, True).bfloat16()
        assert torch.equal(v_cache[:, count - 1 : count], v)
        assert_rows(out, all_attended(wanted_q, k_cache[:, :count], v_cache[:, :count])[0])


def test_the_mla_adapters_compile(device):
    q, cache = randn(2, 1, 8, 576, device=device), randn(4, 64, 1, 576, device=device)
    table, lengths = shuffled_table(2, 2, device), ints([70, 0], device)

    def both():
        out, lse = flash_mla_with_kvcache(q, cache, table, lengths, 512, *get_mla_metadata())
        parts = *q[:, 0].split(512, -1), *cache[:, :, 0].split(512, -1)
        return out, lse, decode_mla_kv_paged(*parts, lengths, table, 0.1, 1.0)

    assert all(map(torch.equal, compiled(both)(), both()))


X, INDEX = torch.zeros(1, 1, 1, 8), torch.zeros(1, dtype=torch.int32)
FP8 = {"k_cache": X.to(E4M3), "v_cache": X.to(E4M3)}
NEW = {"k": X, "v": X, "cache_seqlens": 0}


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"alibi_slopes": X}, "alibi_slopes"),
        ({"attention_chunk": 4}, "attention_chunk"),
        ({"cache_leftpad": INDEX}, "cache_leftpad"),
        ({"cu_seqlens_k_new": INDEX}, "cu_seqlens_k_new"),
        ({"rotary_seqlens": INDEX}, "rotary_seqlens"),
        ({"q": X.clone().requires_grad_()}, "requires_grad"),
        ({"page_table": INDEX[None], "cache_batch_idx": INDEX}, "cache_batch_idx"),
        ({"k": X, "v": X}, "cache_seqlens"),
        ({"k": X, "cache_seqlens": 0}, "k and v"),
        ({"rotary_cos": X[0, 0], "rotary_sin": X[0, 0]}, "rotary_cos"),
        (NEW | {"rotary_cos": X[0, 0]}, "rotary_sin"),
        (NEW | {"cu_seqlens_q": INDEX}, "cu_seqlens_q"),
        (FP8 | {"q_descale": X[0, 0]}, "q_descale"),
        (FP8 | {"qv": X}, "qv"),
        (FP8 | NEW | {"k_descale": torch.ones(1, 2)}, "k_descale"),
    ],
)
def test_what_kvcache_refuses(options, name):
    with pytest.raises(ValueError, match=name):
        flash_attn_with_kvcache(**{"q": X, "k_cache": X, "v_cache": X} | options)


@pytest.mark.parametrize("name", ["dropout_p", "alibi_slopes", "attention_chunk"])
def test_what_the_others_refuse(name):
    with pytest.raises(ValueError, match=f"^{name}: "):
        flash_attn_func(X, X, X, **{name: 1})
    with pytest.raises(ValueError, match=f"^{name}: "):
        flash_attn_varlen_func(X[0], X[0], X[0], INDEX, INDEX, 1, 1, **{name: 1})


def test_flash_attention_2s_order_of_arguments_is_not_misread():
    with pytest.raises(ValueError, match="scale: "):
        flash_attn_func(X, X, X, 0.0, None)


@pytest.mark.parametrize(
    "options",
    [
        {"causal": True, "indices": INDEX},
        {"extra_k_cache": X, "indices": INDEX},
        {"is_fp8_kvcache": True},
        {"attn_sink": X},
        {"extra_k_cache": X},
        {"extra_indices_in_kvcache": INDEX},
        {"topk_length": INDEX},
        {"extra_topk_length": INDEX},
        {"cache_seqlens": None},
        {"head_dim_v": 9},
    ],
    ids=lambda options: next(iter(options)),
)
def test_what_flash_mla_refuses(options):
    args = {"cache_seqlens": INDEX, "head_dim_v": 8, "tile_scheduler_metadata": None}
    with pytest.raises(ValueError, match=f"^{next(iter(options))}: "):
        flash_mla_with_kvcache(X, X, INDEX[None], **args | options)
