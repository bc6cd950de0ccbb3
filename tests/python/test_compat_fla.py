"""dropforge.compat.fla against the fp64 reference, transformers' own functions, and FLA."""

import inspect
from functools import partial

import pytest
import torch

from dropforge import gdn
from dropforge.compat import fla
from reference import (
    assert_output,
    assert_states,
    assert_within,
    expected,
    inputs,
    offsets_of,
    pool,
)

chunk, recurrent = fla.chunk_gated_delta_rule, fla.fused_recurrent_gated_delta_rule
both = pytest.mark.parametrize("run", [chunk, recurrent], ids=["chunk", "recurrent"])


@pytest.fixture(scope="module")
def qwen():
    return pytest.importorskip("transformers.models.qwen3_5.modeling_qwen3_5")


def assert_result(run, result, wanted, *, v_first=False):
    out, state = result
    tensor_cores = run is chunk and out.is_cuda and out.dtype != torch.float32 and out.shape[1] > 1
    assert out.is_contiguous()
    assert state.is_contiguous()
    assert state.dtype == torch.float32
    assert_output(out, wanted[0], tensor_cores=tensor_cores)
    assert_states(state if v_first else state.mT, wanted[1], tensor_cores=tensor_cores)


@both
@pytest.mark.parametrize("v_first", [False, True])
@pytest.mark.parametrize(("length", "sizes"), [(1, (128, 128)), (70, (128, 128)), (9, (96, 192))])
def test_state_layouts(device, run, v_first, length, sizes):
    args = inputs((2, length), device, sizes=sizes) | {"scale": 0.2}
    state = pool(2, device, sizes=sizes)
    initial = state.clone() if v_first else state.mT.contiguous()
    result = run(**args, initial_state=initial, output_final_state=True, state_v_first=v_first)
    assert_result(run, result, expected(args | {"state": state}), v_first=v_first)
    assert torch.equal(initial if v_first else initial.mT, state)


@both
def test_packed_sequences_with_gates_in_the_kernel(device, run):
    args = inputs((1, 80), device)
    offsets = offsets_of([70, 0, 10], device, torch.int64)
    a_log, dt_bias = torch.randn(2, 4, device=device)
    result = run(
        **args,
        cu_seqlens=offsets,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        use_gate_in_kernel=True,
        A_log=a_log,
        dt_bias=dt_bias,
        use_beta_sigmoid_in_kernel=True,
        allow_neg_eigval=True,
    )
    args |= {"offsets": offsets, "a_log": a_log, "dt_bias": dt_bias, "l2_norm": True}
    args |= {"decay_form": "raw", "beta_form": "twice_sigmoid", "final_state": pool(3, device)}
    assert_result(run, result, expected(args))


@both
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.transpose(1, -1).contiguous().transpose(1, -1),
        lambda x: torch.cat([x, x], 1)[:, :9],
    ],
    ids=["tokens last", "gaps between sequences"],
)
def test_any_strides(device, run, view):
    args = inputs((2, 9), device)
    out, state = run(**{name: view(x) for name, x in args.items()})
    assert torch.equal(out, run(**args)[0])
    assert state is None


def test_a_missing_beta_is_one_before_the_sigmoid(device):
    args = inputs((1, 3), device)
    beta = torch.ones_like(args.pop("beta"))
    for sigmoid in (False, True):
        out, _ = recurrent(**args, use_beta_sigmoid_in_kernel=sigmoid)
        wanted, _ = expected(args | {"beta": beta.sigmoid() if sigmoid else beta})
        assert_output(out, wanted, tensor_cores=False)


@pytest.mark.parametrize("run", [chunk, fla.chunk_kda], ids=["gdn", "kda"])
@pytest.mark.parametrize("v_first", [False, True])
@pytest.mark.parametrize(
    ("lengths", "options", "chunks"),
    [
        ([130, 130], {}, (2, 3)),
        ([1, 1], {}, (2, 1)),
        ([70, 0, 64, 1], {"chunk_size": 32}, (1, 6)),
        ([70, 0, 64, 1], {"use_graph": True}, (1, 6)),
    ],
    ids=["batch", "one token", "packed", "room for a graph"],
)
def test_intermediate_states(device, run, v_first, lengths, options, chunks):
    args = inputs(sum(lengths), device)
    if run is fla.chunk_kda:
        args["g"] = args["g"][..., None] * torch.rand(128, device=device)
    offsets = offsets_of(lengths, device)
    initial = pool(len(lengths), device)
    *_, states = run(
        **{name: x.unflatten(0, (chunks[0], -1)) for name, x in args.items()},
        initial_state=initial if v_first else initial.mT.contiguous(),
        state_v_first=v_first,
        cu_seqlens=offsets if chunks[0] == 1 else None,
        return_intermediate_states=True,
        **options,
    )
    assert (states.shape[:2], states.dtype) == (chunks, torch.bfloat16)
    wanted = torch.cat(
        [
            expected(args | {"offsets": torch.tensor([begin, end]), "state": initial[n, None]})[1]
            for n, begin in enumerate(offsets[:-1].tolist())
            for end in range(begin, begin + lengths[n], options.get("chunk_size", 64))
        ]
    )
    states = states.flatten(0, 1)[: len(wanted)]
    assert_states(states if v_first else states.mT, wanted, tensor_cores=states.is_cuda)


@both
def test_one_token_goes_to_decode_with_the_states_where_they_lie(run, monkeypatch):
    seen = {}
    monkeypatch.setattr(gdn, "decode", lambda *_, **kwargs: seen.update(kwargs))
    initial = pool(2, "cpu")
    _, final = run(**inputs((2, 1), "cpu"), initial_state=initial, output_final_state=True)
    assert seen["state"].data_ptr() == initial.data_ptr()
    assert seen["final_state"].data_ptr() == final.data_ptr()


@pytest.mark.parametrize("packed", [False, True])
def test_the_recurrence_over_several_tokens_is_a_verify(monkeypatch, packed):
    monkeypatch.setattr(gdn, "verify", lambda *_, **__: "verified")
    offsets = offsets_of([1, 3], "cpu") if packed else None
    assert recurrent(**inputs((1, 4), "cpu"), cu_seqlens=offsets)[0] == "verified"


@both
def test_old_name_of_state_v_first(run):
    with pytest.warns(DeprecationWarning, match="state_v_first"):
        _, state = run(
            **inputs((1, 2), "cpu", sizes=(8, 16)),
            output_final_state=True,
            transpose_state_layout=True,
        )
    assert state.shape == (1, 4, 16, 8)


REFUSED = [
    ({"g": torch.zeros(2, 3, 4, 128)}, r"g: expected \[B, T, HV\]"),
    ({"gv": torch.zeros(2, 3, 4, 128)}, "gv"),
    ({"beta": torch.zeros(2, 3, 4, 128)}, "beta"),
    ({"g": torch.zeros(2, 3, 4, requires_grad=True)}, "g: .*gradients"),
    ({"v": torch.zeros(2, 3, 3, 128, dtype=torch.bfloat16)}, "v: expected a multiple"),
    ({"q": torch.zeros(3, 2, 128)}, r"\[B, T, heads, size\]"),
    ({"cu_seqlens": torch.tensor([0, 3, 6])}, "batch size of 1"),
    ({"initial_state": torch.zeros(3, 4, 128, 128)}, "initial_state: expected 2"),
    ({"allow_neg_eigval": True}, "use_beta_sigmoid_in_kernel"),
    ({"use_gate_in_kernel": True}, "A_log"),
    ({"state_v_first": True, "transpose_state_layout": True}, "both"),
]


@pytest.mark.parametrize(
    ("run", "changes", "error", "message"),
    [
        *[
            (run, changes, ValueError, text)
            for run in (chunk, recurrent)
            for changes, text in REFUSED
        ],
        (chunk, {"cp_context": object()}, ValueError, "cp_context"),
        (chunk, {"gk": torch.zeros(2, 3, 4, 128)}, ValueError, "gk"),
        (recurrent, {"gk": torch.zeros(2, 3, 4)}, ValueError, r"gk: expected \[B, T, HV, K\]"),
        (
            recurrent,
            {"gk": torch.zeros(2, 3, 4, 128), "use_gate_in_kernel": True, "A_log": torch.zeros(4)},
            ValueError,
            "gk: .*use_gate_in_kernel",
        ),
        (chunk, {"chunk_size": 48}, ValueError, "chunk_size"),
        (
            chunk,
            {"use_graph": True, "max_num_seqs": 4, "cu_seqlens": torch.tensor([0, 3])},
            ValueError,
            "max_num_seqs",
        ),
        (chunk, {"head_first": False}, DeprecationWarning, "head_first"),
        (recurrent, {"inplace_final_state": True}, TypeError, "inplace_final_state"),
    ],
)
def test_refusals(run, changes, error, message):
    with pytest.raises(error, match=message):
        run(**inputs((2, 3), "cpu") | changes)


@both
def test_compiles_without_a_break(device, run):
    args = inputs((2, 5), device) | {"initial_state": pool(2, device), "output_final_state": True}
    compiled = torch.compile(run, backend="aot_eager", fullgraph=True)
    assert all(map(torch.equal, compiled(**args, use_cache=True), run(**args)))


@pytest.mark.parametrize("name", fla.__all__)
def test_signature_is_flas(name):
    family = name[-3:] if name.endswith(("kda", "nsa")) else "gated_delta_rule"
    run, theirs = getattr(fla, name), getattr(pytest.importorskip(f"fla.ops.{family}"), name)

    def parameters(function):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()
        ]

    assert parameters(run) == parameters(theirs)


@pytest.mark.parametrize(
    ("run", "name", "length"),
    [
        (chunk, "torch_chunk_gated_delta_rule", 70),
        (recurrent, "torch_recurrent_gated_delta_rule", 1),
    ],
    ids=["chunk", "recurrent"],
)
def test_matches_transformers_functions(device, qwen, run, name, length):
    args = inputs((2, length), device, torch.float32, heads=(4, 4))
    rows = [3 * args.pop(name) for name in "qkv"]
    args |= {"initial_state": pool(2, device), "output_final_state": True}
    args |= {"use_qk_l2norm_in_kernel": True, "cu_seqlens": None, "use_cache": True}
    out, state = inspect.unwrap(getattr(qwen, name))(*rows, **args)
    assert_result(run, run(*rows, **args), (out, state.mT))


@pytest.mark.parametrize("value_heads", [2, 4])
def test_inside_qwen(device, qwen, monkeypatch, value_heads):
    config = qwen.Qwen3_5TextConfig(
        vocab_size=64,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=3,
        layer_types=["linear_attention", "full_attention", "linear_attention"],
        num_attention_heads=1,
        num_key_value_heads=1,
        linear_num_key_heads=2,
        linear_num_value_heads=value_heads,
        initializer_range=0.2,
    )
    model = qwen.Qwen3_5ForCausalLM(config).to(device).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.data.fill_(-4)  # slow decay, so that the cached state matters
    tokens = torch.randint(64, (2, 72), device=device)
    forward = partial(model, use_cache=True, output_hidden_states=True, return_dict=True)

    @torch.inference_mode()
    def logits(chunked, stepwise):
        monkeypatch.setattr(qwen, "torch_chunk_gated_delta_rule", chunked)
        monkeypatch.setattr(qwen, "torch_recurrent_gated_delta_rule", stepwise)
        steps = [forward(tokens[:, :67])]
        for piece in tokens[:, 67:].split([1, 3, 1], dim=1):
            steps.append(forward(piece, past_key_values=steps[-1].past_key_values))
        return torch.cat([step.logits for step in steps], dim=1)

    wanted = logits(
        inspect.unwrap(qwen.torch_chunk_gated_delta_rule),
        inspect.unwrap(qwen.torch_recurrent_gated_delta_rule),
    )
    assert_within(logits(chunk, recurrent), wanted, 1e-3, -1)
