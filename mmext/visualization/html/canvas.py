"""Matplotlib figures that become inline SVG.

No name from a record is given to Matplotlib, which would read ``$`` as mathematics, hide a label
that starts with ``_``, and lack the glyphs of most scripts. Legends are HTML, and a mark's tooltip
is put into the finished SVG.
"""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from xml.etree import ElementTree

import matplotlib.style
from markupsafe import Markup
from matplotlib.artist import Artist
from matplotlib.figure import Figure

from .colours import GRID, INK, MUTED

HALF = (5.9, 2.9)  # The size in inches of a chart that takes half the page's width.

_STYLE: Any = {
    # A fixed salt makes the SVG's ids reproducible, so equal records give an equal page.
    "svg.hashsalt": "mmext",
    "svg.fonttype": "none",
    "font.size": 9,
    "text.color": INK,
    "axes.edgecolor": "#b9c1ce",
    "axes.labelcolor": MUTED,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": GRID,
    "lines.linewidth": 1.5,
    **{f"{axis}tick.color": MUTED for axis in "xy"},
    **{f"{axis}tick.major.size": 0 for axis in "xy"},
    **{f"{axis}tick.major.pad": 5 for axis in "xy"},
}


class Canvas:
    """A figure outside pyplot, and the tooltips of its marks."""

    def __init__(self, width: float, height: float) -> None:
        self.figure = Figure(figsize=(width, height))
        # Fixed margins, in inches: a layout engine would draw everything twice.
        self.figure.subplots_adjust(0.62 / width, 0.45 / height, 1 - 0.2 / width, 1 - 0.1 / height)
        self._tips: dict[str, str] = {}

    def tip(self, mark: Artist, text: str) -> None:
        name = f"tip{len(self._tips)}"
        mark.set_gid(name)
        self._tips[name] = text

    def svg(self, description: str) -> Markup:
        text = io.StringIO()
        self.figure.savefig(text, format="svg", transparent=True)
        root = ElementTree.fromstring(text.getvalue())
        for element in list(root.iter()):
            # HTML needs no namespaces, and styles come from the page.
            element.tag = element.tag.rpartition("}")[2]
            element.attrib = {k.rpartition("}")[2]: v for k, v in element.attrib.items()}
            element[:] = [e for e in element if not e.tag.endswith(("}metadata", "}style"))]
            # Every figure numbers its groups alike, and a page's ids must differ.
            if element.tag == "g" and (tip := self._tips.get(element.attrib.pop("id", ""))):
                ElementTree.SubElement(element, "title").text = tip
        root.attrib = {"viewBox": root.attrib["viewBox"], "role": "img", "aria-label": description}
        return Markup(ElementTree.tostring(root, encoding="unicode"))


@contextmanager
def canvas(width: float, height: float) -> Iterator[Canvas]:
    """A canvas in the page's style. The user's Matplotlib settings neither apply nor change."""
    with matplotlib.style.context(_STYLE, after_reset=True):
        yield Canvas(width, height)
