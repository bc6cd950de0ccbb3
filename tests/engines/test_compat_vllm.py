"""compat.vllm beside vLLM's own kernels, on the same arguments."""

import inspect

import pytest
import torch

from dropforge import gemm, moe
from dropforge.compat import vllm as compat
from interpreter import interpreting
from vllm_host import qwen

# isort: split
from vllm.model_executor.layers.fused_moe import config as configs
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts
from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import grouped_topk

H, HV, K, V, C, SLOTS = 1, 2, 32, 16, 24, 8
EXPERTS = {
    "fused_experts": fused_experts,
    "grouped_topk": grouped_topk,
    "moe_align_block_size": moe_align_block_size,
}
RECURRENT = "fused_sigmoid_gating_delta_rule_update"


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def agree(name, args, live=slice(None)):
    """`live` picks the output that vLLM defines. Arguments must end up alike, pools included."""
    copy = {key: x.clone() if isinstance(x, torch.Tensor) else x for key, x in args.items()}
    with interpreting():
        expected = getattr(qwen, name)(**copy)
    actual = getattr(compat, name)(**args)
    if isinstance(expected, tuple):
        assert actual[1] is args["initial_state"]
        actual, expected = actual[0], expected[0]
    assert actual.stride() == expected.stride()
    torch.testing.assert_close(actual[live], expected[live])
    for key in args.keys() - {"x", "out"}:
        if isinstance(args[key], torch.Tensor):
            torch.testing.assert_close(args[key], copy[key], msg=key)
    return actual


@pytest.mark.parametrize("name", compat.__all__)
def test_signature(name):
    def described(function):
        """A default of one of vLLM's enumerations is given by its value."""
        parameters = inspect.signature(function).parameters.values()
        return [(x.name, x.kind, getattr(x.default, "value", x.default)) for x in parameters]

    theirs = EXPERTS.get(name) or getattr(qwen, name)
    assert described(getattr(compat, name)) == described(theirs)


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("renormalize", [False, True])
def test_grouped_topk(scoring, biased, renormalize):
    logits, bias = torch.randn(9, 160), torch.randn(160) / 50 if biased else None
    args = logits, logits, 6, renormalize, 8, 3, scoring, 2.5, bias, torch.arange(9) % 4 == 1

    def by_id(weights, ids):
        ids, order = ids.sort()
        return weights.gather(1, order), ids

    expected = by_id(*inspect.unwrap(grouped_topk)(*args))
    torch.testing.assert_close(by_id(*compat.grouped_topk(*args)), expected)


@pytest.mark.parametrize("tokens", [0, 1, 4, 5, 50])
@pytest.mark.parametrize("whole", [False, True])
def test_moe_align_block_size_allocates_alike(monkeypatch, tokens, whole):
    """vLLM's kernel needs a GPU."""
    monkeypatch.setattr("vllm._custom_ops.moe_align_block_size", lambda *_: None)
    args = torch.randint(10, (tokens, 2), dtype=torch.int32), 16, 10, None, whole, False, whole
    results = compat.moe_align_block_size(*args), moe_align_block_size(*args)
    ours, theirs = ([(x.shape, x.dtype) for x in result] for result in results)
    assert ours == theirs


@pytest.mark.parametrize("scheme", ["biased", "block", "channel", "tensor", "mxfp4"])
def test_fused_experts_reads_vllms_own_config(scheme):
    x, routing = torch.randn(3, 128).bfloat16(), moe.route(torch.randn(3, 2), 2)
    banks = [(torch.randn(2, rows, 128) / 4).bfloat16() for rows in (256, 128)]
    biases = {"w1_bias": torch.randn(2, 256), "w2_bias": torch.randn(2, 128)}
    quantize = "none"
    if scheme == "biased":
        codes, config = banks, configs.biased_moe_quant_config(**biases)
    elif scheme == "mxfp4":
        banks = [gemm.quantize(bank, "mxfp4") for bank in banks]
        codes = [bank.codes for bank in banks]
        config = configs.mxfp4_w4a16_moe_quant_config(*(bank.scales for bank in banks), **biases)
    else:
        block, options = {
            "block": ((128, 128), {"block_shape": [128, 128]}),
            "channel": ((1, 128), {"per_act_token_quant": True, "per_out_ch_quant": True}),
            "tensor": ((256, 128), {}),
        }[scheme]
        banks = [gemm.quantize(bank, "fp8", block=block) for bank in banks]
        codes, quantize = [bank.codes for bank in banks], "fp8_per_128"
        config = configs.fp8_w8a8_moe_quant_config(*(b.scales for b in banks), **biases, **options)
    actual = compat.fused_experts(
        x, *codes, *routing[:2], MoEActivation.SWIGLUOAI, quant_config=config
    )
    gate = moe.Gate("interleaved", 1.702, 7.0, 1.0)
    expected = moe.layer(x, moe.Experts(*banks, gate, *biases.values(), quantize), routing)
    torch.testing.assert_close(actual, expected)


def recurrent(batch, length, **options):
    b, a = torch.randn(batch * length, 2 * HV).chunk(2, dim=1)
    q, k = torch.randn(2, batch, length, H, K) / K**0.5
    return {
        **{"A_log": -torch.rand(HV), "a": a, "b": b, "dt_bias": torch.randn(HV), "q": q, "k": k},
        "v": torch.randn(batch, length, HV, V),
        "initial_state": torch.randn(SLOTS, HV, V, K),
        **options,
    }


def test_decode_with_a_null_row():
    args = recurrent(1, 3, cu_seqlens=ints(0, 1, 2, 3), ssm_state_indices=ints(5, 2, 0, 7))
    out = agree(RECURRENT, args | {"use_qk_l2norm_in_kernel": True}, (0, slice(2)))
    assert not out[0, 2].any()


def test_ragged_drafts_start_from_the_accepted_slot():
    slots = ints([1, 2, 3], [6, 0, 4], [0, 0, 0])
    args = recurrent(1, 5, cu_seqlens=ints(0, 3, 5, 5), ssm_state_indices=slots)
    agree(RECURRENT, args | {"num_accepted_tokens": ints(2, 3, 1), "beta_scale": 2.0})


def test_a_dense_batch_starts_from_its_first_slots():
    agree(RECURRENT, recurrent(2, 2, ssm_state_indices=ints([3, 1], [2, 7]), scale=0.3))


def test_a_decay_for_each_key():
    gates = {"a": torch.randn(2, HV * K), "dt_bias": torch.randn(HV * K), "is_kda": True}
    agree(RECURRENT, recurrent(2, 1, ssm_state_indices=ints(3, 1), **gates))


@pytest.mark.parametrize(
    "option",
    [
        {"beta": 2.0},
        {"threshold": 10.0},
        {"inplace_final_state": False},
        {"beta_scale": 1.5},
        {"initial_state": None},
        {"ssm_state_indices": None},
        {"ssm_state_indices": ints(1)},
    ],
)
def test_an_option_that_is_not_honoured_is_named(option):
    with pytest.raises(ValueError, match=f"^{next(iter(option))}: "):
        getattr(compat, RECURRENT)(**recurrent(1, 2, ssm_state_indices=ints([1, 2])) | option)


def test_packed_decode():
    args = recurrent(3, 1, ssm_state_indices=ints(4, 0, 1), use_qk_l2norm_in_kernel=True)
    args["mixed_qkv"] = torch.cat([args.pop(name).flatten(1) for name in "qkv"], dim=1)
    args |= {"scale": 0.25, "out": torch.full((3, 1, HV, V), torch.nan)}
    assert agree("fused_recurrent_gated_delta_rule_packed_decode", args) is args["out"]


def pool(length):
    return torch.randn(SLOTS, length, C).mT


@pytest.mark.parametrize(("activation", "width"), [("silu", 4), (None, 2), (True, 7)])
def test_convolving_prompts(activation, width):
    args = {
        "x": torch.randn(14, C).T,
        "weight": torch.randn(C, width),
        "bias": torch.randn(C),
        "conv_states": pool(width + 1),
        "query_start_loc": ints(0, 9, 10, 12, 14),
        "cache_indices": ints(3, 5, 1, 0),
        "has_initial_state": torch.tensor([True, True, False, True]),
        "activation": activation,
    }
    agree("causal_conv1d_fn", args, (slice(None), slice(12)))


UPDATES = {
    "one_token": ((3, C), {"conv_state_indices": ints(2, 7, 1), "activation": "silu"}),
    "several_tokens": ((2, C, 3), {"conv_state_indices": ints(4, 1), "bias": torch.ones(C)}),
    "no_null_block": ((2, C), {"conv_state_indices": ints(0, 1), "null_block_id": None}),
    "dense_drafts": (
        (2, C, 3),
        {"conv_state_indices": ints(4, 1), "num_accepted_tokens": ints(3, 1)},
    ),
    "ragged_drafts": (
        (5, C),
        {
            "conv_state_indices": ints(6, 2, 0),
            "num_accepted_tokens": ints(2, 3, 1, 1),
            "query_start_loc": ints(0, 3, 5, 5, 5),
            "max_query_len": 3,
        },
    ),
}


@pytest.mark.parametrize("case", UPDATES)
@pytest.mark.parametrize("in_place", [True, False])
def test_convolving_a_few_tokens(case, in_place):
    shape, options = UPDATES[case]
    args = {"x": torch.randn(shape), "conv_state": pool(5), "weight": torch.randn(C, 4), **options}
    if not in_place:
        args["out"] = torch.full(shape, torch.nan)
    assert agree("causal_conv1d_update", args) is args.get("out", args["x"])


def test_convolution_options_that_are_not_honoured_are_named():
    x, weight = torch.randn(2, C), torch.randn(C, 4)
    with pytest.raises(ValueError, match=r"^activation: "):
        compat.causal_conv1d_update(x, pool(3), weight, activation="gelu")
    with pytest.raises(ValueError, match=r"^pad_slot_id: "):
        compat.causal_conv1d_fn(x.T, weight, None, pool(3), ints(0, 2), pad_slot_id=3)
