"""Checks and times a whole model in transformers: as it comes, with FLA, and with Dropforge.

FLA runs on a GPU if it is installed, with causal-conv1d if that is too. Its first calls tune its
kernels, which takes minutes and is not timed. The exit status is 1 if Dropforge's logits are
clearly less exact than transformers'.
"""

import argparse
import json
import math
import platform
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from datetime import date
from functools import partial
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from safetensors import SafetensorError
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache, StaticCache

from dropforge.engines import transformers as fused

FORMAT_VERSION = 1
DECODE_STEPS = 8  # in one timed run
CHECKED_BATCH = 8
CHECKED_TOKENS = 256, 16  # of a prompt, and decoded after it
MOST_ERROR = 1.25  # times stock's. Chance makes them up to 1.1 apart.
NO_LIKENESS = 0.5

# A model type, and what differs from its defaults.
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "Qwen3.5-9B": ("qwen3_5_text", {}),
    "Qwen3.5-35B-A3B": ("qwen3_5_moe_text", {}),
    "Qwen3.5-0.8B": (
        "qwen3_5_text",
        {
            "hidden_size": 1024,
            "intermediate_size": 3584,
            "num_hidden_layers": 24,
            "num_attention_heads": 8,
            "num_key_value_heads": 2,
            "linear_num_value_heads": 16,
            "tie_word_embeddings": True,
        },
    ),
}
MODEL_KINDS = f"a checkpoint's folder or name on the Hub, or for seeded weights {', '.join(MODELS)}"

PEERS = {"fla-core": "fla.ops.gated_delta_rule", "causal-conv1d": "causal_conv1d"}
OPTIONAL_KERNELS = (
    "causal_conv1d_fn",
    "causal_conv1d_update",
    "torch_chunk_gated_delta_rule",
    "torch_recurrent_gated_delta_rule",
)

Step = Callable[[], Tensor]
Switch = Callable[[], AbstractContextManager[object]]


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


def load(name: str, device: str) -> Any:
    if name not in MODELS:
        if Path(name).is_absolute() and not Path(name).is_dir():
            raise ValueError("no such folder")
        trained: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
        return trained.to(device)
    torch.manual_seed(0)
    kind, sizes = MODELS[name]
    config = AutoConfig.for_model(kind, **sizes)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)  # type: ignore[no-untyped-call]
    # The class starts dt_bias at 1, which makes nearly every head forget all within a token.
    for parameter, bias in model.named_parameters():
        if parameter.endswith("dt_bias"):
            bias.uniform_(math.log(0.001), math.log(0.1))
    # With its small embeddings, one flipped choice of experts flips more in each later layer, until
    # no bf16 run resembles float32's. These weigh about as much as all the layers add.
    if hasattr(config, "num_experts"):
        model.get_input_embeddings().weight.normal_(std=3)
    return model.eval()


@contextmanager
def without(model: Any, *packages: str) -> Iterator[None]:
    """Gives the model the kernels that it would find at import if these were not installed."""
    own: Any = sys.modules[type(model).__module__]
    twin = module_from_spec(own.__spec__)
    with patch.dict(sys.modules, dict.fromkeys(packages)):
        own.__spec__.loader.exec_module(twin)
    with patch.dict(vars(own), {k: v for k, v in vars(twin).items() if k in OPTIONAL_KERNELS}):
        yield


@contextmanager
def with_dropforge(model: Any) -> Iterator[None]:
    if not fused.enable(model):
        raise ValueError("Dropforge declined the model")
    try:
        yield
    finally:
        fused.disable(model)


def installed_peers() -> list[str]:
    """The distributions that the variant "fla" runs on, or none without FLA itself."""
    found = [name for name, module in PEERS.items() if find_spec(module.partition(".")[0])]
    if "fla-core" not in found:
        return []
    for name in found:
        import_module(PEERS[name])  # transformers would hide a failure
    return found


def variants_of(model: Any, peers: list[str]) -> dict[str, Switch]:
    variants: dict[str, Switch] = {
        "stock": partial(without, model, "fla", "causal_conv1d"),
        "dropforge": partial(with_dropforge, model),
    }
    if peers:
        variants["fla"] = nullcontext  # transformers has found them by itself
    return variants


def choose_attention(stage: str) -> None:
    """PyTorch's own choice, but not cuDNN for eager steps: it would plan for each new length."""
    torch.backends.cuda.enable_cudnn_sdp(stage != "decode")


def seeded_tokens(model: Any, batch: int, length: int) -> Tensor:
    seeded = torch.Generator().manual_seed(0)
    return torch.randint(model.config.vocab_size, (batch, length), generator=seeded).to(
        model.device
    )


def checked_tokens(model: Any) -> Tensor:
    return seeded_tokens(model, CHECKED_BATCH, sum(CHECKED_TOKENS))


def forward(model: Any, tokens: Tensor, cache: object = None, keep: int = 1) -> Tensor:
    logits: Tensor = model(tokens, past_key_values=cache, logits_to_keep=keep).logits
    return logits


def decoder(model: Any, prompt: Tensor, token: Tensor, steps: int, graphed: bool) -> Step:
    """Takes all of the prompt. Each call of the result then decodes what `token` holds."""
    room = 64 * math.ceil((prompt.shape[1] + steps) / 64)
    cache = StaticCache(model.config, room) if graphed else DynamicCache(config=model.config)
    forward(model, prompt[:, :-1], cache)
    forward(model, prompt[:, -1:], cache)  # so that nothing is set up or tuned in the graph
    if not graphed:
        return partial(forward, model, token, cache)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = forward(model, token, cache)

    def replay(_: object = (cache, token)) -> Tensor:  # The graph needs both to live on.
        graph.replay()
        return logits

    return replay


def exact_logits(model: Any) -> Tensor:
    """Of the checked tokens, in float32. One layer at a time is widened, so any model fits."""
    dtypes = {weight: weight.dtype for weight in model.parameters()}

    def widen(module: torch.nn.Module, _: object) -> None:
        for weight in module.parameters():
            weight.data = weight.data.float()

    def narrow(module: torch.nn.Module, *_: object) -> None:
        for weight in module.parameters():
            weight.data = weight.data.to(dtypes[weight])

    with ExitStack() as stack:
        for part in (
            model.model.embed_tokens,
            *model.model.layers,
            model.model.norm,
            model.lm_head,
        ):
            stack.enter_context(part.register_forward_pre_hook(widen))
            stack.enter_context(part.register_forward_hook(narrow))
        stack.enter_context(without(model, "fla", "causal_conv1d"))
        stack.enter_context(torch.backends.cudnn.flags(enabled=False))  # It would use TF32.
        return forward(model, checked_tokens(model), keep=CHECKED_TOKENS[1])


def logits_by_stage(model: Any, stage: str) -> Tensor:
    choose_attention(stage)
    tokens, (first, count) = checked_tokens(model), CHECKED_TOKENS
    if stage == "prefill":
        return forward(model, tokens, keep=count)
    token, logits = tokens[:, :1].clone(), []
    step = decoder(model, tokens[:, :first], token, count, stage == "graph")
    for following in tokens[:, first:, None].unbind(1):
        token.copy_(following)
        logits.append(step().clone())
    return torch.cat(logits, dim=1)


def distance(logits: Tensor, wanted: Tensor) -> float:
    return float((logits.float() - wanted).norm() / wanted.norm())


def error_of(logits: Tensor, exact: Tensor) -> float:
    """The median of tokens' errors, in the worst sequence or at the worst position.

    A few tokens whose choice of experts has flipped by chance would decide a mean.
    """
    errors = (logits.float() - exact).norm(dim=-1) / exact.norm(dim=-1)
    return float(torch.cat([errors.median(axis).values for axis in (0, 1)]).max())


def prepare(model: Any, case: Case, steps: int) -> Step:
    choose_attention(case.stage)
    tokens = seeded_tokens(model, case.batch, case.tokens + 1)
    prompt, token = tokens[:, :-1].contiguous(), tokens[:, -1:].contiguous()
    if case.stage == "prefill":
        return partial(forward, model, prompt)
    return decoder(model, prompt, token, steps, case.stage == "graph")


def median_ms(step: Step, steps: int, device: str, repeats: int) -> float:
    """Of one step, by the wall clock and to the end of the device's work."""
    wait = torch.cuda.synchronize if device == "cuda" else nullcontext
    seconds = []
    for _ in range(repeats):
        wait()
        start = time.perf_counter()
        for _ in range(steps):
            step()
        wait()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds) / steps * 1e3


def print_profile(step: Step, rows: int) -> None:
    """Kernels overlap, so each is charged from its start, or the end of those before if later."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
        torch.cuda.synchronize()
    on_card = [e for e in profile.events() or () if e.device_type.name == "CUDA"]
    shares: dict[str, list[float]] = defaultdict(list)
    reached = min(event.time_range.start for event in on_card)
    for event in sorted(on_card, key=lambda event: event.time_range.end):
        if event.time_range.start > reached:
            shares["(idle)"].append(event.time_range.start - reached)
        shares[event.name].append(event.time_range.end - max(reached, event.time_range.start))
        reached = event.time_range.end
    for name, times in sorted(shares.items(), key=lambda item: -sum(item[1]))[:rows]:
        short = name.removeprefix("void ").replace("(anonymous namespace)::", "")[:100]
        print(f"{sum(times) / 1e3:14.3f} ms{len(times):6} x  {short}")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model",
        help=f"{MODEL_KINDS}. By default the first of those on a GPU, and the last on the CPU",
    )
    parser.add_argument("--repeats", type=int, default=5, help="timed runs of each case")
    parser.add_argument(
        "--profile", type=int, default=0, metavar="N", help="list each case's N longest kernels"
    )
    parser.add_argument("--save", type=Path, metavar="JSON", help="rewritten after each variant")
    options = parser.parse_args()
    if options.repeats < 1:
        parser.error("--repeats: expected at least 1")
    if options.save and (options.save.is_dir() or not options.save.parent.is_dir()):
        parser.error(f"--save: expected a file in a folder that exists, got {options.save}")
    if options.profile and not torch.cuda.is_available():
        parser.error("--profile: expected a GPU")
    return options


def main() -> int:
    options = parse_options()
    on_gpu = torch.cuda.is_available()
    device = "cuda" if on_gpu else "cpu"
    name = options.model or ("Qwen3.5-9B" if on_gpu else "Qwen3.5-0.8B")
    try:
        peers = installed_peers() if on_gpu else []
    except ImportError as error:
        print(f"A peer is installed but cannot be imported: {error}", file=sys.stderr)
        return 2
    try:
        model = load(name, device)
        with with_dropforge(model):
            pass  # so that a refusal comes before the minutes that stock takes
    except (OSError, ValueError, SafetensorError) as error:
        print(f"--model: {name}: {error}\nExpected {MODEL_KINDS}", file=sys.stderr)
        return 2

    packages = ["dropforge", "torch", "transformers", *peers]
    cpu = f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    results: list[dict[str, object]] = []
    errors: dict[str, dict[str, float]] = {}
    report = {
        "version": FORMAT_VERSION,
        "model": name,
        "weights": "seeded" if name in MODELS else "trained",
        "dtype": "bfloat16",
        "hardware": torch.cuda.get_device_name() if on_gpu else cpu,
        "date": date.today().isoformat(),
        "libraries": {package: version(package) for package in packages},
        "repeats": options.repeats,
        "errors": errors,
        "results": results,
    }
    print(f"{name} on {report['hardware']}; after each time is the logits' distance from stock's")
    stages = dict.fromkeys(case.stage for case in CASES[device])
    stock: dict[Case, Tensor] = {}
    exact = exact_logits(model)
    for variant, switched in variants_of(model, peers).items():
        with switched():
            # FLA tunes itself on the first length that it sees, and does best on a long one.
            prepare(model, max(CASES[device], key=lambda case: case.tokens), 1)()
            for case in CASES[device]:
                steps = 1 if case.stage == "prefill" else DECODE_STEPS
                step = prepare(model, case, 2 + steps * options.repeats)
                logits = step().float()
                apart = distance(logits, stock.setdefault(case, logits))
                ms = median_ms(step, steps, device, options.repeats)
                results.append({"variant": variant, **case._asdict(), "ms": ms, "distance": apart})
                label = f"{case.stage} {case.batch}x{case.tokens}"
                print(f"{variant:10}{label:18}{ms:10.2f} ms{apart:10.1e}", flush=True)
                if options.profile:
                    print_profile(step, options.profile)
            errors[variant] = {s: error_of(logits_by_stage(model, s), exact) for s in stages}
        listed = ", ".join(f"{stage} {error:.1e}" for stage, error in errors[variant].items())
        print(f"{variant:10}error against float32: {listed}", flush=True)
        if options.save:
            options.save.write_text(json.dumps(report, indent=2) + "\n", "utf-8")

    if min(errors["stock"].values()) > NO_LIKENESS:
        print("Stock's logits are unlike float32's too, so the check says nothing", file=sys.stderr)
    worse = [s for s in stages if not errors["dropforge"][s] <= MOST_ERROR * errors["stock"][s]]
    if worse:
        print(f"Dropforge's error is over {MOST_ERROR} times stock's in {worse}", file=sys.stderr)
    return 1 if worse else 0


if __name__ == "__main__":
    with torch.no_grad():
        sys.exit(main())
