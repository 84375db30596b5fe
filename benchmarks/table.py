"""Prints results as they come, as a Markdown table, under a progress bar."""

import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tqdm import tqdm

Row = dict[str, Any]
Tables = dict[str, list[Row]]


def _cell(value: Any) -> str:
    if isinstance(value, float):
        size = abs(value)
        return format(value, ".0f" if size >= 100 else ".2f" if size >= 0.01 else ".1e")
    return "" if value is None else str(value)


def show(title: str, rows: Iterable[Row]) -> list[Row]:
    tqdm.write(f"\n{title}\n")
    shown: list[Row] = []
    for row in rows:
        widths = [40, *(max(len(name), 7) for name in list(row)[1:])]
        lines = [] if shown else [list(row), ["-" * width for width in widths]]
        for cells in (*lines, [_cell(value) for value in row.values()]):
            padded = (cell.ljust(width) for cell, width in zip(cells, widths, strict=True))
            tqdm.write(f"| {' | '.join(padded)} |")
        sys.stdout.flush()
        shown.append(row)
    return shown


def measure_each(
    title: str, measure: Callable[..., Row], cases: Sequence[tuple[Any, ...]]
) -> list[Row]:
    """Shows a row for each of the cases, which are ``measure``'s arguments."""
    with tqdm(cases, leave=False, disable=None, unit="row") as progress:
        return show(title, (measure(*case) for case in progress))
