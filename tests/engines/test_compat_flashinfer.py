"""compat.flashinfer beside FlashInfer's PyTorch references. Its kernels need a GPU."""

import ast
import inspect
from importlib.resources import files

import pytest
import torch
from flashinfer.trace.templates import gdn as references
from torch.testing import assert_close

from dropforge.compat import flashinfer as compat

H, HV, D, SLOTS = 2, 4, 16, 9
# Where FlashInfer has the functions with these words in their names.
MODULES = {
    "chunk": "gdn_prefill.py",
    "delta_rule": "gdn_decode.py",
    "rmsnorm": "norm/__init__.py",
    "and_mul": "activation.py",
}


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.mark.parametrize("name", compat.__all__)
def test_signature(name):
    """Read from the source, since importing the prefill needs the CuTe DSL."""

    def described(source):
        (node,) = (x for x in ast.parse(source).body if getattr(x, "name", None) == name)
        for argument in (*node.args.args, *node.args.kwonlyargs):
            argument.annotation = None
        return ast.unparse(node.args)

    module = next(module for word, module in MODULES.items() if word in name)
    expected = described((files("flashinfer") / module).read_text())
    assert described(inspect.getsource(getattr(compat, name))) == expected


def prompts(*offsets, **options):
    tokens = offsets[-1]
    q, k = torch.randn(2, tokens, H, D) / D**0.5
    gates = {"g": 1 - 0.1 * torch.rand(tokens, HV), "beta": torch.rand(tokens, HV)}
    v = torch.randn(tokens, HV, D)
    return {"q": q, "k": k, "v": v, **gates, "cu_seqlens": ints(*offsets), **options}


def states(count=SLOTS):
    return torch.randn(count, HV, D, D)


def prefill_reference(args):
    names = {"g": "a", "beta": "b", "initial_state": "state"}
    absent = dict.fromkeys(["state", "A_log", "dt_bias", "scale"])
    given = absent | {names.get(key, key): x for key, x in args.items()}
    return references._gdn_prefill_gates_reference(**given | {"output_final_state": True})


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"g": None, "beta": None, "scale": 0.0},
        {"gate_domain": "log", "g": -torch.ones(7, HV), "scale": 0.5},
        {"use_gate_in_kernel": True, "A_log": -torch.ones(HV), "dt_bias": torch.ones(HV)},
        {"beta_is_logit": True, "use_qk_l2norm_in_kernel": True},
    ],
)
@pytest.mark.parametrize("has_state", [False, True])
def test_prefill(options, has_state):
    args = prompts(0, 5, 7, initial_state=states(2) if has_state else None, **options)
    expected = prefill_reference(args)
    assert_close(compat.chunk_gated_delta_rule(**args), expected[0])
    assert_close(compat.chunk_gated_delta_rule(**args, output_final_state=True), expected)


@pytest.mark.parametrize("source", ["same", "another", "none"])
def test_prefill_on_a_pool(source):
    pool, output = states(), torch.empty(7, HV, D)
    initial = {"same": pool, "another": states(), "none": None}[source]
    args = prompts(0, 5, 7, initial_state=initial, output_state=pool, state_indices=ints(6, 0))
    expected = prefill_reference(args)
    actual = compat.chunk_gated_delta_rule(**args, output=output, output_final_state=True)
    assert actual[0] is output
    assert actual[1] is pool
    assert_close(actual, expected)


def test_prefill_reads_and_writes_different_slots():
    """Reading -1 starts from zero; writing -1, or having no tokens, writes nothing."""
    pool, args = states(), prompts(0, 2, 5, 7, 7)
    starts = pool[[3, 0, 3, 3]] * torch.tensor([1, 0, 1, 1]).view(-1, 1, 1, 1)
    out, finals = prefill_reference(args | {"initial_state": starts})
    expected = pool.index_copy(0, torch.tensor([5, 0]), finals[:2])
    slots = {"state_indices": ints(3, -1, 3, 3), "output_state_indices": ints(5, 0, -1, 8)}
    args |= {"initial_state": pool, "output_state": pool, "output_final_state": True, **slots}
    assert_close(compat.chunk_gated_delta_rule(**args), (out, expected))


def test_an_empty_sequence_leaves_the_callers_state():
    final = states(2)
    before = final.clone()
    compat.chunk_gated_delta_rule(**prompts(0, 3, 3), output_state=final, output_final_state=True)
    assert [torch.equal(x, old) for x, old in zip(final, before, strict=True)] == [False, True]


@pytest.mark.parametrize(
    ("options", "saved"),
    [
        ({"checkpoint_cu_starts": ints(0, 2, 2, 3)}, {0: (0, 64), 1: (0, 128), 2: (150, 214)}),
        (
            {
                "checkpoint_cu_starts": ints(3, 0, 1),
                "checkpoint_state_indices": ints(8, 4, 7, -1, 0),
                "prefix_lens": ints(0, 54, 129),
            },
            {0: (0, 128), 8: (130, 140), 4: (150, 213)},
        ),
    ],
    ids=["packed", "paged"],
)
def test_checkpoints(options, saved):
    args, pool = prompts(0, 130, 150, 214), states()
    expected = pool.clone()
    for slot, (first, last) in saved.items():
        piece = {key: x[first:last] for key, x in args.items()}
        expected[slot] = prefill_reference(piece | {"cu_seqlens": ints(0, last - first)})[1][0]
    args |= {"state_checkpoints": pool, "checkpoint_every_n_tokens": 64, **options}
    compat.chunk_gated_delta_rule(**args)
    assert_close(pool, expected)


def steps(batch, length):
    """In bfloat16, to which the references round."""
    shapes = {"q": (H, D), "k": (H, D), "v": (HV, D), "a": (HV,), "b": (HV,)}
    rows = {key: torch.randn(batch, length, *shape).bfloat16() for key, shape in shapes.items()}
    return rows | {"A_log": -torch.rand(HV), "dt_bias": torch.randn(HV)}


def test_both_decodes():
    args, state = steps(3, 1) | {"scale": 0.5}, states(3)
    expected = references._gdn_decode_reference(**args, state=state)
    key_major = state.mT.contiguous()
    args["use_qk_l2norm"] = False
    assert_close(compat.gated_delta_rule_decode_pretranspose(**args, state=state), expected)
    out, result = compat.gated_delta_rule_decode(**args, state=key_major)
    assert result is key_major
    assert_close((out, key_major.mT), expected)


def drafts(length):
    return steps(3, length) | {"initial_state": states(), "initial_state_indices": ints(4, -1, 0)}


def mtp_reference(args, updates):
    buffer = torch.zeros(3, 4, HV, D, D)
    results = references._gdn_mtp_reference(
        **args, intermediate_states_buffer=buffer, disable_state_update=not updates
    )
    return *results, buffer


@pytest.mark.parametrize("length", [1, 3])
def test_decode_moves_a_state_to_another_slot(length):
    args = drafts(length)
    out, finals, _ = mtp_reference(args, updates=True)
    expected = args["initial_state"].index_copy(0, torch.tensor([7]), finals[4:5])
    args |= {"state": None, "output_state_indices": ints(7, 2, -1)}
    assert_close(compat.gated_delta_rule_decode_pretranspose(**args), (out, expected))


@pytest.mark.parametrize("disable", [None, True, False])
def test_mtp(disable):
    args, buffer = drafts(3), torch.zeros(3, 4, HV, D, D)
    expected = mtp_reference(args, updates=disable is False)
    args |= {"intermediate_states_buffer": buffer, "disable_state_update": disable}
    assert_close((*compat.gated_delta_rule_mtp(**args), buffer), expected)


def test_decode_verifies_too():
    args, buffer = drafts(3), torch.zeros(3, 4, HV, D, D)
    expected = mtp_reference(args, updates=False)
    args |= {
        "state": None,
        "intermediate_states_buffer": buffer[:, :3],
        "disable_state_update": True,
    }
    assert_close((*compat.gated_delta_rule_decode_pretranspose(**args), buffer), expected)


def test_mtp_with_a_slot_for_each_token():
    args, slots = drafts(2), ints([1, 2], [3, 5], [0, 8])
    out, pool, buffer = mtp_reference(args, updates=False)
    pool[slots[::2]] = buffer[::2, :2]
    args |= {"ssm_state_indices": slots, "disable_state_update": False}
    assert_close(compat.gated_delta_rule_mtp(**args), (out, pool))


def test_mtp_follows_parents():
    args = drafts(3)
    path = {key: x[:, ::2] if key in ("q", "k", "v", "a", "b") else x for key, x in args.items()}
    out, _ = compat.gated_delta_rule_mtp(**args, verify_parents=ints(-1, 0, 0).expand(3, 3))
    assert_close(out[:, ::2], mtp_reference(path, updates=False)[0])


@pytest.mark.parametrize(
    ("name", "option"),
    [
        ("batch_invariant", {"batch_invariant": True}),
        ("train_states", {"train_states": torch.empty(1)}),
        ("cu_seqlens", {"cu_seqlens": None}),
        ("gate_domain", {"gate_domain": "raw"}),
        ("q, v", {"q": torch.zeros(3, 2 * HV, D)}),
        ("output_state", {"state_indices": ints(0), "output_final_state": True}),
        ("state_indices", {"output_state_indices": ints(0)}),
        ("checkpoint_every_n_tokens", {"checkpoint_every_n_tokens": 64}),
        ("checkpoint_every_n_tokens", {"prefix_lens": ints(0)}),
    ],
)
def test_a_prefill_option_that_is_not_honoured_is_named(name, option):
    with pytest.raises(ValueError, match=f"^{name}: "):
        compat.chunk_gated_delta_rule(**prompts(0, 3) | option)


@pytest.mark.parametrize(
    "option",
    [{"cache_replayssm": True}, {"replayssm_g": torch.empty(1)}, {"ssm_state_indices": ints(1)}],
)
def test_an_mtp_option_that_is_not_honoured_is_named(option):
    with pytest.raises(ValueError, match=f"^{next(iter(option))}: "):
        compat.gated_delta_rule_mtp(**drafts(2), **option)
