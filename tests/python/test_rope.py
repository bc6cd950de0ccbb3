"""dropforge.attention.rope_and_append."""

from unittest.mock import patch

import pytest
import torch

from attending import E4M3, angles, nans, randn, shuffled_table, turned, zeros
from dropforge.attention import Cache, Rotation, rope_and_append
from mixture import compiled, replay
from narrow import assert_same_bits
from reference import FP32_BOUND, ROUNDED_BOUND, assert_within, ints

both_pairings = pytest.mark.parametrize("interleaved", [False, True], ids=["halves", "neighbours"])


def assert_turned(actual, x, positions, rotation):
    limit = FP32_BOUND if x.dtype == torch.float32 else ROUNDED_BOUND
    assert_within(actual, turned(x, positions, *rotation), limit, (-2, -1))
    rest = slice(2 * rotation.cos.shape[1], None)
    assert torch.equal(actual[..., rest], x[..., rest])


def stored(cache, slots, x, scale=1.0):
    """A copy of the cache, after x's tokens went to those of their slots that exist."""
    result = cache.to("cpu", copy=True)
    values = x.cpu().float().flatten(0, -3) / torch.as_tensor(scale).cpu().reshape(1)
    if cache.dtype == E4M3:
        values = values.clamp(-448, 448)
    pages, size = cache.shape[:2]
    for slot, token in zip(slots.flatten().tolist(), values.to(cache.dtype), strict=True):
        if 0 <= slot < pages * size:
            result[slot // size, slot % size] = token
    return result.contiguous()


def assert_holds(cache, wanted):
    assert_same_bits(cache.contiguous(), wanted)


@both_pairings
@pytest.mark.parametrize(("width", "pairs"), [(128, 64), (256, 32), (67, 33), (75, 5), (64, 0)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_turning_in_place_and_not(device, interleaved, width, pairs, dtype):
    """q and k are slices of one projection, and cos and sin of one table."""
    qkv = randn(9, 11, width, device=device, dtype=dtype)
    before = qkv.clone()
    q, k, v = qkv.split([5, 3, 3], 1)
    table = torch.cat(angles(50, pairs, device), 1)
    rotation = Rotation(table[:, :pairs], table[:, pairs:], interleaved)
    positions = torch.randint(50, (9,), device=device)
    q_out, k_out = (nans(*x.shape, device=device, dtype=dtype) for x in (q, k))
    rope_and_append(q, k, positions=positions, rotation=rotation, q_out=q_out, k_out=k_out)
    assert_same_bits(qkv, before)
    assert_turned(q_out, q, positions, rotation)
    assert_turned(k_out, k, positions, rotation)
    rope_and_append(q, k, positions=positions.int(), rotation=rotation, q_out=q, k_out=k)
    assert_same_bits(qkv, torch.cat([q_out, k_out, before[:, 8:]], 1))
    assert torch.equal(v, before[:, 8:])


@pytest.mark.parametrize(("tokens", "heads"), [(1, 128), (3, 37), (1500, 5)])
def test_few_tokens_of_many_heads_and_many_of_few(device, tokens, heads):
    q = randn(tokens, heads, 128, device=device)
    k, v = randn(tokens, 3, 128, device=device), randn(tokens, 3, 96, device=device)
    rotation = Rotation(*angles(99, 48, device, torch.bfloat16))
    positions, slots = torch.randint(99, (tokens,), device=device), torch.randperm(1600)[:tokens]
    cache = Cache(*(nans(100, 16, 3, n, device=device) for n in (128, 96)), slots.to(device))
    wanted_v, q_out, k_out = stored(cache.v, slots, v), q.clone(), torch.empty_like(k)
    options = {"positions": positions, "rotation": rotation, "cache": cache}
    rope_and_append(q_out, k, v, **options, q_out=q_out, k_out=k_out)
    assert_turned(q_out, q, positions, rotation)
    assert_turned(k_out, k, positions, rotation)
    assert_holds(cache.k, stored(nans(*cache.k.shape, device=device), slots, k_out))
    assert_holds(cache.v, wanted_v)


@pytest.mark.parametrize("form", ["rising", "each token's", "expanded", "transposed"])
def test_positions_of_a_batch(device, form):
    q, rotation = randn(3, 4, 2, 128, device=device), Rotation(*angles(50, 64, device))
    first = ints([7, 0, 46], device)
    given = positions = first[:, None] + torch.arange(4, device=device)
    if form == "rising":
        given = first
    elif form == "expanded":
        given = positions = first[:, None].expand(3, 4)
    elif form == "transposed":
        given = positions.T.contiguous().T
    out = torch.empty_like(q)
    rope_and_append(q, positions=given, rotation=rotation, q_out=out)
    assert_turned(out, q, positions, rotation)


def test_a_position_without_angles_is_not_turned(device):
    positions = ints([-1, 8, 1 << 32, (1 << 63) - 1, -(1 << 63), 7], device, torch.int64)
    k, rotation = randn(6, 2, 128, device=device), Rotation(*angles(8, 64, device))
    out = nans(*k.shape, device=device)
    rope_and_append(None, k, positions=positions, rotation=rotation, k_out=out)
    assert_same_bits(out[:5], k[:5])
    assert_turned(out[5:], k[5:], positions[5:], rotation)


@both_pairings
@pytest.mark.parametrize("layout", ["NHD", "HND", "stacked"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, E4M3], ids=str)
def test_one_call_stores_what_separate_steps_do(device, interleaved, layout, dtype):
    def pools():
        if layout == "stacked":
            return nans(4, 2, 5, 2, 75, device=device, dtype=dtype).unbind(1)
        if layout == "HND":
            return nans(2, 4, 2, 5, 75, device=device, dtype=dtype).transpose(2, 3).unbind()
        return nans(2, 4, 5, 2, 75, device=device, dtype=dtype).unbind()

    slots = ints([19, -1, 0, 20, 7, (1 << 32) + 1, -7, 8, (1 << 63) - 1], device, torch.int64)
    q, k, v = randn(3, 9, 2, 75, device=device)
    scales = {}
    if dtype == E4M3:
        scales = {"k_scale": torch.tensor(0.003), "v_scale": torch.tensor([0.7])}
        scales = {name: x.to(device) for name, x in scales.items()}
    turn = {"positions": torch.arange(9, device=device)}
    turn["rotation"] = Rotation(*angles(9, 16, device), interleaved)
    q_alone, k_alone, q_fused = (torch.empty_like(q) for _ in range(3))
    rope_and_append(q, k, **turn, q_out=q_alone, k_out=k_alone)
    apart, fused, k_before = Cache(*pools(), slots, **scales), pools(), k.clone()
    wanted_k = stored(apart.k, slots, k_alone, scales.get("k_scale", 1.0))
    wanted_v = stored(apart.v, slots, v, scales.get("v_scale", 1.0))
    rope_and_append(None, k_alone, v, cache=apart)
    rope_and_append(q, k, v, **turn, cache=Cache(*fused, slots, **scales), q_out=q_fused)
    for k_cache, v_cache in (apart[:2], fused):
        assert_holds(k_cache, wanted_k)
        assert_holds(v_cache, wanted_v)
    assert_same_bits(q_fused, q_alone)
    assert_same_bits(k, k_before)


@pytest.mark.parametrize("scale", [None, 0.37, 16.0])
def test_every_bf16_value_reaches_fp8_rounded_and_saturated(device, scale):
    k = torch.arange(-(1 << 15), 1 << 15).to(torch.int16).view(torch.bfloat16).view(64, 8, 128)
    cache = torch.zeros(4, 16, 8, 128, device=device).to(E4M3)
    wanted = stored(cache, torch.arange(64), k, scale or 1.0).view(k.shape)
    k_scale = scale and torch.tensor(scale, device=device)
    slots = torch.arange(64, device=device)
    rope_and_append(None, k.to(device), cache=Cache(cache, slots=slots, k_scale=k_scale))
    actual = cache.cpu().view(k.shape)
    assert torch.equal(actual.float().isnan(), k.isnan())
    assert_same_bits(actual.view(torch.uint8)[~k.isnan()], wanted.view(torch.uint8)[~k.isnan()])
    assert actual.float()[k.isinf()].tolist() == [-448, 448]


@pytest.mark.parametrize("has_table", [False, True])
def test_places_by_position(device, has_table):
    """Tokens cross a page's end, run out of room, have no position, or have no page."""
    k, v = randn(2, 4, 3, 2, 64, device=device)
    first, size = [3, 7, -1, 0], 4 if has_table else 8
    table = ints([[5, 2], [0, 3], [1, 4], [-1, 6]], device) if has_table else None
    cache = Cache(*nans(2, 6, size, 2, 64, device=device), page_table=table)
    slots = torch.tensor(
        [[23, 8, 9], [15, -1, -1], [-1] * 3, [-1] * 3]
        if has_table
        else [[3, 4, 5], [15, -1, -1], [-1] * 3, [24, 25, 26]]
    )
    wanted = stored(cache.k, slots, k), stored(cache.v, slots, v)
    rope_and_append(None, k, v, positions=ints(first, device), cache=cache)
    assert_holds(cache.k, wanted[0])
    assert_holds(cache.v, wanted[1])


def test_mla_turns_its_last_columns_into_one_cache(device):
    q, kv = randn(5, 16, 576, device=device), randn(5, 1, 576, device=device)
    pool, slots = nans(3, 4, 1, 576, device=device), ints([11, 2, -1, 4, 5], device)
    rotation, positions = Rotation(*angles(9, 32, device), True), ints([8, 0, 3, 3, 1], device)
    before, empty, k_out = q.clone(), pool.clone(), torch.empty_like(kv[..., 512:])
    rope_and_append(
        *(q[..., 512:], kv[..., 512:], kv[..., :512]),
        positions=positions,
        rotation=rotation,
        cache=Cache(pool[..., 512:], pool[..., :512], slots),
        q_out=q[..., 512:],
        k_out=k_out,
    )
    assert torch.equal(q[..., :512], before[..., :512])
    assert_turned(q[..., 512:], before[..., 512:], positions, rotation)
    assert_turned(k_out, kv[..., 512:], positions, rotation)
    assert_holds(pool, stored(empty, slots, torch.cat([kv[..., :512], k_out], -1)))


def test_slots_on_both_sides_of_2_to_the_31(device):
    pool = torch.empty(65537, 2, 16, 8, 128, dtype=torch.bfloat16, device=device)
    pool[65535:] = 0
    k, v = randn(2, 2, 8, 128, device=device)
    slots = ints([65536 * 16 - 1, 65536 * 16], device)
    rope_and_append(None, k, v, cache=Cache(*pool.unbind(1), slots))
    assert_same_bits(torch.stack([pool[65535, :, 15], pool[65536, :, 0]], 1), torch.stack([k, v]))


def test_no_tokens(device):
    k, pool = randn(0, 2, 64, device=device), nans(2, 4, 2, 64, device=device)
    rope_and_append(None, k, cache=Cache(pool, slots=ints([], device)))
    assert pool.isnan().all()


@pytest.mark.parametrize("mode", ["graph", pytest.param("inductor", marks=pytest.mark.inductor)])
def test_captured_and_compiled_calls_follow_their_places(device, mode):
    q, k, v = (randn(3, 1, 2, 128, device=device) for _ in range(3))
    pool, rotation = nans(12, 2, 4, 2, 128, device=device), Rotation(*angles(16, 64, device))
    table, positions = shuffled_table(3, 4, device), ints([0, 0, 0], device)
    first_q, wanted = q.clone(), pool.clone()

    def step(q, pool):
        cache = Cache(pool[:, 0], pool[:, 1], page_table=table)
        rope_and_append(q, k, v, positions=positions, rotation=rotation, cache=cache, q_out=q)

    def change():
        table.copy_(shuffled_table(3, 4, device))
        positions.random_(16)
        q.copy_(first_q)

    step(q.clone(), pool.clone())
    function = step if mode == "graph" else compiled(step, mode)
    for _ in replay(device if mode == "graph" else "cpu", lambda: function(q, pool), change):
        step(first_q.clone(), wanted)
        assert_same_bits(pool, wanted)
        assert_turned(q, first_q, positions[:, None], rotation)


@pytest.mark.inductor
def test_a_graph_that_inductor_cached_without_offsets_is_not_reused(device):
    from torch._inductor.lowering import lowerings

    k, v = randn(2, 3, 5, 64, device=device)
    slots = ints([0, 1, 2], device)

    def append(pool):
        rope_and_append(None, k, v, cache=Cache(pool[:, 0], pool[:, 1], slots))

    def appended():
        pool = nans(7, 2, 4, 5, 64, device=device)
        compiled(append, "inductor")(pool)
        return pool[0, :, :3]

    with torch.compiler.config.patch(cache_key_tag=""):
        with patch.dict(lowerings), patch("dropforge._native._lower_storage_offsets"):
            lowerings.pop(torch.ops.aten.sym_storage_offset.default, None)
            appended()
        assert torch.equal(appended(), torch.stack([k, v]))


POOL, SLOTS, ANGLES = zeros(2, 4, 2, 8), zeros(3, dtype=torch.int64), zeros(5, 4)


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"q": None, "k": None}, "k"),
        ({"q": zeros(3, 32)}, "q"),
        ({"q": zeros(3, 4, 8, dtype=torch.int32)}, "q"),
        ({"q": None}, "q"),
        ({"q_out": None}, "q_out"),
        ({"q_out": zeros(3, 4, 6)}, "q_out"),
        ({"q_out": zeros(1, 4, 8).expand(3, 4, 8)}, "q_out"),
        ({"k": zeros(2, 2, 8)}, "k"),
        ({"k": None}, "k"),
        ({"v": None}, "v"),
        ({"v": zeros(3, 1, 8)}, "cache.v"),
        ({"cache": None, "v": None}, "k_out"),
        ({"positions": None}, "positions"),
        ({"positions": SLOTS[:2]}, "positions"),
        ({"positions": zeros(3)}, "positions"),
        ({"rotation": Rotation(zeros(5, 5), zeros(5, 5))}, "rotation.cos"),
        ({"rotation": Rotation(zeros(5), zeros(5))}, "rotation.cos"),
        ({"rotation": Rotation(ANGLES, ANGLES[:4])}, "rotation.sin"),
        ({"cache": Cache(POOL, None, SLOTS)}, "v"),
        ({"cache": Cache(POOL[0], POOL, SLOTS)}, "cache.k"),
        ({"cache": Cache(POOL.to(torch.uint8), POOL, SLOTS)}, "cache.k"),
        ({"cache": Cache(POOL[:, :0], POOL[:, :0], SLOTS)}, "cache.k"),
        ({"cache": Cache(POOL, POOL[:1], SLOTS)}, "cache.v"),
        ({"cache": Cache(POOL, POOL, SLOTS[:2])}, "cache.slots"),
        ({"cache": Cache(POOL, POOL, SLOTS, SLOTS[:, None])}, "cache.page_table"),
        ({"cache": Cache(POOL, POOL, SLOTS, k_scale=torch.ones(2))}, "cache.k_scale"),
        ({"cache": Cache(POOL, POOL, SLOTS, v_scale=1.0)}, "cache.v_scale"),
        ({"cache": Cache(POOL, POOL)}, "k"),
    ],
)
def test_an_error_names_its_argument_and_nothing_is_written(changes, name):
    q, k = torch.ones(3, 4, 8), torch.ones(3, 2, 8)
    args = {"q": q, "k": k, "v": k, "q_out": zeros(3, 4, 8), "positions": SLOTS}
    args |= {"rotation": Rotation(ANGLES + 1, ANGLES), "cache": Cache(POOL, POOL, SLOTS)}
    with pytest.raises(ValueError, match=rf"^attention\.rope_and_append: {name}: "):
        rope_and_append(**args | changes)
    assert not POOL.any()
    assert not args["q_out"].any()
