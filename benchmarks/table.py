"""Prints results as they come, as a Markdown table."""

from collections.abc import Iterable
from typing import Any

Row = dict[str, Any]


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return (
            f"{value:.0f}" if value >= 20 else f"{value:.2f}" if value >= 0.01 else f"{value:.1e}"
        )
    return "" if value is None else str(value)


def show(title: str, rows: Iterable[Row]) -> list[Row]:
    print(f"\n{title}\n")
    shown: list[Row] = []
    for row in rows:
        widths = [40, *(max(len(name), 7) for name in list(row)[1:])]
        lines = [] if shown else [list(row), ["-" * width for width in widths]]
        for cells in (*lines, [_cell(value) for value in row.values()]):
            padded = (cell.ljust(width) for cell, width in zip(cells, widths, strict=True))
            print("|", " | ".join(padded), "|", flush=True)
        shown.append(row)
    return shown
