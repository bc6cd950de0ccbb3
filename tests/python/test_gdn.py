"""Every argument reaches the kernels with the meaning that its name has."""

import inspect
import re
import runpy
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dropforge import gdn
from reference import check, inputs, ints, offsets_of, packed, pool

ROOT = Path(__file__).parents[2]
LENGTHS = [70, 0, 5]


@pytest.fixture(params=["prefill", "decode"])
def call(request, device):
    """Makes the arguments of three sequences, and checks a call with some of them changed."""
    decode = request.param == "decode"

    class Call:
        run = staticmethod(getattr(gdn, request.param))

        def args(self, **options):
            if decode:
                return inputs(len(LENGTHS), device, **options)
            return inputs(sum(LENGTHS), device, **options) | {
                "offsets": offsets_of(LENGTHS, device)
            }

        def check(self, args, **changes):
            return check(self.run, args | changes, decode=decode)

    return Call()


def fields_of(name):
    header = (ROOT / "include/dropforge/gdn.h").read_text()
    struct = re.search(rf"struct {name} \{{(.*?)\n\}};", header, re.S)[1]
    return re.findall(r"^  [\w:<>]+ (\w+)(?: = [^;]+)?;", struct, re.M)


def test_parameters_mirror_the_cpp_header():
    *fields, backend = fields_of("Args")
    fields.remove("out")  # Outputs follow the options in Python.
    assert [*inspect.signature(gdn.prefill).parameters] == [*fields, "out", "workspace", backend]
    fields.remove("checkpoints")
    assert [*inspect.signature(gdn.verify).parameters] == [*fields, "drafts", "out", backend]
    fields.remove("offsets")
    assert [*inspect.signature(gdn.decode).parameters] == [*fields, "out", backend]
    assert [*inspect.signature(gdn.commit).parameters] == fields_of("CommitArgs")
    for struct in (gdn.Journal, gdn.Checkpoints, gdn.Drafts):
        assert [*struct._fields] == fields_of(struct.__name__)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_dtypes(call, device, dtype):
    args = call.args(dtype=dtype)
    out = call.check(args, state=pool(3, device))
    assert (out.dtype, out.shape, out.device) == (dtype, args["v"].shape, args["v"].device)


@pytest.mark.parametrize(
    "options",
    [
        {"scale": 0.3},
        {"scale": 2},
        {"l2_norm": True, "l2_norm_eps": 0.5},
        {"beta_form": "sigmoid"},
        {"beta_form": "twice_sigmoid"},
        {"update_state": False},
        {"null_slot": 0},
        {"backend": "general"},
    ],
    ids=str,
)
def test_options(call, device, options):
    call.check(call.args(), state=pool(4, device), state_indices=ints([3, 1, 0], device), **options)


def test_the_additive_rule_sums_outer_products(device):
    args = inputs(20, device, dtype=torch.float32, heads=(2, 2))
    q, k, v = args["q"], args["k"], args["v"]
    out = gdn.prefill(q, k, v, scale=1, update_rule="additive")
    scores = torch.einsum("thk,shk->hts", q.double(), k.double()).tril()
    wanted = torch.einsum("hts,shv->thv", scores, v.double())
    assert (out - wanted).norm() < 1e-5 * wanted.norm()


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("per_key", [False, True])
def test_a_journal_replays_to_the_final_state(device, per_key, compiled):
    args = inputs(5, device, heads=(2, 2))
    if per_key:
        args["g"] = args["g"][..., None] * torch.linspace(0.5, 2, 128, device=device)
    replayed = pool(1, device, heads=2)
    state = replayed.clone()
    parts = (args[name] for name in ("g", "k", "v"))
    journal = gdn.Journal(*(torch.full((1, *x.shape), torch.nan, device=device) for x in parts))
    assert gdn.prefill_workspace_bytes(**args, state=state, journal=journal) == 0
    run = (
        torch.compile(gdn.prefill, fullgraph=True, backend="aot_eager") if compiled else gdn.prefill
    )
    run(**args, state=state, journal=journal)
    for decay, k, u in zip(journal.decay[0], journal.k[0], journal.u[0], strict=True):
        replayed = decay.view(2, 1, -1) * replayed + u[:, :, None] * k[:, None]
    assert (replayed - state).norm() < 1e-5 * state.norm()

    with pytest.raises(ValueError, match=r"journal\.decay: expected a tensor, got None"):
        gdn.prefill(**args, journal=journal._replace(decay=None))


def test_gates_are_optional(call, device):
    args = call.args()
    del args["g"], args["beta"]
    call.check(args, state=pool(3, device))


def test_linear_decay(call, device):
    args = call.args()
    call.check(args, g=args["g"].exp(), decay_form="linear", state=pool(3, device))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_raw_decay_with_parameters_that_require_grad(call, device, mode):
    a_log, dt_bias = (torch.nn.Parameter(torch.randn(4, device=device) - 1) for _ in range(2))
    with mode():
        out = call.check(
            call.args(), a_log=a_log, dt_bias=dt_bias, decay_form="raw", state=pool(3, device)
        )
    assert not out.requires_grad


def test_packed_rows_and_a_given_output(call, device):
    args = call.args()
    wide = torch.full((len(args["v"]), 6, 128), torch.nan, dtype=torch.bfloat16, device=device)
    out = wide[:, 1:5]
    assert call.check(packed(args), out=out, state=pool(3, device)) is out
    assert wide[:, [0, 5]].isnan().all()


def test_key_major_pool_with_unequal_head_sizes(call, device):
    key_major = torch.randn(3, 4, 96, 192, device=device)
    call.check(packed(call.args(sizes=(96, 192))), state=key_major.mT)


def test_separate_final_state(call, device):
    call.check(
        call.args(),
        state=pool(5, device),
        state_indices=ints([4, 2, 1], device, torch.int64),
        has_initial_state=ints([True, True, False], device, torch.bool),
        final_state=pool(4, device, torch.bfloat16),
        final_state_indices=ints([1, -1, 3], device),
    )


@pytest.mark.parametrize(("run", "tokens"), [(gdn.prefill, (3, 20)), (gdn.decode, (3, 1))])
def test_batch_axis(device, run, tokens):
    out = check(run, inputs(tokens, device) | {"state": pool(3, device)}, decode=run is gdn.decode)
    assert out.shape == (*tokens, 4, 128)


def test_empty_batch(device):
    args = inputs(0, device) | {"state": pool(2, device), "state_indices": ints([], device)}
    assert check(gdn.decode, args, decode=True).shape == (0, 4, 128)
    assert check(gdn.prefill, args | {"offsets": ints([0], device)}).shape == (0, 4, 128)


def test_dtypes_may_change_between_calls_and_outputs_are_fresh(device):
    """flashinfer#4219"""
    outputs = []
    for bias_dtype, index_dtype in [(torch.float32, torch.int32), (torch.bfloat16, torch.int64)]:
        args = inputs(2, device, torch.float16) | {
            "a_log": torch.randn(4, device=device),
            "dt_bias": torch.randn(4, device=device).to(bias_dtype),
            "decay_form": "raw",
            "state": pool(3, device),
            "state_indices": ints([2, 1], device, index_dtype),
        }
        out = check(gdn.decode, args, decode=True)
        outputs.append((out, out.clone()))
    assert all(torch.equal(out, copy) for out, copy in outputs)


def test_new_offsets_at_an_old_address(device):
    """FlashQLA#23"""
    args = inputs(150, device) | {"offsets": offsets_of([20, 130], device)}
    check(gdn.prefill, args | {"state": pool(2, device)})
    args["offsets"].copy_(offsets_of([140, 10], device))
    check(gdn.prefill, args | {"state": pool(2, device)})


def test_workspace_of_the_stated_size_gives_the_same_bits(device):
    args = inputs(4096, device) | {"offsets": offsets_of([4000, 96], device)}
    size = gdn.prefill_workspace_bytes(**args)
    memory = torch.full((size + 256,), 0xFF, dtype=torch.uint8, device=device)
    assert torch.equal(gdn.prefill(**args, workspace=memory[:size]), gdn.prefill(**args))
    assert (memory[size:] == 0xFF).all()


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(data=st.data())
def test_any_mix_of_views_and_options(device, data):
    def choose(*values):
        return data.draw(st.sampled_from(values))

    torch.manual_seed(data.draw(st.integers(0, 1000)))
    decode = choose(False, True)
    lengths = data.draw(st.lists(st.integers(0, 70), min_size=1, max_size=3))
    count = len(lengths)
    heads, sizes = choose((1, 1), (1, 3), (2, 4)), choose((128, 128), (40, 136))
    dtype = choose(torch.bfloat16, torch.float16, torch.float32)
    index_dtype = choose(torch.int32, torch.int64)

    args = inputs(count if decode else sum(lengths), device, dtype, heads, sizes)
    if not decode:
        args["offsets"] = offsets_of(lengths, device, index_dtype)
    if choose(False, True):
        args["g"], args["beta"] = torch.stack([args["g"], args["beta"]], dim=-1).unbind(-1)
    states = pool(8, device, choose(torch.float32, torch.bfloat16), heads[1], sizes)
    args["state"] = choose(lambda s: s, lambda s: s.mT.contiguous().mT)(states)[choose(0, 1) :: 2]
    slots = data.draw(st.permutations([-1, 0, 1, 2, 3, 4]))[:count]
    args["state_indices"] = ints(slots, device, index_dtype)
    args["has_initial_state"] = ints([choose(True, False) for _ in slots], device, torch.bool)
    args["l2_norm"] = choose(False, True)
    args["backend"] = choose("auto", "general")
    if choose(False, True):
        args = packed(args)
    check(gdn.decode if decode else gdn.prefill, args, decode=decode)


def test_the_example_runs(capsys):
    runpy.run_path(str(ROOT / "examples/python/prefill_then_decode.py"), run_name="__main__")
    assert float(capsys.readouterr().out.split()[-1]) < 8e-3
