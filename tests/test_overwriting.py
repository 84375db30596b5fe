"""An output takes the place of a residual that nothing reads afterwards."""

import pytest
import torch
from torch import nn

import fused_conv_bn
from fused_conv_bn._runtime.program import FORWARD
from tests.between import Wired
from tests.edges import Case, bottleneck
from tests.gpus import SMALL_AMPERE, SMALL_HOPPER
from tests.regions import Setting, Sum, Twins, fused_anew, infer, unit
from tests.test_region_planning import described_gpu as described_gpu

WIDE = 136


def blocks():
    inner = (bottleneck(WIDE, 24, kernel=3) for _ in range(3))
    return nn.Sequential(unit(24, WIDE), *inner, unit(WIDE, 24, stride=2))


def read_again(x, first, inner, outer, last):
    y = first(x)
    return last(outer(inner(y)) + y)


NETWORKS = {
    "blocks": blocks,
    "own_input": lambda: nn.Sequential(unit(24, WIDE), Sum(unit(WIDE, WIDE)), unit(WIDE, 24)),
    "read_again": lambda: Wired(
        read_again,
        unit(24, WIDE),
        bottleneck(WIDE, 24),
        unit(WIDE, WIDE, 1, nn.Identity),
        unit(WIDE, 24),
    ),
}


def plan(net, batch):
    net = net.to("meta", torch.bfloat16, memory_format=torch.channels_last).eval()
    input = torch.empty(batch, 56, 56, 24, device="meta", dtype=torch.bfloat16).movedim(3, 1)
    with torch.no_grad():
        fused_anew(net)(input)
    return batch * 56 * 56 * WIDE * input.itemsize


@pytest.mark.parametrize("name, count", [("blocks", 1), ("own_input", 2), ("read_again", 2)])
def test_the_arena_has_so_many_wide_tensors(name, count, described_gpu):
    with fused_conv_bn.use_route("folded"):
        wide_bytes = plan(NETWORKS[name](), 4)
    (program,) = described_gpu
    assert program.binary.scratch_bytes(FORWARD) // wide_bytes == count


def test_large_blocks_are_not_cut_where_that_saves_no_memory(described_gpu):
    wide_bytes = plan(blocks(), 512)
    (program,) = described_gpu
    assert program.binary.scratch_bytes(FORWARD) < 1.5 * wide_bytes


@pytest.mark.gpu
@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize(
    "route, gpu, channels_last, training",
    [
        pytest.param("folded", SMALL_HOPPER, True, False, marks=pytest.mark.hopper),
        ("folded", SMALL_AMPERE, True, False),
        ("stored", SMALL_AMPERE, True, True),
        ("library", SMALL_AMPERE, True, False),
        ("library", SMALL_AMPERE, False, True),
    ],
    ids=["wgmma", "mma", "batch_statistics", "over_y", "planes"],
)
def test_the_results_are_pytorchs(name, route, gpu, channels_last, training):
    case = Case(None, 24, "", route=route, gpu=gpu)
    setting = Setting(torch.float16 if channels_last else torch.float32, False, channels_last, True)
    with case.planned():
        programs = Twins(setting, NETWORKS[name]().train(training), case.size).check_next(infer)
    assert route in {decision.route for decision in programs[0].binary.decisions}
