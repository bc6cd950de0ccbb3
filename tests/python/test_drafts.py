"""Verify, commit and checkpoints from Python: called directly, compiled, and in CUDA graphs."""

import pytest
import torch

from dropforge import gdn
from reference import assert_output, assert_states, expected, inputs, ints, offsets_of, pool

LENGTHS = [4, 0, 3]
STARTS = [0, 4, 4]
PARENTS = [[-1, 0, 0, 1], [-1, 0, 1, 2], [0, 0, 0, 0]]
PATHS = [[[0], [0, 1], [0, 2], [0, 1, 3]], [], [[0], [0, 1], [0, 2]]]


def graphed(function):
    def run(*args, **kwargs):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = function(*args, **kwargs)
        graph.replay()
        return result

    return run


@pytest.fixture(params=["eager", "compiled", "graphed"])
def wrap(request, device):
    if request.param == "graphed":
        if device == "cpu":
            pytest.skip("only CUDA has graphs")
        return graphed
    if request.param == "compiled":
        torch.compiler.reset()
        return lambda function: torch.compile(function, fullgraph=True, backend="aot_eager")
    return lambda function: function


def after(args, tokens, state):
    """The last output and the state, after these tokens of the batch, from one state."""
    out, states = expected({name: x[tokens] for name, x in args.items()} | {"state": state[None]})
    return out[-1:], states


def test_a_slot_for_each_token(device, wrap):
    args, state = inputs(7, device), pool(12, device)
    before = state.clone()
    slots, accepted = [[5, 1, 9, 2], [0, 0, 0, 0], [7, 0, 3, 4]], [2, 1, 4]
    drafts = gdn.Drafts(slots=ints(slots, device), accepted=ints(accepted, device))
    offsets = offsets_of(LENGTHS, device)
    out = wrap(gdn.verify)(**args, offsets=offsets, state=state, null_slot=0, drafts=drafts)
    for n, start in enumerate(STARTS):
        for t in range(LENGTHS[n]):
            initial = before[slots[n][accepted[n] - 1]]
            wanted, states = after(args, slice(start, start + t + 1), initial)
            assert_output(out[start + t][None], wanted, tensor_cores=False)
            if slots[n][t] != 0:
                assert_states(state[slots[n][t]][None], states, tensor_cores=False)
    kept = [0, 4, 6, 8, 10, 11]
    assert torch.equal(state[kept], before[kept])


def test_trees_into_a_buffer(device, wrap):
    args, state = inputs(7, device), pool(3, device)
    before = state.clone()
    states, rows = torch.full((4, 5, 4, 128, 128), torch.nan, device=device), [3, 0, 1]
    drafts = gdn.Drafts(states=states, rows=ints(rows, device), parents=ints(PARENTS, device))
    offsets = offsets_of(LENGTHS, device)
    out = wrap(gdn.verify)(**args, offsets=offsets, state=state, update_state=False, drafts=drafts)
    for n, start in enumerate(STARTS):
        for t, path in enumerate(PATHS[n]):
            wanted, wanted_state = after(args, [start + s for s in path], before[n])
            assert_output(out[start + t][None], wanted, tensor_cores=False)
            assert_states(states[rows[n], t][None], wanted_state, tensor_cores=False)
    assert torch.equal(state, before)
    assert states.isnan().flatten(2).all(2).sum() == 4 * 5 - sum(LENGTHS)


@pytest.mark.parametrize("log_decay", [False, True])
def test_commit_replays_the_accepted_branch(device, wrap, log_decay):
    args, state = inputs(7, device), pool(3, device)
    before = state.clone()
    shapes = [(5, 4, 4), (5, 4, 4 if log_decay else 2, 128), (5, 4, 4, 128)]
    journal = gdn.Journal(
        *(torch.full(shape, torch.nan, device=device) for shape in shapes),
        rows=ints([4, 0, 2], device),
        log_decay=log_decay,
    )
    parents = ints(PARENTS, device)
    wrap(gdn.verify)(
        **args,
        offsets=offsets_of(LENGTHS, device),
        state=state,
        update_state=False,
        journal=journal,
        drafts=gdn.Drafts(parents=parents),
    )
    assert torch.allclose(journal.decay[4], args["g"][:4] if log_decay else args["g"][:4].exp())
    wrap(gdn.commit)(journal, ints([4, 0, 3], device), state, parents=parents)
    for n, tokens in [(0, [0, 1, 3]), (2, [4, 6])]:
        assert_states(state[n][None], after(args, tokens, before[n])[1], tensor_cores=False)
    assert torch.equal(state[1], before[1])


@pytest.mark.parametrize("own_pool", [False, True])
def test_checkpoints(device, wrap, own_pool):
    args, state = inputs(100, device), pool(4, device)
    before = state.clone()
    saved = pool(4, device, torch.bfloat16) if own_pool else state
    checkpoints = gdn.Checkpoints(
        ints([[13, 64]], device), ints([[3, 1]], device, torch.int64), saved if own_pool else None
    )
    wrap(gdn.prefill)(**args, state=state, checkpoints=checkpoints)
    for states, position in [(saved[3], 13), (saved[1], 64), (state[0], 100)]:
        wanted = after(args, slice(position), before[0])[1]
        assert_states(states[None], wanted, tensor_cores=device == "cuda")
    assert torch.equal(state[2], before[2])


@pytest.mark.parametrize("run", [gdn.prefill, gdn.decode, gdn.verify])
def test_the_bounded_gate(device, run):
    args = inputs((3, 1), device)
    a, a_log, dt_bias = (torch.randn(shape, device=device) for shape in [(3, 1, 4), 4, 4])
    state = pool(3, device)
    g = -3 * torch.sigmoid(a_log.exp() * (a + dt_bias))
    wanted, states = expected(args | {"g": g, "state": state})
    gate = {"g": a, "a_log": a_log, "dt_bias": dt_bias, "decay_form": "bounded", "lower_bound": -3}
    out = run(**args | gate, state=state)
    tensor_cores = device == "cuda" and run is gdn.prefill
    assert_output(out, wanted, tensor_cores=tensor_cores)
    assert_states(state, states, tensor_cores=tensor_cores)
