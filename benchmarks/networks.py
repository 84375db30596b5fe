"""The layers of common networks, forward plus backward."""

import csv
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.layer import NCHW, NHWC, Instance, Layer
from benchmarks.table import Row, show
from benchmarks.timing import gpu_time

SETTINGS = {"bfloat16 channels_last": (torch.bfloat16, NHWC), "float32 NCHW": (torch.float32, NCHW)}


def read_networks() -> dict[str, Counter[Layer]]:
    """How often each network has each layer. The batch is 256, or 32 above 224 pixels."""
    with open(Path(__file__).with_name("layers.csv"), newline="") as file:
        rows = list(csv.DictReader(file))
    networks: dict[str, Counter[Layer]] = defaultdict(Counter)
    for row in rows:
        image = max(int(other["size"]) for other in rows if other["model"] == row["model"])
        size = (
            256 if image <= 224 else 32,
            int(row["in_channels"]),
            int(row["size"]),
            int(row["size"]),
        )
        names = ("out_channels", "kernel", "stride", "padding", "dilation", "groups")
        channels, kernel, stride, padding, dilation, groups = (int(row[name]) for name in names)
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


def summarize(networks: dict[str, Counter[Layer]], rows: list[Row]) -> Iterator[Row]:
    """Sums weighted by count. Against torch.compile, only the layers that it was timed on count."""
    by_name = {row["layer"]: row for row in rows}
    for name, counts in networks.items():
        own = [(count, by_name[str(layer)]) for layer, count in counts.items()]
        sampled = [(count, row) for count, row in own if row["compile"]]

        def total(key: str, weighted: list[tuple[int, Row]]) -> float:
            return float(sum(count * row[key] for count, row in weighted)) / 1000

        yield {
            "network": name,
            "ours": total("ours", own),
            "eager": total("eager", own),
            "over eager": total("eager", own) / total("ours", own),
            "worst layer": min(row["over eager"] for _, row in own),
            "compiled layers": f"{len(sampled)} of {len(own)}",
            "over compile": total("compile", sampled) / total("ours", sampled) if sampled else None,
        }


def distinct_layers(networks: dict[str, Counter[Layer]], compile_every: int) -> dict[Layer, bool]:
    """Each layer once, and whether torch.compile is timed on it."""
    layers: dict[Layer, bool] = defaultdict(bool)
    for counts in networks.values():
        for index, layer in enumerate(counts):
            layers[layer] |= compile_every > 0 and index % compile_every == compile_every // 2
    return layers


def run(names: list[str] | None, compile_every: int) -> dict[str, list[Row]]:
    networks = {name: c for name, c in read_networks().items() if not names or name in names}
    results = {}
    for setting, (dtype, _) in SETTINGS.items():
        layers = distinct_layers(networks, compile_every if dtype == torch.bfloat16 else 0)
        rows = (measure(layer, setting, compiled) for layer, compiled in layers.items())
        results[setting] = show(f"Layers, {setting}, forward plus backward; microseconds", rows)
        sums = summarize(networks, results[setting])
        results[f"{setting}, summed"] = show(f"Networks, {setting}; milliseconds", sums)
    return results
