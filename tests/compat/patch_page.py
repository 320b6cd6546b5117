"""The manual's table of patches. Run this module to rewrite it."""

import re
from pathlib import Path

from mmext.compat.patch_table import PATCHES

PAGE = Path(__file__).parents[2] / "docs/reference/patches.md"


def current_page():
    rows = [("Name", "Target", "Why", "Applied at", "Undone by"), ["---"] * 5]
    for key, row in PATCHES.items():
        targets = ", ".join(f"`{target}`" for target in row.targets.split())
        rows.append((f"`{key}`", targets, row.why[0].upper() + row.why[1:], *row.scope.value))
    table = "".join(f"| {' | '.join(cells)} |\n" for cells in rows)
    place = r"(?s)(?<=<!-- table -->\n).*(?=<!-- end of table -->)"
    return re.sub(place, f"\n{table}\n", PAGE.read_text("utf-8"))


if __name__ == "__main__":
    PAGE.write_text(current_page(), "utf-8")
