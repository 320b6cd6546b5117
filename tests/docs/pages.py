"""The pages of the manual, taken apart by a CommonMark parser."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]


@dataclass(frozen=True)
class Block:
    """``note`` is the text of an HTML comment just above the block."""

    path: Path
    line: int
    language: str
    code: str
    note: str

    def __str__(self):
        return f"{self.path.name}, line {self.line}"

    def lines(self):
        """As a shell reads them, without blank lines and comments."""
        return re.findall(r"^[^#\n].*", self.code.replace("\\\n", " "), re.MULTILINE)


class Page:
    def __init__(self, path):
        self.path = path
        self.text = path.read_text(encoding="utf-8")

    def __str__(self):
        return self.path.stem

    @cached_property
    def _tokens(self):
        return MarkdownIt().enable("table").parse(self.text)

    def blocks(self):
        """Fenced blocks, and indented ones, which have no language."""
        for before, token in zip([None, *self._tokens], self._tokens, strict=False):
            if token.type in ("fence", "code_block"):
                html = before.content if before and before.type == "html_block" else ""
                note = re.fullmatch(r"<!--(.*)-->\s*", html, re.DOTALL)
                place = self.path, token.map[0] + 1
                yield Block(
                    *place, token.info.strip(), token.content, note[1].strip() if note else ""
                )

    def code_spans(self):
        inline = (child for token in self._tokens for child in token.children or ())
        return [child.content for child in inline if child.type == "code_inline"]


README = Page(ROOT / "README.md")
PAGES = [README, *map(Page, sorted(ROOT.glob("docs/**/*.md")))]
