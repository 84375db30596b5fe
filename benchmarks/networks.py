"""The layers of common networks, forward plus backward."""

import csv
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.driver import Measure, Row
from benchmarks.layer import SETTINGS, Instance, Layer, forget_compiled
from benchmarks.peers import fastest_peer, speed_up
from benchmarks.run import Run
from benchmarks.table import show
from benchmarks.timing import columns, gpu_times


def read_networks(names: list[str] | None = None) -> dict[str, Counter[Layer]]:
    """How often each network has each layer. The batch is 256, or 32 above 224 pixels."""
    with open(Path(__file__).with_name("layers.csv"), newline="") as file:
        rows = [row for row in csv.DictReader(file) if not names or row["model"] in names]
    networks: dict[str, Counter[Layer]] = defaultdict(Counter)
    for row in rows:
        image = max(int(other["size"]) for other in rows if other["model"] == row["model"])
        size = (
            256 if image <= 224 else 32,
            int(row["in_channels"]),
            int(row["size"]),
            int(row["size"]),
        )
        keys = ("out_channels", "kernel", "stride", "padding", "dilation", "groups")
        channels, kernel, stride, padding, dilation, groups = (int(row[key]) for key in keys)
        layer = Layer(size, channels, kernel, stride, padding, dilation, groups,
                      row["activation"] or None, row["residual"] == "1")  # fmt: skip
        networks[row["model"]][layer] += int(row["count"])
    return networks


def prepare(layer: Layer, setting: str, compiled: bool) -> Measure:
    instance = Instance(layer, *SETTINGS[setting], training=True, backward=True)
    steps = {"ours": instance.ours(), "eager": instance.peer("eager")}
    if compiled:
        forget_compiled()
        steps["compile"] = instance.peer("compile")
    torch.cuda.synchronize()

    def measure() -> Row:
        row = {
            "layer": str(layer),
            "route": instance.route(),
            **dict.fromkeys(("ours", "eager", "compile")),
            **columns({form: gpu_times(step, calls=2) for form, step in steps.items()}),
            "floor": instance.floor(),
        }
        return row | speed_up(row)

    return measure


Weighted = list[tuple[int, Row]]


def groups_of(
    networks: dict[str, Counter[Layer]], rows: list[Row]
) -> Iterator[tuple[str, Weighted]]:
    """Each network's rows with their counts: all of them, and then those of each kind.

    A group that lacks a row is left out, since its sum would be too small.
    """
    by_name = {row["layer"]: row for row in rows}
    for name, counts in networks.items():
        groups: dict[str, Weighted] = defaultdict(list)
        for layer, count in counts.items():
            for label in (name, *(f"{name}, {kind}" for kind in layer.kinds())):
                groups[label].append((count, by_name.get(str(layer), {})))
        yield from ((label, own) for label, own in groups.items() if all(row for _, row in own))


def total(key: str, weighted: Weighted) -> float:
    """In milliseconds."""
    return float(sum(count * row[key] for count, row in weighted)) / 1000


def spread(weighted: Weighted) -> float:
    """The rows' spreads, each weighted by its share of our time."""
    shares = [count * row["ours"] for count, row in weighted]
    parts = (share * row["spread"] for share, (_, row) in zip(shares, weighted, strict=True))
    return float(sum(parts) / sum(shares))


def summarize(networks: dict[str, Counter[Layer]], rows: list[Row]) -> Iterator[Row]:
    """The speed-up counts only the layers on which torch.compile was timed as well as eager."""
    for name, own in groups_of(networks, rows):
        sampled = [(count, row) for count, row in own if row["compile"]]
        peers = sum(count * row[fastest_peer(row)] for count, row in sampled) / 1000
        yield {
            "layers": name,
            "ours": total("ours", own),
            "eager": total("eager", own),
            "spread": spread(own),
            "over eager": total("eager", own) / total("ours", own),
            "compiled layers": f"{len(sampled)} of {len(own)}",
            "speed-up": peers / total("ours", sampled) if sampled else None,
            "worst layer": min(row["speed-up"] for _, row in own),
        }


def distinct_layers(
    networks: dict[str, Counter[Layer]], compile_every: int = 0
) -> dict[Layer, bool]:
    """Each layer once, and whether torch.compile is timed on it."""
    layers: dict[Layer, bool] = defaultdict(bool)
    for counts in networks.values():
        for index, layer in enumerate(counts):
            layers[layer] |= compile_every > 0 and index % compile_every == compile_every // 2
    return layers


def run(run: Run, names: list[str] | None, compile_every: int) -> None:
    networks = read_networks(names)
    for setting, (dtype, _) in SETTINGS.items():
        layers = distinct_layers(networks, compile_every if dtype == torch.bfloat16 else 0)
        # The compiled ones first, so that no worker of their waves is idle.
        cases = [(layer, setting, layers[layer]) for layer in layers]
        cases.sort(key=lambda case: not case[2])
        title = f"Layers, {setting}, forward plus backward; microseconds"
        rows = run.prepare_and_measure(f"networks, {setting}", title, prepare, cases)
        show(f"Networks, {setting}; milliseconds", summarize(networks, rows))
