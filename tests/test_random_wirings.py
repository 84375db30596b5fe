"""Random networks of concatenations, slices, shuffles, sums and upsampling, around small layers."""

import dataclasses
import os
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.between import conv, norm, prelu, shuffle
from tests.models import assert_same_step, twins
from tests.regions import Excitation, Twins, unit
from tests.test_between_layers import planned
from tests.test_random_graphs import first_order, random_setting, second_order, twins_of
from tests.test_region_planning import described_gpu as described_gpu

SEEDS = range(int(os.environ.get("GRAPHS", 80)))
WIDTHS = [8, 24, 32, 32, 40, 64, 64, 6, 19, 58]
SMOOTH = [nn.SiLU, nn.Mish, nn.ELU, nn.Identity]
KINKS = [nn.ReLU, nn.ReLU, nn.ReLU6, nn.LeakyReLU, lambda: prelu(1)]


class RandomWiring(nn.Module):
    """Each step reads earlier values. The last joins most of those that nothing has read."""

    def __init__(self, draw, channels, kinks):
        super().__init__()
        self.blocks, self.steps = nn.ModuleList(), []
        widths, unread = [channels], set()
        for index in range(draw.randint(4, 12)):
            source = index if draw.random() < 0.7 else draw.randrange(len(widths))
            kind, sources, setting, width = self._draw_step(draw, widths, source, index == 0)
            block = nn.Identity()
            if kind == "block":
                block, width = random_block(draw, widths[source], kinks)
            self.blocks.append(block.train(draw.random() < 0.8))
            self.steps.append((kind, sources, setting))
            unread = unread - set(sources) | {len(widths)}
            widths.append(width)
        self.exits = tuple(index for index in sorted(unread)[:-1] if draw.random() < 0.15)
        joined = tuple(sorted(unread - set(self.exits)))
        self.steps.append(("concat", joined, 0))
        width = sum(widths[index] for index in joined)
        self.blocks.append(unit(width, 32, 1) if draw.random() < 0.7 else nn.Identity())
        for parameter in self.parameters():
            parameter.requires_grad &= draw.random() < 0.9

    @staticmethod
    def _draw_step(draw, widths, source, is_first):
        width, kind = widths[source], draw.choice(["concat", "slice", "chunk", "shuffle", "sum"])
        if is_first or draw.random() < 0.45 or width < 6:
            return "block", (source,), 0, None
        if kind == "concat" and width < 150:
            sources = (source, *draw.choices(range(len(widths)), k=draw.randint(1, 2)))
            sources = sources[:: draw.choice([1, -1])]
            return kind, sources, 0, sum(widths[index] for index in sources)
        if kind == "chunk":
            half, which = -(-width // 2), draw.randint(0, 1)
            return kind, (source,), which, width - half if which else half
        if kind == "shuffle" and width % 2 == 0:
            return kind, (source,), 2, width
        if kind == "sum":
            alike = [index for index, other in enumerate(widths) if other == width]
            return kind, (source, draw.choice(alike)), 0, width
        step = 8 if width >= 16 and draw.random() < 0.7 else 1
        # Of a single channel, a later BatchNorm cancels nearly all gradients, and leaves noise.
        first = draw.randrange(0, width - 3, step)
        last = min(draw.randrange(first + max(step, 3), width + step, step), width)
        return "slice", (source,), (first, last), last - first

    def forward(self, x):
        values = [x]
        for block, (kind, sources, setting) in zip(self.blocks, self.steps, strict=True):
            y = values[sources[0]]
            if kind == "concat":
                y = torch.cat([values[index] for index in sources], 1)
            elif kind == "slice":
                y = y[:, setting[0] : setting[1]]
            elif kind == "chunk":
                y = y.chunk(2, 1)[setting]
            elif kind == "shuffle":
                y = shuffle(y, setting)
            elif kind == "sum":
                y = F.silu(y + values[sources[1]]) if sources[0] % 2 else y + values[sources[1]]
            values.append(block(y))
        return tuple(values[index] for index in (*self.exits, -1))


def random_block(draw, channels, kinks):
    """One that keeps the image's size, and its output's channels."""
    act, width, kernel = (
        draw.choice(KINKS if kinks else SMOOTH),
        draw.choice(WIDTHS),
        draw.choice([1, 3]),
    )
    kind = draw.choice(
        ["unit", "unit", "unit", "depthwise", "bare", "before", "grouped", "resized", "excited"]
    )
    if kind == "depthwise":
        layer = unit(channels, channels, 3, act, groups=channels)
        return layer if draw.random() < 0.6 else nn.Sequential(layer.conv, act()), channels
    if kind == "grouped" and channels % 8 == 0:
        groups = draw.choice([2, channels // 8, channels // 4])
        return unit(channels, channels, 3, act, groups=groups), channels
    if kind == "bare":
        return nn.Sequential(conv(channels, width, kernel, bias=draw.random() < 0.6), act()), width
    if kind == "before":
        return nn.Sequential(
            norm(channels), act(), conv(channels, width, kernel, bias=False)
        ), width
    if kind == "resized":
        grow = draw.choice([nn.Upsample(None, 2, mode) for mode in ("nearest", "bilinear")])
        grow = nn.ConvTranspose2d(width, width, 2, 2) if draw.random() < 0.3 else grow
        return nn.Sequential(unit(channels, width, 3, act, stride=2), grow), width
    layer = unit(channels, width, kernel, act)
    return nn.Sequential(layer, Excitation(width)) if kind == "excited" else layer, width


def drawn(seed, is_sharp=False):
    """A sharp one has kinks only in float32, where its input can keep clear of them."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    setting = random_setting(draw)
    if is_sharp and setting.dtype != torch.float32:
        setting = dataclasses.replace(setting, kinks=False)
    size = (
        draw.choice([3, 4]),
        draw.choice(WIDTHS),
        2 * draw.randint(3, 6),
        2 * draw.randint(3, 6),
    )
    return setting, RandomWiring(draw, size[1], setting.kinks), size, draw.random() < 0.7


def test_the_wirings_reach_every_node_in_long_programs(described_gpu):
    for seed in range(80):
        _, net, size, _ = drawn(seed)
        planned(net, size, described_gpu, trains=seed % 4 > 0)
    routes = {decision.route for each in described_gpu for decision in each.binary.decisions}
    assert routes >= {"concat", "slice", "shuffle", "upsample", "excitation", "folded", "stored"}
    assert sum(len(each.graph.nodes) >= 8 for each in described_gpu) >= 20


@pytest.mark.parametrize("seed", SEEDS[:20])
def test_a_random_wiring_on_the_cpu(seed):
    _, net, size, _ = drawn(seed)
    assert_same_step(*twins(net), torch.randn(size))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_wirings_step(seed):
    setting, net, size, input_needs_grad = drawn(seed)
    assert twins_of(setting, net, size).check_next(first_order(input_needs_grad))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", SEEDS[::3])
def test_a_random_wirings_second_order(seed):
    setting, net, size, _ = drawn(seed, is_sharp=True)
    assert twins_of(setting, net, size).check_next(second_order, same_bits=False)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", SEEDS[1::2])
def test_a_random_wirings_inference(seed):
    setting, net, size, _ = drawn(seed)
    scenario = torch.no_grad()(lambda model, input: {"outputs": model(input)})
    assert Twins(setting, net.eval(), size).check_next(scenario)
