"""Qwen's sparse attention, put together as docs/sparse.md says, against transformers' qwen4_exp."""

import pytest
import torch

from dropforge import attention, rowwise, sparse
from reference import assert_within

modeling = pytest.importorskip("transformers.models.qwen4_exp.modeling_qwen4_exp")

TOKENS, GROUP, BUDGET = 83, 4, 24


def watched_model(device):
    """Returns the model, its attention, and a dict that gets that layer's inputs and output."""
    config = modeling.Qwen4ExpTextModel.config_class(
        vocab_size=50,
        hidden_size=64,
        num_hidden_layers=1,
        layer_types=["full_attention"],
        num_attention_heads=6,
        num_key_value_heads=2,
        head_dim=256,
        indexer_n_heads=16,
        indexer_kv_heads=1,
        indexer_head_dim=128,
        indexer_budget=BUDGET,
        indexer_compress_ratio=GROUP,
        num_experts=2,
        num_experts_per_tok=2,
        moe_intermediate_size=16,
        shared_expert_intermediate_size=16,
        initializer_range=0.1,
        rope_parameters={"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25},
    )
    model = modeling.Qwen4ExpTextModel(config).eval().to(device)
    layer, seen = model.layers[0].self_attn, {}
    for name, x in layer.named_parameters():
        if name.endswith("norm.weight"):
            x.normal_(0, 0.3)
    names = "hidden_states", "position_embeddings"
    layer.indexer.register_forward_pre_hook(
        lambda _, args, given: seen.update(zip(names, args, strict=False), **given),
        with_kwargs=True,
    )
    layer.register_forward_hook(lambda _, __, results: seen.update(out=results[0]))
    return model, layer, seen


def normed_and_turned(x, norm, positions, rotation):
    x = rowwise.rms_norm(x, norm.weight, eps=norm.eps, weight_offset=1.0)
    attention.rope_and_append(x, positions=positions, rotation=rotation, q_out=x)
    return x


@torch.no_grad()
def test_a_layer_of_transformers(device):
    model, layer, seen = watched_model(device)
    model(torch.randint(50, (1, TOKENS), device=device), use_cache=False)
    x, indexer = seen["hidden_states"][0], layer.indexer
    rotation = attention.Rotation(*(t[0].chunk(2, -1)[0] for t in seen["position_embeddings"]))
    positions = torch.arange(TOKENS, device=device)

    index_q, raw_keys = indexer.index_qk_proj(x).view(TOKENS, -1, 128).split([16, 1], 1)
    index_q = normed_and_turned(index_q, indexer.q_layernorm, positions, rotation)
    members = positions[: TOKENS // GROUP * GROUP].view(-1, GROUP)
    pooled = sparse.pool(raw_keys[None], members)
    pooled = normed_and_turned(pooled, indexer.k_layernorm, members[:, 0], rotation)
    scorer = sparse.Indexer(index_q, pooled[None], scale=128**-0.5)
    indices = sparse.select(scorer, BUDGET // GROUP, positions + 1, group=GROUP)

    q, gate = layer.q_proj(x).view(TOKENS, -1, 512).chunk(2, -1)
    k, v = (projection(x).view(TOKENS, -1, 256) for projection in (layer.k_proj, layer.v_proj))
    q = normed_and_turned(q, layer.q_norm, positions, rotation)
    k = normed_and_turned(k, layer.k_norm, positions, rotation)
    keys = sparse.Selection(k[None], indices[:, None], v[None])
    out = layer.o_proj(sparse.attend(q, keys, gate=gate, sigmoid=True).flatten(1))
    assert (indices[-1] >= 0).sum() == BUDGET + TOKENS % GROUP
    assert_within(out, seen["out"][0], 1e-5, (1,))
