"""What torch.profiler shows of a fused model."""

import copy

import pytest
import torch
from torch import nn
from torch.profiler import ProfilerActivity

from fused_conv_bn import _C, ConvBatchNorm2d, fuse
from fused_conv_bn._comparing.timing import profiling_of
from fused_conv_bn._runtime import profiling
from tests import models

pytestmark = pytest.mark.gpu


def step(model, input):
    model.zero_grad()
    output = model(input)
    output.square().sum().backward()
    return output, *(parameter.grad for parameter in model.parameters())


def labels(model, input):
    with profiling_of(ProfilerActivity.CPU) as profile:
        step(model, input)
    names = (event.name for event in profile.events())
    return [each.removeprefix(profiling.PREFIX) for each in names if profiling.PREFIX in each]


def test_regions_and_steps_carry_their_modules_names():
    model = fuse(models.ResNet().cuda())
    found = labels(model, models.images("cuda"))
    norms = {name for name, module in model.named_modules() if isinstance(module, nn.BatchNorm2d)}
    assert {label.split()[0] for label in found if ": " in label} == norms
    for direction in ("forward", "backward"):
        assert f"{direction} of bn to blocks.1.bn2" in found, found


def test_a_layer_alone_carries_its_name_or_else_its_class():
    model, input = nn.Sequential(ConvBatchNorm2d(3, 8, 3)).cuda(), torch.randn(4, 3, 8, 8).cuda()
    assert "backward of BatchNorm2d" in labels(model, input)
    assert "backward of 0.bn" in labels(fuse(model), input)


def test_profiling_changes_no_bit():
    model, input = fuse(models.ResNet().cuda()), models.images("cuda")
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        expected = step(copy.deepcopy(model), input)
        with profiling_of(ProfilerActivity.CPU):
            torch.testing.assert_close(step(model, input), expected, rtol=0, atol=0)


def test_muted_launches_have_no_labels_and_are_replayed():
    model, input = fuse(models.ResNet().cuda()), models.images("cuda")
    for _ in range(20):
        step(model, input)
    before = _C.count_replays()["replays"]
    with profiling.muted():
        assert not labels(model, input)
    assert _C.count_replays()["replays"] > before
