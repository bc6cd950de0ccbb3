"""Tensor parallelism: each released model's layer, split by heads, equals the whole."""

from typing import NamedTuple

import pytest
import torch

from dropforge import gdn
from reference import assert_output, assert_states, offsets_of


class Layer(NamedTuple):
    key_heads: int
    heads: int
    key_size: int = 128
    value_size: int = 128
    splits: tuple = (2, 4, 8)
    per_key: bool = False
    decay_form: str = "raw"
    beta_form: str = "sigmoid"


LAYERS = {
    "Qwen3.5-2B": Layer(16, 16),
    "Qwen3-Next": Layer(16, 32),
    "Qwen3.5-27B": Layer(16, 48),
    "Qwen3.5-397B": Layer(16, 64),
    "OLMo-Hybrid": Layer(30, 30, 96, 192, splits=(2,), beta_form="twice_sigmoid"),
    "Kimi-Linear": Layer(32, 32, per_key=True),
    "Kimi-K3": Layer(96, 96, per_key=True, decay_form="bounded"),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("stage", ["prefill", "decode"])
def test_shards_equal_the_whole(device, name, stage):
    layer = LAYERS[name]
    # On a GPU, one sequence is long enough to be cut up, in a way that depends on the heads.
    lengths = [1, 1] if stage == "decode" else [2100 if device == "cuda" else 19, 3]
    tokens = (2, 1) if stage == "decode" else (sum(lengths),)
    widths = [layer.key_heads * layer.key_size] * 2 + [layer.heads * layer.value_size]
    keys = (layer.key_size,) * layer.per_key

    def random(*shape, dtype=torch.bfloat16):
        return torch.randn(shape, device=device, dtype=dtype)

    qkv, z = random(*tokens, sum(widths)), random(*tokens, layer.heads, layer.value_size)
    a, b = random(*tokens, layer.heads, *keys), random(*tokens, layer.heads)
    weight, norm_weight = random(sum(widths), 4) / 2, random(layer.value_size)
    a_log, dt_bias = random(layer.heads), random(layer.heads, *keys) - 4
    histories = random(2, sum(widths), 3)
    states = random(2, layer.heads, layer.value_size, layer.key_size, dtype=torch.float32)

    def run(rank, ranks):
        def heads(x, axis):
            return x.chunk(ranks, axis)[rank].clone(memory_format=torch.contiguous_format)

        def channels(x, axis):
            return torch.cat([heads(part, axis) for part in x.split(widths, axis)], axis)

        history, state = channels(histories, 1), heads(states, 1)
        out = gdn.layer(
            channels(qkv, -1),
            gdn.Conv(channels(weight, 0), history),
            gdn.Norm(heads(z, -2), norm_weight),
            state=state,
            g=heads(a, len(tokens)),
            beta=heads(b, -1),
            a_log=heads(a_log, 0),
            dt_bias=heads(dt_bias, 0),
            offsets=None if stage == "decode" else offsets_of(lengths, device),
            decay_form=layer.decay_form,
            beta_form=layer.beta_form,
            l2_norm=True,
        )
        return out, state, *history.split([width // ranks for width in widths], 1)

    whole = run(0, 1)
    for ranks in layer.splits:
        outs, *pools = zip(*(run(rank, ranks) for rank in range(ranks)), strict=True)
        joined = [torch.cat(outs, -2), *(torch.cat(shards, 1) for shards in pools)]
        exact = 0
        if stage == "prefill" and device == "cuda":
            assert_output(joined[0], whole[0], tensor_cores=True)
            assert_states(joined[1], whole[1], tensor_cores=True)
            exact = 2
        assert all(map(torch.equal, joined[exact:], whole[exact:]))
