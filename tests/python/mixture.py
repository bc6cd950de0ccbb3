"""Random experts, and their layer in plain fp64 PyTorch."""

import math
from dataclasses import dataclass

import torch
from torch.linalg import vector_norm

from dropforge import gemm, moe
from dropforge.gemm import Quantized
from narrow import E4M3, activations, assert_rows_within, decode
from reference import TENSOR_CORE_BOUND, assert_within

SWIGLU, GPT_OSS, DEEPSEEK_V4 = (1.0, None, 0.0), (1.702, 7.0, 1.0), (1.0, 10.0, 0.0)


def seeded_matrix(format, rows, columns, gain, seed, device):
    """Multiplies the size of a vector's elements by about `gain`. A seed repeats on its device."""
    how = {"generator": torch.Generator(device).manual_seed(seed), "device": device}
    size = gain / math.sqrt(columns)
    if isinstance(format, torch.dtype):
        return (torch.randn(rows, columns, **how) * size).to(format)
    if format == "fp8":
        codes = (torch.randn(rows, columns, **how) * 64).clamp(-448, 448).to(E4M3)
        scales = (torch.rand(-(-rows // 128), -(-columns // 128), **how) + 0.5) * size / 64
        return Quantized(format, codes, scales, block_rows=128)
    codes = torch.randint(256, (rows, columns // 2), dtype=torch.uint8, **how)
    if format == "mxfp4":
        top = 127 + round(math.log2(size / 2))
        scales = torch.randint(top - 2, top + 1, (rows, columns // 32), dtype=torch.uint8, **how)
        return Quantized(format, codes, scales)
    scales = (torch.rand(rows, columns // 16, **how) * 448).to(E4M3)
    return Quantized(format, codes, scales, tensor_scale=(torch.rand((), **how) + 0.5) * size / 750)


def values(x):
    return decode(x) if isinstance(x, Quantized) else x.double()


def stack(count, matrix):
    """A bank of matrix(0), matrix(1) and so on, with no second copy of it."""
    first = matrix(0)
    if not isinstance(first, Quantized):
        return torch.stack([matrix(i) for i in range(count)])
    keys = [key for key in ("codes", "scales", "tensor_scale") if getattr(first, key) is not None]
    parts = {key: getattr(first, key).new_empty(count, *getattr(first, key).shape) for key in keys}
    for i in range(count):
        each = matrix(i)
        for key, part in parts.items():
            part[i] = getattr(each, key)
    return first._replace(**parts)


def join(gate, up, order):
    """Two matrices' rows as one's. Those of FP8 must be whole blocks, and not interleaved."""
    if isinstance(gate, Quantized):
        return gate._replace(
            codes=join(gate.codes, up.codes, order), scales=join(gate.scales, up.scales, order)
        )
    if order == "interleaved":
        return torch.stack([gate, up], 1).flatten(0, 1)
    return torch.cat([gate, up] if order == "gate_first" else [up, gate])


def activate(gate, up, alpha=1.0, limit=None, offset=0.0):
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return gate * (alpha * gate).sigmoid() * (up + offset)


@dataclass
class Model:
    """Experts that follow from their ids, so that the reference needs no copy of a large bank."""

    format: object
    device: str
    experts: int = 6
    hidden: int = 256
    intermediate: int = 128
    activation: tuple = SWIGLU
    biased: bool = False
    quantize: str = "none"

    def matrix(self, expert, which):
        """`which` is 0 for the gate, 1 for up and 2 for down. The first two reach the clamps."""
        shape, gain = (self.intermediate, self.hidden), 5
        if which == 2:
            shape, gain = shape[::-1], 0.1
        return seeded_matrix(self.format, *shape, gain, 3 * expert + which, self.device)

    def bias(self, expert, which):
        size = self.hidden if which == 2 else self.intermediate
        return seeded_matrix(torch.bfloat16, size, 1, 1, 10**6 + 3 * expert + which, self.device)[
            :, 0
        ]

    def build(self, ids=None, order=None):
        """FP4 is packed unless there is an order."""
        ids = range(self.experts) if ids is None else ids

        def bank(part, which):
            return stack(len(ids), lambda i: part(ids[i], which))

        def pairs(part):
            return stack(len(ids), lambda i: join(part(ids[i], 0), part(ids[i], 1), order))

        if order is None and self.format in ("mxfp4", "nvfp4"):
            order, inputs = "interleaved", E4M3 if "fp8" in self.quantize else torch.bfloat16
            gate_up = gemm.pack(bank(self.matrix, 0), bank(self.matrix, 1), activations=inputs)
            down = gemm.pack(bank(self.matrix, 2), activations=inputs)
        else:
            order = order or "gate_first"
            gate_up, down = pairs(self.matrix), bank(self.matrix, 2)
        biases = (pairs(self.bias), bank(self.bias, 2)) if self.biased else ()
        return moe.Experts(gate_up, down, moe.Gate(order, *self.activation), *biases)

    def apply(self, expert, x, dtype, factors=1):
        """One expert on values x: exactly, and with each step rounded as a plain engine does."""

        def linear(which, y):
            y = y @ values(self.matrix(expert, which)).T
            return y + self.bias(expert, which) if self.biased else y

        gate, up = (linear(which, x * factors) for which in (0, 1))
        exact = activate(gate, up, *self.activation).to(dtype)
        plain = activate(gate.to(dtype), up.to(dtype), *self.activation)
        return linear(2, activations(torch.stack([exact, plain]), self.quantize)).to(dtype).double()

    def expected(self, x, weights, ids, weigh_inputs=False):
        """[2, T, H]: the reference and the emulation. Ids out of range add nothing."""
        dtype = torch.bfloat16 if isinstance(x, Quantized) else x.dtype
        x, weights = activations(x, self.quantize), weights.double()
        out = x.new_zeros(2, *x.shape)
        for expert in set(ids.flatten().tolist()) & set(range(self.experts)):
            rows, columns = (ids == expert).nonzero().T
            factors = weights[rows, columns, None]
            y = self.apply(expert, x[rows], dtype, factors if weigh_inputs else 1)
            out.index_add_(1, rows, y if weigh_inputs else y * factors)
        return out

    def assert_close(self, actual, expected):
        """On FP8 tensor cores a requantised value can flip, so the emulation sets the bound."""
        wanted, emulated = expected
        if self.quantize == "none" or actual.is_cpu:
            return assert_rows_within(actual, wanted, TENSOR_CORE_BOUND)
        errors, sizes = vector_norm(emulated - wanted, dim=-1), vector_norm(wanted, dim=-1)
        worst, whole = (errors / sizes).nan_to_num().max(), errors.norm() / sizes.norm()
        assert_rows_within(actual, wanted, max(TENSOR_CORE_BOUND, 2 * worst.item()))
        return assert_within(actual, wanted, max(TENSOR_CORE_BOUND, 2 * whole.item()), (0, 1))

    def check(self, actual, x, weights, ids, weigh_inputs=False):
        self.assert_close(actual, self.expected(x, weights, ids, weigh_inputs))

    def tokens(self, *leading):
        dtype = torch.float16 if self.format == torch.float16 else torch.bfloat16
        return torch.randn(*leading, self.hidden, dtype=dtype, device=self.device)

    def choices(self, tokens, top_k=2):
        weights, ids = torch.randn(tokens, self.experts, device=self.device).topk(top_k)
        return weights.softmax(-1), ids


def replay(device, function, change):
    """Yields function's result after each of three changes. On CUDA it is captured once."""
    if device == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = function()
    for _ in range(3):
        change()
        if device == "cuda":
            graph.replay()
        yield result if device == "cuda" else function()


def compiled(function, backend="aot_eager"):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, dynamic=True, backend=backend)
