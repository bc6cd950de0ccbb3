"""Mixture of experts: choosing each token's experts, sorting those choices, and the whole layer."""

import warnings
from numbers import Integral
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.types import Device

from dropforge import Backend, _errors, _moe_ops, _native, _operands, _slow_banks, gemm
from dropforge.gemm import Packed, Quantize, Quantized
from dropforge.grouped import Bank, Gate, Order

__all__ = [
    "Alignment",
    "Blocks",
    "Experts",
    "Gate",
    "Router",
    "Routing",
    "Score",
    "align",
    "layer",
    "masked_layer",
    "route",
]

Score = Literal["softmax", "sigmoid", "sqrt_softplus"]

# These bound what is allocated before the library has seen the call.
_MAX_CHOICES = 32
_MAX_EXPERTS = 1025
_MAX_BLOCK_SIZE = 1 << 16


class Blocks(NamedTuple):
    """How choices are sorted into blocks of `size`, each of one expert.

    Attributes:
        expert_map: [experts] integers: the id that each expert's blocks get. With -1, or any other
            that is out of range, the expert is absent and they get -1.
        drop_absent: Absent experts get no blocks, and the others sort by their new ids.
        whole: The length of `Alignment.slots` is a multiple of `size`.
    """

    size: int
    expert_map: Tensor | None = None
    drop_absent: bool = False
    whole: bool = False


class Alignment(NamedTuple):
    """Three int32 vectors. A slot is token * top_k + j, and S is their number.

    Attributes:
        slots: By expert and then rising. S fills each expert's last block, and all past `total`.
        block_experts: The expert of each block, and then -1.
        total: One element: how many of `slots` lie in an expert's blocks.
    """

    slots: Tensor
    block_experts: Tensor
    total: Tensor


class Routing(NamedTuple):
    weights: Tensor  # [T, top_k] float32
    ids: Tensor  # [T, top_k] int32, the best first
    alignment: Alignment | None = None


class Router(NamedTuple):
    """The arguments of `route`, for a `layer` that routes for itself."""

    logits: Tensor
    top_k: int
    score: Score = "softmax"
    bias: Tensor | None = None
    groups: int = 1
    top_groups: int = 1
    renormalize: bool = False
    scale: float = 1.0
    shared_weight: float | None = None
    is_padding: Tensor | None = None
    shared_logits: Tensor | None = None


class Experts(NamedTuple):
    """The E experts that this device holds. `experts.load` reads them from a checkpoint.

    Attributes:
        gate_up, down: [E, 2 I, H] and [E, H, I], each as the `b` of `grouped.multiply`.
        gate: The activation, and the order of the rows of `gate_up` and its bias.
        gate_up_bias, down_bias: [E, 2 I] and [E, H]. Where ranks share an expert by splitting I,
            only one of them may have `down_bias`.
        quantize: What is done to the 16-bit input of each product. The default is "fp8_per_128" if
            the weights are FP8 or were packed for FP8, and otherwise "none".
        shared: `experts.load` records here that the last expert is a shared one, and whether it
            follows all the others or chosen ids. `layer` then refuses to misplace it.
    """

    gate_up: Bank
    down: Bank
    gate: Gate
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    quantize: Quantize | None = None
    shared: Literal["after_all", "after_ids"] | None = None

    def to(self, device: Device) -> "Experts":
        gate_up, down, gate, *biases, quantize, shared = self
        first, second = (None if bias is None else bias.to(device=device) for bias in biases)
        return Experts(gate_up.to(device), down.to(device), gate, first, second, quantize, shared)

    def pack(self, dtype: torch.dtype = torch.bfloat16) -> "Experts":
        """The same experts as Hopper's kernel takes them. For load time: it waits for the stream.

        FP4 is packed, with gate and up interleaved, or packed again if it was for other inputs.
        Other banks are copied only if their K is not contiguous. A RuntimeWarning says why a bank
        would still take the far slower general kernel.

        Args:
            dtype: Of the inputs to come. With `quantize` set to FP8, FP4 is packed for that.
        """
        gate_up, down, gate, bias, down_bias, quantize, shared = self
        fp8 = "fp8" in quantize if quantize else any(map(_is_fp4_for_fp8, (gate_up, down)))
        inputs = torch.float8_e4m3fn if fp8 else dtype
        if gate.order in ("gate_first", "up_first") and _is_fp4(gate_up):
            gate_up = _pack_halves(gate_up, gate.order, inputs)  # type: ignore[arg-type]
            if bias is not None:
                bias = torch.stack(_gate_and_up(bias, gate.order, -1), -1).flatten(-2)
            gate = gate._replace(order="interleaved")
        gate_up, down = _pack(gate_up, inputs), _pack(down, inputs)
        reasons = {
            "gate_up": _slow_banks.reason(gate_up, gate.order != "interleaved", quantize, inputs),
            "down": _slow_banks.reason(down, False, quantize, inputs),
        }
        if slow := "; ".join(f"{name} has {why}" for name, why in reasons.items() if why):
            message = f"these experts will take the far slower general kernel on a GPU: {slow}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return Experts(gate_up, down, gate, bias, down_bias, quantize, shared)


def route(
    logits: Tensor,
    top_k: int,
    *,
    score: Score = "softmax",
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    renormalize: bool = False,
    scale: float = 1.0,
    shared_weight: float | None = None,
    is_padding: Tensor | None = None,
    shared_logits: Tensor | None = None,
    blocks: Blocks | None = None,
) -> Routing:
    """Chooses `top_k` experts for each row of `logits`, [T, E], with E up to 1024.

    Experts rank by score + bias in float32, or without a bias by their logits. Ties go to the lower
    id, and NaN counts as -inf.

    Args:
        bias: [E]. It steers the choice, but is no part of the weights.
        groups: Experts come from the best `top_groups` of this many equal runs of ids. A group
            ranks by the sum of its two best if there is a bias, and otherwise by its best.
        renormalize: Weights are divided by their sum, before `scale` multiplies them.
        shared_weight: Adds a last column with this weight and the id E.
        is_padding: [T] bool. Such a token gets ids of -1 and weights of 0.
        shared_logits: [T]. Their sigmoids multiply `shared_weight`, as in Qwen3.5.
        blocks: Also does `align`, which for up to 16 tokens costs no further launch.
    """
    try:
        _operands.leader("moe.route", "logits", logits, 2)
        _check_count("moe.route", "top_k", top_k, _MAX_CHOICES)
        shared = 0 if shared_weight is None else 1
        weights = logits.new_empty(logits.shape[0], top_k + shared, dtype=torch.float32)
        ids = torch.empty_like(weights, dtype=torch.int32)
        args = (
            logits, weights, ids, score, bias, groups, top_groups, renormalize, scale,
            shared_weight, is_padding, shared_logits,
        )  # fmt: skip
        if blocks is None:
            _moe_ops.route[_native.route(ids)](*args)
            return Routing(weights, ids, None)
        experts = logits.shape[1] + shared
        out = _new_alignment("moe.route", ids, experts, blocks)
        run = _moe_ops.route_and_align[_native.route(ids)]
        run(*args, experts, blocks.size, *out, blocks.expert_map, blocks.drop_absent, None)
    except Exception:
        _errors.blame(route)
        raise
    return Routing(weights, ids, out)


def align(ids: Tensor, experts: int, blocks: Blocks, *, kept: Tensor | None = None) -> Alignment:
    """Sorts the slots of `ids`, [T, top_k] int32 or int64. Ids out of range are left out.

    Args:
        kept: [S] int32. It gets each slot's own number, or -1 if that is left out.
    """
    try:
        _operands.leader("moe.align", "ids", ids, 2)
        _check_count("moe.align", "experts", experts, _MAX_EXPERTS)
        out = _new_alignment("moe.align", ids, experts, blocks)
        run = _moe_ops.align[_native.route(out.total)]
        run(ids, experts, blocks.size, *out, blocks.expert_map, blocks.drop_absent, kept)
    except Exception:
        _errors.blame(align)
        raise
    return out


def layer(
    x: Tensor | Quantized,
    experts: Experts,
    routing: Router | Routing | tuple[Tensor, Tensor],
    *,
    expert_map: Tensor | None = None,
    first_expert: int = 0,
    all_experts: int = 0,
    weigh_inputs: bool = False,
    out: Tensor | None = None,
    dtype: torch.dtype | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """Sums the weighted results of each token's experts, and returns `out`.

    Both products are rounded to x's dtype, or to bfloat16 if x is Quantized. The sum is in float32,
    in the order of the ids. An id whose expert is not here, such as -1, adds nothing.

    Args:
        x: [T, H]. A tensor is bfloat16 or float16.
        routing: A Router, what `route` returned, or any router's weights and ids, [T, top_k].
        expert_map: For expert parallelism: gives each id its place among `experts`, or -1.
        first_expert: Instead of `expert_map`, the id of the first of `experts`. Where ranks divide
            the experts, a shared one needs the map, whose element E gives its place or -1.
        all_experts: On all ranks together. It changes no result, and 0 infers it.
        weigh_inputs: The weights multiply x, as in Llama 4, and not the results.
        out: [T, H], with any floating dtype and strides. It may be x.
        dtype, backend: As in `gemm.multiply`.
    """
    try:
        if out is None:
            out = _new_output("moe.layer", x, 2, dtype)
        if isinstance(routing, Router):
            run = _moe_ops.routed_layer[_native.route(out)]
            choice: tuple[object, ...] = routing
        elif isinstance(routing, tuple) and len(routing) >= 2:
            run, choice = _moe_ops.layer[_native.route(out)], (routing[0], routing[1])
        else:
            got = type(routing).__name__
            raise ValueError(
                f"moe.layer: routing: expected a Router, or weights and ids, got {got}"
            )
        operands = *_operands.fields(x), *_fields(experts)
        if experts.shared or (isinstance(routing, Router) and routing.shared_weight is not None):
            _check_shared(experts, routing, expert_map, first_expert, all_experts)
        run(*operands, out, expert_map, first_expert, all_experts, weigh_inputs, backend, *choice)
    except Exception:
        _errors.blame(layer)
        raise
    return out


def masked_layer(
    x: Tensor | Quantized,
    experts: Experts,
    counts: Tensor,
    *,
    expected_rows: int = 0,
    out: Tensor | None = None,
    dtype: torch.dtype | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """The experts alone, between DeepEP's dispatch and its combine. Returns `out`.

    Args:
        x, out: [E, M, H]. Rows of `out` past an expert's count are not written.
        counts: [E], int32 or int64.
        expected_rows: For an expert. It affects only speed, and 0 means M.
    """
    try:
        if out is None:
            out = _new_output("moe.masked_layer", x, 3, dtype)
        operands = *_operands.fields(x), *_fields(experts)
        _moe_ops.masked_layer[_native.route(out)](*operands, out, counts, expected_rows, backend)
    except Exception:
        _errors.blame(masked_layer)
        raise
    return out


def _check_shared(
    experts: Experts, routing: object, expert_map: Tensor | None, first: int, all_experts: int
) -> None:
    """The id E must reach the shared expert, and no other id may. A map's values are not read."""
    routed, weighted = None, False
    if isinstance(routing, Router):
        _operands.leader("moe.layer", "logits", routing.logits, 2)
        routed, weighted = routing.logits.shape[1], routing.shared_weight is not None
    if expert_map is not None:
        if routed and weighted and isinstance(expert_map, Tensor) and expert_map.numel() <= routed:
            raise ValueError(
                f"moe.layer: expert_map: expected {routed + 1} elements, the last for the expert "
                f"of shared_weight, got {expert_map.numel()}"
            )
        return
    shape: tuple[int, ...] = getattr(experts.gate_up, "shape", ())
    count = shape[0] if len(shape) == 3 else 1
    if experts.shared:
        others = all_experts > count if routed is None else routed != count - 1
        if experts.shared == "after_ids" or first != 0 or others:
            raise ValueError(
                "moe.layer: expert_map: expected one that places the shared expert, as the experts "
                "before it may not be all that the router has, got None"
            )
    elif routed is not None and not first <= routed < first + count:
        raise ValueError(
            f"moe.layer: shared_weight: expected a shared expert with the id {routed}, or an "
            f"expert_map that places it, got the experts {first} to {first + count - 1}"
        )


def _is_fp4(bank: Bank) -> bool:
    if isinstance(bank, Packed):
        return bank.packing.format != "fp8"
    return isinstance(bank, Quantized) and bank.format != "fp8"


def _is_fp4_for_fp8(bank: Bank) -> bool:
    if not isinstance(bank, Packed) or not _is_fp4(bank):
        return False
    return _slow_banks.packing_fields(bank)["activations"].startswith("float8")


def _repack(bank: Packed, inputs: torch.dtype) -> Packed:
    """The two 16-bit dtypes have the same bytes, so FP4 changes only to or from FP8."""
    fp8 = inputs == torch.float8_e4m3fn
    if fp8 and bank.packing.format == "nvfp4":
        raise ValueError("Experts.pack: quantize: expected 16-bit activations for NVFP4, got FP8")
    if inputs == torch.float16 and _slow_banks.packing_fields(bank)["fits_float16"] == "0":
        raise ValueError(
            "Experts.pack: dtype: expected bfloat16 for weights that float16 cannot hold, "
            "got float16"
        )
    if fp8 == _is_fp4_for_fp8(bank):
        return bank
    return gemm.pack(gemm.unpack(bank), activations=inputs)


def _pack(bank: Bank, inputs: torch.dtype) -> Bank:
    if isinstance(bank, Packed):
        return _repack(bank, inputs) if _is_fp4(bank) else bank
    if not isinstance(bank, Quantized):
        return bank if bank.stride(-1) == 1 else bank.contiguous()
    if _is_fp4(bank):
        return gemm.pack(bank, activations=inputs)
    return bank._replace(
        codes=bank.codes if bank.codes.stride(-1) == 1 else bank.codes.contiguous()
    )


def _gate_and_up(x: Tensor, order: Order, axis: int) -> tuple[Tensor, Tensor]:
    first, second = x.tensor_split(2, axis)
    return (first, second) if order == "gate_first" else (second, first)


def _pack_halves(bank: Packed | Quantized, order: Order, inputs: torch.dtype) -> Packed:
    if isinstance(bank, Quantized) and bank.layout != "row_major":
        bank = gemm.pack(bank)  # Only row-major scales can be cut at any row.
    if isinstance(bank, Packed):
        bank = gemm.unpack(bank)
    halves = zip(*(_gate_and_up(x, order, -2) for x in (bank.codes, bank.scales)), strict=True)
    return gemm.pack(*(bank._replace(codes=c, scales=s) for c, s in halves), activations=inputs)


def _fields(experts: Experts) -> tuple[object, ...]:
    gate_up, down, gate, *rest, _ = experts
    return *_operands.fields(gate_up), *_operands.fields(down), *gate, *rest


def _new_output(
    operator: str, x: Tensor | Quantized, axes: int, dtype: torch.dtype | None
) -> Tensor:
    like = _operands.leader(operator, "x", x, axes)
    return like.new_empty(*x.shape, dtype=_operands.result_dtype(x, dtype))


def _new_alignment(operator: str, ids: Tensor, experts: int, blocks: Blocks) -> Alignment:
    count, size = ids.numel(), blocks.size
    _check_count(operator, "block_size", size, _MAX_BLOCK_SIZE)
    capacity = count + torch.sym_min(count, experts) * (size - 1)
    block_count = (capacity + size - 1) // size
    lengths = block_count * size if blocks.whole else capacity, block_count, 1
    return Alignment(*[ids.new_empty(length, dtype=torch.int32) for length in lengths])


def _check_count(operator: str, name: str, count: int, most: int) -> None:
    if not isinstance(count, (int, torch.SymInt, Integral)) or not 1 <= count <= most:
        raise ValueError(f"{operator}: {name}: expected an integer from 1 to {most}, got {count!r}")
