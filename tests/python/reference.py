"""Gated DeltaNet in fp64 PyTorch, inputs for it, and the bounds that results must meet."""

import itertools

import torch
from torch.nn.functional import normalize, softplus

FP32_BOUND = 1e-5  # fp32 arithmetic, fp32 result
ROUNDED_BOUND = 3e-3  # fp32 arithmetic, 16-bit result
TENSOR_CORE_BOUND = 8e-3


def inputs(tokens, device, dtype=torch.bfloat16, heads=(2, 4), sizes=(128, 128)):
    """q, k, v, g and beta, whose heads range from forgetting slowly to forgetting fast."""
    tokens = (tokens,) if isinstance(tokens, int) else tokens
    q, k = normalize(torch.randn(2, *tokens, heads[0], sizes[0]), dim=-1)
    v = torch.randn(*tokens, heads[1], sizes[1])
    return {
        **{name: x.to(device, dtype) for name, x in {"q": q, "k": k, "v": v}.items()},
        "g": (-softplus(torch.randn(*tokens, heads[1])) * torch.logspace(-3, 0, heads[1])).to(
            device
        ),
        "beta": torch.rand(*tokens, heads[1]).to(device),
    }


def pool(slots, device, dtype=torch.float32, heads=4, sizes=(128, 128)):
    return torch.randn(slots, heads, sizes[1], sizes[0]).to(device, dtype)


def ints(values, device, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=device)


def offsets_of(lengths, device, dtype=torch.int32):
    return ints([0, *itertools.accumulate(lengths)], device, dtype)


def packed(args):
    """The same call with q, k and v in one row."""
    rest = {name: x for name, x in args.items() if name not in ("q", "k", "v")}
    return {"qkv": torch.cat([args[name].flatten(-2) for name in "qkv"], dim=-1), **rest}


def expected(args, *, decode=False):
    """Returns the output as [T, HV, V], and the pool that the call writes (None if none)."""
    x = {
        name: value.detach().to("cpu", torch.float64, copy=True)
        for name, value in args.items()
        if isinstance(value, torch.Tensor) and name not in ("out", "workspace")
    }
    if "qkv" in x:
        _, heads, value_size, key_size = x["state"].shape
        width = (x["qkv"].shape[-1] - heads * value_size) // 2
        q, k, v = x["qkv"].split([width, width, heads * value_size], dim=-1)
        x["q"], x["k"] = q.unflatten(-1, (-1, key_size)), k.unflatten(-1, (-1, key_size))
        x["v"] = v.unflatten(-1, (heads, value_size))
    token_shape = x["v"].shape[:-2]
    q, k, v = (x[name].flatten(0, -3) for name in "qkv")
    tokens, heads, value_size = v.shape
    if args.get("l2_norm"):
        eps = args.get("l2_norm_eps", 1e-6)
        q, k = (y / (y.square().sum(-1, keepdim=True) + eps).sqrt() for y in (q, k))
    q, k = (y.repeat_interleave(heads // y.shape[1], dim=1) for y in (q, k))
    scale = args.get("scale") or k.shape[-1] ** -0.5
    decay, beta = _gates(x, args, tokens, heads)

    if "offsets" in x:
        offsets = x["offsets"].long().tolist()
    else:
        count = token_shape[0] if decode or len(token_shape) == 2 else 1
        offsets = [n * tokens // max(count, 1) for n in range(count + 1)]
    source = x.get("state")
    target = x.get("final_state", source if args.get("update_state", True) else None)
    target = None if target is None else target.clone()

    def slot(states, name, n, default):
        if name not in x:
            return default
        index = int(x[name][n])
        return index if 0 <= index < len(states) and index != args.get("null_slot", -1) else None

    out = torch.zeros_like(v)
    for n, (begin, end) in enumerate(itertools.pairwise(offsets)):
        read = slot(source, "state_indices", n, n)
        if read is None:
            continue
        s = v.new_zeros(heads, value_size, k.shape[-1])
        if source is not None and ("has_initial_state" not in x or x["has_initial_state"][n]):
            s = source[read]
        for t in range(begin, end):
            s = s * decay[t].view(heads, 1, -1)
            u = beta[t, :, None, None] * (v[t, :, :, None] - s @ k[t, :, :, None])
            s = torch.baddbmm(s, u, k[t, :, None, :])
            out[t] = scale * (s @ q[t, :, :, None])[..., 0]
        write = slot(target, "final_state_indices", n, n if "final_state" in x else read)
        if target is not None and write is not None:
            target[write] = s
    return out, target


def _gates(x, args, tokens, heads):
    decay = beta = torch.ones(tokens, heads, dtype=torch.float64)
    if "g" in x:
        g = x["g"].reshape(tokens, heads, *x["g"].shape[x["v"].dim() - 1 :])
        form = args.get("decay_form", "log")
        if form == "raw":
            g = -x["a_log"].exp() * softplus(g + x.get("dt_bias", 0))
        decay = g if form == "linear" else g.exp()
    if "beta" in x:
        beta = x["beta"].reshape(tokens, heads)
        form = args.get("beta_form", "linear")
        if form != "linear":
            beta = beta.sigmoid() * {"sigmoid": 1, "twice_sigmoid": 2}[form]
    return decay, beta


def bound(result, *, tensor_cores):
    if tensor_cores:
        return TENSOR_CORE_BOUND
    return FP32_BOUND if result.dtype == torch.float32 else ROUNDED_BOUND


def assert_within(actual, wanted, limit, axes):
    """Relative L2 error over `axes`, for each index of the others. Zeros must be exact."""
    actual, wanted = (y.detach().to("cpu", torch.float64) for y in (actual, wanted))
    assert actual.shape == wanted.shape
    error, size = (torch.linalg.vector_norm(y, dim=axes) for y in (actual - wanted, wanted))
    assert (error <= limit * size).all(), f"relative errors {error / size} against {limit}"


def assert_output(out, wanted, *, tensor_cores):
    limit = bound(out, tensor_cores=tensor_cores)
    assert_within(out.flatten(0, -3), wanted.flatten(0, -3), limit, (0, 2))


def assert_states(states, wanted, *, tensor_cores):
    assert_within(states, wanted, bound(states, tensor_cores=tensor_cores), (2, 3))


def check(run, args, *, decode=False):
    """Calls `run(**args)`, and compares its output and both pools with the reference."""
    wanted_out, wanted_pool = expected(args, decode=decode)
    pools = [args[name] for name in ("final_state", "state") if name in args]
    before = [states.clone() for states in pools]
    out = run(**args)

    general = decode or args.get("backend") == "general" or out.dtype == torch.float32
    tensor_cores = out.is_cuda and not general
    assert_output(out, wanted_out, tensor_cores=tensor_cores)
    if wanted_pool is not None:
        assert_states(pools[0], wanted_pool, tensor_cores=tensor_cores)
    for states, old in zip(pools, before, strict=True):
        kept = torch.ones(len(old), dtype=torch.bool)
        if wanted_pool is not None and states.data_ptr() == pools[0].data_ptr():
            kept = (wanted_pool == old.cpu()).flatten(1).all(1)
        assert torch.equal(states.cpu()[kept], old.cpu()[kept]), "a slot that is not named changed"
    return out
