"""What report() says."""

import inspect
import warnings

import pytest
import torch
from torch import nn

from fused_conv_bn import ConvBatchNorm2d, fuse, report
from tests import models
from tests.models import block, conv, norm


def test_each_norm_has_a_row_under_its_block():
    assert report(fuse(models.ResNet())).rows == [
        ("(model)", "bn", "conv + norm + relu", ""),
        ("blocks.0", "bn1", "conv + norm + relu", ""),
        ("blocks.0", "bn2", "conv + norm + add + relu", ""),
        ("blocks.0.downsample", "1", "conv + norm", ""),
        ("blocks.1", "bn1", "conv + norm + relu", ""),
        ("blocks.1", "bn2", "conv + norm + add + relu", ""),
    ]


def test_the_columns_are_aligned():
    header, _, *lines = str(report(fuse(models.YoloStage()))).split("\n\n")[0].splitlines()
    assert {line.index("conv + norm + silu") for line in lines} == {header.index("fused")}
    assert sum(line.endswith("silu + add") for line in lines) == 2


def second_user(self, x):
    y = self.conv(x)
    return self.act(self.bn(y)) * y


def branching(self, x):
    return self.bn(self.conv(x)) if x.any() else x


def hooked(path, model=None):
    model = fuse(model or nn.Sequential(conv(), norm(), nn.ReLU()))
    model.get_submodule(path).register_forward_hook(lambda *_: None)
    return model


@pytest.mark.parametrize(
    ("make", "fused", "why"),
    [
        (lambda: fuse(block(second_user)), "norm + relu", "output has a second user"),
        (lambda: fuse(block(branching)), "", "the model: its forward branches on a value"),
        (
            lambda: fuse(block(lambda self, x: self.helper(x), helper=None)),
            "",
            "its forward raises TypeError",
        ),
        (
            lambda: fuse(block(lambda self, x: branching(self, x))),
            "",
            "branching: it branches on a value",
        ),
        (lambda: fuse(nn.Sequential(conv(), nn.Tanh(), norm())), "", "follows 1 (Tanh)"),
        (lambda: fuse(norm()), "", "no convolution or activation is next to it"),
        (lambda: hooked("0"), "norm + relu", "follows 0 (Conv2d): it has a hook"),
        (lambda: hooked("1"), "", "1: it has a hook"),
        (lambda: hooked("2"), "conv + norm", "2 (ReLU): it has a hook"),
        (lambda: nn.Sequential(conv(), norm()), "", "fuse() has not been called"),
        (lambda: ConvBatchNorm2d(1, 1, 1), "conv + norm, as a ConvBatchNorm2d", ""),
        (lambda: hooked("conv", ConvBatchNorm2d(1, 1, 1)), "", "its conv is not a plain Conv2d"),
        (
            lambda: nn.SyncBatchNorm.convert_sync_batchnorm(ConvBatchNorm2d(1, 1, 1)),
            "",
            "its bn is not a plain BatchNorm2d",
        ),
    ],
)
def test_it_says_what_was_skipped_and_why(make, fused, why):
    (row,) = report(make()).rows
    assert row.fused == fused and why in row.skipped


def test_a_norm_that_is_left_alone_stands_under_its_parent():
    (row,) = report(fuse(nn.Sequential(block(branching)))).rows
    assert (row.block, row.norm) == ("0", "bn")


def counting(self, x):
    global calls
    calls = 1
    return self.bn(self.conv(x))


@pytest.mark.parametrize("forward, offset", [(branching, 1), (counting, 0)])
def test_it_gives_the_line_at_which_the_trace_stopped(forward, offset):
    (row,) = report(fuse(block(forward))).rows
    assert row.skipped.endswith(f" ({__file__}:{inspect.getsourcelines(forward)[1] + offset})")


def volumes():
    return nn.Sequential(nn.Conv3d(3, 8, 1), nn.BatchNorm3d(8), nn.ReLU())


def with_a_head():
    head = nn.Flatten(), nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU()
    return nn.Sequential(conv(), norm(), *head)


@pytest.mark.parametrize("synchronized", [False, True])
@pytest.mark.parametrize(
    "make, fused",
    [(volumes, ["conv + norm + relu"]), (with_a_head, ["conv + norm", "norm + relu"])],
)
def test_a_batch_norm_of_another_rank_is_fused_too(make, fused, synchronized):
    model = nn.SyncBatchNorm.convert_sync_batchnorm(make()) if synchronized else make()
    rows = report(fuse(model)).rows
    assert [row.fused for row in rows] == fused


def test_it_names_the_norms_that_are_not_covered():
    model = nn.Sequential(nn.GroupNorm(1, 4), nn.InstanceNorm2d(4), nn.InstanceNorm2d(4))
    assert report(model).notes[1:] == [
        "GroupNorm is not covered, and runs as in PyTorch. The model has 1.",
        "InstanceNorm2d is not covered, and runs as in PyTorch. The model has 2.",
    ]


@pytest.mark.parametrize(
    "make, warns",
    [
        (lambda: nn.Linear(1, 1), True),
        (lambda: block(branching), True),
        (lambda: nn.SyncBatchNorm.convert_sync_batchnorm(volumes()), False),
        (lambda: nn.Sequential(conv(), nn.GroupNorm(1, 8), nn.ReLU()), True),
        (lambda: nn.Sequential(conv(), nn.ReLU()), False),
        (with_a_head, False),
        (lambda: ConvBatchNorm2d(1, 1, 1), False),
    ],
)
def test_fuse_warns_if_it_fuses_nothing(make, warns):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fuse(make())
    assert [each.filename for each in caught if "nothing" in str(each.message)] == [
        __file__
    ] * warns


def test_a_model_without_batch_norm():
    assert "0 of 0 BatchNorms" in str(report(fuse(nn.Linear(1, 1))))


def test_it_counts_the_convolutions_that_have_no_batch_norm():
    notes = report(fuse(nn.Sequential(conv(), norm(), conv(), nn.ReLU(), conv()))).notes
    assert "Convolutions that have no BatchNorm behind them and are fused: 2." in notes


@models.devices
def test_it_points_out_slow_settings(device):
    model = fuse(nn.Sequential(conv(), norm(models.FrozenNorm)).to(device))
    text = str(report(model))
    assert "NCHW" in text and "float32" in text and "FrozenBatchNorm2d returns 16 bits" in text
    assert ("not on a CUDA GPU" in text) == (device == "cpu")
    text = str(report(model.to(torch.bfloat16, memory_format=torch.channels_last)))
    assert "NCHW" not in text and "float32" not in text
