"""The fenced blocks of README.md and docs/, as they are printed."""

import re
import textwrap
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
FENCED = re.compile(r"^ *```(.*)\n((?:.*\n)*?) *```$", re.MULTILINE)


class Block(NamedTuple):
    page: Path
    line: int  # of the opening fence
    language: str
    text: str

    def __str__(self):
        return f"{self.page.name}:{self.line}"


def _read(page):
    text = page.read_text("utf-8")
    for match in FENCED.finditer(text):
        line = text.count("\n", 0, match.start()) + 1
        yield Block(page, line, match[1], textwrap.dedent(match[2]))


PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCKS = [block for page in PAGES for block in _read(page)]


def blocks(*languages, page=None):
    return [b for b in BLOCKS if b.language in languages and page in (None, b.page.stem)]
