"""Draws the manual's plots from the JSON that ``python -m benchmarks --json`` writes."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from benchmarks import results
from benchmarks.driver import Row
from benchmarks.model import CASES
from benchmarks.page import was_compiled
from benchmarks.results import Table, rows_of, select

# For each column of times: its name in a legend, its column of memory, and its colour.
FORMS = {
    "eager": ("eager", "eager GiB", "#b0b0b0"),
    "compile": ("torch.compile", "compile GiB", "#e69f00"),
    "reduce-overhead": ("its reduce-overhead mode", "", "#d55e00"),
    "ours": ("fuse(model)", "our GiB", "#0072b2"),
}


def _bars(axes: Any, title: str, rows: list[Row], names: list[str], memory: bool) -> None:
    forms = [form for form in FORMS if any(row.get(form) for row in rows)]
    pitch = 0.81 / max(1, len(forms))
    for offset, form in enumerate(forms):
        label, peak, colour = FORMS[form]
        column = peak if memory else form
        values = {names.index(row["model"]): row[column] for row in rows if row.get(column)}
        places = [index + pitch * (offset - (len(forms) - 1) / 2) for index in values]
        bars = axes.barh(places, list(values.values()), pitch - 0.02, color=colour, label=label)
        axes.bar_label(bars, fmt="%.1f", padding=2, fontsize=8)
    axes.set_yticks(range(len(names)), names)
    axes.yaxis.set_inverted(True)
    axes.margins(x=0.15)
    axes.set_title(title, fontsize=10)


def _describe(row: Row) -> str:
    setting = CASES[row["case"]]
    work = "SGD step" if setting.optimizer else "training" if setting.training else "inference"
    dtype = str(setting.autocast or setting.weights).removeprefix("torch.")
    layout = "channels_last" if setting.channels_last else "NCHW"
    return f"{row['model']}, batch {row['batch']}, {work}, {dtype}, {layout}"


def draw_overview(tables: list[Table]) -> Figure | None:
    """A bar for each row that has a compiled peer."""
    rows = [(table, row) for table in tables for row in table.rows if was_compiled(row)]
    if not rows:
        return None
    rows.sort(key=lambda each: (each[0].name, not CASES[each[1]["case"]].training))
    figure = Figure((9, 1.2 + 0.22 * len(rows)), layout="constrained")
    titles = {
        "speed-up": "speed over the fastest of\neager and torch.compile",
        "memory ratio": "peak memory\nover eager's",
    }
    label, _, colour = FORMS["ours"]
    panels = figure.subplots(1, 2, sharey=True, width_ratios=(2, 1))
    for axes, (column, title) in zip(panels, titles.items(), strict=True):
        values = [row[column] for _, row in rows]
        bars = axes.barh(range(len(rows)), values, color=colour, label=label)
        backing = {"facecolor": "white", "edgecolor": "none", "pad": 0.5}
        axes.bar_label(bars, fmt="%.2f", padding=3, fontsize=8, bbox=backing)
        axes.axvline(1, color="#444444", linewidth=0.8)
        axes.set_yticks(range(len(rows)), [_describe(row) for _, row in rows])
        axes.yaxis.set_inverted(True)
        axes.margins(x=0.15, y=0.02)
        axes.set_title(title, fontsize=10)
    return figure


def draw_models(tables: list[Table]) -> Figure:
    rows = rows_of(tables)
    train, infer = ([row for row in rows if row["case"] == case] for case in ("train", "infer"))
    if not train or not infer:
        raise SystemExit("The plot of the models needs their train and infer cases.")
    # One batch and size, which the title names.
    train, infer = (
        [row for row in part if all(row[key] == train[0][key] for key in ("batch", "size"))]
        for part in (train, infer)
    )
    names = list(dict.fromkeys(row["model"] for row in (*train, *infer)))
    figure = Figure((9, 3.5), layout="constrained")
    first, second, third = figure.subplots(1, 3, sharey=True)
    _bars(first, "training step, ms", train, names, memory=False)
    _bars(second, "its peak memory, GiB", train, names, memory=True)
    _bars(third, "inference, ms", infer, names, memory=False)
    figure.suptitle(f"Batch {train[0]['batch']}, bfloat16, channels_last. Less is better.")
    return figure


def draw_batches(tables: list[Table]) -> Figure:
    rows = rows_of(tables)
    name = rows[0]["model"]
    rows = sorted((row for row in rows if row["model"] == name), key=lambda row: row["batch"])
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


# For each plot: the suites that it shows, and what draws it.
PLOTS: dict[str, tuple[tuple[str, ...], Callable[[list[Table]], Figure | None]]] = {
    "overview": (("everyday", "models"), draw_overview),
    "models": (("models",), draw_models),
    "batches": (("batches",), draw_batches),
}
SUITES = {"everyday": tuple(CASES), "models": ("train", "infer"), "batches": ("train",)}  # Cases.


def draw(tables: list[Table], folder: Path) -> list[Path]:
    """Each plot that has rows."""
    paths = []
    # Text stays text, and equal results give equal files.
    style: Any = {"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9}
    with matplotlib.rc_context({**style, "axes.spines.top": False, "axes.spines.right": False}):
        for name, (suites, plot) in PLOTS.items():
            own = [each for suite in suites for each in select(tables, suite, case=SUITES[suite])]
            if not own or not (figure := plot(own)):
                continue
            legend = figure.axes[0].get_legend_handles_labels()
            figure.legend(*legend, loc="outside lower center", ncols=4, frameon=False)
            machines = {f"{t.machine['card']}, torch {t.machine['torch']}" for t in own}
            text = "\n".join(sorted(machines))
            figure.text(0.995, 0.02, text, ha="right", fontsize=7, color="#666666")
            folder.mkdir(parents=True, exist_ok=True)
            paths.append(folder / f"{name}.svg")
            figure.savefig(paths[-1], metadata={"Date": None, "Creator": None})
    return paths


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.plots", description=__doc__)
    parser.add_argument("json", type=Path)
    parser.add_argument("folder", type=Path, help="gets an SVG file for each plot")
    arguments = parser.parse_args()
    try:
        paths = draw(results.read(arguments.json), arguments.folder)
    except ValueError as error:
        parser.error(str(error))
    if not paths:
        parser.error(f"{arguments.json} has none of the suites {', '.join(SUITES)}")
    print(*paths, sep="\n")


if __name__ == "__main__":
    main()
