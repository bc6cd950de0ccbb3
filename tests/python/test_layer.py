"""The layer and its parts from Python, against PyTorch's own operators in fp64."""

import pytest
import torch
from torch.nn.functional import conv1d, rms_norm, silu

from dropforge import gdn
from dropforge.gdn import (
    Conv,
    Norm,
    causal_conv,
    gated_rms_norm,
    layer,
    layer_workspace_bytes,
)
from reference import ROUNDED_BOUND, TENSOR_CORE_BOUND, expected, ints, offsets_of, pool

HEADS, SIZE, CHANNELS, SLOTS = 4, 128, 1024, 12
FORMS = {"decay_form": "raw", "beta_form": "sigmoid", "l2_norm": True}


def model(device, columns=3):
    """A layer's weights and pools, as vLLM lays them out."""
    history = torch.randn(SLOTS, columns, CHANNELS).to(device, torch.bfloat16).mT
    return {
        "conv": Conv((torch.randn(CHANNELS, 4) / 2).to(device, torch.bfloat16), history),
        "state": pool(SLOTS, device) / 10,
        "a_log": -torch.rand(HEADS, device=device),
        "dt_bias": torch.randn(HEADS, device=device),
        **FORMS,
    }


def projection(tokens, device):
    """qkv, z, beta and g, as slices of one tensor."""
    widths = [CHANNELS, HEADS * SIZE, HEADS, HEADS]
    qkv, z, beta, g = torch.randn(*tokens, sum(widths)).to(device, torch.bfloat16).split(widths, -1)
    weight = torch.linspace(0.5, 1.5, SIZE, device=device)
    return {"qkv": qkv, "norm": Norm(z.unflatten(-1, (HEADS, SIZE)), weight), "g": g, "beta": beta}


def convolved(x, weight, history):
    joined = torch.cat([history, x.T], dim=1).double()
    return silu(conv1d(joined, weight.double()[:, None], groups=len(weight))).T


def normed(x, norm):
    return rms_norm(x.double(), x.shape[-1:], norm.weight.double(), norm.eps) * silu(
        norm.z.double()
    )


def alone(weights, tokens, rows, slot):
    """The output of these rows, as one sequence from `slot` of pools that stay as they are."""
    conv, norm = weights["conv"], tokens["norm"]
    qkv = convolved(tokens["qkv"][rows], conv.weight, conv.state[slot, :, :3]).bfloat16()
    gates = {name: tokens[name][rows] for name in ("g", "beta")}
    out, _ = expected(weights | gates | {"qkv": qkv, "state": weights["state"][slot, None]})
    return normed(out.to(qkv), norm._replace(z=norm.z[rows]))


def assert_near(got, right, bound):
    errors = (got - right).norm(dim=-1) / right.norm(dim=-1)
    assert errors.max() <= bound


def take(tokens, rows):
    norm = tokens["norm"]
    return {name: x[rows] for name, x in tokens.items() if name != "norm"} | {
        "norm": norm._replace(z=norm.z[rows])
    }


def mixed_batch(device, lengths=(1, 1, 70, 2), slots=(3, 1, 7, 5)):
    return projection((sum(lengths),), device) | {
        "offsets": offsets_of(lengths, device),
        "state_indices": ints(slots, device),
        "decodes": 2,
    }


def check_mixed_batch(run, weights, batch):
    ends = batch["offsets"].tolist()
    slots = batch["state_indices"].tolist()
    right = [alone(weights, batch, slice(*ends[n : n + 2]), slot) for n, slot in enumerate(slots)]
    assert_near(run(**weights, **batch), torch.cat(right), TENSOR_CORE_BOUND)
    assert torch.equal(weights["conv"].state[slots[2]].T, batch["qkv"][ends[3] - 3 : ends[3]])


@pytest.mark.parametrize("compiled", [False, True])
def test_the_parts(device, compiled):
    def parts(x, conv, o, norm):
        return causal_conv(x.mT, conv), gated_rms_norm(o, norm)

    if compiled:
        parts = torch.compile(parts, backend="aot_eager", fullgraph=True)
    conv, norm = model(device)["conv"], projection((20,), device)["norm"]
    x = torch.randn(2, CHANNELS, 20).to(device, torch.bfloat16)
    o = torch.randn_like(norm.z)
    right = torch.stack([convolved(x[n].T, conv.weight, conv.state[n]) for n in range(2)])
    y, gated = parts(x, conv, o, norm)
    assert_near(y, right, ROUNDED_BOUND)
    assert_near(gated, normed(o, norm), ROUNDED_BOUND)
    assert torch.equal(conv.state[:2], x[..., -3:])


def test_a_mixed_batch(device):
    check_mixed_batch(layer, model(device), mixed_batch(device))


@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.inductor)]
)
def test_compiles_once_for_all_sizes(device, backend):
    compiled = torch.compile(layer, backend=backend, fullgraph=True, dynamic=True)
    for length, stance in [(70, "default"), (9, "fail_on_recompile")]:
        with torch.compiler.set_stance(stance):
            check_mixed_batch(compiled, model(device), mixed_batch(device, (1, 1, length, 2)))


@pytest.mark.cuda
def test_a_graph_replays_with_new_offsets_and_indices():
    weights, batch = model("cuda"), mixed_batch("cuda")
    layer(**weights, **batch)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = layer(**weights, **batch)
    batch["offsets"].copy_(offsets_of([1, 1, 5, 67], "cuda"))
    batch["state_indices"].copy_(ints([0, 9, 2, 3], "cuda"))
    check_mixed_batch(lambda **_: graph.replay() or out, weights, batch)


def test_rejected_drafts_leave_no_trace_in_vllms_convention(device):
    weights, tokens = model(device, columns=6), projection((8,), device)
    right = alone(weights, tokens, [0, 1, 4, 5, 6, 7], 2)
    slots = ints([[2, 5, 1, 9]], device)
    for rows, accepted in [(slice(0, 4), 1), (slice(4, 8), 2)]:
        drafts = gdn.Drafts(slots, ints([accepted], device))
        out = layer(**weights, **take(tokens, rows), null_slot=0, drafts=drafts)
    assert_near(out, right[2:], TENSOR_CORE_BOUND)


def test_a_tree_with_a_journal_commits_one_branch(device):
    weights, tokens = model(device), projection((6,), device)
    right = alone(weights, tokens, [0, 2, 4, 5], 0)
    parents = ints([[0, 0, 0, 1, 2]], device)
    shapes = [(HEADS,), (2, SIZE), (HEADS, SIZE)]
    journal = gdn.Journal(*(torch.empty(1, 5, *shape, device=device) for shape in shapes))
    conv = weights["conv"]._replace(windows=tokens["qkv"].new_empty(1, 5, CHANNELS, 3))
    out = layer(
        **weights | {"conv": conv},
        **take(tokens, slice(0, 5)),
        update_state=False,
        journal=journal,
        drafts=gdn.Drafts(rows=ints([0], device), parents=parents),
    )
    gdn.commit(journal, ints([5], device), weights["state"], parents=parents)
    conv.state[0] = conv.windows[0, 4]
    last = layer(**weights, **take(tokens, slice(5, 6)), decodes=1)
    assert_near(torch.cat([out[::2], last]), right, TENSOR_CORE_BOUND)


def test_a_request_resumes_from_a_checkpoint(device):
    weights, tokens = model(device), projection((80,), device)
    right = alone(weights, tokens, slice(0, 80), 0)
    checkpoints = gdn.Checkpoints(ints([[2, 70]], device), ints([[4, 6]], device))
    layer(**weights, **tokens, checkpoints=checkpoints)
    for position, slot in [(2, 4), (70, 6)]:
        rest = take(tokens, slice(position, 80))
        out = layer(**weights, **rest, state_indices=ints([slot], device))
        assert_near(out, right[position:], TENSOR_CORE_BOUND)


def test_the_callers_workspace(device):
    weights, batch = model(device), mixed_batch(device)
    size = layer_workspace_bytes(**weights, **batch)
    workspace = torch.empty(size, dtype=torch.uint8, device=device)
    with pytest.raises(ValueError, match=f"gdn.layer: workspace: expected at least {size} bytes"):
        layer(**weights, **batch, workspace=workspace[:-1])
    check_mixed_batch(layer, weights | {"workspace": workspace}, batch)


def test_errors_name_the_argument():
    weights, batch = model("cpu"), mixed_batch("cpu")
    with pytest.raises(ValueError, match=r"gdn\.causal_conv: x: expected a tensor, got list"):
        causal_conv([], weights["conv"])
    with pytest.raises(ValueError, match=r"conv\.activation: expected one of 'none' 'silu'"):
        causal_conv(batch["qkv"], weights["conv"]._replace(activation="relu"))
    with pytest.raises(ValueError, match=r"gdn\.layer: norm\.weight: expected a tensor"):
        layer(**weights, **batch | {"norm": batch["norm"]._replace(weight=None)})
