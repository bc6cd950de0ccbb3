"""Runs the Python blocks of each page in order, in one scope, with "cuda" read as "cpu"."""

from types import SimpleNamespace

import pytest
import torch

import setups
from pages import blocks


@pytest.mark.parametrize("page", sorted({block.page.stem for block in blocks("python")}))
def test_python_blocks(page, tmp_path, monkeypatch):
    name = page.lower().replace("-", "_") + "_md"
    assert hasattr(setups, name), f"setups.py needs a function {name}"
    waiting, scope = blocks("python", page=page), {"torch": torch}

    def run(**free_names):
        assert waiting, f"setups.{name} runs more blocks than the page has"
        block = waiting.pop(0)
        source = "\n" * block.line + block.text.replace('"cuda"', '"cpu"')
        scope.update(free_names)
        exec(compile(source, block.page, "exec"), scope)
        return SimpleNamespace(**scope)

    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    with torch.no_grad():
        getattr(setups, name)(run)
    assert not waiting, f"setups.{name} does not run {waiting[0]}"
