"""Write docs/performance.md from the dataset's traces, or with --check see that it is current."""

import argparse
import json
import statistics
import sys
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
OURS = "dropforge"
PEERS = {"fla": "FLA", "flashinfer": "FlashInfer", "humming": "Humming"}
PEERS |= {"cublas-fp8": "cuBLAS FP8", "cublas-decoded": "cuBLAS, decoded", "pytorch": "PyTorch"}
PEERS |= {"cudnn": "cuDNN", "compiled": "torch.compile", "liger": "Liger"}
OTHER_PATHS = {"dropforge-python": "Ours from Python", "dropforge-general": "Ours, general kernels"}
VARIANTS = {OURS: "Ours", "fla": "With FLA", "stock": "Stock"}
STAGES = {
    "prefill": "Prefill {batch}x{tokens}",
    "decode": "Decode step, batch {batch} after {tokens} tokens",
    "graph": "Decode step in a CUDA graph, batch {batch} after {tokens} tokens",
}
NOISE = 1.02
NO_LIKENESS = 0.5  # a relative error of logits
NO_VERDICT = (
    "Rounding alone leaves stock's logits unlike fp32's with these weights, so that table cannot "
    "tell right from wrong."
)
TABLED = {"target", "model", "capped", "ragged"}  # the tags of workloads that get a row each

INTRODUCTION = """\
# Performance

<!-- Written by `make docs` from dataset/traces. -->

Times are in microseconds. `make bench ARGS=--save` measures ours,
`dropforge bench --tag target --solution baseline --save` the peers, and `make docs` rewrites this
page. A peer's time is that of its fastest variant.

## Method

On a GPU, a CUDA graph holds one call for each of 2 to 128 copies of the tensors, which exceed an
H200's L2 if each takes 0.5 MB or more. A call that reads 256 MiB or more of a bank of experts or
of attention's tensors is made twice on one copy. The time is the median of 11 replays over the
number of calls, and covers every launch that a call needs. Our launches are programmatic
dependents, so in this graph a call sets itself up while the one before it ends; behind a kernel
that does not allow that, it takes a little longer. On a CPU the time is the median of 11 calls on
one set of inputs.

The error is the worst relative L2 of any checked head, outputs and states, against the fp64
reference. [bench.md](bench.md) gives the bounds, the sampling, and the counts of bytes and FLOP
behind the floor.

GDN rows are bf16 with heads of 128 and an fp32 state that is read and written. `h16-32` is 16 key
and 32 value heads, `4x2048` four sequences of 2048 tokens, `ragged` twelve of 1 to 5000, and `b8` a
batch of 8. Prefill gets normalised q and k; decode normalises them itself.

GEMM rows are MxNxK. They include quantising A where the definition does that, and leave out packing
the weights. "cuBLAS, decoded" multiplies 16-bit copies of both operands, made beforehand.
Routing rows give the experts, the top-k and the tokens.

Rows of grouped products and of the layer of experts end with their tokens or rows. `e384` is 384
experts with top-6, N = 4608 and K = 5120; `e256` a layer of 256 with top-6, H = 4096 and I = 2048;
and `e32` one of 32 with top-8, H = 7168 and I = 2048. Routing is uniform unless `skewed`, and the
floor counts only the experts that are chosen. A grouped product leaves out sorting the choices, and
a layer starts from the router's logits.

Attention rows are bf16, with pages in a seeded random order. `h32-8` is 32 query and 8 key heads,
`d128` their size (128 unless given), and `16x4096` 16 requests of 4096 keys. `mixed` lengths are
256 to 4096, and `rising` ones 256 to 16384 in equal steps. Targets have pages of 16, or 64 for MLA.
cuDNN gets contiguous copies with heads before tokens, made beforehand, so its decode is unpaged.

Dense products are MxNxK in bf16, where `sms16` caps the call at 16 SMs. MLP rows are tokens x
hidden x intermediate, and the row-wise ones rows x width. Sparse attention's keys are a seeded
random choice, so neighbouring queries share few; its floor counts each chosen key once, which the
L2's rate puts out of a prefill's reach.

A peer with its own column ran live in the same run as ours, through the same timer. Runs on
different cards differ by up to 5%, and by about 10% for the longest products. A recorded peer is
the fastest figure known when the targets were set: measured on an H200 by this method, or published
by its authors. The speed-up is over the fastest peer in the row. A time within 2% of its target
meets it.
"""

Json = dict[str, Any]


@dataclass(frozen=True)
class Row:
    """One workload on one piece of hardware."""

    definition: str
    workload: Json
    hardware: str
    runs: dict[str, Json]  # the evaluation of each solution

    @property
    def tags(self) -> list[str]:
        return list(self.workload.get("dropforge", {}).get("tags", []))

    @property
    def targets(self) -> Json | None:
        """Figures for another card say nothing of this one."""
        targets: Json = self.workload.get("dropforge", {}).get("targets", {})
        return targets if targets.get("hardware") == self.hardware else None

    def variants(self, solution: str) -> list[Json]:
        """Those of "fla" are "fla-prefill", "fla-decode-v-last" and so on. Ours has none."""
        return [
            run
            for name, run in self.runs.items()
            if name == solution or (solution != OURS and name.startswith(f"{solution}-"))
        ]

    def us(self, solution: str) -> float | None:
        passed = [run for run in self.variants(solution) if run["status"] == "PASSED"]
        return min((float(run["performance"]["latency_ms"]) * 1e3 for run in passed), default=None)

    @property
    def floor_us(self) -> float:
        return float(self.runs[OURS]["dropforge"]["floor_us"])

    @property
    def error(self) -> float:
        correctness = self.runs[OURS]["correctness"]
        return float(correctness["extra"]["relative_l2_error"] if correctness else "inf")

    @property
    def speedup(self) -> float | None:
        recorded = self.targets.get("peer_us") if self.targets else None
        peers = [us for us in (*map(self.us, PEERS), recorded) if us]
        ours = self.us(OURS)
        return min(peers) / ours if peers and ours else None

    @property
    def meets_target(self) -> bool:
        ours = self.us(OURS)
        return bool(ours and self.targets and ours <= self.targets["must_us"] * NOISE)


def read_lines(folder: Path) -> list[Json]:
    lines = []
    for file in sorted(folder.rglob("[!.]*.jsonl")):
        for number, text in enumerate(file.read_bytes().splitlines(), 1):
            try:
                if line := text.decode("utf-8-sig").strip():
                    lines.append(json.loads(line))
            except ValueError as error:
                raise ValueError(f"{file}:{number}: {error}") from error
    return lines


def read_rows(dataset: Path) -> list[Row]:
    """The workloads that we have a trace of, in the dataset's order."""
    runs: dict[tuple[str, str], dict[str, dict[str, Json]]] = {}
    for trace in read_lines(dataset / "traces"):
        evaluation = trace["evaluation"]
        by_hardware = runs.setdefault((trace["definition"], trace["workload"]["uuid"]), {})
        by_solution = by_hardware.setdefault(evaluation["environment"]["hardware"], {})
        by_solution[trace["solution"]] = evaluation
    return [
        Row(line["definition"], line["workload"], hardware, solutions)
        for line in read_lines(dataset / "workloads")
        for hardware, solutions in runs.get(
            (line["definition"], line["workload"]["uuid"]), {}
        ).items()
        if OURS in solutions
    ]


def plain(text: str) -> str:
    """Keep a file's words from being read as Markdown or HTML."""
    return "".join(f"\\{c}" if c in "\\`*[]<>|&" else c for c in " ".join(text.split()))


def paragraph(text: str) -> str:
    return textwrap.fill(text, 100, break_long_words=False, break_on_hyphens=False) + "\n"


def table(rows: list[dict[str, str]]) -> str:
    """A column that is empty throughout is left out."""
    titles = [title for title in rows[0] if any(row[title] for row in rows)]
    rule = ["---"] + ["---:"] * (len(titles) - 1)
    lines = [titles, rule, *([row[title] for title in titles] for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def microseconds(us: float) -> str:
    return f"{us:.2f}" if us < 100 else f"{us:.1f}"


def time_cell(row: Row, solution: str) -> str:
    if not row.variants(solution):
        return ""
    us = row.us(solution)
    return "**failed**" if us is None else microseconds(us)


def target_cells(row: Row) -> dict[str, str]:
    ours, speedup, targets = row.us(OURS), row.speedup, row.targets
    recorded = target = gain = ""
    if targets and "peer_us" in targets:
        recorded = plain(f"{targets['peer_us']:g}: {targets['peer']}, {targets['peer_source']}")
    if targets:
        target = f"{targets['must_us']:g}, {'met' if row.meets_target else '**missed**'}"
    if speedup is not None:
        gain = f"{speedup:.2f}x" if speedup >= 1 else f"**{speedup:.2f}x, slower**"
    return {
        "Workload": plain(row.workload["uuid"].split("-", 1)[-1]),
        "Ours": time_cell(row, OURS),
        **{title: time_cell(row, name) for name, title in (OTHER_PATHS | PEERS).items()},
        "Recorded peer": recorded,
        "Speed-up": gain,
        "Target": target,
        "Goal": f"{targets['goal_us']:g}" if targets else "",
        "Floor": microseconds(row.floor_us),
        "Ours / floor": f"{ours / row.floor_us:.2f}" if ours else "",
        "Error": f"{row.error:.1e}",
    }


def score(rows: list[Row]) -> list[str]:
    sentences = []
    if speedups := [row.speedup for row in rows if row.speedup is not None]:
        slower = sum(speedup < 1 for speedup in speedups)
        sentences.append(
            f"Against the fastest peer: faster in {len(speedups) - slower} of {len(speedups)} "
            f"rows and slower in {slower}; the geometric mean is "
            f"{statistics.geometric_mean(speedups):.2f}x."
        )
    if targeted := [row for row in rows if row.targets]:
        met = sum(row.meets_target for row in targeted)
        sentences.append(f"Targets met: {met} of {len(targeted)}.")
    if failed := sum(row.us(OURS) is None for row in rows):
        sentences.append(f"**Failed: {failed} of {len(rows)}.**")
    return [paragraph(" ".join(sentences))] if sentences else []


def summary_cells(title: str, rows: list[Row]) -> dict[str, str]:
    passed = [(us, us / row.floor_us) for row in rows if (us := row.us(OURS))]
    times, ratios = [us for us, _ in passed], [ratio for _, ratio in passed]

    def spread(values: list[float]) -> str:
        if not values:
            return ""
        return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"

    return {
        "Workloads": plain(title),
        "Passed": f"{len(passed)} of {len(rows)}",
        "Time: median (range)": spread(times),
        "Ours / floor: median (range)": spread(ratios),
        "Worst error": f"{max(row.error for row in rows):.1e}",
    }


def listed(values: Iterable[str]) -> str:
    return plain(", ".join(sorted(set(values))))


def hardware_section(hardware: str, rows: list[Row]) -> list[str]:
    runs = [run for row in rows for run in row.runs.values()]
    dates = listed(run["timestamp"][:10] for run in runs)
    libs = listed(" ".join(lib) for run in runs for lib in run["environment"]["libs"].items())
    bases = {row.runs[OURS]["dropforge"]["floor_basis"] for row in rows}
    floor = listed(a for a in bases if not any(b.startswith(a) for b in bases - {a}))
    blocks = [f"## {plain(hardware)}\n", paragraph(f"Run on {dates} with {libs}. Floor: {floor}.")]

    definitions = sorted({row.definition for row in rows}, reverse=True)
    for definition in definitions:
        if chosen := [r for r in rows if r.definition == definition and TABLED & {*r.tags}]:
            blocks += [f"### {plain(definition)}\n", *score(chosen)]
            blocks.append(table([target_cells(row) for row in chosen]))
    summaries = [
        summary_cells(f"{definition}, {tag}", chosen)
        for tag in ("contest", "captured", "serving")
        for definition in definitions
        if (chosen := [r for r in rows if r.definition == definition and tag in r.tags])
    ]
    if summaries:
        blocks += [
            "### Other workloads\n",
            "The contest's have its axes but seeded lengths and values. The captured ones come from"
            "\nQwen3.5's model class with seeded weights. Those for serving update a padded pool in"
            " place.\n",
            table(summaries),
        ]
    return blocks


def model_section(path: Path) -> list[str]:
    """What benchmarks/model.py saved."""
    report = json.loads(path.read_text("utf-8-sig"))
    if report["version"] != 1:
        raise ValueError(f"{path}: version: expected 1, got {report['version']}")
    cases: dict[str, dict[str, float]] = {}
    for run in report["results"]:
        case = STAGES[run["stage"]].format(batch=run["batch"], tokens=run["tokens"])
        cases.setdefault(plain(case), {})[run["variant"]] = run["ms"]
    rows = []
    for case, ms in cases.items():
        cells = {title: f"{ms[name]:.2f}" if name in ms else "" for name, title in VARIANTS.items()}
        speed_up = ""
        if OURS in ms and len(ms) > 1:
            speed_up = f"{min(ms[name] for name in ms if name != OURS) / ms[OURS]:.2f}x"
        rows.append({"Case": case, **cells, "Speed-up": speed_up})
    libs = listed(" ".join(lib) for lib in report["libraries"].items())
    weights = f"{report.get('weights', 'seeded')} {report['dtype']}"
    method = (
        f"Milliseconds for the whole model, with {plain(weights)} weights: the "
        f"median of {report['repeats']} runs of "
        f"[benchmarks/model.py](transformers.md#benchmark) on {plain(report['date'])} with {libs}. "
        "The host bounds short prefills and eager steps, which vary by a factor of two or three "
        "with its load."
    )
    title = plain(f"{report['model']} in transformers on {report['hardware']}")
    blocks = [f"## {title}\n", paragraph(method), table(rows)]
    if errors := report.get("errors"):
        shown = {title: errors[name] for name, title in VARIANTS.items() if name in errors}
        by_stage = [
            {"Logits' error against fp32": plain(stage)}
            | {title: f"{error[stage]:.1e}" for title, error in shown.items()}
            for stage in next(iter(errors.values()))
        ]
        blocks.append(table(by_stage))
        if min(errors.get("stock", {"": 0}).values()) > NO_LIKENESS:
            blocks.append(paragraph(NO_VERDICT))
    return blocks


def render(dataset: Path, models: Path) -> str:
    rows = read_rows(dataset)
    blocks = [INTRODUCTION] if rows else [INTRODUCTION, "No traces have been saved.\n"]
    targeted = {row.hardware for row in rows if row.targets}
    for hardware in sorted({row.hardware for row in rows}, key=lambda h: (h not in targeted, h)):
        blocks += hardware_section(hardware, [row for row in rows if row.hardware == hardware])
    for path in sorted(models.glob("*.json")):
        blocks += model_section(path)
    return "\n".join(blocks)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset", type=Path, default=ROOT / "dataset")
    parser.add_argument("--models", type=Path, default=ROOT / "benchmarks" / "results")
    parser.add_argument("--page", type=Path, default=ROOT / "docs" / "performance.md")
    parser.add_argument("--check", action="store_true", help="write nothing; exit 1 if it is stale")
    options = parser.parse_args()
    try:
        text = render(options.dataset, options.models)
    except ValueError as error:
        parser.exit(2, f"{error}\n")
    except KeyError as key:
        parser.exit(2, f"a trace, a workload or a model's times have no {key}\n")
    if not options.check:
        options.page.write_text(text, "utf-8")
    elif not options.page.exists() or options.page.read_text("utf-8-sig") != text:
        print(f"{options.page} does not match the traces; run `make docs`", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
