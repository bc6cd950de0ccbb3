"""A layer's experts for `moe.layer`, under the names that checkpoints give them."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor
from torch.types import Device

from dropforge import _errors, gemm, moe, weights
from dropforge.gemm import Quantize, Quantized

__all__ = ["load"]

_Matrix = Quantized | Tensor
_M = TypeVar("_M", bound=_Matrix)

# What follows the prefix: the names of two banks, or an expert's id and its gate, up and down.
_BANKS = ("gate_up_proj", "down_proj"), ("mlp1_weight", "mlp2_weight")
_PROJECTIONS = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")

_SWIGLU = moe.Gate("gate_first")
_GPT_OSS = moe.Gate("interleaved", 1.702, 7.0, 1.0)
_DEEPSEEK_V4 = moe.Gate("gate_first", limit=10.0)
_E8M0 = torch.float8_e8m0fnu, torch.uint8


@_errors.blaming
def load(
    tensors: Mapping[str, Tensor],
    prefix: str,
    *,
    ids: Sequence[int] | None = None,
    shared: str | None = None,
    gate: moe.Gate | None = None,
    quantize: Quantize | None = None,
    dtype: torch.dtype = torch.bfloat16,
    device: Device = None,
) -> moe.Experts:
    """Finds two banks, or three matrices for each expert, in any format that `weights.find` knows
    or in 16 bits.

    Args:
        prefix: What their names share, such as "model.layers.0.mlp.experts".
        ids: Of the experts to load, such as a rank's range. By default all.
        shared: The prefix of one more expert's three matrices. It comes last. With `ids`,
            `moe.layer` needs an `expert_map` to place it.
        gate: The activation, and the order of a stored bank's rows. By default gpt-oss's or
            DeepSeek-V4's where the names and formats are theirs, and otherwise SwiGLU with the
            gate first.
        quantize, dtype: As in `moe.Experts` and its `pack`.
        device: Where to leave the result. By default where the tensors are.
    """
    try:
        experts = _find_layer(tensors, prefix, ids, shared, gate, quantize, dtype, device)
        experts = experts._replace(quantize=quantize).pack(dtype)
        _try_out(experts, dtype)
    except ValueError as error:
        reason = str(error).removeprefix("weights.load: ")
        raise ValueError(f"experts.load: {prefix}: {reason}") from None
    if shared is None:
        return experts
    return experts._replace(shared="after_all" if ids is None else "after_ids")


def _find_layer(
    tensors: Mapping[str, Tensor],
    prefix: str,
    ids: Sequence[int] | None,
    shared: str | None,
    gate: moe.Gate | None,
    quantize: Quantize | None,
    dtype: torch.dtype,
    device: Device,
) -> moe.Experts:
    if ids is not None and len(ids) == 0:
        raise ValueError("ids: expected at least one id, got none")
    stem = prefix and prefix.removesuffix(".") + "."
    names = [name for name in tensors if name.startswith(stem)]
    banks = [pair for pair in _BANKS if any(name.startswith(stem + pair[0]) for name in names)]
    if banks and shared is not None:
        raise ValueError(f"shared: expected none beside banks of experts, got {shared!r}")
    if banks:
        own = {name: tensors[name] for name in names}
        return _from_banks(own, [stem + name for name in banks[0]], ids, gate, device)
    owners = [f"{stem}{i}" for i in (range(_count(names, stem)) if ids is None else ids)]
    owners += [] if shared is None else [shared.removesuffix(".")]
    inputs = torch.float8_e4m3fn if "fp8" in (quantize or "") else dtype
    return _from_projections(tensors, owners, gate, inputs, device)


def _count(names: Sequence[str], stem: str) -> int:
    words = {name.removeprefix(stem).partition(".")[0] for name in names}
    if count := sum(map(str.isdecimal, words)):
        return count
    expected = f"names that go on with an expert's id, or with {' or '.join(b[0] for b in _BANKS)}"
    raise ValueError(f"expected {expected}, got {', '.join(sorted(names)[:12]) or 'none'}")


def _find(tensors: Mapping[str, Tensor], prefix: str) -> tuple[_Matrix, Tensor | None]:
    """A matrix or bank that need not be quantised, and its bias."""
    bare = prefix in tensors
    name = prefix if bare else f"{prefix}.weight"
    if name not in tensors or tensors[name].element_size() == 1:
        return _by_rows(weights.find(tensors, prefix)), weights.find_bias(tensors, prefix)
    bias = f"{prefix.removesuffix('_weight')}_bias" if bare else f"{prefix}.bias"
    for other in tensors:
        if other.startswith(prefix) and other not in (name, bias):
            raise ValueError(f"{prefix}: expected unquantised weights alone, got {other} too")
    return tensors[name].detach(), tensors.get(bias)


def _by_rows(q: Quantized) -> Quantized:
    """FP8's scale for a matrix as one for each row, so that a gate and an up can keep their own."""
    if q.format != "fp8" or q.codes.dim() < 2:
        return q
    *batch, rows, columns = q.shape
    if q.scales.shape not in ((*batch, 1, 1), (*batch, rows, 1)):
        return q
    if q.block_columns < columns or 1 < q.block_rows < rows:
        return q  # Scales that fit no block, which the library refuses.
    scales = q.scales.expand(*batch, rows, 1).contiguous()
    return q._replace(scales=scales, block_rows=1, block_columns=columns)


def _from_banks(
    tensors: Mapping[str, Tensor],
    prefixes: Sequence[str],
    ids: Sequence[int] | None,
    gate: moe.Gate | None,
    device: Device,
) -> moe.Experts:
    (gate_up, gate_up_bias), (down, down_bias) = (_find(tensors, each) for each in prefixes)
    for prefix, bank in zip(prefixes, (gate_up, down), strict=True):
        if len(bank.shape) != 3:
            raise ValueError(f"{prefix}: expected a bank of 3 axes, got {[*bank.shape]}")
    # transformers keeps some models' banks as [E, H, 2 I] and [E, I, H].
    transposed = gate_up.shape[1:] == (down.shape[2], 2 * down.shape[1])
    if transposed and isinstance(gate_up, Tensor) and isinstance(down, Tensor):
        gate_up, down = gate_up.mT, down.mT
    first = prefixes[0]
    gpt_oss = first.endswith("mlp1_weight") or {f"{first}_blocks", f"{first}_bias"} & {*tensors}
    gate = gate or (_GPT_OSS if gpt_oss else _SWIGLU)
    if ids is None:
        return moe.Experts(gate_up, down, gate, gate_up_bias, down_bias).to(device)

    def select(x: Tensor) -> Tensor:
        if not all(0 <= i < len(x) for i in ids):
            raise ValueError(f"ids: expected ids from 0 to {len(x) - 1}, got {ids}")
        return _stack([(first, x[i]) for i in ids], device)

    def select_bank(bank: _Matrix) -> _Matrix:
        if isinstance(bank, Tensor):
            return select(bank)
        scale = bank.tensor_scale
        scale = scale if scale is None or scale.numel() == 1 else select(scale)
        return bank._replace(
            codes=select(bank.codes), scales=select(bank.scales), tensor_scale=scale
        )

    one, other = (x if x is None or x.dim() == 1 else select(x) for x in (gate_up_bias, down_bias))
    return moe.Experts(select_bank(gate_up), select_bank(down), gate, one, other).to(device)


def _from_projections(
    tensors: Mapping[str, Tensor],
    owners: Sequence[str],
    gate: moe.Gate | None,
    inputs: torch.dtype,
    device: Device,
) -> moe.Experts:
    # A search for each matrix among all of a checkpoint's names would take minutes.
    owned: dict[str, dict[str, Tensor]] = {owner: {} for owner in owners}
    for name in tensors:
        if (owner := name.rsplit(".", 2)[0]) in owned:
            owned[owner][name] = tensors[name]
    numbered = any(name.startswith(f"{owners[0]}.w1.") for name in owned[owners[0]])

    matrices: list[list[tuple[str, _Matrix]]] = []
    biases: list[list[tuple[str, Tensor]]] = []
    for projection in _PROJECTIONS[numbered]:
        prefixes = [f"{owner}.{projection}" for owner in owners]
        found = [(each, *_find(owned[each.rpartition(".")[0]], each)) for each in prefixes]
        matrices.append([(name, matrix) for name, matrix, _ in found])
        biases.append([(name, bias) for name, _, bias in found if bias is not None])
    for group, count in ((biases[0] + biases[1], 2 * len(owners)), (biases[2], len(owners))):
        if 0 < len(group) < count:
            raise ValueError(f"{group[0][0]}: expected all {count} such biases, got {len(group)}")

    name, first = matrices[0][0]
    # DeepSeek-V3's own converter writes these names too, but for FP8 with float32 scales.
    narrow = isinstance(first, Quantized) and (first.format != "fp8" or first.scales.dtype in _E8M0)
    gate = gate or (_DEEPSEEK_V4 if narrow and f"{owners[0]}.w1.scale" in tensors else _SWIGLU)
    gate_up: _Matrix | gemm.Packed
    if isinstance(first, Quantized) and first.format != "fp8":
        _check_alike([matrices[0][0], matrices[1][0]])
        gate = gate._replace(order="interleaved")
        # Each of the pair has its own tensor scale, which only packing keeps apart.
        pair = (_stack(each, device) for each in matrices[:2])
        gate_up = gemm.pack(*pair, activations=inputs)  # type: ignore[arg-type]
    else:
        if isinstance(first, Quantized) and first.shape[0] % first.block_rows:
            expected = f"whole blocks of {first.block_rows} rows"
            raise ValueError(f"{name}: expected {expected}, got {first.shape[0]} rows")
        gate = gate._replace(order="gate_first")
        gate_up = _join_pairs(_stack(_in_pairs(*matrices[:2]), device))
    gate_up_bias = None
    if biases[0]:
        halves = _stack(_in_pairs(*biases[:2]), device).view(len(owners), 2, -1)
        gate_up_bias = (halves.mT if gate.order == "interleaved" else halves).flatten(1)
    down_bias = _stack(biases[2], device) if biases[2] else None
    return moe.Experts(gate_up, _stack(matrices[2], device), gate, gate_up_bias, down_bias)


def _in_pairs(gates: list[tuple[str, _M]], ups: list[tuple[str, _M]]) -> list[tuple[str, _M]]:
    return [each for pair in zip(gates, ups, strict=True) for each in pair]


def _join_pairs(bank: _Matrix) -> _Matrix:
    """[2 E, R, K] as [E, 2 R, K]."""

    def join(x: Tensor) -> Tensor:
        return x.view(len(x) // 2, -1, x.shape[-1])

    if isinstance(bank, Tensor):
        return join(bank)
    return bank._replace(codes=join(bank.codes), scales=join(bank.scales))


def _describe(x: object) -> str:
    if isinstance(x, Quantized):
        return ", ".join(map(_describe, x))
    return f"{x.dtype} {[*x.shape]}" if isinstance(x, Tensor) else str(x)


def _check_alike(named: Sequence[tuple[str, _Matrix]]) -> None:
    expected = _describe(named[0][1])
    for name, x in named:
        if (got := _describe(x)) != expected:
            raise ValueError(
                f"{name}: expected the like of {named[0][0]} ({expected}), got ({got})"
            )


def _stack(named: Sequence[tuple[str, _M]], device: Device) -> _M:
    """Copies each straight to its place on the device."""
    _check_alike(named)

    def stack(parts: Sequence[Tensor]) -> Tensor:
        bank = parts[0].new_empty(len(parts), *parts[0].shape, device=device)
        for place, part in zip(bank, parts, strict=True):
            place.copy_(part.detach())
        return bank

    first = named[0][1]
    if not isinstance(first, Quantized):
        return stack([x for _, x in named])  # type: ignore[misc, return-value]
    keys = [key for key, field in first._asdict().items() if isinstance(field, Tensor)]
    fields = {key: stack([getattr(x, key) for _, x in named]) for key in keys}
    if "tensor_scale" in fields:
        fields["tensor_scale"] = fields["tensor_scale"].flatten()
    return first._replace(**fields)  # type: ignore[arg-type]


def _try_out(experts: moe.Experts, dtype: torch.dtype) -> None:
    """A call with no tokens makes every check of the library's."""
    bank = experts.gate_up
    like = (
        bank
        if isinstance(bank, Tensor)
        else bank.bytes
        if isinstance(bank, gemm.Packed)
        else bank.codes
    )
    plain = isinstance(bank, Tensor) and like.element_size() == 2
    x = like.new_empty(0, bank.shape[-1], dtype=like.dtype if plain else dtype)
    moe.layer(x, experts, (x[:, :1], like.new_empty(0, 1, dtype=torch.int32)))
