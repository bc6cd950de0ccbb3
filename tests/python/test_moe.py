"""dropforge.moe against each model family's own formulas, in fp64."""

import numpy as np
import pytest
import torch
from torch.nn.functional import softplus

from dropforge import moe
from dropforge.compat import vllm


def qwen(x, bias):
    weights, ids = x.softmax(-1).topk(10)
    return weights / weights.sum(-1, keepdim=True), ids


def gpt_oss(x, bias):
    chosen, ids = x.topk(4)
    return chosen.softmax(-1), ids


def biased(scores, ranks, top_k, scale):
    ids = ranks.topk(top_k).indices
    weights = scores.gather(1, ids)
    return weights / weights.sum(-1, keepdim=True) * scale, ids


def deepseek_v3(x, bias):
    ranks = (x.sigmoid() + bias).view(len(x), 8, -1)
    worst = ranks.topk(2).values.sum(-1).topk(4, largest=False).indices
    ranks[torch.arange(len(x))[:, None], worst] = -torch.inf
    return biased(x.sigmoid(), ranks.flatten(1), 8, 2.5)


def kimi_k2(x, bias):
    return biased(x.sigmoid(), x.sigmoid() + bias, 8, 2.827)


def deepseek_v4(x, bias):
    return biased(softplus(x).sqrt(), softplus(x).sqrt() + bias, 6, 1.5)


def llama_4(x, bias):
    chosen, ids = x.topk(1)
    return chosen.sigmoid(), ids


SIGMOID = {"score": "sigmoid", "renormalize": True, "bias": True}
FAMILIES = {
    qwen: (512, 10, {"renormalize": True}),
    gpt_oss: (128, 4, {"renormalize": True}),
    deepseek_v3: (256, 8, SIGMOID | {"groups": 8, "top_groups": 4, "scale": 2.5}),
    kimi_k2: (384, 8, SIGMOID | {"scale": 2.827}),
    deepseek_v4: (384, 6, SIGMOID | {"score": "sqrt_softplus", "scale": 1.5}),
    llama_4: (16, 1, {"score": "sigmoid"}),
}


def assert_same(actual, wanted):
    torch.testing.assert_close(actual, wanted, rtol=0, atol=0)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("tokens", [3, 100])
def test_a_models_router(device, family, tokens):
    experts, top_k, options = FAMILIES[family]
    logits, bias = 2 * torch.randn(tokens, experts), torch.randn(experts) / 10
    options = options | {"bias": bias.to(device) if "bias" in options else None}
    weights, ids, alignment = moe.route(logits.to(device), top_k, **options, blocks=moe.Blocks(16))
    wanted_weights, wanted_ids = family(logits.double(), bias.double())
    assert_same(ids.cpu(), wanted_ids.int())
    torch.testing.assert_close(weights.cpu(), wanted_weights.float(), rtol=1e-5, atol=0)
    assert_same(alignment, moe.align(ids, experts, moe.Blocks(16)))
    assert_same(moe.route(logits.to(device), top_k, **options)[:2], (weights, ids))


@pytest.mark.parametrize("tokens", [0, 5, 300])
def test_shards_of_the_experts_share_out_the_slots(device, tokens):
    logits, found = torch.randn(tokens, 11, device=device), []
    for rank in range(3):
        local = torch.arange(12, device=device) - 4 * rank
        blocks = moe.Blocks(8, local.where(local < 4, -1), drop_absent=True, whole=True)
        _, ids, (slots, block_experts, _) = moe.route(logits, 3, shared_weight=1.0, blocks=blocks)
        real = slots < ids.numel()
        experts = block_experts.repeat_interleave(8)[real] + 4 * rank
        assert_same(ids.flatten()[slots[real]], experts)
        found += slots[real].tolist()
    assert sorted(found) == list(range(4 * tokens))


def route_and_align(logits, bias):
    weights, ids, alignment = moe.route(logits, 4, bias=bias, blocks=moe.Blocks(8))
    alone = vllm.grouped_topk(logits, logits, 2, True, 4, 2, "sigmoid", 2.5, bias)
    return (
        weights,
        *alignment,
        *alone,
        *vllm.moe_align_block_size(ids, 4, 32, return_scatter_idx=True),
    )


@pytest.mark.cuda
@pytest.mark.parametrize("tokens", [8, 500])
def test_a_graph_replays_as_the_routing_changes(tokens):
    logits, bias = torch.zeros(tokens, 32, device="cuda"), torch.randn(32, device="cuda") / 50
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = route_and_align(logits * 2, bias)
    for _ in range(3):
        logits.normal_()
        graph.replay()
        assert_same(results, route_and_align(logits * 2, bias))


def test_it_compiles_once_for_any_number_of_tokens(device):
    torch.compiler.reset()
    compiled = torch.compile(route_and_align, fullgraph=True, dynamic=True, backend="aot_eager")
    bias = torch.randn(32, device=device) / 50
    with torch._dynamo.config.patch(error_on_recompile=True):
        for tokens in (3, 7, 50):
            logits = torch.randn(tokens, 32, device=device)
            assert_same(compiled(logits, bias), route_and_align(logits, bias))


def test_vllms_functions(device):
    ids = torch.tensor([[2, 0], [0, 3], [2, 0]], device=device)
    local = torch.tensor([-1, -1, 0, 1], device=device)
    results = vllm.moe_align_block_size(ids, 2, 4, local)
    assert [x.tolist()[:8] for x in results] == [[1, 2, 5, 6, 0, 4, 3, 6], [-1, -1, 0, 1, -1], [8]]
    *_, total, kept = vllm.moe_align_block_size(ids.flatten(), 2, 3, local, False, True, True)
    assert (total.item(), kept.tolist()) == (2, [[0], [-1], [-1], [-1], [4], [-1]])
    logits = torch.tensor([[0.0, 2, 1]], device=device)
    assert vllm.grouped_topk(logits, logits, 2, False)[1].tolist() == [[1, 2]]


LOGITS, IDS = torch.zeros(2, 8), torch.zeros(2, 2, dtype=torch.int32)


def test_a_count_may_be_numpys():
    assert torch.equal(moe.route(LOGITS, np.int64(2)).ids, moe.route(LOGITS, 2).ids)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: moe.route(LOGITS[0], 2), r"logits: expected 2 axes, got shape \[8\]"),
        (lambda: moe.route(None, 2), "logits: expected a tensor, got None$"),
        (lambda: moe.route(LOGITS, 10**12), "top_k: expected an integer from 1 to 32"),
        (lambda: moe.route(LOGITS, 2.0), "top_k: expected an integer"),
        (lambda: moe.route(LOGITS, 9), "top_k: expected 1 to 8, the experts, got 9"),
        (lambda: moe.route(LOGITS[:, :0], 1, blocks=moe.Blocks(4)), "1 to 1024 experts, got 0"),
        (lambda: moe.route(LOGITS, 2, score="tanh"), "score: expected .*sqrt_softplus"),
        (lambda: moe.route(LOGITS, 2, groups=2**32 + 1), "groups: expected a 32-bit integer"),
        (lambda: moe.align(IDS, 0, moe.Blocks(4)), "experts: expected an integer from 1"),
        (
            lambda: moe.align(IDS, 1026, moe.Blocks(4)),
            "experts: expected an integer from 1 to 1025",
        ),
        (lambda: moe.align(IDS, 8, moe.Blocks(0)), "block_size: expected an integer from 1"),
        (lambda: moe.align(IDS, 8, moe.Blocks(2**40)), "block_size: expected an integer from 1"),
        (lambda: vllm.grouped_topk(LOGITS[:1], LOGITS, 2, True), "hidden_states: expected 2"),
        (
            lambda: vllm.moe_align_block_size(IDS, 4, 2, IDS[0], False, False, True),
            "return_scatter",
        ),
        (lambda: moe.route(LOGITS, None), "top_k: expected an integer, got None"),
        (lambda: moe.align(IDS, 8, 16), "blocks: expected Blocks, got int"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()
