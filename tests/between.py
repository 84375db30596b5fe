"""Small networks with what stands between layers: a few of each kind that regions take."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

from tests.models import randomized
from tests.regions import Excitation, Sum, unit


class Wired(nn.Module):
    """Calls `wiring(x, *children)`."""

    def __init__(self, wiring, *children):
        super().__init__()
        self.wiring, self.parts = wiring, nn.ModuleList(children)

    def forward(self, x):
        return self.wiring(x, *self.parts)


def conv(in_channels, out_channels, kernel=3, **options):
    return nn.Conv2d(in_channels, out_channels, kernel, padding=kernel // 2, **options)


def norm(channels, kind=nn.BatchNorm2d):
    return randomized(kind(channels))


def prelu(count):
    module = nn.PReLU(count)
    nn.init.uniform_(module.weight, -0.3, 0.6)
    return module


def side_by_side(x, last, *branches):
    return last(torch.cat([branch(x) for branch in branches], 1))


def inception(*widths, channels=32):
    branches = [unit(channels, width, 1 + index % 2 * 2) for index, width in enumerate(widths)]
    return Wired(side_by_side, unit(sum(widths), 32, 1), *branches)


def cross_stage(x, first, last, *blocks):
    parts = list(first(x).chunk(2, 1))
    parts.extend(block(parts[-1]) for block in blocks)
    return last(torch.cat(parts, 1))


def cross_stage_block(half=32, count=2):
    blocks = [Sum(nn.Sequential(unit(half, half), unit(half, half))) for _ in range(count)]
    return Wired(cross_stage, unit(32, 2 * half, 1), unit((2 + count) * half, 32, 1), *blocks)


def densely(x, first, last, *layers):
    features = [first(x)]
    for layer in layers:
        features.append(layer(torch.cat(features, 1)))
    return last(torch.cat(features, 1))


def dense_block(act=nn.ReLU, growth=32, count=3):
    def layer(channels):
        squeezed = unit(channels, 64, 1, act)
        return nn.Sequential(norm(channels), act(), squeezed, conv(64, growth, bias=False))

    widths = [64 + growth * index for index in range(count + 1)]
    last = nn.Sequential(norm(widths[-1]), act(), conv(widths[-1], 32, 1, bias=False))
    return Wired(densely, unit(32, 64, 1, act), last, *map(layer, widths[:-1]))


def shuffle(x, groups):
    batch, channels, height, width = x.size()
    x = x.view(batch, groups, channels // groups, height, width)
    return torch.transpose(x, 1, 2).contiguous().view(batch, channels, height, width)


def shuffled_halves(x, branch):
    kept, other = x.chunk(2, dim=1)
    return shuffle(torch.cat((kept, branch(other)), dim=1), 2)


def shuffle_units(half):
    def one():
        depthwise = unit(half, half, 3, nn.Identity, groups=half)
        return Wired(shuffled_halves, nn.Sequential(unit(half, half, 1), depthwise))

    return nn.Sequential(unit(32, 2 * half, 1), one(), one(), unit(2 * half, 32, 1))


def shuffled_in_three(x, first, last):
    y = first(x)
    groups = y.reshape(y.shape[0], 3, -1, y.size(2), y.size(3)).permute(0, 2, 1, 3, 4)
    return last(groups.reshape(y.shape[0], -1, y.size(2), y.size(3)))


def overlapping(x, first, left, right):
    y = first(x)
    return left(y[:, :40]) + right(y[:, 24:-8, :, :])


def split_and_dropped(x, first, middle, last):
    kept, _, other = torch.split(first(x), [16, 5, 27], 1)
    return last(torch.cat((middle(other), kept, kept), 1))


def halves_of_the_input(x, left, right):
    first, second = x.split(16, dim=1)
    return torch.cat((left(second), right(first), x), 1)


def summed(x, first, second, third, last):
    a, b, c = first(x), second(x), third(x)
    both = a + b
    return last(F.silu(both + (b + c)) + F.relu(both) + (a + a))


def u_shaped(x, down, deep, up, last):
    skip = down(x)
    return last(torch.cat((skip, up(deep(skip))), 1))


def u_net(up, deep_channels=32):
    deep = unit(32, deep_channels, stride=2)
    return Wired(u_shaped, unit(32, 32), deep, up, unit(32 + deep_channels, 32))


def resized_like(x, first, last):
    return last(F.interpolate(first(x), x.shape[2:], mode="bilinear", align_corners=False))


def pyramid(x, first, local, whole, last):
    y = first(x)
    near = local(y)
    size = y.shape[-2:]
    return last(torch.cat((near, F.interpolate(whole(y), size, mode="bilinear")), 1))


def between(*middle, width=32):
    return nn.Sequential(unit(32, width, 1), *middle, unit(width, 32, 1))


def of_rank(rank, *layers):
    """Each is its channels, kernel and options."""
    kinds = getattr(nn, f"Conv{rank}d"), getattr(nn, f"BatchNorm{rank}d")
    parts = []
    for in_channels, out_channels, kernel, options in layers:
        parts += (
            kinds[0](in_channels, out_channels, kernel, **options),
            norm(out_channels, kinds[1]),
        )
        parts.append(nn.SiLU())
    return nn.Sequential(*parts)


@dataclass(frozen=True)
class Case:
    build: Callable[[], nn.Module]
    routes: str = ""  # Of nodes that must be among the programs'.
    size: tuple = (3, 32, 10, 14)
    kinks: bool = False
    programs: int = 1  # At most, in inference.


SAME, PADDED = dict(padding="same"), dict(padding=1)
VOLUME = (2, 24, 5, 6, 7)
CASES = {
    "concat": Case(lambda: inception(32, 64, 24), "concat"),
    "concat-odd": Case(lambda: inception(19, 32, 7), "concat"),
    "concat-last": Case(
        lambda: Wired(side_by_side, nn.Identity(), unit(32, 24), unit(32, 40, 1), nn.Identity()),
        "concat",
    ),
    "cross_stage": Case(cross_stage_block, "slice concat"),
    "cross_stage-odd": Case(lambda: cross_stage_block(21, 1), "slice concat"),
    "dense": Case(dense_block, "concat", kinks=True),
    "dense-smooth": Case(lambda: dense_block(nn.SiLU, 12), "concat"),
    "shuffle": Case(lambda: shuffle_units(32), "slice shuffle"),
    "shuffle-odd": Case(lambda: shuffle_units(29), "slice shuffle"),
    "shuffle-three": Case(lambda: Wired(shuffled_in_three, unit(32, 48), unit(48, 32)), "shuffle"),
    "slices": Case(lambda: Wired(overlapping, unit(32, 64), unit(40, 32), unit(32, 32)), "slice"),
    "split": Case(
        lambda: Wired(split_and_dropped, unit(32, 48), unit(27, 8), unit(40, 32)), "slice concat"
    ),
    "split-input": Case(
        lambda: Wired(halves_of_the_input, unit(16, 24), unit(16, 8)), "slice concat"
    ),
    "sums": Case(lambda: Wired(summed, *(unit(32, 32, 1) for _ in range(4))), kinks=True),
    "bare_norm": Case(lambda: between(nn.AvgPool2d(2), norm(32), nn.AvgPool2d(1))),
    "nearest": Case(lambda: u_net(nn.Upsample(scale_factor=2)), "upsample concat"),
    "pyramid": Case(
        lambda: Wired(
            pyramid,
            unit(32, 32, 1),
            unit(32, 24),
            nn.Sequential(nn.AdaptiveAvgPool2d(1), conv(32, 24, 1), nn.SiLU()),
            unit(48, 32, 1),
        ),
        "mean upsample concat",
        (3, 32, 33, 17),
        programs=2,
    ),
    "nearest-odd": Case(lambda: between(nn.Upsample((23, 31)), width=13), "upsample"),
    "bilinear": Case(lambda: u_net(nn.Upsample(scale_factor=2, mode="bilinear"), 20), "upsample"),
    "bilinear-corners": Case(lambda: between(nn.UpsamplingBilinear2d((47, 15))), "upsample"),
    "bilinear-factor": Case(lambda: between(nn.Upsample(None, (1.7, 3), "bilinear")), "upsample"),
    "bilinear-like": Case(
        lambda: Wired(resized_like, unit(32, 24, stride=3), unit(24, 32)), "upsample", programs=2
    ),
    "transposed": Case(lambda: u_net(nn.ConvTranspose2d(32, 32, 2, 2)), "library concat"),
    "transposed-norm": Case(
        lambda: between(nn.ConvTranspose2d(32, 20, 3, 2, 1, 1), norm(20), nn.SiLU(), conv(20, 32)),
        "library",
    ),
    "transposed-groups": Case(
        lambda: between(nn.ConvTranspose2d(32, 32, 4, 2, 1, groups=32), norm(32)), "library"
    ),
    "head": Case(lambda: nn.Sequential(unit(32, 64), conv(64, 21, 1))),
    "folded-relu": Case(
        lambda: nn.Sequential(
            conv(32, 64),
            nn.ReLU(True),
            conv(64, 64, groups=64),
            nn.ReLU6(),
            Sum(conv(64, 64, 1), None, nn.ReLU),
            conv(64, 32),
            nn.ReLU(),
        ),
        kinks=True,
    ),
    "folded-leaky": Case(
        lambda: nn.Sequential(
            conv(32, 32),
            nn.LeakyReLU(0.2),
            Sum(nn.Sequential(conv(32, 32, groups=32), nn.LeakyReLU())),
            Sum(nn.Sequential(conv(32, 32), nn.ReLU())),
        ),
        kinks=True,
    ),
    "folded-smooth": Case(
        lambda: nn.Sequential(
            conv(32, 48, 1),
            nn.SiLU(),
            conv(48, 48, 5, groups=48),
            nn.GELU(),
            Excitation(48),
            Sum(conv(48, 48), None, nn.Mish),
        ),
        "excitation",
    ),
    "folded-thin": Case(
        lambda: nn.Sequential(
            conv(3, 16),
            nn.ReLU(),
            conv(16, 12),
            nn.SiLU(),
            conv(12, 8),
            conv(8, 24, bias=False),
            nn.ReLU(),
        ),
        size=(3, 3, 12, 17),
        kinks=True,
    ),
    "separable": Case(
        lambda: between(
            conv(32, 32, groups=32, bias=False), unit(32, 32, 1), conv(32, 32, 5, groups=32)
        )
    ),
    "odd": Case(
        lambda: between(
            unit(27, 27, groups=27), Excitation(27), unit(27, 58, 1), unit(58, 27), width=27
        ),
        "excitation",
    ),
    "odd-pools": Case(
        lambda: nn.Sequential(
            unit(32, 21, 3, nn.ReLU),
            nn.MaxPool2d(3, 2, 1),
            norm(21),
            nn.AvgPool2d(2),
            unit(21, 37, 1),
            nn.AdaptiveAvgPool2d(1),
        ),
        "max_pool average_pool mean",
        kinks=True,
    ),
    "mish-elu": Case(
        lambda: between(
            unit(32, 96, 1, nn.Mish),
            unit(96, 96, 3, lambda: nn.ELU(0.7), groups=96),
            unit(96, 32, 1, nn.ELU),
        )
    ),
    "prelu": Case(
        lambda: between(
            unit(32, 27, 1, lambda: prelu(27)),
            unit(27, 27, 3, lambda: prelu(1), groups=27),
            conv(27, 32),
            prelu(32),
            Sum(unit(32, 32, 3, nn.Identity), None, lambda: prelu(32)),
        ),
        kinks=True,
    ),
    "1d": Case(
        lambda: of_rank(
            1,
            (3, 32, 7, dict(stride=2)),
            (32, 32, 4, SAME),
            (32, 32, 9, dict(groups=32)),
            (32, 45, 3, dict(dilation=2)),
        ),
        size=(3, 3, 101),
    ),
    "3d": Case(
        lambda: of_rank(
            3,
            (24, 32, 3, PADDED),
            (32, 32, 3, dict(groups=32, padding=1)),
            (32, 21, 2, dict(stride=(1, 2, 2))),
        ),
        size=VOLUME,
    ),
    "3d-factorised": Case(
        lambda: of_rank(
            3,
            (24, 45, (1, 3, 3), SAME),
            (45, 32, (3, 1, 1), SAME),
            (32, 64, 1, {}),
            (64, 64, (1, 3, 3), dict(groups=64)),
            (64, 64, (2, 1, 1), dict(groups=64)),
            (64, 32, 1, dict(stride=(2, 1, 1))),
        ),
        size=VOLUME,
    ),
    "3d-stem": Case(
        lambda: of_rank(3, (3, 16, (1, 3, 3), {}), (16, 24, (3, 1, 1), {})), size=(2, 3, 5, 9, 8)
    ),
}
