"""The direction in which steps go through their tensors."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from fused_conv_bn._runtime.program import BACKWARD, FORWARD
from tests.edges import CASES, INFERENCE_CASES, PORTABLE_CASES, bottleneck, inverted
from tests.gpus import SMALL_AMPERE, SMALL_HOPPER
from tests.regions import Setting, Twins, forced_segments, fused_anew, infer, step, unit
from tests.test_region_planning import described_gpu as described_gpu

HALF = Setting(torch.float16, channels_last=True, kinks=True)
TURNED = [
    "sums-SiLU",
    "sums-wide",
    "join-mask",
    "subsampled-2",
    "covariance-72",
    "pending-deep-ReLU",
    "3x3",
    "halo-in_turns",
    "taps-strided",
    "unsaved-72",
]


def blocks():
    return nn.Sequential(unit(64, 256, 1), *(bottleneck(256, 64, kernel=3) for _ in range(3)))


def planned_steps(programs, batch, which):
    net = blocks().to("meta", torch.bfloat16, memory_format=torch.channels_last)
    input = torch.empty(batch, 56, 56, 64, device="meta", dtype=torch.bfloat16).movedim(3, 1)
    with torch.set_grad_enabled(which == BACKWARD):
        fused_anew(net.train(which == BACKWARD))(input)
    return max((program.binary.steps(which) for program in programs), key=len)


def test_large_steps_begin_where_the_one_before_ended(described_gpu):
    steps = planned_steps(described_gpu, 64, FORWARD)
    assert len(steps) > 1
    assert [each.is_backwards for each in steps] == [index % 2 == 0 for index in range(len(steps))]


def test_the_order_breaks_on_the_narrowest_tensor(described_gpu):
    """A depthwise kernel only goes forwards, and so every third step of such blocks."""
    net = nn.Sequential(*(inverted(32, 384, nn.SiLU, kernel=5) for _ in range(3))).eval()
    net.to("meta", torch.bfloat16, memory_format=torch.channels_last)
    input = torch.empty(256, 14, 14, 32, device="meta", dtype=torch.bfloat16).movedim(3, 1)
    with forced_segments(), torch.no_grad():
        fused_anew(net)(input)
    (program,) = described_gpu
    assert [each.is_backwards for each in program.binary.steps(FORWARD)] == [True, False, True] * 3


def test_small_steps_are_not_turned(described_gpu):
    steps = planned_steps(described_gpu, 2, BACKWARD)
    assert not any(each.is_backwards for each in steps)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "gpu",
    [pytest.param(SMALL_HOPPER, marks=pytest.mark.hopper), SMALL_AMPERE],
    ids=["wgmma", "mma"],
)
@pytest.mark.parametrize("name", [*TURNED, *PORTABLE_CASES])
def test_either_direction_gives_pytorchs_results(name, gpu):
    """Without an L2 cache, every step is large."""
    case = replace((CASES | INFERENCE_CASES)[name], gpu=gpu._replace(l2_mib=0))
    scenario = step if name in CASES else infer
    with case.planned():
        twins = Twins(HALF, case.build().train(scenario is step), case.size)
        (program,) = twins.check_next(scenario)
    steps = *program.binary.steps(FORWARD), *program.binary.steps(BACKWARD)
    assert any(each.is_backwards for each in steps)
