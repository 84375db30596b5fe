"""Merges runs into docs/results.json, and writes the manual's figures and plots from that file."""

import argparse
import dataclasses
import functools
from pathlib import Path

from benchmarks import markdown, page, plots, readme, results
from benchmarks.results import Table

DOCUMENTS = {"docs/performance.md": page.PASSAGES, "README.md": readme.PASSAGES}


def render(root: Path, document: str, tables: list[Table]) -> str:
    passages = {name: functools.partial(make, tables) for name, make in DOCUMENTS[document].items()}
    return markdown.fill((root / document).read_text(encoding="utf-8"), passages)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.publish", description=__doc__)
    parser.add_argument("json", type=Path, nargs="*", help="from python -m benchmarks --json")
    parser.add_argument(
        "--root", type=Path, default=Path(__file__).parents[1], help="(default: this clone)"
    )
    arguments = parser.parse_args()
    stored = arguments.root / "docs/results.json"
    try:
        tables = results.read(stored)
        new = [table for path in arguments.json for table in results.read(path)]
    except ValueError as error:
        parser.error(str(error))
    for table in new:
        print(f"{table.name}: {len(table.rows)} rows merged, {len(table.lost)} lost in the run")
    # Why a row was lost is about that run's machine, and no figure.
    tables = [dataclasses.replace(table, lost=[]) for table in results.merge(tables, new)]
    texts = {document: render(arguments.root, document, tables) for document in DOCUMENTS}
    plots.draw(tables, arguments.root / "docs/images")
    results.write(stored, tables)
    for document, text in texts.items():
        (arguments.root / document).write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
