"""Plain-text tables for the log."""

from collections.abc import Sequence


def format_table(
    header: Sequence[str], rows: Sequence[Sequence[str]], *, labels: int, rule: bool = True
) -> str:
    """Lay out a plain-text table.

    Args:
        header: The columns' titles.
        rows: The cells of each row.
        labels: The number of leading columns that are aligned left. The others are aligned right.
        rule: Whether dashes underline the titles.

    Returns:
        The table's lines, with no newline at the end.

    Example:
        >>> print(format_table(["class", "AP"], [["ship", "0.91"]], labels=1))
        class    AP
        -----  ----
        ship   0.91
    """
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    rules = [["-" * width for width in widths]] if rule else []
    return "\n".join(
        "  ".join(
            cell.ljust(width) if index < labels else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in (header, *rules, *rows)
    )
