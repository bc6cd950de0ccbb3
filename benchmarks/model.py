"""Whole-model times for Qwen3.5 in transformers: as it comes, with FLA, and with Dropforge.

The sizes are a released model's; the weights are seeded, and made on the device. FLA is timed on a
GPU if it is installed. Its first calls tune its kernels, which takes minutes and is not timed.
"""

import argparse
import json
import math
import platform
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import date
from functools import partial
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, DynamicCache, StaticCache
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen
from transformers.models.qwen3_5.configuration_qwen3_5 import Qwen3_5TextConfig

from dropforge.engines import transformers as fused

FORMAT_VERSION = 1
DECODE_STEPS = 8  # in one timed run

# What differs from Qwen3_5TextConfig's defaults, which are the 9B model's.
MODELS: dict[str, dict[str, Any]] = {
    "Qwen3.5-9B": {},
    "Qwen3.5-0.8B": {
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
        "tie_word_embeddings": True,
    },
}

OPTIONAL_KERNELS = (
    "causal_conv1d_fn",
    "causal_conv1d_update",
    "torch_chunk_gated_delta_rule",
    "torch_recurrent_gated_delta_rule",
)


class Case(NamedTuple):
    stage: str  # "prefill", "decode", or "graph" for a decode step replayed from a CUDA graph
    batch: int
    tokens: int  # of each prompt


CASES = {
    "cuda": [
        *(Case("prefill", *shape) for shape in [(1, 512), (1, 8192), (4, 2048)]),
        *(Case(stage, batch, 512) for stage in ("decode", "graph") for batch in (1, 32)),
    ],
    "cpu": [Case("prefill", 1, 512), Case("decode", 1, 64), Case("decode", 8, 64)],
}


def seeded_model(name: str, device: str) -> Any:
    torch.manual_seed(0)
    config = Qwen3_5TextConfig.from_dict(MODELS[name])
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)  # type: ignore[no-untyped-call]
    # The class starts dt_bias at 1, which makes nearly every head forget all within a token.
    for parameter, bias in model.named_parameters():
        if parameter.endswith("dt_bias"):
            bias.uniform_(math.log(0.001), math.log(0.1))
    return model.eval()


@contextmanager
def without(*packages: str) -> Iterator[None]:
    """Gives the model the kernels that it would find at import if these were not installed."""
    spec: Any = qwen.__spec__
    twin = module_from_spec(spec)
    with patch.dict(sys.modules, dict.fromkeys(packages)):
        spec.loader.exec_module(twin)
    with patch.multiple(qwen, **{name: getattr(twin, name) for name in OPTIONAL_KERNELS}):
        yield


@contextmanager
def with_dropforge(model: Any) -> Iterator[None]:
    if not fused.enable(model):
        raise SystemExit("Dropforge declined the model")
    try:
        yield
    finally:
        fused.disable(model)


def median_ms(run: Callable[[], object], device: str, repeats: int) -> float:
    """Wall time, to the end of the device's work, after one run that is not timed."""
    wait = torch.cuda.synchronize if device == "cuda" else nullcontext
    seconds = []
    for _ in range(1 + repeats):
        wait()
        start = time.perf_counter()
        run()
        wait()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:]) * 1e3


def measure(model: Any, case: Case, repeats: int) -> tuple[float, Tensor]:
    """Returns the time of a prefill or of one decode step, and the first one's last logits."""
    device = model.device.type
    seeded = torch.Generator().manual_seed(0)
    ids = torch.randint(model.config.vocab_size, (case.batch, case.tokens + 1), generator=seeded)
    prompt, token = (x.contiguous().to(device) for x in (ids[:, :-1], ids[:, -1:]))

    def forward(tokens: Tensor, cache: object = None) -> Tensor:
        logits: Tensor = model(tokens, past_key_values=cache, logits_to_keep=1).logits
        return logits

    if case.stage == "prefill":
        return median_ms(partial(forward, prompt), device, repeats), forward(prompt)

    room = case.tokens + 64 * math.ceil((1 + DECODE_STEPS * (1 + repeats)) / 64)
    graphed = case.stage == "graph"
    cache = StaticCache(model.config, room) if graphed else DynamicCache(config=model.config)
    forward(prompt, cache)
    step: Callable[[], object] = partial(forward, token, cache)
    logits = forward(token, cache)
    if graphed:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step()
        step = graph.replay
    ms = median_ms(lambda: [step() for _ in range(DECODE_STEPS)], device, repeats)
    return ms / DECODE_STEPS, logits


def measure_all(
    model: Any, variant: AbstractContextManager[object], repeats: int
) -> Iterator[tuple[Case, float, Tensor]]:
    with variant:
        for case in CASES[model.device.type]:
            yield case, *measure(model, case, repeats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, help="by default 9B on a GPU, 0.8B on the CPU")
    parser.add_argument("--repeats", type=int, default=5, help="timed runs of each case")
    parser.add_argument("--save", type=Path, metavar="JSON", help="rewritten after each figure")
    options = parser.parse_args()
    if options.repeats < 1:
        parser.error("--repeats: expected at least 1")
    on_gpu = torch.cuda.is_available()
    device = "cuda" if on_gpu else "cpu"
    name = options.model or ("Qwen3.5-9B" if on_gpu else "Qwen3.5-0.8B")

    # cuDNN's attention makes a plan for each new length, which only the first variant would pay.
    torch.backends.cuda.enable_cudnn_sdp(False)
    model = seeded_model(name, device)
    packages = ["dropforge", "torch", "transformers"]
    variants: dict[str, Callable[[], AbstractContextManager[object]]] = {
        "stock": partial(without, "fla", "causal_conv1d"),
        "dropforge": partial(with_dropforge, model),
    }
    if on_gpu and find_spec("fla"):
        import_module("fla.ops.gated_delta_rule")  # transformers would hide a failure
        variants["fla"] = partial(without, "causal_conv1d")
        packages.append("fla-core")

    cpu = f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    results: list[dict[str, object]] = []
    report = {
        "version": FORMAT_VERSION,
        "model": name,
        "dtype": "bfloat16",
        "hardware": torch.cuda.get_device_name() if on_gpu else cpu,
        "date": date.today().isoformat(),
        "libraries": {package: version(package) for package in packages},
        "repeats": options.repeats,
        "results": results,
    }
    print(f"{name} on {report['hardware']}; the last column is the logits' distance from stock's")
    stock: dict[Case, Tensor] = {}
    for variant, switched in variants.items():
        for case, ms, logits in measure_all(model, switched(), options.repeats):
            wanted = stock.setdefault(case, logits.float())
            distance = float((logits - wanted).norm() / wanted.norm())
            results.append({"variant": variant, **case._asdict(), "ms": ms, "distance": distance})
            label = f"{case.stage} {case.batch}x{case.tokens}"
            print(f"{variant:10}{label:18}{ms:10.2f} ms{distance:10.1e}", flush=True)
            if options.save:
                options.save.write_text(json.dumps(report, indent=2) + "\n", "utf-8")


if __name__ == "__main__":
    with torch.no_grad():
        main()
