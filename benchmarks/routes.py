"""Each layer on every route that can serve it, beside the planner's choice."""

import torch

import fused_conv_bn
from benchmarks.layer import NHWC, Instance, Layer
from benchmarks.networks import distinct_layers, read_networks
from benchmarks.table import Row, Tables, measure_each
from benchmarks.timing import gpu_time

ROUTES = ("folded", "recomputed", "gram", "stored", "library")


def _serves(instance: Instance) -> bool:
    try:
        instance.route()
    except RuntimeError:
        return False
    return True


def measure(layer: Layer, training: bool) -> Row:
    instance = Instance(layer, torch.bfloat16, NHWC, training, backward=training)
    chosen = instance.route()
    times: dict[str, float] = {}
    for route in ROUTES:
        with fused_conv_bn.use_route(route):
            if _serves(instance):
                times[route] = gpu_time(instance.ours(), calls=2, rounds=3)
    return {
        "layer": str(layer),
        "mode": "training" if training else "inference",
        **{route: times.get(route) for route in ROUTES},
        "chosen": chosen,
        "over best": times[chosen] / min(times.values()),
    }


def run(names: list[str] | None) -> Tables:
    layers = distinct_layers(read_networks(names))
    cases = [(layer, training) for layer in layers for training in (True, False)]
    return {"routes": measure_each("Routes, bfloat16 channels_last; microseconds", measure, cases)}
