"""The pages of the manual, taken apart by a CommonMark parser."""

import re
from collections import Counter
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


class Page:
    def __init__(self, path):
        self.path = path
        self.text = path.read_text(encoding="utf-8")

    def __str__(self):
        return self.path.stem

    @cached_property
    def _tokens(self):
        return MarkdownIt().enable("table").parse(self.text)

    def _inline(self, *kinds):
        return [c for token in self._tokens for c in token.children or () if c.type in kinds]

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
        return [token.content for token in self._inline("code_inline")]

    def links(self):
        return [t.attrs.get("href", t.attrs.get("src")) for t in self._inline("link_open", "image")]

    def anchors(self):
        """As GitHub names them."""
        seen = Counter()
        for opening, title in zip(self._tokens, self._tokens[1:], strict=False):
            if opening.type == "heading_open":
                words = "".join(child.content for child in title.children).lower()
                name = re.sub(r"[^\w -]", "", words).replace(" ", "-")
                yield f"{name}-{seen[name]}" if seen[name] else name
                seen[name] += 1


PAGES = [Page(path) for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")))]
