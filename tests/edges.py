"""Small networks that each have a kind of fusion across layers, and how to see that they do."""

import contextlib
import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from unittest import mock

import torch
from torch import nn

import fused_conv_bn
from fused_conv_bn._runtime import gate
from fused_conv_bn._runtime.program import BACKWARD, FORWARD
from tests.gpus import SMALL_AMPERE, SMALL_HOPPER, Gpu
from tests.regions import Excitation, Sum, cudnn_set, forced_segments, fused_anew, unit


@dataclass(frozen=True)
class Case:
    build: Callable
    channels: int
    has: str  # Features that its programs must have,
    lacks: str = ""  # and must not.
    route: str | None = None
    same_bits: bool = True  # In forward, as its layers alone.
    batch: int = 7
    gpu: Gpu = SMALL_HOPPER
    tf32: bool = False
    family: str = ""  # That the planner prefers.

    @property
    def size(self):
        """Its last box of pixels is ragged."""
        return self.batch, self.channels, 27, 29

    @contextlib.contextmanager
    def planned(self, in_segments_of_one=False, small_gpu=True):
        facts = self.gpu.facts(dependent_launch=self.gpu.architecture >= 90)
        device_facts = (lambda *_: facts) if small_gpu else gate.device_facts
        with (
            mock.patch.multiple(gate, device_facts=device_facts, preferred_family=self.family),
            forced_segments(of_one=in_segments_of_one),
            cudnn_set(allow_tf32=self.tf32),
            fused_conv_bn.use_route(self.route) if self.route else contextlib.nullcontext(),
        ):
            yield

    def assert_features(self, programs):
        found = features(programs)
        assert found >= set(self.has.split()) and found.isdisjoint(self.lacks.split()), found


def plan(case, size=None, in_segments_of_one=False):
    """Runs it on meta tensors, for the fixture `described_gpu`."""
    trains = case.route != "folded"
    net = case.build().to("meta", torch.bfloat16, memory_format=torch.channels_last).train(trains)
    input = torch.empty(size or case.size, device="meta", dtype=torch.bfloat16)
    with case.planned(in_segments_of_one), torch.set_grad_enabled(trains):
        fused_anew(net)(input.contiguous(memory_format=torch.channels_last).requires_grad_(trains))


def features(programs):
    """The steps' names, and what the steps that fuse say of themselves."""
    found = set()
    for program in programs:
        for step in (*program.binary.steps(FORWARD), *program.binary.steps(BACKWARD)):
            found |= {step.name, *(f"{step.name}.{name}" for name, value in step.tiles if value)}
    return found


def pair(first, second):
    """Of layers, each as the arguments of `unit`."""
    return lambda: nn.Sequential(*(unit(*each[:4], **dict(*each[4:])) for each in (first, second)))


def bottleneck(channels, width, out_channels=None, act=nn.ReLU, stride=1, kernel=1):
    branch = unit(channels, width, 1, act), unit(width, width, kernel, act, stride=stride)
    last = unit(width, out_channels or channels, 1, nn.Identity)

    class Block(Sum):
        def forward(self, x):
            y = self.branch(x)
            return self.act(y + self.shortcut(x))

    shortcut = out_channels and unit(channels, out_channels, 1, nn.Identity, stride=stride)
    return Block(nn.Sequential(*branch, last), shortcut, act)


def basic(channels, act):
    branch = unit(channels, channels, 3, act), unit(channels, channels, 3, nn.Identity)
    return Sum(nn.Sequential(*branch), None, act)


def inverted(channels, width, act, **options):
    depthwise = unit(width, width, act=act, groups=width, **options)
    return nn.Sequential(unit(channels, width, 1, act), depthwise, unit(width, 32, 1, nn.Identity))


def separable(channels, out_channels, act, last, options=()):
    depthwise = unit(channels, channels, act=act, groups=channels, **dict(options))
    return nn.Sequential(depthwise, unit(channels, out_channels, 1, last))


def excited(channels, width, act, gate=nn.Sigmoid, **options):
    middle = unit(width, width, act=act, **options), Excitation(width, gate=gate)
    return nn.Sequential(unit(channels, width, 1, act), *middle, unit(width, 32, 1, nn.Identity))


def pooled(channels, width, act, pool):
    return nn.Sequential(unit(channels, width, 3, act), pool, unit(width, 40, 3, act))


def projected(channels, width, out_channels, act=nn.ReLU, stride=1, kernel=1, adds_last=False):
    """The layer beside the branch comes first, so it takes the sum, and the branch's last layer."""
    last = unit(width, out_channels, kernel, nn.Identity)
    branch = nn.Sequential(unit(channels, width, kernel, act, stride=stride), last)
    beside = act if adds_last else nn.Identity
    shortcut = unit(channels, out_channels, kernel, beside, stride=stride)
    return Sum(branch, shortcut, nn.Identity if adds_last else act)


def led(channels, width, wide, narrow, act=nn.ReLU, follower=nn.SiLU, **options):
    """A block with a shortcut, unless the input is wide, one without, and a narrowing layer."""
    first = projected(channels, width, wide, act, **options) if channels != wide else nn.Identity()
    second = Sum(
        nn.Sequential(unit(wide, width, 1, act), unit(width, wide, 1, nn.Identity)), None, act
    )
    return nn.Sequential(first, second, unit(wide, narrow, 1, follower))


def stages(stride, act=nn.ReLU):
    blocks = bottleneck(136, 24, act=act), bottleneck(136, 40, 200, act, stride)
    return nn.Sequential(*blocks, bottleneck(200, 24, act=act))


def averaged(window, act=nn.ReLU, **options):
    """A block whose shortcut begins with an average pool. The first pool leaves 24 x 24 pixels."""
    block = bottleneck(136, 40, 200, act, window)
    block.shortcut = nn.Sequential(nn.AvgPool2d(window, **options), unit(136, 200, 1, nn.Identity))
    crop = nn.MaxPool2d((4, 6), 1)
    return nn.Sequential(crop, bottleneck(136, 24, act=act), block)


def halved(channels, out_channels, kernel, options, act=nn.ReLU):
    """A strided layer, behind one that leaves 26 x 28 pixels."""
    strided = unit(channels, out_channels, kernel, nn.SiLU, **{"stride": 2, **options})
    return nn.Sequential(unit(24, channels, 2, act, padding=0), strided)


def halved_twice(channels, kernel, stride=2, pool=False):
    """A second strided layer, or a pool, reads the same value."""
    first, strided = halved(channels, 40, 3, dict(stride=stride))
    beside = unit(channels, 40, kernel, nn.Identity, stride=1 if pool else stride)
    beside = nn.Sequential(nn.AvgPool2d(stride), beside) if pool else beside
    return nn.Sequential(first, Sum(beside, nn.Sequential(strided, unit(40, 40, 1)), nn.SiLU))


def widened(width, wide, act=nn.ReLU, last=nn.ReLU):
    """The middle layer is on `gram`, between two that are not."""
    return nn.Sequential(unit(24, width, 3, act), unit(width, wide, 1, last), unit(wide, 40, 1))


def filtered(channels, out_channels, kernel, options, act=nn.ReLU, shrinks=1):
    """A layer that takes a pending input."""
    first = unit(24, channels, 1, act, stride=shrinks)
    return nn.Sequential(first, unit(channels, out_channels, kernel, nn.SiLU, **options))


class Pyramid(nn.Module):
    """A strided layer reads a value that is also part of a concatenation."""

    def __init__(self):
        super().__init__()
        self.first, self.strided = halved(72, 40, 3, {})
        self.up, self.last = nn.Upsample(scale_factor=2), unit(112, 24, 1)

    def forward(self, x):
        x = self.first(x)
        return self.last(torch.cat([self.up(self.strided(x)), x], 1))


ACTIVATIONS = [nn.Identity, nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.SiLU, nn.Hardswish, nn.GELU]
JOINS, MASKS, SUBSAMPLED = (f"dense_dgrad.{name}" for name in ("joins", "masks", "subsampled"))
SUMS = "dense_dgrad.sums merge_sums"
MULTIPLIES = "dense_dgrad.multiplies"
# The channels of a factor, and of the tensor that it multiplies.
FACTORS = {
    "narrow": (8, 24),
    "odd": (56, 136),
    "even": (64, 256),
    "two": (72, 128),
    "full": (128, 200),
}
FILTERS = {
    "wide": (136, 264, 3, {}),
    "narrow": (24, 40, 3, {}),
    "unpadded": (72, 40, 3, dict(padding=0)),
    "dilated": (72, 72, 3, dict(dilation=(3, 2), padding=(1, 4))),
    "five": (40, 24, 5, dict(padding=(4, 1))),
}
PHASES = "dense_dgrad.phases"
STRIDED_FILTERS = {
    "narrow": (24, 40, 3, {}),
    "one_box": (64, 64, 3, {}),
    "wide": (128, 264, 3, {}),
    "odd": (136, 72, 3, {}),
    "unpadded": (72, 24, 3, dict(padding=0)),
    "overpadded": (40, 72, 3, dict(padding=(2, 1))),
    "two": (72, 72, 2, dict(padding=0)),
    "four": (40, 40, 4, dict(padding=1)),
    "seven": (24, 24, 7, dict(padding=(3, 0))),
    "rows": (72, 40, 3, dict(stride=(2, 1))),
    "columns": (40, 72, 5, dict(stride=(1, 2))),
}
PENDING = {"narrow": (24, 8), "one_box": (200, 56), "half_empty": (72, 136), "deep": (712, 264)}
HALO = "store_pending.squares"
PENDING_TAPS = {
    "strided": (136, 72, 3, dict(stride=2)),
    "narrow": (24, 40, 3, dict(stride=2)),
    "odd": (72, 392, 3, dict(stride=(1, 2), padding=(2, 0))),
    "padded": (200, 128, 1, dict(padding=(1, 2)), nn.ReLU6),
    "dilated": (64, 128, 5, dict(stride=2, dilation=(3, 2), padding=(1, 7)), nn.ReLU6),
    "small": (128, 128, 3, {}, nn.ReLU, 5),
}
PENDING_HALOS = {
    "in_turns": (64, 64, 3, {}),
    "shallow": (24, 40, 3, {}, nn.ReLU6),
    "wide": (56, 128, 3, dict(padding=(2, 0))),
    "half_empty": (40, 136, 3, dict(padding=0)),
    "deep": (136, 56, 3, {}, nn.ReLU6),
    "dilated": (72, 40, 3, dict(dilation=(3, 2), padding=(1, 4))),
    "five": (40, 24, 5, dict(padding=(4, 1))),
    "low": (64, 64, 3, {}, nn.ReLU, 2),
}
DEPTHWISE = (200, 3, 1, 1), (192, 3, 2, 2), (136, 5, 1, (0, 4)), (264, 5, 2, 2)
SHORTCUT = "eval_with_shortcut"
EXCITATION = "excitation.pending excitation_backward.sums"
PROJECTIONS = {
    "narrow": (24, 32, 40),
    "wide": (64, 64, 256, nn.ReLU6),
    "deep": (328, 200, 136, nn.Identity, 2),
    "added_last": (72, 24, 200, nn.ReLU, 1, 1, True),
}

BY_COST = Case(
    lambda: nn.Sequential(
        bottleneck(256, 64, kernel=3), bottleneck(256, 128, 512, stride=2, kernel=3)
    ),
    256,
    f"{SUMS} {SUBSAMPLED} {MASKS} {MULTIPLIES}",
    "add scatter",
)
HOPPER_CASES = {
    **{
        f"sums-{act.__name__}": Case(
            pair((24, 72, 3, act), (72, 40, 3, act)), 24, SUMS, route="stored"
        )
        for act in ACTIVATIONS
    },
    **{
        f"sums-{name}": Case(
            pair((24, channels, 3, nn.ReLU), (channels, out, kernel, nn.SiLU, options)),
            24,
            SUMS,
            route="stored",
        )
        for name, (channels, out, kernel, options) in FILTERS.items()
    },
    **{
        f"phases-{name}": Case(
            functools.partial(halved, *layer, act), 24, f"{PHASES} {SUMS}", route="stored"
        )
        for (name, layer), act in zip(STRIDED_FILTERS.items(), itertools.cycle(ACTIVATIONS))
    },
    **{
        f"phases-join-{name}": Case(
            functools.partial(halved_twice, *options),
            24,
            f"{PHASES} {JOINS} {has}",
            "add scatter average_pool_backward",
            route="stored",
        )
        for name, options, has in (
            ("narrow", (24, 3), ""),
            ("odd", (136, 3), ""),
            ("first", (136, 1), SUBSAMPLED),
            ("first_column", (24, 1, (1, 2)), SUBSAMPLED),
            ("cells", (72, 1, 2, True), SUBSAMPLED),
        )
    },
    "phases-gap": Case(Pyramid, 24, f"{PHASES} {JOINS}", "add", route="stored"),
    "sums-gram": Case(
        pair((24, 40, 3, nn.SiLU), (40, 200, 1, nn.ReLU)), 24, f"{SUMS} gram_product", "sums"
    ),
    **{
        f"pending-{name}-{act.__name__}": Case(
            pair((24, channels, 1, act), (channels, out, 1, nn.SiLU)),
            24,
            f"store_pending {SUMS}",
            route="stored",
        )
        for name, (channels, out) in PENDING.items()
        for act in (nn.ReLU, nn.ReLU6)
    },
    **{
        f"covariance-{channels}": Case(
            pair((24, channels, 3, act), (channels, 512, 1, nn.ReLU)),
            24,
            "covariance.finishes",
            batch=21,
        )
        for channels, act in ((40, nn.ReLU6), (64, nn.ReLU), (72, nn.ReLU), (128, nn.ReLU6))
    },
    **{
        f"{form}-{name}": Case(functools.partial(filtered, *layer), 24, has, lacks, route="stored")
        for form, layers, has, lacks in (
            ("taps", PENDING_TAPS, "store_pending", HALO),
            ("halo", PENDING_HALOS, HALO, ""),
        )
        for name, layer in layers.items()
    },
    **{
        f"unsaved-{width}": Case(
            functools.partial(widened, width, wide, act),
            24,
            "dense_dgrad.pending dense_dgrad.pending_factor",
            "apply.remakes gradient.remakes gram_product",
            batch=21,
            family="dense",
        )
        for width, wide, act in (
            (24, 200, nn.ReLU6),
            (64, 256, nn.ReLU),
            (72, 456, nn.ReLU),
            (128, 512, nn.ReLU6),
        )
    },
    "unsaved-narrow": Case(
        functools.partial(widened, 16, 64),
        24,
        "dense_dgrad.pending dense_dgrad.pending_factor",
        batch=64,
        family="dense",
    ),
    "unsaved-stacked": Case(
        functools.partial(widened, 24, 144, last=nn.Identity),
        24,
        "dense_dgrad.pending dense_dgrad.stacked gram_product",
        batch=64,
        family="dense",
    ),
    "pending-strided": Case(
        pair((24, 72, 1, nn.ReLU), (72, 136, 1, nn.SiLU, dict(stride=2))),
        24,
        "store_pending",
        route="stored",
    ),
    **{
        f"mask-{act.__name__}": Case(
            pair((24, 200, 1, act), (200, 40, 1, act)), 24, MASKS, route="gram"
        )
        for act in (nn.ReLU, nn.ReLU6)
    },
    **{
        f"multiplies-gradient-{name}": Case(
            pair((factor, channels, 1, nn.ReLU6), (channels, 136, 1, nn.SiLU)),
            factor,
            f"{MASKS} {MULTIPLIES}",
            route="gram",
        )
        for name, (factor, channels) in FACTORS.items()
    },
    **{
        f"multiplies-input-{name}": Case(
            pair((24, channels, 1, act), (channels, factor, 1, nn.SiLU)),
            24,
            f"{SUMS} {MULTIPLIES} reduce_wgrad",
            route="stored",
        )
        for (name, (factor, channels)), act in zip(
            FACTORS.items(), itertools.cycle([nn.ReLU6, nn.ReLU])
        )
    },
    **{
        f"multiplies-stacked-{channels}": Case(
            pair((24, channels, 1, nn.ReLU6), (channels, factor, 1, nn.Identity)),
            24,
            f"{MULTIPLIES} dense_dgrad.stacked reduce_wgrad",
            route="stored",
            batch=8,
        )
        for channels, factor in ((32, 16), (144, 24), (24, 40))
    },
    "multiplies-joined": Case(
        lambda: stages(2), 136, f"{JOINS} {SUBSAMPLED} {MULTIPLIES}", "add", route="gram"
    ),
    "multiplies-not": Case(
        pair((136, 200, 1, nn.ReLU), (200, 40, 1, nn.ReLU)), 136, MASKS, MULTIPLIES, route="gram"
    ),
    "join": Case(lambda: bottleneck(136, 24, act=nn.SiLU), 136, JOINS, "add", route="gram"),
    "join-3x3": Case(lambda: basic(72, nn.SiLU), 72, JOINS, "add", route="stored"),
    "join-mask": Case(lambda: stages(1), 136, f"{JOINS} {MASKS}", "add", route="gram"),
    **{
        f"subsampled-{stride}": Case(
            lambda stride=stride: stages(stride), 136, f"{SUBSAMPLED} {MASKS}", "add", route="gram"
        )
        for stride in (2, (1, 2), (3, 1), 8)
    },
    **{
        f"cells-{window}": Case(
            functools.partial(averaged, window, **options),
            136,
            f"{SUBSAMPLED} {MASKS}",
            "add average_pool_backward",
            route="gram",
        )
        for window, options in ((2, {}), ((3, 1), {}), ((1, 4), dict(divisor_override=3)), (8, {}))
    },
    "subsampled-stored": Case(
        lambda: stages(2, nn.LeakyReLU), 136, SUBSAMPLED, "add", route="stored"
    ),
    **{
        f"shortcut-{name}": Case(
            functools.partial(projected, *widths), widths[0], SHORTCUT, route="gram"
        )
        for name, widths in PROJECTIONS.items()
    },
    **{
        f"stacked-{name}": Case(build, 24, has, route=route, batch=8)
        for name, build, has, route in (
            (
                "pending",
                pair((24, 24, 1, nn.ReLU6), (24, 24, 1, nn.SiLU)),
                f"store_pending.stacked dense_dgrad.stacked {SUMS}",
                "stored",
            ),
            (
                "odd",
                pair((24, 72, 1, nn.ReLU), (72, 24, 1, nn.Identity)),
                f"store_pending.stacked dense_dgrad.stacked {SUMS}",
                "stored",
            ),
            (
                "join",
                lambda: bottleneck(24, 40, act=nn.SiLU),
                f"dense_dgrad.stacked {JOINS}",
                "gram",
            ),
        )
    },
    **{
        f"stacked-expansion-{act.__name__}": Case(
            functools.partial(inverted, 16, 96, act, kernel=3),
            16,
            f"eval.stacked gram_product {has}",
            "derivative",
            same_bits=act is nn.ReLU6,
            batch=200,
            family="dense",
        )
        for act, has in ((nn.ReLU6, "depthwise_gradients.masks"), (nn.SiLU, "store.pending"))
    },
    "by_cost": replace(BY_COST, family="dense"),
    "remade-gram": Case(
        pair((24, 72, 1, nn.ReLU6), (72, 40, 1, nn.SiLU)), 24, "eval.remakes", route="gram"
    ),
    "remade-by_pass": Case(
        pair((24, 72, 3, nn.ReLU6), (72, 40, 3, nn.SiLU)), 24, "gradient.remakes", route="stored"
    ),
    **{
        f"gates-{act.__name__}-{kernel}-{stride}": Case(
            functools.partial(
                excited, 32, width, act, gate, kernel=kernel, stride=stride, groups=width
            ),
            32,
            f"{EXCITATION} depthwise_gradients.gates",
            "excitation_gradient",
            same_bits=False,
            # With the resident kernel the first layer would take another route than it does
            # alone, and so find other masks.
            family="dense" if act is nn.ReLU else "",
        )
        for width, act, gate, kernel, stride in (
            (72, nn.SiLU, nn.Sigmoid, 3, 1),
            (264, nn.Hardswish, nn.Hardsigmoid, 5, 2),
            (40, nn.ReLU, nn.Sigmoid, 5, 1),
            (96, nn.GELU, nn.Sigmoid, 3, 2),
        )
    },
    "remade-alone": Case(
        lambda: nn.Sequential(unit(24, 40), Sum(unit(40, 40, groups=40))),
        24,
        "apply.remakes",
        route="stored",
    ),
    **{
        f"{form}-{act.__name__}-{kernel}-{stride}": Case(
            functools.partial(
                inverted, 32, width, act, kernel=kernel, stride=stride, padding=padding
            ),
            32,
            f"store.pending {has}",
            "derivative",
            route,
            same_bits=act in (nn.ReLU, nn.ReLU6),
            batch=7 if route else 99,  # Too large for the L2 cache, so that the Gram route wins.
        )
        for form, has, route, acts in (
            (
                "finished",
                "depthwise_gradients.sums",
                "stored",
                [nn.ReLU, nn.SiLU, nn.SiLU, nn.GELU],
            ),
            ("activated", "gram_product", None, [nn.SiLU, nn.GELU, nn.SiLU, nn.SiLU]),
        )
        for act, (width, kernel, stride, padding) in zip(acts, DEPTHWISE, strict=True)
    },
    **{
        f"depthwise-{act.__name__}-{kernel}-{stride}": Case(
            functools.partial(inverted, 32, 192, act, kernel=kernel, stride=stride),
            32,
            f"depthwise_gradients.masks store_pending {SUMS}",
            "derivative",
        )
        for act, kernel, stride in (
            (nn.ReLU6, 3, 1),
            (nn.ReLU6, 3, 2),
            (nn.ReLU, 5, 1),
            (nn.ReLU, 5, 2),
        )
    },
}
PORTABLE_CASES = {
    f"two_shares-{act.__name__}": Case(
        lambda act=act: nn.Sequential(unit(24, 24), basic(24, act), basic(24, act)),
        24,
        "sums.joins",
        route="library",
    )
    for act in (nn.ReLU, nn.ReLU6, nn.LeakyReLU)
}
PORTABLE_CASES["excitation"] = Case(
    lambda: excited(20, 24, nn.ReLU),
    20,
    f"{EXCITATION} excitation_gradient gradient.remakes",
    route="library",
)
CASES = HOPPER_CASES | PORTABLE_CASES
# The moments of a pending 5x5 layer, and of a chained one, add up in another order than alone. The
# masks behind them then differ here and there, and only the oracle can judge them.
ORACLE_CASES = {
    "finished-ReLU6-5-1": Case(
        lambda: inverted(32, 136, nn.ReLU6, kernel=5, padding=(0, 4)),
        32,
        "store.pending depthwise_gradients.sums",
        route="stored",
    ),
    "by_cost-chained": replace(BY_COST, has=f"{BY_COST.has} store_with_leader"),
}
# Of values that round to one, these pools take the largest and a pool alone takes the first.
POOL_CASES = {
    "stem": Case(
        lambda: pooled(3, 40, nn.ReLU, nn.MaxPool2d(4, 2, 1)),
        3,
        f"max_pool.pending max_pool.sums {SUMS} thin_wgrad",
        "thin_sums",
        "stored",
    ),
    "wide": Case(
        lambda: pooled(24, 264, nn.ReLU6, nn.MaxPool2d(2)), 24, "max_pool.pending max_pool.sums"
    ),
}
# Their input needs no gradient.
STEM_CASES = {
    f"stem-{act.__name__}-{stride}": Case(
        pair((3, width, 3, act, dict(stride=2)), (width, width, 3, act, depthwise)),
        3,
        "store.pending depthwise_gradients.sums thin_wgrad",
        "thin_sums eval",
    )
    for act, width, stride in ((nn.ReLU6, 32, 1), (nn.SiLU, 40, 2), (nn.Hardswish, 16, 1))
    for depthwise in [dict(groups=width, stride=stride)]
}
EXPANSION_CASES = {
    f"{channels}-{width}-{act.__name__}-{kernel}-{stride}": Case(
        functools.partial(inverted, channels, width, act, kernel=kernel, stride=stride, **options),
        channels,
        "eval_with_expansion",
        route="folded",
    )
    for channels, width, act, kernel, stride, options in (
        (16, 96, nn.ReLU6, 3, 2, {}),
        (24, 144, nn.ReLU6, 3, 1, {}),
        (8, 24, nn.ReLU, 3, 1, dict(padding=2)),
        (40, 248, nn.SiLU, 5, 1, {}),
        (112, 200, nn.Hardswish, 5, 2, dict(padding=(0, 4))),
        (32, 40, nn.Identity, 3, 2, dict(padding=0)),
    )
}
PROJECTION_CASES = {
    name: Case(
        functools.partial(separable, *layers), layers[0], "eval_with_depthwise", route="folded"
    )
    for name, layers in {
        "narrow": (32, 16, nn.ReLU6, nn.Identity),
        "least": (24, 8, nn.ReLU, nn.ReLU),
        "odd": (136, 24, nn.SiLU, nn.Identity, dict(padding=2)),
        "strided": (96, 40, nn.Hardswish, nn.Identity, dict(stride=2)),
        "unpadded": (56, 56, nn.Identity, nn.ReLU, dict(stride=2, padding=0)),
        "widening": (40, 200, nn.GELU, nn.LeakyReLU),
        "deep": (392, 72, nn.ReLU, nn.Identity),
    }.items()
} | {
    f"added-{name}": Case(build, 40, "eval_with_depthwise", route="folded")
    for name, build in {
        "linear": lambda: Sum(separable(40, 40, nn.ReLU6, nn.Identity)),
        "before": lambda: Sum(separable(40, 40, nn.SiLU, nn.Identity), None, nn.ReLU),
        "after": lambda: Sum(separable(40, 40, nn.ReLU, nn.ReLU6)),
        # Behind a layer of its own, the output overwrites the residual.
        "in_place": lambda: nn.Sequential(
            unit(40, 24),
            Sum(nn.Sequential(unit(24, 72), separable(72, 24, nn.ReLU, nn.Identity))),
            unit(24, 24),
        ),
    }.items()
}
INFERENCE_CASES = {
    name: Case(functools.partial(projected, *widths), widths[0], SHORTCUT, route="folded")
    for name, widths in {**PROJECTIONS, "3x3": (40, 56, 136, nn.SiLU, 2, 3)}.items()
}
LEADER = "eval_with_leader"
LEADER_CASES = {
    name: Case(build, channels, has, route="folded")
    for name, channels, build, has in (
        ("even", 64, lambda: led(64, 64, 256, 128), f"{LEADER} {LEADER}.shortcut"),
        ("ragged", 40, lambda: led(40, 24, 136, 72, nn.ReLU6), f"{LEADER}.shortcut"),
        ("strided", 24, lambda: led(24, 56, 200, 8, stride=2), f"{LEADER}.shortcut"),
        ("added_last", 56, lambda: led(56, 40, 72, 24, adds_last=True), f"{LEADER}.shortcut"),
        ("argument", 104, lambda: led(104, 48, 104, 96, follower=nn.Identity), LEADER),
        ("bare", 24, pair((24, 520, 1, nn.ReLU6, dict(stride=2)), (520, 40, 1, nn.GELU)), LEADER),
        (
            "inverted",
            24,
            lambda: Sum(pair((24, 96, 1, nn.ReLU), (96, 24, 1, nn.Identity))()),
            LEADER,
        ),
    )
}
RESIDENT_GRAM_CASES = {
    f"{name}-{gpu.architecture}": Case(
        build, channels, f"covariance {has}", batch=63, gpu=gpu, family="resident"
    )
    for name, channels, build, has in (
        ("clamped", 24, lambda: inverted(24, 144, nn.ReLU6), "eval.holds_input"),
        ("thin", 16, lambda: inverted(16, 96, nn.ReLU, stride=2), "eval.holds_input"),
        ("smooth", 40, lambda: inverted(40, 232, nn.SiLU), "eval.holds_input"),
        ("deep", 72, lambda: inverted(72, 192, nn.ReLU6), "eval.resident"),
        ("added", 136, lambda: bottleneck(136, 24, act=nn.Identity), "eval.holds_input"),
    )
    for gpu in (SMALL_AMPERE, SMALL_HOPPER)
    if name != "deep" or gpu is SMALL_AMPERE
}
CHAINS = {
    "even": (256, functools.partial(led, 256, 64, 256, 128)),
    "widest": (512, functools.partial(led, 512, 256, 512, 256)),
    "ragged": (136, functools.partial(led, 136, 24, 136, 72, nn.ReLU6)),
    "three_boxes": (328, functools.partial(led, 328, 72, 328, 136, follower=nn.GELU)),
    "one_box": (56, functools.partial(led, 56, 24, 56, 8, follower=nn.Identity)),
    "bare": (24, pair((24, 520, 1, nn.ReLU6), (520, 40, 1, nn.ReLU))),
    "inverted": (24, lambda: Sum(pair((24, 96, 1, nn.ReLU), (96, 24, 1, nn.Identity))())),
}
CHAINED_INFERENCE_CASES = {
    name: Case(build, channels, f"{LEADER}.chained", route="folded", family="chained")
    for name, (channels, build) in CHAINS.items()
}
CHAINED_TRAINING_CASES = {
    name: Case(build, channels, "store_with_leader.masks", batch=21, family="chained")
    for name, (channels, build) in CHAINS.items()
    if name != "one_box"  # Its leader would not be on `gram`.
}
# The same networks on mma.sync. With their routes forced, they must fuse as they do on Hopper.
MMA_CASES = {
    f"{name}-mma": replace(case, gpu=SMALL_AMPERE)
    for name, case in (HOPPER_CASES | INFERENCE_CASES).items()
    if (case.route or name.startswith("covariance"))
    and not name.startswith(("finished", "phases", "taps", "halo"))
    and not name.endswith(("-two", "-full", "stacked-24", "stacked-144"))
}
TF32_CASES = {
    f"{name}-tf32": replace(case, tf32=True)
    for name, case in MMA_CASES.items()
    if not name.startswith(("remade-alone", "stacked-odd", "stacked-join", "multiplies"))
}
HOPPER_TF32_CASES = {
    f"{name}-hopper": replace(case, gpu=SMALL_HOPPER)
    for name, case in TF32_CASES.items()
    if not name.startswith("stacked-pending")
}
# Alone, its last layer would take squares, which add up more than 64 channels in another order.
DEEP_PROJECTION = Case(lambda: projected(40, 72, 136, nn.SiLU, 2, 3), 40, SHORTCUT, route="folded")
