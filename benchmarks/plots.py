"""Draws the manual's plots from the JSON that ``python -m benchmarks --json`` writes."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from benchmarks.table import Row, Tables

# For each column of times: its name in a legend, its column of memory, and its colour.
FORMS = {
    "eager": ("eager", "eager GiB", "#b0b0b0"),
    "compile": ("torch.compile", "compile GiB", "#e69f00"),
    "ours": ("fuse(model)", "our GiB", "#0072b2"),
}


def _bars(axes: Any, title: str, rows: list[Row], memory: bool) -> None:
    for offset, (form, (label, peak, colour)) in enumerate(FORMS.items()):
        values = {i: row[peak if memory else form] for i, row in enumerate(rows) if row[form]}
        places = [index + 0.27 * (offset - 1) for index in values]
        bars = axes.barh(places, list(values.values()), 0.25, color=colour, label=label)
        axes.bar_label(bars, fmt="%.1f", padding=2, fontsize=8)
    axes.set_yticks(range(len(rows)), [row["model"] for row in rows])
    axes.yaxis.set_inverted(True)
    axes.margins(x=0.15)
    axes.set_title(title, fontsize=10)


def draw_models(tables: Tables) -> Figure:
    train, infer = ([r for r in tables["models"] if r["case"] == c] for c in ("train", "infer"))
    if not train or not infer:
        raise SystemExit("The plot of the models needs their train and infer cases.")
    figure = Figure((9, 3.5), layout="constrained")
    first, second, third = figure.subplots(1, 3, sharey=True)
    _bars(first, "training step, ms", train, memory=False)
    _bars(second, "its peak memory, GiB", train, memory=True)
    _bars(third, "inference, ms", infer, memory=False)
    figure.suptitle(f"Batch {train[0]['batch']}, bfloat16, channels_last. Less is better.")
    return figure


def draw_batches(tables: Tables) -> Figure:
    name = tables["batches"][0]["model"]
    rows = [row for row in tables["batches"] if row["model"] == name]
    figure, batches = Figure((9, 3.2), layout="constrained"), [row["batch"] for row in rows]
    times, peaks = figure.subplots(1, 2)
    for form in ("eager", "ours"):
        label, peak, colour = FORMS[form]
        times.plot(batches, [row[form] for row in rows], "o-", color=colour, label=label)
        peaks.plot(batches, [row[peak] for row in rows], "o-", color=colour)
    for axes, title in ((times, "training step, ms"), (peaks, "peak memory, GiB")):
        axes.set_title(title, fontsize=10)
        axes.set(xlabel="batch", xticks=[batches[0], *batches[2:]], xlim=0, ylim=0)
    figure.suptitle(f"{name}, bfloat16, channels_last")
    return figure


PLOTS: dict[str, Callable[[Tables], Figure]] = {"models": draw_models, "batches": draw_batches}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.plots", description=__doc__)
    parser.add_argument("json", type=Path)
    parser.add_argument("folder", type=Path, help="gets models.svg and batches.svg")
    arguments = parser.parse_args()
    try:
        results = json.loads(arguments.json.read_text())
        machine = f"{results['machine']['card']}, torch {results['machine']['torch']}"
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"{arguments.json} is not the benchmarks' JSON: {error!r}")
    if not PLOTS.keys() & results.keys():
        parser.error(f"{arguments.json} has neither of the suites {' and '.join(PLOTS)}")
    arguments.folder.mkdir(parents=True, exist_ok=True)
    # Text stays text, and equal results give equal files.
    style: Any = {"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9}
    with matplotlib.rc_context({**style, "axes.spines.top": False, "axes.spines.right": False}):
        for suite in sorted(PLOTS.keys() & results.keys()):
            figure, path = PLOTS[suite](results[suite]), arguments.folder / f"{suite}.svg"
            legend = figure.axes[0].get_legend_handles_labels()
            figure.legend(*legend, loc="outside lower center", ncols=3, frameon=False)
            figure.text(0.995, 0.02, machine, ha="right", fontsize=7, color="#666666")
            figure.savefig(path, metadata={"Date": None, "Creator": None})
            print(path)


if __name__ == "__main__":
    main()
