"""The sparse operators in fp64 PyTorch, and the packed caches byte by byte."""

import math

import torch

from attending import E4M3

WIDTHS = {656: 576, 584: 512, 528: 512, 288: 512, 132: 128}
_BLOCKS = {656: (512, 128), 584: (448, 64), 528: (512, 32), 288: (512, 16), 132: (128, 128)}
_FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def _bytes(x):
    return x.contiguous().view(torch.uint8)


def packed(x, size):
    """x is [pages, P, columns]. Returns the cache of `size` bytes a token, and what it holds."""
    device, (coded, block), x = x.device, _BLOCKS[size], x.cpu().float()
    blocks, rest = x[..., :coded].unflatten(-1, (-1, block)), x[..., coded:].bfloat16()
    largest = blocks.abs().amax(-1, keepdim=True)
    if size == 288:
        scales = (largest / 6).clamp(2**-9, 448).to(E4M3).float()
        scaled = (blocks / scales).flatten(-2)
        evens_first = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])
        nearest = evens_first[(scaled.abs()[..., None] - _FP4[evens_first]).abs().argmin(-1)]
        nibbles = nearest + 8 * scaled.signbit()
        codes = (nibbles[..., ::2] + 16 * nibbles[..., 1::2]).byte()
        values = _FP4[nearest].copysign(scaled).view_as(blocks)
        stored = _bytes(scales[..., 0].to(E4M3))
    else:
        exponents = (largest / 448).clamp(min=1e-4).double().log2().ceil()
        scales = largest.clamp(min=1e-4) / 448 if size == 132 else exponents.exp2().float()
        values = (blocks / scales).clamp(-448, 448).to(E4M3)
        codes = _bytes(values.flatten(-2))
        stored = _bytes(scales[..., 0]) if size in (656, 132) else (exponents[..., 0] + 127).byte()
    if size == 656:
        pages = torch.cat([codes, stored, _bytes(rest)], -1)
    else:
        rows = torch.cat([codes, _bytes(rest)], -1) if size == 584 else codes
        stored = torch.nn.functional.pad(stored, (0, size - rows.shape[-1] - stored.shape[-1]))
        pages = torch.cat([rows.flatten(1), stored.flatten(1)], 1)
    held = torch.cat([(values.double() * scales).flatten(-2), rest.double()], -1)
    return pages.view(*x.shape[:2], 1, size).to(device), held[:, :, None].to(device)


def with_gaps(cache):
    """The same cache with its pages a multiple of 576 bytes apart, and 0xFF between them."""
    size = cache[0].numel()
    whole = cache.new_full((len(cache), size // 576 * 576 + 576), 0xFF)
    return whole[:, :size].view(cache.shape).copy_(cache)


def chosen_keys(cache, slots):
    """[n, Hkv, D], of the slots that exist."""
    rows = cache.flatten(0, 1).double()
    return rows[slots[(slots >= 0) & (slots < len(rows))].long()]


def attended(q, k, v, scale=None, sinks=None):
    """One query, [Hq, D], over [n, Hkv, D]. Returns the output, the LSE and the highest score."""
    q = q.double().unflatten(0, (k.shape[1], -1))
    scores = torch.einsum("hgd,nhd->hgn", q, k) * (scale or q.shape[-1] ** -0.5)
    lse = scores.logsumexp(-1)
    whole = lse if sinks is None else lse.logaddexp(sinks.double().view_as(lse))
    out = torch.einsum("hgn,nhd->hgd", (scores - whole[..., None]).exp(), v)
    peak = scores.amax(-1) if len(k) else lse
    return out.flatten(0, 1), lse.flatten(), peak.flatten()


def stacked(rows):
    return [torch.stack(column) for column in zip(*rows, strict=True)]


def some_slots(*shape, among, device):
    """Distinct along the last axis."""
    return torch.rand(*shape[:-1], among).argsort(-1)[..., : shape[-1]].int().to(device)


def scored(q, k, weights=None):
    """[T, H, D] by [S, D]."""
    heads = torch.einsum("thd,sd->ths", q.double(), k.double()).relu()
    return (heads if weights is None else heads * weights.double()[..., None]).sum(1)


def within(scores, starts, ends):
    columns = torch.arange(scores.shape[1], device=scores.device)
    return scores.where((columns >= starts[:, None]) & (columns < ends[:, None]), -math.inf)


def best(scores, k):
    """Of one row, as a list: ties go to the lower index."""
    return sorted(scores.cpu().double().sort(descending=True, stable=True).indices[:k].tolist())


def padded(indices, width):
    return indices + [-1] * (width - len(indices))
