"""Runs the `dropforge` lines of the sh and console blocks, on small stand-ins for their folders."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sysconfig

import pytest

from pages import ROOT, blocks

SEARCH = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
NOT_RUN = {
    "installs or builds": {"make", "pip", "cmake"},
    "needs a GPU": {"compute-sanitizer", "python", "build/wiki/wiki_snippets"},
    "starts a server": {"vllm", "sglang"},
}


def commands(block):
    """Each as its words, without the variables that it sets."""
    text = block.text.replace("\\\n", " ")
    lines = re.findall(r"^\$ (.*)" if block.language == "console" else r".+", text, re.MULTILINE)
    for line in lines:
        for command in re.split(r" (?:&&|\|) ", line):
            if words := shlex.split(re.sub(r"^(\w+=\S* +)+", "", command), comments=True):
                yield words


def dropforge(folder, *args):
    """`bench` reads its options and config, and picks workloads and solutions, but runs none."""
    if args[0] == "bench":
        args = list(args)
        for choice_of_gpu in {"--device", "--backend"}.intersection(args):
            del args[(at := args.index(choice_of_gpu)) : at + 2]
        args += ["--device", "cpu", "--all", "--deadline", "0"]
    program = shutil.which("dropforge", path=SEARCH)
    return subprocess.run([program, *args], cwd=folder, capture_output=True, text=True, check=False)


def write(file, document):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(document) + "\n")


def define(root, name, width):
    """A definition with one workload. The commands care only for its name and axes."""
    rows = {"shape": ["m", "n"], "dtype": "float32"}
    definition = {
        "name": name,
        "op_type": "copy",
        "axes": {"m": {"type": "var"}, "n": {"type": "const", "value": width}},
        "inputs": {"x": rows},
        "outputs": {"y": rows},
        "reference": "def run(x):\n    return x.clone()\n",
    }
    workload = {"uuid": name, "axes": {"m": 2}, "inputs": {"x": {"type": "random"}}}
    write(root / f"definitions/copy/{name}.json", definition)
    write(root / f"workloads/copy/{name}.jsonl", {"definition": name, "workload": workload})


@pytest.fixture
def folder(tmp_path):
    shutil.copytree(ROOT / "dataset", tmp_path / "dataset")
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    theirs = tmp_path / "path/to/dataset"
    shutil.copytree(ROOT / "dataset", theirs, ignore=shutil.ignore_patterns("manifest.jsonl"))
    solution = json.loads(min(theirs.glob("solutions/dropforge/gdn/gdn_prefill/*")).read_text())
    write(theirs / "solutions/me/gdn/gdn_prefill/mine.json", solution | {"name": "mine"})
    for root in (theirs, tmp_path / "mine", tmp_path / "flashinfer-trace"):
        define(root, "gemm_n128_k2048", 128)
        define(root, "gemm_n4096_k4096", 4096)
    define(tmp_path / "mlsys26-contest", "gdn_decode_qk4_v8_d128_k_last", 128)
    (tmp_path / "acceptance.yaml").write_text(blocks("yaml", page="bench")[0].text)
    return tmp_path


SHELL = blocks("sh", "console")


@pytest.mark.parametrize(
    "block", [b for b in SHELL if any(words[0] == "dropforge" for words in commands(b))], ids=str
)
def test_dropforge_lines_succeed(block, folder):
    for program, *args in commands(block):
        if program == "dropforge":
            done = dropforge(folder, *args)
            picked = done.returncode == 1 and "the deadline came" in done.stdout
            assert done.returncode == 0 or picked, (args, done.stdout, done.stderr)


def test_every_other_program_has_a_reason_not_to_run():
    known = {"dropforge"}.union(*NOT_RUN.values())
    assert not [(str(b), w[0]) for b in SHELL for w in commands(b) if w[0] not in known]


def test_the_json_block_is_a_valid_input(tmp_path):
    [block] = blocks("json", page="dataset")
    root = shutil.copytree(ROOT / "examples/dataset", tmp_path / "dataset")
    (root / "manifest.jsonl").unlink()
    file = root / "definitions/gdn/gdn_decode_pooled.json"
    definition = json.loads(file.read_text())
    definition["inputs"] |= json.loads(f"{{{block.text}}}")
    write(file, definition)
    done = dropforge(tmp_path, "validate")
    assert done.returncode == 0, done.stdout
