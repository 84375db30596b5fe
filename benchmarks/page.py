"""The generated passages of docs/performance.md, each a function of the stored tables."""

import functools
import statistics
from collections.abc import Callable, Iterator, Sequence

from benchmarks import engines, inference, markdown, networks, thin, thin_shapes
from benchmarks.driver import Row
from benchmarks.layer import SETTINGS
from benchmarks.markdown import Column, paragraph, span
from benchmarks.model import CASES
from benchmarks.results import Table, rows_of, select
from benchmarks.routes import ROUTES

Passage = Callable[[list[Table]], str]


def _columns(spec: str, *keys: str) -> list[Column]:
    return [(key, key, spec) for key in keys]


SPREAD = ("spread, %", "spread", ".1f")
CARD = ("card", "card", "")
WORKLOAD = [*_columns("", "model", "case"), *_columns(",", "batch", "size")]
MODEL = [
    *WORKLOAD,
    CARD,
    *_columns(".2f", "ours", "our kernels", "eager", "compile", "reduce-overhead"),
    SPREAD,
    *_columns(".2f", "speed-up", "over eager", "our GiB", "eager GiB", "compile GiB"),
]
# The groups of layers that get a row beside their network's.
KINDS = ("resnet50, stem", "resnet50, widening 1x1", "resnet50, 3x3", "mobilenet_v2, depthwise",
         "efficientnet_b0, depthwise")  # fmt: skip


def _source(table: Table) -> str:
    machine = table.machine
    return paragraph(f"`{table.command}`: {machine['card']}, torch {machine['torch']}.")


def _with_cards(tables: list[Table]) -> list[Row]:
    """Rows from more than one card each name theirs, by its model."""
    if len({table.machine["card"] for table in tables}) == 1:
        return rows_of(tables)
    return [
        {**row, "card": table.machine["card"].removeprefix("NVIDIA ").split()[0]}
        for table in tables
        for row in table.rows
    ]


def _from(name: str, body: Callable[[list[Row]], str], **cells: tuple[str, ...]) -> Passage:
    """The body of the rows of that name, and below it where they came from."""

    def passage(tables: list[Table]) -> str:
        if not (own := select(tables, name, **cells)):
            return "No rows are stored."
        return "\n\n".join([body(_with_cards(own)), *dict.fromkeys(map(_source, own))])

    return passage


def _table(*columns: Column) -> Callable[[list[Row]], str]:
    return functools.partial(markdown.table, columns)


def was_compiled(row: Row) -> bool:
    return bool(row.get("compile") or row.get("reduce-overhead"))


def _models(rows: list[Row]) -> str:
    """Where eager was the only peer, the ratio is not called a speed-up."""
    order = list(CASES)
    rows = sorted(rows, key=lambda row: (order.index(row["case"]), row["model"], row["batch"]))
    shown = [
        row if was_compiled(row) else {**row, "speed-up": None, "over eager": row["speed-up"]}
        for row in rows
    ]
    return markdown.table(MODEL, shown)


def _networks(rows: list[Row]) -> str:
    sums = networks.summarize(networks.read_networks(), rows)
    shown = [row for row in sums if "," not in row["layers"] or row["layers"] in KINDS]
    compiled = [("compiled layers", "compiled layers", "")] * any(map(was_compiled, rows))
    columns = [
        ("layers, in training", "layers", ""),
        ("ours, ms", "ours", ".1f"),
        ("eager, ms", "eager", ".1f"),
        SPREAD,
        ("over eager", "over eager", ".2f"),
        *compiled,
        ("speed-up on those", "speed-up", ".2f"),
        ("worst layer", "worst layer", ".2f"),
    ]
    return markdown.table(columns, shown)


def _inference(rows: list[Row]) -> str:
    sums = list(inference.summarize(networks.read_networks(["resnet50"]), rows))
    ratios = _columns(".2f", "of floor", "of bare cuDNN", "of fused cuDNN")
    return markdown.table([("layers", "layers", ""), ("ms", "ours", ".2f"), SPREAD, *ratios], sums)


def _engines(rows: list[Row]) -> str:
    keys = [f"{who} {form}" for form in engines.FORMS for who in ("our", "cuDNN's")]
    return markdown.table(
        [("layers", "layers", ""), *_columns(".2f", *keys)], list(engines.summarize(rows))
    )


def _thin(rows: list[Row]) -> str:
    order = list(map(str, thin.LAYERS))
    rows = sorted(rows, key=lambda row: order.index(row["layer"].removesuffix(" (wall)")))
    times = _columns(",.0f", "ours", "eager", "compile", "max-autotune")
    shown = [{**row, "over floor": None} if "(wall)" in row["layer"] else row for row in rows]
    ratios = _columns(".2f", "speed-up", "over floor")
    table = markdown.table([*_columns("", "layer", "mode"), CARD, *times, SPREAD, *ratios], shown)
    error = max(row["error"] for row in rows)
    return f"{table}\n\nThe largest difference from eager PyTorch, with TF32 off, is {error:.1e}."


def _thin_shapes(rows: list[Row]) -> str:
    long = set(map(str, thin_shapes.LONG_PRODUCTS))
    rows = sorted(rows, key=lambda row: (row["layer"] in long, row["speed-up"]))
    times = _columns(",.0f", "ours", "eager", "compile")
    ratios = _columns(".2f", "speed-up", "over floor")
    table = markdown.table([*_columns("", "layer", "route"), *times, SPREAD, *ratios], rows)
    if not (drawn := [row["speed-up"] for row in rows if row["layer"] not in long]):
        return table
    summary = paragraph(
        f"Over {len(drawn)} random layers, the geometric mean of the speed-up is"
        f" {statistics.geometric_mean(drawn):.2f}, and the worst is {min(drawn):.2f}."
    )
    return f"{summary}\n\n{table}"


def _routes(rows: list[Row]) -> str:
    shown = []
    for mode in dict.fromkeys(row["mode"] for row in rows):
        own = [row for row in rows if row["mode"] == mode]
        choices = [row for row in own if sum(bool(row[route]) for route in ROUTES) > 1]
        best = sum(row[row["chosen"]] / row["over best"] for row in own)
        shown.append({
            "mode": mode,
            "layers": len(own),
            "with a choice": len(choices),
            "fastest chosen": sum(row["over best"] == 1 for row in choices),
            "worst miss, %": 100 * (max(row["over best"] for row in own) - 1),
            "miss in sum, %": 100 * (sum(row[row["chosen"]] for row in own) / best - 1),
            "median spread, %": statistics.median(row["spread"] for row in own),
        })  # fmt: skip
    counts = _columns("", "mode", "layers", "with a choice", "fastest chosen")
    misses = _columns(".1f", "worst miss, %", "miss in sum, %", "median spread, %")
    return markdown.table([*counts, *misses], shown)


def _noise(tables: list[Table]) -> str:
    """The routes and the networks both time each layer's training on the planner's route."""
    layers = rows_of(select(tables, "networks, bfloat16 channels_last"))
    again = {row["layer"]: row for row in rows_of(select(tables, "routes", mode=("training",)))}
    pairs = [(row["ours"], again.get(row["layer"], {}).get(row["route"])) for row in layers]
    ratios = [max(one, other) / min(one, other) for one, other in pairs if other]
    if not ratios:
        return "No layer is stored from both `routes` and `networks`."
    return paragraph(
        f"`routes` and `networks` both time {len(ratios)} layers on the same route. The two times"
        f" differ by over 10% for {sum(ratio > 1.1 for ratio in ratios)} of them, and at worst by"
        f" {max(ratios) - 1:.0%}. A miss below that noise says little."
    )


def _passes(rows: list[Row]) -> str:
    headings = {"moments": "statistics", "apply": "apply", "sums": "backward, sums",
                "gradient": "backward, gradient", "MB": "MB", "spread": "spread, %"}  # fmt: skip
    groups: dict[str, list[Row]] = {}
    for row in rows:
        pixels = int(row["tensor"].split()[0].split("x")[-1])
        nchw = "NCHW, planes of a multiple of 8 values" if pixels**2 % 8 == 0 else "NCHW, others"
        groups.setdefault("channels_last" if row["layout"] == "NHWC" else nchw, []).append(row)
    shown = [
        {"tensors": name} | {key: span((r[key] for r in own), ".0f") for key in headings}
        for name, own in groups.items()
    ]
    columns = [(heading, key, "") for key, heading in headings.items()]
    return markdown.table([("tensors", "tensors", ""), *columns], shown)


def _lost_rows(tables: Sequence[Table]) -> Iterator[Row]:
    for table in tables:
        for row in table.rows:
            work = row.get("layer") or f"{row.get('model')}, {row.get('case')}"
            work += f", batch {row['batch']}" if "batch" in row else ""
            work += f", {row['mode']}" if "mode" in row else ""
            where = {"table": table.name, "row": work}
            if row.get("speed-up", 1) < 1:
                peer = row.get("over", "cuDNN")
                yield {**where, "loss": f"{row['speed-up']:.2f} of the speed of {peer}"}
            peaks = {peer: row[f"{peer} GiB"] for peer in ("eager", "compile")
                     if row.get(f"{peer} GiB")}  # fmt: skip
            if peaks and (excess := row["our GiB"] / min(peaks.values()) - 1) > 0:
                peer = min(peaks, key=peaks.__getitem__)
                yield {**where, "loss": f"{excess:.1%} more peak memory than {peer}"}


def _losses(tables: list[Table]) -> str:
    rows = list(_lost_rows(tables))
    return markdown.table(_columns("", "table", "row", "loss"), rows) if rows else "None."


_MAIN_CASES = ("train", "infer")
_OTHER_CASES = tuple(case for case in CASES if case not in _MAIN_CASES)

PASSAGES: dict[str, Passage] = {
    "everyday": _from("everyday", _models),
    "models": _from("models", _models, case=_MAIN_CASES),
    "other cases": _from("models", _models, case=_OTHER_CASES),
    "zoo": _from("zoo", _models),
    "stand-in": _from("stand-in", _models),
    "stand-in layers": _from("stand-in layers", _table(
        ("layer", "layer", ""), *_columns(",.0f", "ours", "bare cuDNN", "floor"), SPREAD,
        *_columns(".2f", "over floor"),
    )),
    "losses": _losses,
    "batches": _from("batches", _models),
    "sizes": _from("sizes", _table(
        *WORKLOAD, ("form", "form", ""), ("ms", "time", ".1f"), SPREAD,
        *_columns(",", "GPU MiB half way", "GPU MiB at the end"),
        *_columns(",", "host MiB half way", "host MiB at the end"),
    )),
    "startup": _from("startup", _table(
        *_columns("", "model", "batch"),
        *_columns(".1f", "ours", "eager", "compile", "compile, cached"), SPREAD,
    )),
    "host models": _from("host models", _table(
        *WORKLOAD, *_columns(".2f", "ours", "our kernels", "eager"), SPREAD,
        *_columns(".2f", "of eager"),
    )),
    "host layers": _from("host layers", _table(
        *_columns("", "layer", "setting", "mode", "route"), *_columns(",.0f", "ours", "eager"),
        SPREAD, *_columns(".2f", "of eager"),
    )),
    "thin": _from("thin", _thin),
    "thin shapes": _from("thin shapes", _thin_shapes),
    "stem": _from("stem", _table(
        ("layer", "layer", ""), *_columns(",.0f", "ours", "cuDNN's convolution"), SPREAD,
        *_columns(".2f", "speed-up"),
    )),
    **{f"networks, {setting}": _from(f"networks, {setting}", _networks) for setting in SETTINGS},
    "inference": _from("inference", _inference),
    "engines": _from("engines", _engines),
    "routes": _from("routes", _routes),
    "unseen": _from("unseen", _routes),
    "noise": _noise,
    "passes": _from("passes", _passes),
}  # fmt: skip
