"""Run this file to draw angles.svg beside it, from mmext's own conversions."""

import math
from pathlib import Path

import torch

from mmext.structures import CONVENTIONS, boxes_to_corners, regularize_boxes

RULES = {
    "oc": ("[-90°, 0°)", "either side is w"),
    "le90": ("[-90°, 90°)", "w is the longer"),
    "le135": ("[-45°, 135°)", "w is the longer"),
}
DEGREES = (30, -20, -65)
SIDES = (124, 56)
LEFT, TOP, WIDTH, HEIGHT = 170, 10, 200, 190
INK, FAINT, ACCENT = "#1f2328", "#8c959f", "#c2410c"


def text(x: float, y: float, words: str, colour: str = INK, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y + 5:.1f}" fill="{colour}" {style}>{words}</text>'


def polar(x: float, y: float, radius: float, angle: float) -> str:
    return f"{x + radius * math.cos(angle):.1f} {y + radius * math.sin(angle):.1f}"


def sector(x: float, y: float, radius: float, start: float, end: float) -> str:
    """At most a half turn. In SVG, as in an image, y points down."""
    arc = f"A{radius} {radius} 0 0 {int(end > start)} {polar(x, y, radius, end)}"
    return (
        f'<path d="M{x} {y}L{polar(x, y, radius, start)}{arc}Z" fill="{ACCENT}" opacity="0.25"/>'
        f'<path d="M{x} {y}h{radius + 50}" stroke="{FAINT}" stroke-dasharray="4 3"/>'
    )


def rectangle(box: torch.Tensor) -> list[str]:
    x, y, w, h, angle = box.tolist()
    outline = " ".join(f"{a:.1f},{b:.1f}" for a, b in boxes_to_corners(box).tolist())
    # The first side of the corners is w, and the last is h.
    around = boxes_to_corners(box + torch.tensor([0, 0, 22, 22, 0]))
    side = "L".join(f"{a:.1f} {b:.1f}" for a, b in boxes_to_corners(box)[:2].tolist())
    return [
        f'<polygon points="{outline}" fill="#f6f8fa" stroke="{INK}"/>',
        f'<path d="M{side}" stroke="{ACCENT}" stroke-width="3"/>',
        sector(x, y, 26, 0, angle),
        f'<path d="M{x} {y}L{polar(x, y, w / 2, angle)}" stroke="{ACCENT}" stroke-width="1.5"/>',
        text(*around[[0, 1]].mean(0).tolist(), "w", ACCENT, 'font-style="italic"'),
        text(*around[[3, 0]].mean(0).tolist(), "h", INK, 'font-style="italic"'),
        text(x, y + 86, f"w {w:.0f}, h {h:.0f}, {math.degrees(angle):.0f}°"),
    ]


def drawing() -> str:
    width, height = LEFT + WIDTH * len(DEGREES), 2 * TOP + HEIGHT * len(CONVENTIONS)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        'font-family="sans-serif" font-size="14" text-anchor="middle">',
        '<rect width="100%" height="100%" fill="white"/>',
    ]
    every_degree = torch.tensor([[0, 0, *SIDES, math.radians(d + 0.5)] for d in range(360)])
    for row, convention in enumerate(CONVENTIONS):
        y = TOP + HEIGHT * row + 82
        angles = regularize_boxes(every_degree, convention)[:, 4]
        parts += [
            text(LEFT / 2, y - 62, convention, style='font-size="18" font-weight="bold"'),
            sector(LEFT / 2 - 20, y, 40, angles.min().item(), angles.max().item()),
            text(LEFT / 2 + 62, y - 10, "x", FAINT),
            *(text(LEFT / 2, y + 66 + 20 * i, words) for i, words in enumerate(RULES[convention])),
        ]
        for column, degrees in enumerate(DEGREES):
            x = LEFT + WIDTH * (column + 0.5)
            box = torch.tensor([x, y, *SIDES, math.radians(degrees)], dtype=torch.float64)
            parts += rectangle(regularize_boxes(box, convention))
        if row:
            parts.append(f'<path d="M10 {TOP + HEIGHT * row - 3}H{width - 10}" stroke="#d0d7de"/>')
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    Path(__file__).with_name("angles.svg").write_text(drawing(), encoding="utf-8")
