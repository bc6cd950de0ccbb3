"""Records the plugins' calls, and replays them where the engines are not installed.

    make test-engines ARGS="--record calls"
    python tests/engines/replay.py calls/*

A recording keeps each tensor's place in its storage, and what the engine wrote between calls. On a
GPU, calls of one shape share a CUDA graph, as in the engines, and the pools stay there from call to
call. After each one the output and every pool are compared with the CPU's, which the tests checked.
"""

import sys
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from dropforge import gdn
from dropforge.gdn import layer

PAGE = 256
BOUND = 8e-3 + 3e-3  # of the tensor cores and of the CPU's rounded result, each against fp64


@dataclass(frozen=True)
class View:
    storage: int
    dtype: torch.dtype
    layout: tuple  # sizes, strides and offset

    def of(self, storages):
        return storages[self.storage].view(self.dtype).as_strided(*self.layout)


@dataclass
class Call:
    arguments: tuple  # positional and named, with a View for each tensor
    writes: dict  # by storage


@dataclass
class Writes:
    """The pages of a storage that have changed since it was last seen, or differ from `fill`."""

    size: int
    fill: int
    pages: torch.Tensor
    data: torch.Tensor

    @classmethod
    def since(cls, old, now):
        fill = int(now[-1, 0])
        pages = (now != (fill if old is None else old)).any(1).nonzero()[:, 0]
        return cls(len(now), fill, pages, now[pages])

    def apply(self, storages, key, device):
        if key not in storages:
            storages[key] = torch.full(
                [self.size * PAGE], self.fill, dtype=torch.uint8, device=device
            )
        storages[key].view(-1, PAGE)[self.pages.to(device)] = self.data.to(device)


def _pages(storage):
    data = torch.empty(0, dtype=torch.uint8).set_(storage)
    return torch.cat([data, data.new_zeros(-len(data) % PAGE)]).view(-1, PAGE)


class Recorder:
    def __init__(self, function):
        self.function, self.calls, self.seen = function, [], {}
        self.held = {}  # so that no address is used twice

    def __call__(self, *args, **kwargs):
        live = {}

        def describe(x):
            storage = x.untyped_storage()
            live[storage.data_ptr()] = storage
            return View(storage.data_ptr(), x.dtype, (x.shape, x.stride(), x.storage_offset()))

        arguments = tree_map_only(torch.Tensor, describe, (args, kwargs))
        writes = {key: Writes.since(self.seen.get(key), _pages(x)) for key, x in live.items()}
        self.calls.append(Call(arguments, writes))
        result = self.function(*args, **kwargs)
        self.held |= live
        self.seen |= {key: _pages(x) for key, x in live.items()}
        return result


def _pools(arguments):
    """The views that outlive a call: those that it copies into, and those that it computes."""
    (_, conv, *_), named = arguments
    drafts, journal = named.get("drafts") or gdn.Drafts(), named.get("journal") or ()
    groups = [conv.state, conv.windows], [named["state"], drafts.states, *journal[:3]]
    return ([view for view in group if view is not None] for group in groups)


def _invoke(arguments, storages):
    args, named = tree_map_only(View, lambda view: view.of(storages), arguments)
    return layer(*args, **named)


class _Graphs:
    """Runs calls on a device. All but the pools is copied into buffers that belong to a graph."""

    def __init__(self, device):
        self.device, self.pools, self.graphs = device, {}, {}

    def run(self, call, host, pools):
        views = [x for x in tree_leaves(call.arguments) if isinstance(x, View)]
        inputs = [*dict.fromkeys(x.storage for x in views if x.storage not in pools)]
        names = {key: key for key in pools} | {key: i for i, key in enumerate(inputs)}
        shape = tree_map_only(View, lambda x: replace(x, storage=names[x.storage]), call.arguments)
        key = repr((shape, [len(host[key]) for key in inputs]))
        if key not in self.graphs:
            buffers = [torch.empty_like(host[key], device=self.device) for key in inputs]
            self.graphs[key] = buffers, self._capture(shape, self.pools | dict(enumerate(buffers)))
        buffers, launch = self.graphs[key]
        for buffer, source in zip(buffers, inputs, strict=True):
            buffer.copy_(host[source])
        return launch()

    def _capture(self, arguments, storages):
        if self.device == "cpu":
            return lambda: _invoke(arguments, storages)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin()
            out = _invoke(arguments, storages)
            graph.capture_end()
        return lambda: graph.replay() or out


def _same(x, y):
    """By head, or by whatever the last two axes hold."""
    return ((x == y) | (x.isnan() & y.isnan())).flatten(-2).all(-1)


def _error(actual, expected):
    differs = ~_same(actual, expected)
    actual, expected = (x[differs].float().flatten(1) for x in (actual, expected))
    errors = (actual - expected).norm(dim=1) / expected.norm(dim=1)
    return float(errors.nan_to_num(torch.inf).max()) if len(errors) else 0.0


def run(calls, device):
    """Returns the number of graphs, and the worst relative L2 error of a token or a head."""
    host, graphs, worst = {}, _Graphs(device), 0.0
    for number, call in enumerate(calls):
        copied, computed = _pools(call.arguments)
        pools = {view.storage for view in copied + computed}
        for key, writes in call.writes.items():
            writes.apply(host, key, "cpu")
            if key in pools:
                writes.apply(graphs.pools, key, device)
        before = [(x.of(host).clone(), x.of(graphs.pools).clone()) for x in computed]
        out = graphs.run(call, host, pools)
        errors = {"out": _error(out, _invoke(call.arguments, host).to(device))}
        for view in copied:
            same = _same(view.of(graphs.pools), view.of(host).to(device)).all()
            assert same, f"call {number}: histories {view.layout} differ"
        for view, (old_expected, old) in zip(computed, before, strict=True):
            actual, expected = view.of(graphs.pools), view.of(host).to(device)
            spared = _same(expected, old_expected.to(device))
            assert _same(actual, old)[spared].all(), f"call {number}: stray write to {view.layout}"
            errors[view.layout] = _error(actual, expected)
        worst = max(worst, *errors.values())
        assert worst < BOUND, f"call {number}: {errors}\n{call.arguments}"
    return len(graphs.graphs), worst


def main(*paths):
    failures = 0
    for path in map(Path, paths):
        calls = torch.load(path, weights_only=False)
        try:
            graphs, worst = run(calls, "cuda")
            print(f"{path.stem}: {len(calls)} calls in {graphs} graphs, worst error {worst:.1e}")
        except (AssertionError, ValueError) as error:
            failures += 1
            print(f"{path.stem}: FAILED: {error}")
    return int(failures > 0)


if __name__ == "__main__":
    import replay  # the name under which recordings know these classes

    sys.exit(replay.main(*sys.argv[1:]))
