"""The host's time per call, on inputs so small that the GPU is never the limit."""

import statistics

import torch

from benchmarks.layer import NCHW, Instance, Layer
from benchmarks.table import Row, Tables, measure_each
from benchmarks.timing import wall_time

LAYERS = [Layer((2, channels, 8, 8), 32, 3, activation="relu") for channels in (3, 32)]


def measure(layer: Layer, training: bool) -> Row:
    instance = Instance(layer, torch.float32, NCHW, training, backward=training)
    steps = instance.ours(), instance.peer("eager")
    # Short turns, since a host's speed drifts.
    turns = [[wall_time(step, calls=20, rounds=1) for step in steps] for _ in range(25)]
    ours, eager = (statistics.median(times) for times in zip(*turns, strict=True))
    return {
        "layer": str(layer),
        "mode": "forward plus backward" if training else "inference",
        "route": instance.route(),
        "ours": ours,
        "eager": eager,
        "speed-up": eager / ours,
    }


def run() -> Tables:
    cases = [(layer, training) for training in (True, False) for layer in LAYERS]
    return {"host": measure_each("Host time per call; microseconds", measure, cases)}
