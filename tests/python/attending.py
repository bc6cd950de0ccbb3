"""Attention and RoPE in fp64 PyTorch, and caches whose unused bytes are NaN."""

import math

import torch

from reference import ROUNDED_BOUND, TENSOR_CORE_BOUND, assert_within

E4M3 = torch.float8_e4m3fn
LSE_BOUND = 1e-5


def randn(*shape, device, dtype=torch.bfloat16):
    return torch.randn(*shape, device=device).to(dtype)


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)


def nans(*shape, device, dtype=torch.bfloat16):
    return torch.full(shape, math.nan, device=device).to(dtype)


def attended(q, k, v, scale=None, window=(-1, -1), softcap=0.0, sinks=None):
    """One request, of [tokens, heads, width]. Returns the output, and the LSE as [Lq, Hq]."""
    q, k, v = (x.double() for x in (q, k, v))
    scores = torch.einsum("ihgd,jhd->ihgj", q.unflatten(1, (k.shape[1], -1)), k)
    scores *= q.shape[-1] ** -0.5 if scale is None else scale
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    ahead = torch.arange(len(k)) - torch.arange(len(k) - len(q), len(k))[:, None]
    left, right = (math.inf if side < 0 else side for side in window)
    hidden = ((ahead < -left) | (ahead > right)).to(q.device)
    scores.masked_fill_(hidden[:, None, None], -math.inf)
    lse = total = scores.logsumexp(-1)
    if sinks is not None:
        total = lse.logaddexp(sinks.double().view(lse.shape[1:]))
    weights = (scores - total[..., None]).exp().masked_fill(hidden[:, None, None], 0)
    return torch.einsum("ihgj,jhd->ihgd", weights, v).flatten(1, 2), lse.flatten(1)


def all_attended(qs, ks, vs, **options):
    """The requests' results, one after another."""
    results = [attended(*request, **options) for request in zip(qs, ks, vs, strict=True)]
    return [torch.cat(parts) for parts in zip(*results, strict=True)]


def assert_rows(out, wanted):
    """Each head of each token, or all of a token's heads if they have under 128 values."""
    limit = TENSOR_CORE_BOUND if out.is_cuda else ROUNDED_BOUND
    assert_within(out.reshape(wanted.shape), wanted, limit, -1 if out.shape[-1] > 64 else (-2, -1))


def assert_lse(lse, wanted, empty=-math.inf):
    wanted = wanted.masked_fill(wanted == -math.inf, empty)
    actual = lse.reshape(wanted.shape).double()
    torch.testing.assert_close(actual, wanted, rtol=LSE_BOUND, atol=LSE_BOUND)


def requests(lengths, heads, width, device, dtype=torch.bfloat16):
    return [randn(length, heads, width, device=device, dtype=dtype) for length in lengths]


def shuffled_table(count, most_pages, device):
    return torch.randperm(count * most_pages, dtype=torch.int32).view(count, -1).to(device)


def paged(tokens, table, page_size):
    """[pages, P, heads, width], with each request's tokens where the table says."""
    first = tokens[0]
    cache = nans(table.numel(), page_size, *first.shape[1:], device=first.device, dtype=first.dtype)
    for pages, x in zip(table.long(), tokens, strict=True):
        t = torch.arange(len(x), device=x.device)
        cache.view(torch.uint8)[pages[t // page_size], t % page_size] = x.view(torch.uint8)
    return cache


def angles(positions, pairs, device, dtype=torch.float32):
    turns = torch.rand(positions, pairs, device=device) * math.tau
    return turns.cos().to(dtype), turns.sin().to(dtype)


def turned(x, positions, cos, sin, interleaved):
    """As complex numbers. `positions` has the tokens' axes."""
    x, pairs = x.to(torch.float64, copy=True), cos.shape[1]
    a, b = (
        (x[..., : 2 * pairs : 2], x[..., 1 : 2 * pairs : 2])
        if interleaved
        else (x[..., :pairs], x[..., pairs : 2 * pairs])
    )
    z = torch.complex(a, b) * torch.complex(cos.double(), sin.double())[positions].unsqueeze(-2)
    a.copy_(z.real)
    b.copy_(z.imag)
    return x
