"""The fenced blocks of the README and the docs, with the comments just above them."""

import re
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]}

_BLOCK = re.compile(r"((?:^<!-- [^\n]* -->\n+)*)^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


@dataclass(frozen=True)
class Block:
    language: str
    text: str
    notes: dict[str, str]


def blocks(page):
    return [
        Block(language, text, dict(re.findall(r"<!-- ([a-z ]+): (.*) -->", comments)))
        for comments, language, text in _BLOCK.findall(PAGES[page].read_text())
    ]
