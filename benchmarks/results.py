"""The benchmarks' JSON: a list of tables, each with the command and the machine that made it."""

import dataclasses
import json
from collections.abc import Iterable
from pathlib import Path

from benchmarks.driver import Row

# The columns that say what a row measured.
IDENTITY = ("model", "case", "batch", "size", "form", "layer", "mode", "setting", "tensor",
            "dtype", "layout")  # fmt: skip


@dataclasses.dataclass
class Table:
    name: str
    command: str
    machine: dict[str, str]
    lost: list[dict[str, str]] = dataclasses.field(default_factory=list)
    rows: list[Row] = dataclasses.field(default_factory=list)


def read(path: Path) -> list[Table]:
    try:
        return [Table(**table) for table in json.loads(path.read_text())["tables"]]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is not the benchmarks' JSON: {error!r}") from error


def write(path: Path, tables: list[Table]) -> None:
    """With four significant digits, and a line for each row."""
    exact = json.dumps({"tables": [vars(table) for table in tables]})
    rounded = json.loads(exact, parse_float=lambda text: float(f"{float(text):.4g}"))
    path.write_text(json.dumps(rounded).replace("[{", "[\n{").replace("}, ", "},\n") + "\n")


def _identity(row: Row) -> tuple[object, ...]:
    return tuple(row.get(column) for column in IDENTITY)


def merge(old: list[Table], new: Iterable[Table]) -> list[Table]:
    """A new row replaces the old one that measured the same thing. The others stay."""
    for table in new:
        measured = {(table.name, _identity(row)) for row in table.rows}
        kept = (
            dataclasses.replace(
                other, rows=[r for r in other.rows if (other.name, _identity(r)) not in measured]
            )
            for other in old
        )
        old = [other for other in (*kept, table) if other.rows]
    return old


def select(tables: list[Table], name: str, **cells: tuple[object, ...]) -> list[Table]:
    """The tables of that name, cut down to the rows with one of the values in each column given."""
    cut = (
        dataclasses.replace(
            table, rows=[r for r in table.rows if all(r[c] in v for c, v in cells.items())]
        )
        for table in tables
        if table.name == name
    )
    return [table for table in cut if table.rows]


def rows_of(tables: list[Table]) -> list[Row]:
    return [row for table in tables for row in table.rows]
