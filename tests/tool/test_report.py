"""`dropforge report`, as a browser shows it."""

# ruff: noqa: RUF001 (The page writes a ratio with a multiplication sign.)

import json
import math
import os
import random
import resource
import shutil
import signal
import subprocess
import sysconfig
from xml.etree import ElementTree

import pytest
from selenium import webdriver

from real_data import real_data

SEARCH = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
SVG = "{http://www.w3.org/2000/svg}"
TENSOR = {"shape": ["rows", "width"], "dtype": "float32"}
ROOF = {"bytes_per_us": 1e6, "flop_per_us": 1e8, "floor_basis": "a basis"}
HOSTILE = [
    "<script>document.title='ran'</script>",
    "\"'><img src=x onerror=\"document.title='ran'\">",
    "</title></text></svg></pre><h1>big</h1><!--",
    "&lt;b&gt; &amp; ]]> é 名 \u202edesrever",
]


def workload(uuid, rows=8, **extension):
    inputs = {"x": {"type": "random"}}
    extension = {"version": 1} | extension
    return {"uuid": uuid, "axes": {"rows": rows}, "inputs": inputs, "dropforge": extension}


def trace(work, solution, us=None, *, hardware="Card", log="", day=1, **extension):
    performance = us and {"latency_ms": us / 1e3, "reference_latency_ms": 0, "speedup_factor": 0}
    evaluation = {
        "status": "PASSED" if us else "RUNTIME_ERROR",
        "environment": {"hardware": hardware, "libs": {}},
        "timestamp": f"2026-01-0{day}T00:00:00Z",
        "log": log,
        "correctness": us and {"max_relative_error": 0, "max_absolute_error": 0},
        "performance": performance,
        "dropforge": {"version": 1} | extension,
    }
    return {"definition": "copy", "workload": work, "solution": solution, "evaluation": evaluation}


def write(root, workloads, ours=(), peers=(), description="Copies.", **saved_as):
    definition = {
        "name": "copy",
        "op_type": "move",
        "description": description,
        "axes": {"rows": {"type": "var"}, "width": {"type": "const", "value": 64}},
        "inputs": {"x": TENSOR},
        "outputs": {"y": TENSOR},
        "reference": "raise SystemExit\ndef run(x):\n    return x\n",
    }
    files = {
        "definitions/move/copy.json": [definition],
        "workloads/move/copy.jsonl": [{"definition": "copy", "workload": w} for w in workloads],
        "traces/someone/move/copy.jsonl": ours,
        "traces/baseline/move/copy.jsonl": peers,
    }
    for path, lines in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text("".join(json.dumps(line) + "\n\n" for line in lines), **saved_as)


def report(root, *args, cwd=None, **options):
    program = shutil.which("dropforge", path=SEARCH)
    assert program, "the dropforge program is not installed"
    command = [program, "report", root, *args]
    return subprocess.run(
        command, cwd=cwd or root, capture_output=True, text=True, check=False, **options
    )


@pytest.fixture(scope="module")
def browser():
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):
        pytest.skip("Chromium and its driver are not installed")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    for flag in ("--headless", "--no-sandbox", "--disable-dev-shm-usage", "--window-size=1000,800"):
        options.add_argument(flag)
    options.add_argument("--disable-background-networking")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chrome:
        yield chrome


@pytest.fixture
def show(browser, tmp_path):
    def show(root, *args, status=0):
        done = report(root, *args, cwd=tmp_path)
        assert done.returncode == status, done.stderr
        browser.get((tmp_path / "report.html").as_uri())
        each(browser, "details", "e.open = true")
        assert browser.get_log("browser") == []
        assert browser.execute_script("return performance.getEntriesByType('resource')") == []
        assert browser.execute_script("return document.body.scrollWidth <= innerWidth")
        outside = """[...e.querySelectorAll('text, path, line')].filter(part => {
            const a = part.getBoundingClientRect(), b = e.getBoundingClientRect();
            return a.left < b.left || a.right > b.right || a.top < b.top || a.bottom > b.bottom;
        }).map(part => part.outerHTML)"""
        assert not any(each(browser, "svg", outside))
        return browser

    return show


def each(page, selector, expression="e.textContent"):
    script = f"return [...document.querySelectorAll(arguments[0])].map(e => {expression})"
    return page.execute_script(script, selector)


def centres(page, chart, selector):
    """Where the parts of a chart are drawn, by their text."""
    centre = "(b => [e.textContent, [b.x + b.width / 2, b.y + b.height / 2]])"
    found = f"svg[aria-label^='{chart}'] {selector}"
    return dict(each(page, found, f"{centre}(e.getBoundingClientRect())"))


def rows_of(page, table):
    return each(page, f"{table} tbody tr", "[...e.cells].map(c => c.firstChild?.textContent ?? '')")


@pytest.fixture
def race(tmp_path):
    """A win, a loss to a recorded peer, and a failure."""
    targets = {"hardware": "Card", "peer": "Old", "peer_us": 25, "peer_source": "published"}
    win = workload("win", 8, tags=["target"])
    loss = workload("loss", 64, tags=["target"], targets=targets)
    crash = workload("crash", 64)
    ours = [
        trace(win, "mine", 4, floor_us=2, bytes=2e6, flop=2e7, day=2, **ROOF),
        trace(win, "mine", 1, floor_us=2),  # superseded
        trace(loss, "mine", 50, floor_us=10, bytes=1e6, flop=1e9, **ROOF),
        trace(crash, "mine", log="\nline 1\n  line 2"),
    ]
    peers = [trace(win, "peer", 20), trace(loss, "peer", 100), trace(win, "broken", log="no")]
    write(tmp_path / "race", [win, loss, crash], ours, peers)
    return tmp_path / "race"


def test_tables_give_times_and_speedups(show, race):
    page = show(race)
    assert rows_of(page, "body > .scroll") == [["copy", "3", "Card", "4", "2", "1.58×"]]
    assert rows_of(page, "details") == [
        ["win", "4.00", "failed", "20.0", "", "2.00", "5.00×"],
        ["loss", "50.0", "", "100", "25.0", "10.0", "0.50×"],
        ["crash", "failed", "", "", "", "", ""],
    ]
    assert set(each(page, "body > .scroll th bdi", "e.getClientRects().length")) == {1}
    assert "Faster than the best peer on 1 of 2 workloads" in each(page, "section")[0]
    assert each(page, ".failure pre") == ["no", "\nline 1\n  line 2"]


def test_many_solutions_are_listed_only_where_they_ran(show, tmp_path):
    works = [workload(f"w{i}") for i in range(9)]
    ours = [trace(work, f"s{i}", 10 + i) for i, work in enumerate(works)]
    write(tmp_path, works, [*ours, trace(works[0], "crash"), trace(works[0], "s8", 2)])
    lists = each(show(tmp_path), ".list", "[...e.querySelectorAll('td')].map(c => c.textContent)")
    assert lists[0] == ["s8", "2.00", "s0", "10.0", "crash", "failed"]
    assert lists[1:] == [[f"s{i}", f"1{i}.0"] for i in range(1, 9)]


def test_marks_stand_at_their_values(show, race):
    page = show(race)
    ticks, marks = (centres(page, "Time of each", part) for part in ("text", "path"))
    for mark, tick in {
        "mine on win: 4.00 µs": "2×",
        "peer on win: 20.0 µs": "10×",
        "mine on loss: 50.0 µs": "5×",
    }.items():
        assert marks[mark][0] == pytest.approx(ticks[tick][0], abs=1)
    assert marks["mine on loss: 50.0 µs"][1] == pytest.approx(ticks["loss"][1], abs=2)
    assert ticks["2×"][0] < marks["Old, published on loss: 25.0 µs"][0] < ticks["5×"][0]

    # 2e7 FLOP over 2e6 bytes in 4 us, and 1e9 over 1e6 in 50 us.
    xs, ys, marks = (centres(page, "Roofline", part) for part in (".middle", ".end", "path"))
    assert marks["mine on win: 4.00 µs"] == pytest.approx([xs["10"][0], ys["5"][1]], abs=2)
    assert marks["mine on loss: 50.0 µs"] == pytest.approx([xs["1k"][0], ys["20"][1]], abs=2)
    assert centres(page, "Roofline", ".limit")[""][1] == pytest.approx(ys["100"][1], abs=2)


@pytest.mark.parametrize(
    ("sizes", "bars"),
    [
        ([3, 3, 700], ["3: 2 workloads", "700: 1 workload"]),
        (
            [*range(5, 17), 64],
            ["5 to 8: 4 workloads", "9 to 16: 8 workloads", "33 to 64: 1 workload"],
        ),
    ],
)
def test_histograms_count_workloads(show, tmp_path, sizes, bars):
    write(tmp_path, [workload(f"w{i}", size) for i, size in enumerate(sizes)])
    page = show(tmp_path)
    assert each(page, ".bar") == bars
    assert "with width = 64." in each(page, "section")[0]


def test_names_and_logs_stay_text(show, tmp_path):
    works = [workload(text, 1 + i) for i, text in enumerate(HOSTILE)]
    ours = [trace(w, w["uuid"], 3, hardware=HOSTILE[1], floor_basis=HOSTILE[2]) for w in works]
    peers = [trace(w, "peer\x01\uffff", 5, hardware=HOSTILE[1]) for w in works]
    ours += [trace(w, "crash", log=w["uuid"] + "\x1b[0m\0", hardware=HOSTILE[1]) for w in works]
    root = tmp_path / "<i>data"
    write(root, works, ours, peers, description=HOSTILE[0])
    page = show(root, "-o", "report.html", "--chart", "chart.svg")
    assert page.title == "<i>data · Dropforge"
    assert each(page, "script, img, b, i, [onerror], section h1") == []
    assert [row[0] for row in rows_of(page, "details")] == HOSTILE
    assert sorted(each(page, ".failure pre")) == sorted(text + "␛[0m␀" for text in HOSTILE)

    parts = list(ElementTree.parse(tmp_path / "chart.svg").iter())
    drawn = {"svg", "style", "rect", "path", "title", "text", "g", "line"}
    assert {part.tag.removeprefix(SVG) for part in parts} <= drawn
    assert set(HOSTILE) <= {part.text for part in parts}


def test_a_long_log_keeps_both_ends(show, tmp_path):
    work = workload("w" * 5000)
    write(tmp_path, [work], [trace(work, "s" * 5000, log="first" + "é" * 500_000 + "last")])
    page = show(tmp_path)
    (log,) = each(page, ".failure pre")
    assert (log[:6], log[-5:], len(log), set(log[5:-4])) == ("firsté", "élast", 20_000, {"é", "…"})
    assert "copy.jsonl:1" in each(page, ".failure")[0]


@pytest.mark.parametrize("seed", range(4))
def test_any_magnitudes_stay_inside_their_charts(show, tmp_path, seed):
    rng = random.Random(seed)

    def size():
        return math.exp(rng.uniform(-3, 8) * seed)

    works = [workload(f"w{i}", math.ceil(size())) for i in range(30)]
    ours = [
        trace(w, "mine", size(), floor_us=size(), bytes=size(), flop=size(), **ROOF) for w in works
    ]
    write(tmp_path, works, ours, [trace(w, f"peer{rng.randrange(9)}", size()) for w in works])
    page = show(tmp_path)
    for chart in ("Time of each", "Time against", "Roofline"):
        assert sum("µs" in mark for mark in centres(page, chart, "path")) == 60


def test_the_corpus(show):
    root = real_data("corpus/flashinfer-trace")
    lines = [line for file in root.glob("traces/*/*/*") for line in file.read_text().splitlines()]
    passed = sum(json.loads(line)["evaluation"]["status"] == "PASSED" for line in lines)
    page = show(root)
    traced = [row for row in rows_of(page, "body > .scroll") if row[2] != "no traces"]
    assert [sum(int(row[i]) for row in traced) for i in (3, 4)] == [passed, len(lines) - passed]
    assert sum("µs" in mark for mark in each(page, "path")) == passed


def test_what_cannot_be_read_is_listed_and_the_rest_drawn(show, race):
    with (race / "traces/baseline/move/copy.jsonl").open("a") as file:
        file.write(json.dumps(trace(workload("win"), "instant", 1e-300)) + '\n{"torn": ')
    page = show(race, status=1)
    problems = each(page, "body > .failure pre")[0]
    assert "copy.jsonl:7: evaluation.performance.latency_ms" in problems
    assert "copy.jsonl:8" in problems
    assert rows_of(page, "body > .scroll") == [["copy", "3", "Card", "4", "2", "1.58×"]]


def test_a_trace_of_other_axes_is_left_out_and_one_without_a_time_is_not(show, tmp_path):
    grown, untimed = workload("grown", 64), workload("untimed")
    ours = [trace(workload("grown", 8), "mine", 1), trace(untimed, "mine", 1)]
    ours[1]["evaluation"]["performance"]["latency_ms"] = 0
    write(tmp_path, [grown, untimed], ours, [trace(grown, "peer", 8)])
    page = show(tmp_path, status=1)
    assert "copy.jsonl:1: workload.axes: differ" in each(page, "body > .failure pre")[0]
    assert rows_of(page, "details") == [
        ["grown", "", "8.00", "", ""],
        ["untimed", "passed", "", "", ""],
    ]


def test_a_full_disk_leaves_the_last_page(race):
    def limit():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))

    (race / "report.html").write_text("earlier")
    assert report(race, preexec_fn=limit).returncode == 2
    assert [file.read_text() for file in race.glob("report*")] == ["earlier"]
    assert report(race, "-o", "/dev/stdout").stdout.startswith("<!doctype html>")


def chart_texts(root, *args):
    done = report(root, "--chart", "chart.svg", *args)
    assert done.returncode == 0, done.stderr
    return [text.text for text in ElementTree.parse(root / "chart.svg").iter(f"{SVG}text")]


def test_the_chart_alone(race):
    assert chart_texts(race)[-4:-1] == ["0.50×", "crash", "failed"]
    assert "crash" not in chart_texts(race, "--tag", "target")
    assert not (race / "report.html").exists()


def test_peers_are_told_from_other_solutions(tmp_path):
    targets = {"hardware": "Other", "peer": "Old", "peer_us": 1, "peer_source": "measured"}
    work = workload("w", targets=targets)
    peers = [trace(work, "peer", 12), trace(work, "dropforge-python", 3)]
    write(
        tmp_path, [work], [trace(work, "mine", 6), trace(work, "mine", 2, hardware="Other")], peers
    )
    assert chart_texts(tmp_path, "--hardware", "Card")[-4:-1] == ["3.00", "12.0", "4.00×"]
    chosen = chart_texts(tmp_path, "--hardware", "Card", "--solution", "mine")
    assert chosen[-4:-1] == ["6.00", "12.0", "2.00×"]


def test_a_bom_and_crlf_change_nothing(tmp_path):
    work, pages = workload("é"), []
    for saved_as in ({}, {"encoding": "utf-8-sig", "newline": "\r\n"}):
        write(tmp_path, [work], [trace(work, "mine", 6)], **saved_as)
        done = report(tmp_path, "--json")
        counts = {"definitions": 1, "workloads": 1, "passed": 1, "failed": 0, "problems": 0}
        assert json.loads(done.stdout) == {"version": 1, "files": ["report.html"]} | counts
        pages.append((tmp_path / "report.html").read_bytes())
    assert pages[0] == pages[1]


@pytest.mark.parametrize(
    ("args", "status", "message"),
    [
        (["--definition", "copy,other"], 1, "has the definition other"),
        (["--solution", "mien"], 1, "has the solution mien"),
        (["--tag", "target,other"], 1, "has the tag other"),
        (["--chart", "report.html", "--hardware", "other"], 1, "has the hardware other"),
        (["-o", "missing/page.html"], 2, "cannot write missing/page.html"),
    ],
)
def test_refusals_leave_the_last_page(race, args, status, message):
    (race / "report.html").write_text("earlier")
    done = report(race, *args)
    assert (done.returncode, (race / "report.html").read_text()) == (status, "earlier")
    assert message in done.stderr
