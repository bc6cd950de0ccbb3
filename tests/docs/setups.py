"""What each page's Python blocks take for granted, and a look at what they leave.

`kda_md` is for kda.md. Each `run(name=value)` runs the page's next block with those names added,
and returns the scope. The current folder is empty, and PyTorch is seeded.
"""

import inspect
import json
import runpy
import shutil
from unittest.mock import Mock, patch

import torch
from safetensors.torch import save_file
from torch.nn.functional import cross_entropy, normalize, silu

from dropforge import gdn, gemm, weights
from pages import ROOT

H, HV, D = 2, 4, 128  # Gated DeltaNet's key heads, value heads and their size


def bf16(*shape):
    return torch.randn(shape).bfloat16()


def matrix(*shape):
    return bf16(*shape) / shape[-1] ** 0.5


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def assert_filled(x, *shape):
    assert x.shape == shape
    assert x.isfinite().all()
    assert x.any()


def assert_near(actual, wanted, bound=0.02):
    assert actual.shape == wanted.shape
    assert (actual.float() - wanted.float()).norm() < bound * wanted.float().norm()


def recurrence(*tokens, heads=(H, HV), size=D):
    q, k = normalize(bf16(2, *tokens, heads[0], size), dim=-1)
    g, beta = torch.rand(2, *tokens, heads[1])
    return {"q": q, "k": k, "v": bf16(*tokens, heads[1], size), "g": -g, "beta": beta}


def raw_gates(tokens):
    a, b = bf16(2, tokens, HV)
    return {"a": a, "b": b, "a_log": torch.randn(HV), "dt_bias": torch.randn(HV)}


def two_sequences():
    """Of nine tokens in all."""
    return {"offsets": ints(0, 4, 9), "pool": torch.zeros(4, HV, D, D), "slots": ints(2, 0)}


def assert_prefilled(got, tokens=9):
    assert_filled(got.out, tokens, HV, D)
    assert [bool(state.any()) for state in got.pool] == [True, False, True, False]


def readme_md(run):
    run()
    assert_prefilled(run(mixed_qkv=bf16(9, (2 * H + HV) * D), **raw_gates(9), **two_sequences()))


def attention_python_md(run):
    q, (k, v), (k_cache, v_cache) = bf16(2, 1, 4, 64), bf16(2, 2, 1, 2, 64), bf16(2, 4, 16, 2, 64)
    angles, table = torch.randn(32, 32), ints([3, 1], [0, 2])
    cache = {"k_cache": k_cache, "v_cache": v_cache, "table": table, "lengths": ints(20, 0)}
    got = run(q=q, k=k, v=v, cos=angles.cos(), sin=angles.sin(), **cache)
    assert torch.equal(v_cache[1, 4], v[0, 0])
    assert_near(got.out[1], v[1].repeat_interleave(2, 1))  # whose only key is the new one


def bench_md(run):
    def repack(codes, scales):
        return gemm.pack(gemm.Quantized("mxfp4", codes, scales))

    entry = run(repack=repack, multiply=lambda a, b, c, y: gemm.multiply(a, b, bias=c, out=y)).run
    inputs = json.loads((ROOT / "dataset/definitions/gemm/gemm_mxfp4.json").read_text())["inputs"]
    constant = [name for name, x in inputs.items() if x.get("dropforge", {}).get("constant")]
    assert list(inspect.signature(entry).parameters) == constant
    a, b, bias, out = bf16(3, 64), gemm.quantize(matrix(32, 64), "mxfp4"), bf16(32), bf16(3, 32)
    entry(b.codes, b.scales, bias)(a, out)
    assert_near(out, a.float() @ gemm.dequantize(b).float().T + bias)


def capture_md(run):
    ltx = runpy.run_path(str(ROOT / "examples/python/capture_ltx.py"))
    shutil.copy(ltx["DEFINITIONS"] / "attention.json", ".")
    model = ltx["seeded_model"]()
    got = run(pipeline=lambda words: ltx["denoise"](model, words, words), prompt=16, commit="r1")
    assert (len(got.recording.saved), got.recording.duplicates) == (2, 2)


def dense_md(run):
    x, (gate, up), down = bf16(3, 64), matrix(2, 32, 64), matrix(64, 32)
    a, b, c = bf16(64, 3), bf16(64, 32), bf16(3, 32)
    wanted = 1.5 * a.T @ b + 2 * c
    got = run(x=x, weights=up, bias=bf16(32), a=a, b=b, c=c, gate=gate, up=up, down=down)
    assert_near(c, wanted)
    assert_near(got.y, (silu(x @ gate.T) * (x @ up.T)) @ down.T)


def engines_md(run):
    assert run().causal_conv1d_fn.__module__ == "dropforge.compat.vllm"
    assert run().gated_delta_rule_mtp.__module__ == "dropforge.compat.flashinfer"


def experts_md(run):
    """As rank 0 of eight, whose all-reduce is a stand-in."""
    prefix, x = "model.layers.0.mlp.experts", bf16(5, 128)
    owners = [*(f"{prefix}.{e}" for e in range(32)), "model.layers.0.mlp.shared_experts"]
    names = [f"{owner}.{part}_proj.weight" for owner in owners for part in ("gate", "up", "down")]
    tensors = {name: matrix(128, 128) for name in names}
    save_file(tensors, "model.safetensors")
    odds, ids = torch.rand(5, 32).topk(4)
    got = run(path="model.safetensors", x=x, logits=torch.randn(5, 32), weights=odds, ids=ids)
    assert_filled(whole := got.y, 5, 128)

    w13, w2 = (gemm.quantize(matrix(2, n, 128), "mxfp4") for n in (256, 128))
    held = {"w13": w13.codes, "w13_scales": w13.scales, "w2": w2.codes, "w2_scales": w2.scales}
    bank = run(gemm=gemm, w13_bias=bf16(2, 256), w2_bias=bf16(2, 128), **held).bank

    with patch("torch.distributed.all_reduce"):
        assert_near(run(rank=0, tensors=tensors, prefix=prefix, routing=(odds, ids)).y, whole)
    assert_filled(run(logits=torch.randn(5, 256)).y, 5, 128)

    a, counts = bf16(2, 8, 128), ints(8, 3)
    fp8 = gemm.quantize(a, "fp8")
    assert_filled(run(codes=fp8.codes, scales=fp8.scales, bank=bank, counts=counts).y[0], 8, 128)

    b0, b1 = (gemm.pack(gemm.quantize(matrix(n, 128), "mxfp4")) for n in (32, 64))
    got = run(a=a, packed=gemm.pack(w2), a0=x, a1=a[0], b0=b0, b1=b1)
    assert_near(got.y[0], a[0].float() @ gemm.dequantize(w2)[0].float().T)
    assert_filled(got.ys[1], 8, 64)


def kda_md(run):
    gates = raw_gates(9) | {"a": bf16(9, HV, D), "dt_bias": torch.randn(HV * D)}
    assert_prefilled(run(gdn=gdn, heads=HV, **recurrence(9), **gates, **two_sequences()))


def layer_md(run):
    width = (2 * H + HV) * D
    conv = {"conv_weight": bf16(width, 4), "conv_pool": bf16(4, width, 3)}
    norm = {"z": bf16(9, HV, D), "norm_weight": bf16(D)}
    got = run(mixed_qkv=bf16(9, width), **conv, **norm, **raw_gates(9), **two_sequences())
    assert_prefilled(got)


def linear_md(run):
    def stored(name, source, *shape):
        packed = gemm.pack(gemm.quantize(matrix(*shape), "mxfp4"))
        return weights.export(packed, f"model.layers.0.mlp.{name}", source)

    bank = stored("experts.down_proj", "gpt_oss_hf", 2, 128, 128)
    tensors = dict(bank)
    for part in ("gate", "up", "down"):
        tensors |= stored(f"{part}_proj", "modelopt", 128, 128)
    save_file(tensors, "model-00001-of-00004.safetensors")
    x, w, bias = bf16(3, 128), matrix(32, 128), bf16(32)
    assert_filled(run(x=x).y, 3, 128)
    torch.testing.assert_close(run().again, bank)

    got = run(w=w, bias=bias, path="packed.safetensors")
    assert torch.equal(gemm.multiply(x, got.packed, bias=bias), got.y)

    shuffled, d = gemm.quantize(w, "mxfp4", layout="aiter"), bf16(3, 32)
    a, b = gemm.quantize(x, "fp8"), gemm.quantize(w, "fp8", block=(128, 128))
    fp8 = {"a_codes": a.codes, "a_scales": a.scales, "b_codes": b.codes, "b_scales": b.scales}
    got = run(a=x, b_shuffle=shuffled.codes, scales=shuffled.scales, n=32, d=d, **fp8)
    assert_near(got.c, x @ w.T, 0.25)
    assert_near(d, x @ w.T, 0.1)


def moe_md(run):
    logits = torch.randn(5, 256)
    got = run(logits=logits, bias=torch.randn(256))
    assert got.ids.tolist() == logits.topk(4).indices.tolist()


def nsa_md(run):
    k, v = bf16(2, 200, 1, 32)
    gates = {name: torch.rand(200, 4) for name in ("g_cmp", "g_slc", "g_swa")}
    got = run(q=bf16(200, 4, 32), k=k, v=v, offsets=ints(0, 150, 200), **gates)
    assert_filled(got.out, 200, 4, 32)


def onnxruntime_md(run):
    import onnx.parser

    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
        layer (float[1, 5, 2, 16] x) => (float[1, 5, 2, 16] y) {
            y = com.microsoft.GatedDeltaNet<update_rule = "linear">(x, x, x)
        }""")
    onnx.save(model, "model.onnx")
    [y] = run().session.run(None, {"x": torch.randn(1, 5, 2, 16).numpy()})
    assert_filled(torch.from_numpy(y), 1, 5, 2, 16)
    assert run().model.graph.node[0].domain == "dropforge"


def parallel_md(run):
    """As rank 0, beside stand-ins for the other three. tests/python has real ranks."""

    def all_gather(received, summary, group, async_op):
        for each in received:
            each.copy_(summary)
        return Mock()

    tokens, pool = recurrence(65536, heads=(1, 1), size=16), torch.zeros(1, 1, 16, 16)
    group = {"get_rank": lambda _: 0, "get_world_size": lambda _: 4, "all_gather": all_gather}
    with patch.multiple("torch.distributed", **group):
        assert_near(run(pool=pool, **tokens).out, gdn.prefill(**tokens))


def python_md(run):
    got = run(row=bf16(2, (2 * H + HV) * D), **recurrence(9), **raw_gates(2), **two_sequences())
    assert_prefilled(got, tokens=2)
    assert run().chunk_kda.__module__ == "dropforge.compat.fla"


def rowwise_md(run):
    x, hidden, residual = bf16(3, 5, 64)
    head, labels = torch.nn.Linear(64, 97, False, dtype=torch.bfloat16), torch.randint(97, (5,))
    norm, total = {"x": x, "weight": bf16(64), "residual": residual}, x + residual
    losses = {"logits": bf16(2, 5, 97), "tokens": torch.randint(97, (2, 5)), "labels": labels}
    got = run(gate_and_up=torch.cat([x, hidden], -1), hidden=hidden, lm_head=head, **norm, **losses)
    assert_near(got.y, silu(x) * hidden)
    assert_near(residual, total)
    assert_near(got.loss, cross_entropy(head(hidden), labels))


def serving_md(run):
    sizes = {"batch": 2, "drafts": 3, "key_heads": H, "value_heads": HV}
    got = run(gdn=gdn, accepted=ints(1, 3), **sizes, **recurrence(2, 3), **two_sequences())
    assert_filled(got.pool[got.slots], 2, HV, D, D)

    saved = {"positions": ints([4], [2]), "slots": ints([2], [3])}
    got = run(**recurrence(9), **two_sequences() | saved)
    assert_near(got.pool[2], got.pool[0])  # at the end of the first sequence


def sparse_md(run):
    index_cache, cache = (torch.zeros(2, 64, 1, size, dtype=torch.uint8) for size in (132, 656))
    index = {"index_q": bf16(2, 4, 128), "index_key": bf16(2, 128), "weights": torch.rand(2, 4)}
    pages = {"table": ints([1], [0]), "new_slots": ints(64, 9), "lengths": ints(1, 10)}
    q, latent = bf16(2, 4, 576), bf16(2, 576)
    got = run(
        q=q, latent=latent, scale=0.04, cache=cache, index_cache=index_cache, **index, **pages
    )
    assert_near(got.out[0], latent[0, :512].expand(4, -1), 0.05)  # whose only key is the new one


def transformers_md(run):
    """A folder with the model's name is found before the Hub is asked."""
    import transformers

    sizes = {"vocab_size": 97, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 1, "num_key_value_heads": 1, "linear_num_key_heads": H}
    config = transformers.Qwen3_5TextConfig(
        layer_types=["linear_attention", "full_attention"], linear_num_value_heads=HV, **sizes
    )
    name, tokens = "Qwen/Qwen3.5-9B", torch.randint(97, (1, 5))
    transformers.Qwen3_5ForCausalLM(config).save_pretrained(name)
    with patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):
        got = run(inputs={"input_ids": tokens, "max_new_tokens": 2})
        assert got.enable(got.model)
        assert_near(run(name=name).model(tokens).logits, got.model(tokens).logits)
