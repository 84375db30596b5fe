"""The layers of common networks, forward plus backward."""

import csv
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.layer import NCHW, NHWC, Instance, Layer
from benchmarks.table import Row, Tables, measure_each, show
from benchmarks.timing import gpu_time

SETTINGS = {"bfloat16 channels_last": (torch.bfloat16, NHWC), "float32 NCHW": (torch.float32, NCHW)}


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


def measure(layer: Layer, setting: str, compiled: bool) -> Row:
    instance = Instance(layer, *SETTINGS[setting], training=True, backward=True)
    eager = gpu_time(instance.peer("eager"), calls=2, rounds=3)
    ours = gpu_time(instance.ours(), calls=2, rounds=3)
    return {
        "layer": str(layer),
        "route": instance.route(),
        "ours": ours,
        "floor": instance.floor(),
        "eager": eager,
        "compile": gpu_time(instance.peer("compile"), calls=2, rounds=3) if compiled else None,
        "over eager": eager / ours,
    }


Weighted = list[tuple[int, Row]]


def groups_of(
    networks: dict[str, Counter[Layer]], rows: list[Row]
) -> Iterator[tuple[str, Weighted]]:
    """Each network's rows with their counts: all of them, and then those of each kind."""
    by_name = {row["layer"]: row for row in rows}
    for name, counts in networks.items():
        groups: dict[str, Weighted] = defaultdict(list)
        for layer, count in counts.items():
            for label in (name, *(f"{name}, {kind}" for kind in layer.kinds())):
                groups[label].append((count, by_name[str(layer)]))
        yield from groups.items()


def total(key: str, weighted: Weighted) -> float:
    """In milliseconds."""
    return float(sum(count * row[key] for count, row in weighted)) / 1000


def summarize(networks: dict[str, Counter[Layer]], rows: list[Row]) -> Iterator[Row]:
    """Against torch.compile, only the layers that it was timed on count."""
    for name, own in groups_of(networks, rows):
        sampled = [(count, row) for count, row in own if row["compile"]]
        yield {
            "layers": name,
            "ours": total("ours", own),
            "eager": total("eager", own),
            "over eager": total("eager", own) / total("ours", own),
            "worst layer": min(row["over eager"] for _, row in own),
            "compiled layers": f"{len(sampled)} of {len(own)}",
            "over compile": total("compile", sampled) / total("ours", sampled) if sampled else None,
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


def run(names: list[str] | None, compile_every: int) -> Tables:
    networks = read_networks(names)
    results = {}
    for setting, (dtype, _) in SETTINGS.items():
        layers = distinct_layers(networks, compile_every if dtype == torch.bfloat16 else 0)
        cases = [(layer, setting, compiled) for layer, compiled in layers.items()]
        title = f"Layers, {setting}, forward plus backward; microseconds"
        results[setting] = measure_each(title, measure, cases)
        sums = summarize(networks, results[setting])
        results[f"{setting}, summed"] = show(f"Networks, {setting}; milliseconds", sums)
    return results
