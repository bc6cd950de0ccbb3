import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sglang.srt.configs.nemotron_h import NemotronHConfig
from sglang.srt.layers.attention.linear import gdn_backend
from transformers import LlamaConfig

import sglang_host
from dropforge.engines import _plugin, _sglang_backend
from hot_path import watching
from sglang_host import ForwardMode, GDNAttnBackend

CHAIN = [0, 0, 1, 2]
COMPACT = {"enable_linear_lossless_verify": True}


@pytest.fixture
def start(monkeypatch):
    # SGLang imports the kernel that splits narrower rows only where it finds a GPU.
    monkeypatch.setattr(gdn_backend, "MAX_FUSED_QKV_SPLIT_DIM", 0)
    servers = []

    def start(dtype=torch.bfloat16, **options):
        servers.append(sglang_host.Server(dtype, **options))
        return servers[-1]

    yield start
    for server in reversed(servers):
        server.close()


def serve(server):
    a, b, c = (server.request() for _ in range(3))
    server.extend((a, 5), (b, 1), pad_tokens=2)
    server.extend((c, 2), (a, 3), (b, 1), mode=ForwardMode.MIXED)
    server.decode(a, b, c, graph=4)
    server.decode(c, a, graph=4)
    server.decode(b)


def speculate(server, trees):
    a, b = server.request(), server.request()
    server.extend((a, 4), (b, 1))
    server.verify((a, trees[0], 3), (b, trees[1], 0), graph=3)
    server.verify((b, trees[2], 2), graph=3)
    server.verify((a, trees[1], 1))


def test_serving(kernels, start):
    serve(start(kernels))


@pytest.mark.parametrize("pool", [{}, COMPACT], ids=["snapshots", "compact"])
def test_chains(kernels, start, pool):
    server = start(kernels, drafts=4, pool=pool)
    assert (server.cache.intermediate_ssm is None) == bool(pool)
    speculate(server, [CHAIN] * 3)


def test_trees(kernels, start):
    trees = [[0, 0, 0, 1, 1], [0, 0, 1, 2, 3], [0, 0, 0, 0, 2]]
    layers = 2 if kernels == torch.bfloat16 else 1  # The plugin's second uses the first's parents.
    speculate(start(kernels, drafts=5, topk=3, layers=layers), trees)


@pytest.mark.parametrize("bucket", [0, 144], ids=["eager", "graph"])
def test_prefix_cache(kernels, start, bucket):
    server = start(kernels)
    a, b, c = (server.request() for _ in range(3))
    server.extend((a, 2), (b, 67, 64), (c, 64, 64), bucket=bucket)
    server.decode(a, c, graph=3, saves=[1, 0])
    server.extend((server.hit(b), 3), (server.hit(a), 1), bucket=bucket)


@pytest.mark.usefixtures("recorded")
def test_a_state_saved_at_a_branch_after_a_cached_prefix(start):
    server = start()
    a = server.request()
    server.extend((a, 70, 64))
    b = server.hit(a)
    server.extend((a, 1), (b, 135, 64), mode=ForwardMode.MIXED)
    server.extend((server.hit(b), 2))


@pytest.mark.usefixtures("recorded")
def test_qwen3_5_passes_whole_projections(start):
    server = start()
    a, b = server.request(), server.request()
    server.extend((a, 2), (b, 3))
    server.decode(a, b, packed=True, graph=3)
    server.decode(b, packed=True, graph=3)


VARIANTS = {
    "bfloat16_states": {"state_dtype": torch.bfloat16},
    "float16": {"dtype": torch.float16},
    "page_major": {"pool": {"mamba_envelope_layout": True}},
    "deterministic": {"enable_deterministic_inference": True},
    "flashinfer_chosen": {"linear_attn_backend": "flashinfer"},
}


@pytest.mark.usefixtures("recorded")
@pytest.mark.parametrize("variant", VARIANTS)
def test_variant(variant, start, calls):
    server = start(drafts=4, **VARIANTS[variant])
    serve(server)
    speculate(server, [CHAIN] * 3)
    assert {call.arguments[1]["batch_invariant"] for call in calls} == {variant == "deterministic"}


def test_only_views_stand_between_sglang_and_the_operator(start):
    server = start(drafts=4, pool=COMPACT, layers=2)
    a, b = server.request(), server.request()
    with watching(server.linear, "forward_extend") as work:
        server.extend((a, 70, 64), (b, 3), pad_tokens=1)
        server.extend((a, 1), (b, 2), bucket=8)
        server.verify((a, CHAIN, 1), graph=2)
    assert work == ["layer"] * 6
    with watching(server.linear, "forward_decode") as work:
        server.decode(a, b, packed=True)
    assert work == ["layer"] * 2


trees = st.integers(1, 64).flatmap(
    lambda size: st.tuples(*(st.integers(0, max(t - 1, 0)) for t in range(size)))
)


@given(trees | st.sampled_from([(0,) * size for size in (3, 4, 5, 6, 34, 35, 64)]))
@settings(derandomize=True, deadline=None, database=None)
def test_links_become_parents(tree):
    children, siblings = torch.tensor([sglang_host.links_of(tree)]).unbind(1)
    assert _sglang_backend.parents_of(children, siblings)[0, 1:].tolist() == [*tree[1:]]


def test_one_line_says_that_it_runs(start, log):
    server = start()
    assert type(server.create_backend(GDNAttnBackend)) is _sglang_backend.DropforgeGDNBackend
    assert log == [("INFO", "Dropforge runs the Gated DeltaNet layers")]


def unsupported(flag):
    return {flag: True}, f"it does not support --{flag.replace('_', '-')}"


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"head_size": 64}, "it is tuned for heads of 128, not K=64 and V=64"),
        (
            {"dtype": torch.float32},
            "it is tuned for bfloat16 and float16 models, not torch.float32",
        ),
        ({"drafts": 65, "topk": 2}, "it verifies trees of up to 64 drafts, not 65"),
        unsupported("enable_linear_replayssm"),
        unsupported("enable_linear_replayssm_spec"),
        unsupported("enable_mis"),
        unsupported("enable_nvidia_megakernel"),
        unsupported("enable_unified_memory"),
        unsupported("enable_torch_compile"),
    ],
)
def test_one_line_says_why_it_declines(options, reason, start, log):
    assert type(start(**options).linear) is GDNAttnBackend
    assert log == [("WARNING", f"Dropforge leaves SGLang's kernels in place: {reason}")]


def test_another_kind_of_linear_layer_is_declined(start, log):
    kind = sglang_host.hybrid_linear_attn_backend.Mamba2AttnBackend
    server = start(mamba_track_interval=256)
    assert type(server.create_backend(kind)) is kind
    assert log[-1][1].endswith("it replaces GDNAttnBackend, not Mamba2AttnBackend")


@pytest.mark.parametrize(
    ("config", "is_drafter", "reason"),
    [
        (NemotronHConfig, False, "it replaces GDNAttnBackend, not Mamba2AttnBackend"),
        (LlamaConfig, False, "the model has no Gated DeltaNet layer"),
        (LlamaConfig, True, None),
    ],
)
def test_a_model_that_takes_no_pluggable_backend_is_declined(
    config, is_drafter, reason, start, log
):
    server = start(mamba_track_interval=256)
    log.clear()
    _plugin._log.cache_clear()
    server.runner.is_draft_worker = is_drafter
    server.wrap_backend(config(architectures=["Other"]))
    line = ("WARNING", f"Dropforge leaves SGLang's kernels in place: {reason}")
    assert log == ([line] if reason else [])
