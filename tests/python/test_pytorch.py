"""The operators under PyTorch's tracers, compiler, graphs and streams."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

from dropforge import gdn
from reference import check, inputs, ints, offsets_of, packed, pool

both = pytest.mark.parametrize("run", [gdn.prefill, gdn.decode])
backends = pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.inductor)]
)


def batch(run, device, lengths=(70, 5), slots=(2, 0)):
    args = inputs(len(lengths) if run is gdn.decode else sum(lengths), device)
    args |= {"state": pool(6, device), "state_indices": ints(slots, device)}
    return args | ({} if run is gdn.decode else {"offsets": offsets_of(lengths, device)})


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "dropforge":
            self.calls.append((operator, args))
        return operator(*args, **(kwargs or {}))


@both
@pytest.mark.parametrize(
    "changes",
    [
        lambda _: {},
        lambda _: {"update_state": False},
        lambda device: {"null_slot": 0, "final_state_indices": ints([4, 5], device)},
        lambda device: {"final_state": pool(2, device)},
    ],
    ids=["in place", "read only", "other slots", "other pool"],
)
def test_registered_operator(device, run, changes):
    with Recorder() as recorder:
        check(run, batch(run, device) | changes(device), decode=run is gdn.decode)
    [(operator, _)] = recorder.calls
    assert operator.name() == f"dropforge::gdn_{run.__name__}"


@both
def test_opcheck(device, run):
    args = batch(run, device) | {"final_state": pool(2, device)}
    with Recorder() as recorder:
        run(**args)
    [(operator, values)] = recorder.calls
    assert set(torch.library.opcheck(operator, values).values()) == {"SUCCESS"}


@both
@pytest.mark.parametrize("layout", [dict, packed])
def test_fake_outputs_are_what_the_library_accepts(device, run, layout):
    args = layout(batch(run, device))
    real = run(**args)
    with FakeTensorMode() as mode:
        fake = run(**{name: mode.from_tensor(x) for name, x in args.items()})
    for attribute in ("shape", "dtype", "device"):
        assert getattr(fake, attribute) == getattr(real, attribute)
    assert fake.stride() == real.stride()


def test_a_trace_of_real_tensors_holds_the_call(device):
    graph = make_fx(lambda args: gdn.decode(**args))(batch(gdn.decode, device))
    check(lambda **args: graph(args), batch(gdn.decode, device, slots=(1, 5)), decode=True)


@both
@backends
def test_compiles_once_for_all_sizes(device, run, backend):
    compiled = torch.compile(run, backend=backend, fullgraph=True, dynamic=True)
    for count, stance in [(7, "default"), (9, "fail_on_recompile")]:
        lengths, slots = [70, 0, *[3] * (count - 2)], [2, 0, 5, *[-1] * (count - 3)]
        with torch.compiler.set_stance(stance):
            check(compiled, packed(batch(run, device, lengths, slots)), decode=run is gdn.decode)


def test_compiled_code_follows_a_changed_scale(device):
    compiled = torch.compile(gdn.decode, backend="aot_eager", fullgraph=True)
    for scale in (0.1, 0.2, 0.3):
        check(compiled, batch(gdn.decode, device) | {"scale": scale}, decode=True)


@backends
@pytest.mark.parametrize("name_it_twice", [False, True])
def test_compiled_code_updates_a_view_of_a_pool_in_place(device, backend, name_it_twice):
    layers = torch.randn(6, 3, 4, 128, 128, device=device)
    before = layers.clone()
    a_log = torch.nn.Parameter(torch.randn(4, device=device))

    @torch.compile(backend=backend, fullgraph=True)
    def step(layers, args):
        state = layers[:, 1].mT
        if name_it_twice:
            args = args | {"final_state": state, "final_state_indices": args["state_indices"]}
        return gdn.decode(**args, state=state)

    args = batch(gdn.decode, device) | {"a_log": a_log, "decay_form": "raw"}
    for _ in range(2):
        check(
            lambda state, **rest: step(layers, rest), args | {"state": layers[:, 1].mT}, decode=True
        )
    assert torch.equal(layers[:, ::2], before[:, ::2])


@pytest.mark.inductor
def test_inductor_does_not_copy_the_pool(device):
    layers = torch.randn(64, 2, 4, 128, 128, device=device)
    args = inputs(2, device) | {"state_indices": ints([9, 3], device)}
    step = torch.compile(lambda pools: gdn.decode(**args, state=pools[:, 1]), fullgraph=True)
    addresses = []

    def spy(*values):
        addresses.extend(x.data_ptr() for x in values if getattr(x, "ndim", 0) == 4)

    with torch.library._scoped_library("dropforge", "IMPL") as library:
        library.impl("gdn_decode", spy, device.upper())
        step(layers)
    assert addresses == [layers[:, 1].data_ptr()] * 2


@pytest.mark.cuda
@both
def test_a_graph_replays_with_new_offsets_and_indices(run):
    args = batch(run, "cuda", [500, 500, 500], [0, 1, 2])  # long enough to need a workspace
    run(**args)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = run(**args)

    def replay(**_):
        graph.replay()
        return out

    for lengths, slots in [([1, 0, 1499], [5, 4, 3]), ([1300, 40, 7], [2, -1, 0])]:
        for name, fresh in batch(run, "cuda", lengths, slots).items():
            args[name][: len(fresh)] = fresh
        check(replay, args, decode=run is gdn.decode)


@pytest.mark.cuda
@both
def test_runs_on_the_current_stream(run):
    """The values arrive late on a side stream; a kernel on any other would read NaN."""
    args = batch(run, "cuda")
    run(**args)
    side = torch.cuda.Stream()

    def on_side_stream(v, **rest):
        late = torch.full_like(v, torch.nan)
        out = torch.empty_like(v)
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            torch.cuda._sleep(50_000_000)
            run(v=late.copy_(v), out=out, **rest)
        torch.cuda.synchronize()
        return out

    check(on_side_stream, args, decode=run is gdn.decode)
