"""Each layer on every route that can serve it, beside the planner's choice."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

import fused_conv_bn
from benchmarks.driver import Row
from benchmarks.layer import NHWC, Instance, Layer
from benchmarks.networks import distinct_layers, read_networks
from benchmarks.run import Run
from benchmarks.timing import Step, columns, gpu_times_in_turns
from fused_conv_bn import _zoo as zoo

ROUTES = ("folded", "recomputed", "gram", "stored", "library")
# The planner's constants were fitted neither to these networks nor to this batch.
UNSEEN_MODELS, UNSEEN_BATCH = ["mnasnet1_3", "cspdarknet53"], 96


def _on_route(route: str, step: Step) -> Step:
    def forced() -> object:
        with fused_conv_bn.use_route(route):
            return step()

    return forced


def measure(layer: Layer, training: bool) -> Row:
    """The chosen route is not forced, since a forced one takes our kernels at any cost."""
    instance = Instance(layer, torch.bfloat16, NHWC, training, backward=training)
    chosen, step = instance.route(), instance.ours()
    forced = {route: _on_route(route, step) for route in filter(instance.can_take, ROUTES)}
    times = gpu_times_in_turns(forced | {chosen: step}, calls=2, rounds=5)
    medians = columns(times)
    return {
        "layer": str(layer),
        "mode": "training" if training else "inference",
        **dict.fromkeys(ROUTES),
        **medians,
        "chosen": chosen,
        "over best": medians[chosen] / min(medians[route] for route in times),
    }


def layers_of(name: str, batch: int, size: int) -> list[Layer]:
    """A model's distinct square convolutions, each before a BatchNorm and ReLU."""
    found: dict[Layer, None] = {}

    def note(conv: nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        assert isinstance(conv, nn.Conv2d)
        pairs = conv.kernel_size, conv.stride, conv.padding, conv.dilation
        if all(len(pair) == 2 and pair[0] == pair[1] for pair in pairs):
            kernel, stride, padding, dilation = (int(pair[0]) for pair in pairs)
            shape: Any = tuple(inputs[0].shape)
            window = kernel, stride, padding, dilation
            found[Layer(shape, conv.out_channels, *window, conv.groups, "relu")] = None

    model, sample = zoo.create(name, size)
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            module.register_forward_pre_hook(note)
    model.to("meta").eval()(torch.empty(batch, *sample, device="meta"))
    return list(found)


def _run(run: Run, table: str, layers: Sequence[Layer]) -> None:
    cases = [(layer, training) for layer in layers for training in (True, False)]
    run.measure(table, "Routes, bfloat16 channels_last; microseconds", measure, cases)


def run(run: Run, names: list[str] | None) -> None:
    _run(run, "routes", list(distinct_layers(read_networks(names))))


def run_unseen(run: Run, names: Sequence[str], batch: int, size: int) -> None:
    layers = dict.fromkeys(layer for name in names for layer in layers_of(name, batch, size))
    _run(run, "unseen", list(layers))
