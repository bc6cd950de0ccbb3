"""dropforge.compat.fla's decay to each key, against the fp64 reference and FLA's own references."""

import pytest
import torch

from dropforge.compat import fla
from reference import assert_output, assert_states, expected, inputs, offsets_of, pool

chunk, recurrent = fla.chunk_kda, fla.fused_recurrent_kda
both = pytest.mark.parametrize("run", [chunk, recurrent], ids=["chunk", "recurrent"])


def kda_inputs(tokens, device, **options):
    args = inputs(tokens, device, **options)
    spread = torch.rand(*args["g"].shape, args["k"].shape[-1], device=device)
    return args | {"g": 2 * args["g"][..., None] * spread}


def assert_result(run, result, wanted):
    out, state = result
    tensor_cores = run is chunk and out.is_cuda and out.dtype != torch.float32 and out.shape[1] > 1
    assert state.is_contiguous()
    assert_output(out, wanted[0], tensor_cores=tensor_cores)
    assert_states(state.mT, wanted[1], tensor_cores=tensor_cores)


@both
@pytest.mark.parametrize(("length", "sizes"), [(1, (128, 128)), (70, (128, 128)), (9, (96, 192))])
def test_log_decays(device, run, length, sizes):
    args = kda_inputs((2, length), device, sizes=sizes) | {"scale": 0.2}
    state = pool(2, device, sizes=sizes)
    result = run(**args, initial_state=state.mT.contiguous(), output_final_state=True)
    assert_result(run, result, expected(args | {"state": state}))


@both
@pytest.mark.parametrize("lower_bound", [None, -3.0])
@pytest.mark.parametrize("parameters", [False, True])
def test_packed_sequences_with_gates_in_the_kernel(device, run, lower_bound, parameters):
    args = inputs((1, 80), device) | {"g": torch.randn(1, 80, 4, 128, device=device) - 2}
    offsets = offsets_of([70, 0, 10], device, torch.int64)
    a_log, dt_bias = parameters * torch.randn(4), parameters * torch.randn(4, 128)
    given = {"A_log": a_log.view(1, 1, 4, 1).to(device), "dt_bias": dt_bias.flatten().to(device)}
    result = run(
        **args,
        **(given if parameters else {}),
        cu_seqlens=offsets,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        use_gate_in_kernel=True,
        use_beta_sigmoid_in_kernel=True,
        lower_bound=lower_bound,
    )
    x, rate = args["g"].cpu().double() + dt_bias, a_log.double().exp()[:, None]
    g = lower_bound * (rate * x).sigmoid() if lower_bound else -rate * x.exp().log1p()
    args |= {"g": g, "offsets": offsets, "l2_norm": True, "beta_form": "sigmoid"}
    assert_result(run, result, expected(args | {"final_state": pool(3, device)}))


@both
def test_gate_parameters_count_only_in_the_kernel(device, run):
    args = kda_inputs((1, 5), device)
    unused = {"A_log": torch.ones(4), "dt_bias": torch.ones(512), "lower_bound": -5.0}
    assert torch.equal(run(**args, **unused)[0], run(**args)[0])


@both
def test_any_strides(device, run):
    args = kda_inputs((2, 9), device)
    views = {name: x.transpose(1, -1).contiguous().transpose(1, -1) for name, x in args.items()}
    assert torch.equal(run(**views)[0], run(**args)[0])


@pytest.mark.parametrize("with_g", [False, True])
def test_gk_of_the_gated_delta_rule(device, with_g):
    args = kda_inputs((2, 9), device)
    g = -torch.rand(2, 9, 4, device=device) * with_g
    result = fla.fused_recurrent_gated_delta_rule(
        **args | {"g": g if with_g else None, "gk": args["g"]}, output_final_state=True
    )
    args |= {"g": args["g"].double() + g[..., None], "final_state": pool(2, device)}
    assert_result(recurrent, result, expected(args))


@both
@pytest.mark.parametrize("lower_bound", [None, -5.0])
def test_matches_flas_references(device, run, lower_bound):
    naive, gate = (pytest.importorskip(f"fla.ops.kda.{name}") for name in ("naive", "gate"))
    args = inputs((2, 40), device, torch.float32, sizes=(32, 48))
    args |= {"initial_state": pool(2, device, sizes=(32, 48)).mT, "output_final_state": True}
    raw = {"g": torch.randn(2, 40, 4, 32) - 3, "A_log": torch.rand(4), "dt_bias": torch.randn(128)}
    raw = {name: x.to(device) for name, x in raw.items()}
    if lower_bound is None:
        g = gate.naive_kda_gate(**raw)
    else:
        g = gate.naive_kda_lowerbound_gate(**raw, lower_bound=lower_bound)
    out, state = naive.naive_recurrent_kda(**args | {"g": g})
    result = run(**args | raw, use_gate_in_kernel=True, lower_bound=lower_bound)
    assert_result(run, result, (out, state.mT))


@both
def test_compiles_without_a_break(device, run):
    args = kda_inputs((2, 5), device) | {"use_gate_in_kernel": True, "lower_bound": -5.0}
    args |= {"dt_bias": torch.randn(512, device=device), "output_final_state": True}
    compiled = torch.compile(run, backend="aot_eager", fullgraph=True)
    assert all(map(torch.equal, compiled(**args), run(**args)))


@pytest.mark.parametrize(
    ("run", "changes", "message"),
    [
        (chunk, {"g": torch.zeros(2, 3, 4)}, r"g: expected \[B, T, HV, K\]"),
        (recurrent, {"g": torch.zeros(2, 3, 4, 64)}, "g: expected"),
        (recurrent, {"use_gate_in_kernel": True, "dt_bias": torch.zeros(4)}, r"dt_bias: .*\[512\]"),
        (recurrent, {"allow_neg_eigval": True}, "use_beta_sigmoid_in_kernel"),
        (chunk, {"use_gate_in_kernel": True, "safe_gate": True}, "lower_bound"),
        (chunk, {"use_gate_in_kernel": True, "safe_gate": True, "lower_bound": -6}, "lower_bound"),
        (chunk, {"chunk_size": 16}, "chunk_size"),
        (chunk, {"cp_context": object()}, "cp_context"),
    ],
)
def test_refusals(run, changes, message):
    with pytest.raises(ValueError, match=message):
        run(**kda_inputs((2, 3), "cpu") | changes)
