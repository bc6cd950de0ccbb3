"""No block escapes the tests by its language or its page."""

import re

from pages import BLOCKS, ROOT, blocks


def test_every_block_is_in_a_language_that_is_tested():
    """A block with no language is a formula or a message."""
    tested = ("python", "cpp", "sh", "console", "")
    others = [(b.page.name, b.language) for b in BLOCKS if b.language not in tested]
    assert others == [("bench.md", "yaml"), ("dataset.md", "json")]  # in test_commands.py


def test_every_cpp_block_is_built():
    source = (ROOT / "tests/docs/docs_test.cpp").read_text()
    built = re.findall(r'#include "(.+)\.md\.inc"', source)
    built.append("webgpu")  # a whole program, which tests/webgpu builds
    assert sorted(block.page.stem for block in blocks("cpp")) == sorted(built)
