"""A solution, with the methods that src/bench/worker/callee.h describes."""

from collections.abc import Callable
from functools import partial
from importlib import metadata
from itertools import compress, takewhile
from typing import Any

import torch
from torch import Tensor

from dropforge._worker import build, custom
from dropforge._worker.errors import SolutionError

Json = dict[str, Any]

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Callee:
    def load(self, setup: build.Setup, device: str, stream: int) -> dict[str, str]:
        self._setup = setup
        self._device = torch.device(device)
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
            self._stream = torch.cuda.ExternalStream(stream)  # type: ignore[no-untyped-call]
            torch.cuda.set_stream(self._stream)
        self._module = build.load(setup, self._device)
        self._function = getattr(self._module, setup["symbol"])
        return {
            name: found.version
            for name in ("torch", *filter(None, setup.get("dependencies", [])))
            for found in reversed([*metadata.distributions(name=name)])
        }

    def bind(self, problem: Json, addresses: list[int]) -> None:
        torch.set_grad_enabled(problem["autograd"])
        self._problem = problem
        self._inputs, self._outputs = (
            [[self._argument(given, address) for given in problem[side]] for address in addresses]
            for side in ("inputs", "outputs")
        )
        self._calls: list[Callable[[], object]] = []
        self._returned: dict[int, object] = {}

    def prepare(self, sets: int) -> None:
        self._calls = []
        if "fetches" in self._problem:
            names = (given["name"] for given in self._problem["inputs"])
            self._calls.append(
                partial(self._made.copy_to, dict(zip(names, self._inputs[0], strict=True)))
            )
            return
        for inputs, outputs in zip(self._inputs[:sets], self._outputs, strict=False):
            # Each run gets its own views, since a reference may ask for their gradients.
            views = [x.detach() if isinstance(x, Tensor) else x for x in inputs]
            function = self._function
            if self._setup.get("packs"):
                constant = [given["constant"] for given in self._problem["inputs"]]
                function = function(*compress(views, constant))
                views = [x for x, packed in zip(views, constant, strict=True) if not packed]
            call = partial(function, *views, *([] if self._setup["returns"] else outputs))
            self._calls.append(call() if self._setup.get("prepares") else call)

    def poison(self) -> None:
        with torch.inference_mode():
            for returned in self._returned.values():
                for tensor in _listed(returned):
                    if type(tensor) is Tensor:
                        tensor.view(_BITS[tensor.itemsize]).fill_(-1)

    def call(self, index: int) -> None:
        returned = self._calls[index]()
        if self._setup["returns"]:
            # Unpacked here, or a container of its own making could do the work when it is read.
            self._returned[index] = (
                {**returned} if isinstance(returned, dict) else _listed(returned)
            )

    def begin_capture(self) -> None:
        self._graph = torch.cuda.CUDAGraph()
        self._capture = torch.cuda.graph(self._graph, stream=self._stream)
        self._capture.__enter__()

    def end_capture(self) -> int:
        self._capture.__exit__(None, None, None)
        return self._graph.raw_cuda_graph_exec()

    @torch.no_grad()
    def collect(self, index: int) -> None:
        if not self._setup["returns"] or "fetches" in self._problem:
            return
        names = [output["name"] for output in self._problem["outputs"]]
        results = self._results(index, names)
        self._collected = len(results)
        for name, output, result in zip(names, self._outputs[index], results, strict=False):
            if not self._setup.get("casts"):
                _check_type(name, output, result)
            if not isinstance(result, Tensor):
                result = torch.as_tensor(result, dtype=output.dtype)
            if result.shape != output.shape:
                raise SolutionError(
                    "INCORRECT_SHAPE", f"{name}: expected {[*output.shape]}, got {[*result.shape]}"
                )
            output.copy_(result)

    # The judge consults these three.

    def count_outputs(self, _: None) -> int:
        """How many the last call gave."""
        return self._collected if self._setup["returns"] else len(self._problem["outputs"])

    def repeat(self, calls: int) -> list[int]:
        """The only output of so many more calls, as indices."""
        (output,), results = self._outputs[0], []
        for _ in range(calls):
            output.fill_(-1)
            self.call(0)
            self.collect(0)
            results.append(output.flatten().long().clamp(-1, 2**31))
        return torch.cat(results).tolist()

    def make_inputs(self, recipe: Json) -> Json:
        self._made = custom.Inputs(self._module, recipe, self._device)
        return self._made.describe()

    def _results(self, index: int, names: list[str]) -> list[Any]:
        returned = self._returned[index]
        if isinstance(returned, dict):
            results = [returned[name] for name in takewhile(returned.__contains__, names)]
        else:
            results = _listed(returned)
        if not self._problem.get("least_outputs", len(names)) <= len(results) <= len(names):
            raise SolutionError(
                "INCORRECT_SHAPE", f"expected the outputs {', '.join(names)}, got {len(results)}"
            )
        return results

    def _argument(self, given: Json, address: int) -> Any:
        if "value" in given:
            return given["value"]
        dtype = custom.dtype_of(given)
        storage = torch._C._construct_storage_from_data_pointer(
            address + given["offset"], self._device, given["bytes"]
        )
        empty = torch.empty(0, dtype=dtype, device=self._device)
        return empty.set_(storage, 0, given["shape"], given["strides"])


def _listed(returned: object) -> list[Any]:
    if isinstance(returned, dict):
        return [*returned.values()]
    return [*returned] if isinstance(returned, tuple | list) else [returned]


def _check_type(name: str, output: Tensor, result: object) -> None:
    """A subclass, or a tensor elsewhere, could put off work until the timer has stopped."""
    if type(result) in (bool, int, float) and output.dim() == 0:
        return
    if type(result) is not Tensor:
        got = type(result).__name__
    elif (result.dtype, result.device) != (output.dtype, output.device):
        got = f"{result.dtype} on {result.device}"
    else:
        return
    raise SolutionError(
        "INCORRECT_DTYPE",
        f"{name}: expected a Tensor of {output.dtype} on {output.device}, got {got}",
    )
