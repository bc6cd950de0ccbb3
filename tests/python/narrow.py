"""FP4 and FP8 matrices in plain PyTorch: their values in fp64, their layouts, and random ones."""

import torch
from safetensors.torch import load_file
from torch.nn.functional import pad, silu

from dropforge.gemm import Quantized
from real_data import real_data
from reference import ROUNDED_BOUND, assert_within

FP8_BOUND = 5e-3  # FP8 tensor cores, against the decoded operands
E4M3, E8M0, FP4 = torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2
MAGNITUDES = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


def golden(name, device):
    return load_file(real_data(f"golden/{name}.safetensors"), device=device)


def raw(x):
    return x.contiguous().flatten().view(torch.uint8)


def assert_same_bits(actual, wanted):
    assert actual.shape == wanted.shape
    assert torch.equal(raw(actual).cpu(), raw(wanted).cpu())


def _two_to_the(exponents):
    """From bits, since CUDA's pow need not be exact."""
    return ((exponents + 1023) << 52).view(torch.float64)


def decode(q):
    """The values of a row-major matrix."""
    if q.format == "fp8":
        values, block = q.codes.view(E4M3).double(), (q.block_rows, q.block_columns)
    else:
        table = torch.tensor(MAGNITUDES, dtype=torch.float64, device=q.codes.device)
        pairs = q.codes.view(torch.uint8).int()
        values = torch.cat([table, -table])[torch.stack([pairs % 16, pairs // 16], -1).flatten(-2)]
        block = (1, 16 if q.format == "nvfp4" else 32)
    if q.format == "nvfp4":
        scales = q.scales.view(E4M3).double()
    elif q.scales.dtype == torch.float32:
        scales = q.scales.double()
    else:
        scales = _two_to_the(q.scales.view(torch.uint8).long() - 127)
    scales = scales.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
    values = values * scales[..., : values.shape[-2], : values.shape[-1]]
    if q.tensor_scale is None:
        return values
    factor = q.tensor_scale.double().view(-1, *[1] * (values.dim() - 1))
    return values / factor if q.divides else values * factor


def random_matrix(format, shape, device, block=(128, 128), divides=False):
    """Every code but NaN, under scales that keep the values near 1."""
    *batch, rows, columns = shape
    if format == "fp8":
        codes = torch.randint(0x7F, shape) + 0x80 * torch.randint(2, shape)
        scales = (torch.rand(*batch, -(-rows // block[0]), -(-columns // block[1])) + 0.5) / 100
        q = Quantized(format, codes.byte().view(E4M3), scales)
        return q._replace(block_rows=block[0], block_columns=block[1]).to(device)
    codes = torch.randint(256, (*batch, rows, columns // 2), dtype=torch.uint8)
    if format == "mxfp4":
        scales = torch.randint(122, 128, (*batch, rows, columns // 32), dtype=torch.uint8)
        return Quantized(format, codes, scales).to(device)
    scales = (torch.rand(*batch, rows, columns // 16) * 448).to(E4M3)
    factor = (torch.rand(batch) + 0.5) / 1000
    tensor_scale = 1 / factor if divides else factor
    return Quantized(format, codes, scales, tensor_scale=tensor_scale, divides=divides).to(device)


def as_mxfp4(x):
    """Rounds by the rule "even"."""
    blocks = x.double().unflatten(-1, (-1, 32))
    fraction, exponent = blocks.abs().amax(-1, keepdim=True).frexp()
    exponent = exponent - 3 + (fraction >= 0.875)
    scaled = (blocks * _two_to_the(-exponent.long())).abs()
    # Codes count in steps of 0.5 up to 2, of 1 up to 4, and then of 2.
    codes = torch.where(scaled < 2, 2 * scaled, torch.where(scaled < 4, scaled + 2, scaled / 2 + 4))
    codes = (codes.round().clamp(max=7) + 8 * blocks.signbit()).byte().flatten(-2)
    scales = (exponent[..., 0] + 127).byte()
    return Quantized("mxfp4", codes[..., ::2] + 16 * codes[..., 1::2], scales)


def as_fp8(x, columns):
    """Rounds with a free scale for each `columns` of a row."""
    blocks = pad(x.float(), (0, -x.shape[-1] % columns)).unflatten(-1, (-1, columns))
    peaks = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-4)
    # On CUDA, PyTorch divides by a number by multiplying by its rounded reciprocal.
    scales = peaks / torch.full_like(peaks, 448)
    codes = (blocks * scales.reciprocal()).to(E4M3).flatten(-2)[..., : x.shape[-1]]
    return Quantized("fp8", codes, scales[..., 0], block_columns=columns)


def activations(x, quantize="none"):
    """The values that a product takes x for."""
    if isinstance(x, Quantized):
        return decode(x)
    if quantize == "none":
        return x.double()
    if quantize == "mxfp4":
        return decode(as_mxfp4(x))
    return decode(as_fp8(x, 128 if quantize == "fp8_per_128" else x.shape[-1]))


def product(a, b, bias=None, gated=False, quantize="none"):
    y = activations(a, quantize) @ decode(b).mT
    if bias is not None:
        y = y + bias.double().unsqueeze(-2)
    return silu(y[..., ::2]) * y[..., 1::2] if gated else y


def assert_rows_within(actual, wanted, bound=ROUNDED_BOUND):
    assert_within(actual, wanted, bound, -1)


def _padded(scales, rows, columns, fill):
    more = 0, -scales.shape[-1] % columns, 0, -scales.shape[-2] % rows
    return pad(scales.view(torch.uint8), more, value=fill)


def swizzle(scales, fill=255):
    """Into 128 x 4 tiles, with `fill` for padding."""
    x = _padded(scales, 128, 4, fill)
    tiles = x.reshape(-1, 4, 32, x.shape[-1] // 4, 4).permute(0, 3, 2, 1, 4)
    return tiles.reshape(x.shape).view(scales.dtype)


def shuffle(q, fill=255):
    """Into aiter's layout, with `fill` for padding."""
    codes = q.codes.reshape(-1, 16, q.codes.shape[-1] // 16, 16).transpose(1, 2)
    x = _padded(q.scales, 256, 8, fill)
    scales = x.reshape(-1, 2, 16, x.shape[-1] // 8, 2, 4).permute(0, 3, 5, 2, 4, 1)
    return Quantized("mxfp4", codes.reshape(q.codes.shape), scales.reshape(x.shape), "aiter")
