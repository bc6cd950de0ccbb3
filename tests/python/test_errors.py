"""A refused call raises ValueError, names the argument, and writes nothing."""

import pytest
import torch

from dropforge import gdn
from reference import inputs, ints, offsets_of, pool


def valid_args(run, device):
    args = inputs(2, device) | {"state": pool(3, device), "state_indices": ints([2, 0], device)}
    args["out"] = torch.ones_like(args["v"])
    return args | ({"offsets": offsets_of([1, 1], device)} if run is gdn.prefill else {})


def assert_refused(run, args, name, value, detail):
    state, out = args["state"].clone(), args["out"].clone()
    with pytest.raises(ValueError, match=rf"^gdn\.{run.__name__}: {name}: expected .*{detail}"):
        run(**args | {name: value})
    assert torch.equal(args["state"], state)
    assert torch.equal(args["out"], out)


CASES = {
    "shape": ("k", lambda k: k[:1], r"\[2, 2, 128\], got \[1, 2, 128\]"),
    "rank": ("g", lambda g: g[None, None, None, None, None], "6 axes, got 7"),
    "mixed dtypes": ("v", lambda v: v.half(), "bfloat16, got float16"),
    "float64": ("beta", lambda beta: beta.double(), "float16 or bfloat16, got float64"),
    "float8": ("state", lambda state: state.to(torch.float8_e4m3fn), "got float8_e4m3fn"),
    "complex": ("g", lambda g: g.cfloat(), "got complex64"),
    "int16": ("state_indices", lambda indices: indices.short(), "int32 or int64, got int16"),
    "negated": ("g", lambda g: g.cfloat().conj().imag, "resolve_neg"),
    "inner stride": ("q", lambda q: q.repeat(1, 1, 2)[..., ::2], "contiguous last axis"),
    "overlap": ("state", lambda state: state[:1].expand(3, -1, -1, -1), "overlap"),
    "meta": ("g", lambda g: g.to("meta"), "on meta"),
    "sparse": ("beta", lambda beta: beta.to_sparse(), "sparse_coo"),
    "list": ("state_indices", lambda indices: indices.tolist(), "a tensor"),
    "missing": ("k", lambda _: None, "or else qkv"),
    "word": ("decay_form", lambda _: "exp", "'log' 'linear' 'raw' 'bounded', got 'exp'"),
    "number": ("scale", lambda _: "1", "a number, got str"),
    "nan": ("scale", lambda _: float("nan"), "finite"),
    "flag": ("l2_norm", lambda _: None, "a bool"),
    "integer": ("null_slot", lambda _: 0.5, "an integer"),
}


@pytest.mark.parametrize("run", [gdn.prefill, gdn.decode])
@pytest.mark.parametrize(("name", "spoil", "detail"), CASES.values(), ids=CASES)
def test_bad_argument(device, run, name, spoil, detail):
    args = valid_args(run, device)
    assert_refused(run, args, name, spoil(args.get(name)), detail)


@pytest.mark.parametrize(
    ("spoil", "detail"),
    [(torch.Tensor.float, "uint8"), (lambda w: w[::2], "stride 1"), (lambda w: w[None], "1 axis")],
)
def test_bad_workspace(device, spoil, detail):
    workspace = spoil(torch.zeros(64, dtype=torch.uint8, device=device))
    assert_refused(gdn.prefill, valid_args(gdn.prefill, device), "workspace", workspace, detail)


@pytest.mark.parametrize(("given", "name"), [("q", "v"), ("qkv", "state")])
def test_too_little_to_shape_the_output(given, name):
    with pytest.raises(ValueError, match=rf"^gdn\.decode: {name}: expected"):
        gdn.decode(**{given: torch.zeros(1, 1, 8)})


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["k", "out", "offsets", "state", "workspace"])
def test_one_argument_left_on_the_cpu(name):
    args = valid_args(gdn.prefill, "cuda")
    args["workspace"] = torch.zeros(1 << 20, dtype=torch.uint8, device="cuda")
    assert_refused(gdn.prefill, args, name, args[name].cpu(), "device cuda:0, got cpu")


@pytest.mark.cuda
def test_workspace_too_small():
    args = inputs(4096, "cuda") | {"offsets": offsets_of([4000, 96], "cuda")}
    args |= {"state": pool(2, "cuda"), "out": torch.ones_like(args["v"])}
    size = gdn.prefill_workspace_bytes(**args)
    if size == 0:
        pytest.skip("this card's kernels need no workspace")
    workspace = torch.empty(size - 1, dtype=torch.uint8, device="cuda")
    assert_refused(gdn.prefill, args, "workspace", workspace, f"{size} bytes, got {size - 1}")
