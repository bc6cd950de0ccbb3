"""More than one device: segments of the tokens on ranks, and shards of the heads."""

import itertools
import random
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from dropforge import gdn_parallel
from reference import assert_output, assert_states, expected, inputs, ints, pool

TOKEN_ARGS = ("q", "k", "v", "g", "beta")
SMALL = {"dtype": torch.float32, "sizes": (16, 24)}


def bounds(lengths):
    return [0, *itertools.accumulate(lengths)]


def run_rank(args, segments, rank, **more):
    """Returns the rank's output and its own copy of the pool."""
    rows = slice(*segments[rank : rank + 2])
    local = args | {name: args[name][rows] for name in TOKEN_ARGS if name in args}
    if "state" in args:
        local["state"] = args["state"].clone()
    return gdn_parallel.prefill(**local, segments=segments, **more), local.get("state")


@pytest.fixture
def run_ranks(monkeypatch):
    """Runs any number of ranks in turn. The maps of later ranks, which none needs, are NaN."""

    def run(args, segments):
        sent = []

        def all_gather(received, summary, group, async_op):
            sent.append(summary.clone())
            for rank, x in enumerate(received):
                x.copy_(sent[rank] if rank < len(sent) else torch.nan)
            return SimpleNamespace(wait=lambda: None)

        ranks = len(segments) - 1
        monkeypatch.setattr(dist, "all_gather", all_gather)
        monkeypatch.setattr(dist, "get_world_size", lambda _: ranks)
        results = []
        for rank in range(ranks):
            monkeypatch.setattr(dist, "get_rank", lambda _, rank=rank: rank)
            results.append(run_rank(args, segments, rank))
        assert len(sent) in (0, ranks), "only some ranks joined the exchange"
        return results

    return run


def assert_one_pass(args, segments, results):
    """The outputs are one pass's, and each final state is on its rank and nowhere else."""
    offsets = args.get("offsets", [0, segments[-1]])
    wanted_out, wanted_pool = expected(args | {"offsets": torch.tensor(offsets)})
    out = torch.cat([out for out, _ in results])
    tensor_cores = out.is_cuda and out.dtype != torch.float32
    assert_output(out, wanted_out, tensor_cores=tensor_cores)
    if wanted_pool is None:
        return
    slots = args["state_indices"].tolist() if "state_indices" in args else range(len(offsets) - 1)
    written = [[] for _ in results]
    for slot, (begin, end) in zip(slots, itertools.pairwise(offsets), strict=True):
        token = max(begin, end - 1)
        written[sum(cut <= token for cut in segments[1:-1])].append(slot)
    for mine, (_, state) in zip(written, results, strict=True):
        others = [slot for slot in range(len(state)) if slot not in mine]
        assert_states(state[mine], wanted_pool[mine], tensor_cores=tensor_cores)
        assert torch.equal(state[others], args["state"][others])


def gloo_cases(device):
    torch.manual_seed(0)
    for lengths, cut in [([600], 290), ([70, 0, 200, 30], 100), ([64, 64], 64), ([90], 0)]:
        args = inputs(sum(lengths), device) | {"offsets": bounds(lengths)}
        yield args | {"state": pool(len(lengths), device)}, [0, cut, sum(lengths)]


def gloo_rank(rank, folder, device):
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(0, 120))
    torch.save([run_rank(*case, rank) for case in gloo_cases(device)], folder / f"{rank}.pt")
    dist.destroy_process_group()


def test_two_gloo_ranks_match_one_pass(device, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(gloo_rank, (tmp_path, device), nprocs=2)
    saved = [torch.load(tmp_path / f"{rank}.pt") for rank in range(2)]
    for case, *results in zip(gloo_cases(device), *saved, strict=True):
        assert_one_pass(*case, results)


def test_any_cuts_of_any_batch(device, run_ranks):
    """Sizes are so small that cuts, ends, empty sequences and empty segments often coincide."""
    rng = random.Random(0)
    for _ in range(150):
        offsets = bounds(rng.choices([0, 0, 1, 2, 5, 9], k=rng.randint(1, 5)))
        total, count = offsets[-1], len(offsets) - 1
        segments = [0, *sorted(rng.choices(range(total + 1), k=rng.randint(0, 5))), total]
        args = inputs(total, device, **SMALL) | {"offsets": offsets}
        if rng.random() < 0.8:
            args["state"] = pool(7, device, sizes=SMALL["sizes"])
            args["has_initial_state"] = torch.rand(count, device=device) < 0.7
            if rng.random() < 0.7:
                args["state_indices"] = ints(rng.sample(range(7), count), device)
        assert_one_pass(args, segments, run_ranks(args, segments))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("ranks", [4, 64])
def test_many_ranks_meet_one_passs_bound(device, run_ranks, dtype, ranks):
    """With no decay and faint writes, what the first rank leaves still counts on the last."""
    args = inputs(1024, device, dtype, heads=(1, 2)) | {"state": pool(1, device, heads=2)}
    args["g"][:, 0] = 0
    args["beta"][:, 0] *= 0.1
    segments = bounds([1024 // ranks] * ranks)
    assert_one_pass(args, segments, run_ranks(args, segments))


def test_gates_and_norms_reach_every_pass(device, run_ranks):
    args = inputs(40, device, **SMALL) | {"state": pool(1, device, sizes=SMALL["sizes"])}
    args |= {"k": 3 * args["k"], "l2_norm": True, "scale": 0.3, "beta_form": "twice_sigmoid"}
    args |= {"decay_form": "raw", "a_log": torch.full((4,), -3.0, device=device)}
    args |= {"dt_bias": torch.randn(4, device=device)}
    assert_one_pass(args, [0, 9, 20, 31, 40], run_ranks(args, [0, 9, 20, 31, 40]))


def test_a_decay_to_each_key(device, run_ranks):
    args = inputs(200, device) | {"state": pool(1, device)}
    args["g"] = args["g"][..., None] * torch.rand(200, 4, 128, device=device)
    assert_one_pass(args, [0, 70, 140, 200], run_ranks(args, [0, 70, 140, 200]))


def test_nan_stays_in_its_sequence(device, run_ranks):
    args = inputs(40, device, **SMALL) | {"offsets": [0, 15, 40]}
    clean = torch.cat([out for out, _ in run_ranks(args, [0, 5, 10, 20, 30, 40])])
    args["k"][2] = args["k"][7] = torch.nan
    out = torch.cat([out for out, _ in run_ranks(args, [0, 5, 10, 20, 30, 40])])
    assert out[14].isnan().all()
    assert torch.equal(out[15:], clean[15:])


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"segments": [0, 8]}, ValueError, "segments: expected 3 entries for 2 ranks, got 2"),
        ({"segments": [0, 9, 8]}, ValueError, "segments: .* never fall"),
        ({"segments": [0, 3, 8]}, ValueError, r"q: expected 3 rows on this rank, got \[4, "),
        ({"offsets": [1, 8]}, ValueError, "offsets: .* start at 0"),
        ({"offsets": [0, 7]}, ValueError, "offsets: expected to end at 8"),
        ({"offsets": [0, 2, 8], "state": pool(1, "cpu")}, ValueError, "state: expected a slot"),
        ({"state_indices": torch.arange(2)}, ValueError, "state_indices: expected 1 rows"),
        ({"v": torch.zeros(4, 512)}, ValueError, r"\[T, heads, size\]"),
        ({"null_slot": 0}, TypeError, "null_slot"),
    ],
)
def test_refusals(monkeypatch, changes, error, message):
    monkeypatch.setattr(dist, "get_rank", lambda _: 0)
    monkeypatch.setattr(dist, "get_world_size", lambda _: 2)
    with pytest.raises(error, match=message):
        gdn_parallel.prefill(**inputs(4, "cpu") | {"segments": [0, 4, 8]} | changes)
