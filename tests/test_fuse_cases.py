"""Models on which other fusers have gone wrong, with results that can be checked by hand."""

import copy
import pickle

import pytest
import torch
from torch import nn

from fused_conv_bn import fuse
from tests.models import block, devices, fused_layers

pytestmark = devices


def identity(kind=nn.Conv2d):
    conv = kind(1, 1, 1, bias=False)
    nn.init.ones_(conv.weight)
    return conv


def minus_two(kind=nn.BatchNorm2d):
    bn = kind(1, eps=1e-12).eval()
    for name, value in {"weight": 2, "bias": 1, "running_mean": 3, "running_var": 4}.items():
        nn.init.constant_(getattr(bn, name), value)
    return bn


def run(model, device, *values):
    """The outputs for a batch of single pixels, and the fused layers that ran."""
    with fused_layers() as layers:
        output = model.to(device)(torch.tensor(values, device=device).float().view(-1, 1, 1, 1))
    return pytest.approx(output.flatten().tolist(), abs=1e-5), layers


def test_the_convolutions_output_has_a_second_user(device):
    def forward(self, x):
        y = self.conv(x)
        return self.bn(y) + y

    model = fuse(block(forward, conv=identity(), bn=minus_two()))
    assert run(model, device, 5) == ([8], ["norm add"])


def test_something_stands_between_the_two(device):
    model = fuse(nn.Sequential(identity(), nn.ReLU(), minus_two()))
    assert run(model, device, -1) == ([-2], [])


def test_a_batch_norm_subclass_does_more(device):
    class Rectified(nn.BatchNorm2d):
        def forward(self, x):
            return super().forward(x).relu()

    model = fuse(nn.Sequential(identity(), minus_two(Rectified)))
    assert run(model, device, 1) == ([0], ["conv norm relu"])


def test_a_convolution_subclass_does_more(device):
    class Doubled(nn.Conv2d):
        def _conv_forward(self, input, weight, bias):
            return super()._conv_forward(input, 2 * weight, bias)

    model = fuse(nn.Sequential(identity(Doubled), minus_two(), nn.ReLU()))
    assert run(model, device, 3) == ([4], ["conv norm relu"])


@pytest.mark.parametrize("part", ["", "1"], ids=["model", "norm"])
def test_the_mode_changes_after_fusing(device, part):
    model = fuse(nn.Sequential(identity(), minus_two()).train())
    model.get_submodule(part).eval()
    assert run(model, device, 5, 9) == ([3, 7], ["conv norm"])
    assert [buffer.item() for buffer in model.buffers()] == [3, 4, 0]


@pytest.mark.parametrize("saves_fused", [True, False])
def test_checkpoints_load_both_ways(device, saves_fused):
    source = nn.Sequential(identity(), minus_two())
    target = nn.Sequential(nn.Conv2d(1, 1, 1, bias=False), nn.BatchNorm2d(1, eps=1e-12)).eval()
    fuse(source if saves_fused else target)
    target.load_state_dict(source.state_dict(), strict=True)
    assert list(target.state_dict()) == list(source.state_dict())
    assert run(target, device, 5) == ([3], [] if saves_fused else ["conv norm"])


@pytest.mark.parametrize("pickled", [False, True], ids=["deepcopy", "pickle"])
def test_a_copy_uses_its_own_weights(device, pickled):
    model = fuse(nn.Sequential(identity(), minus_two()))
    clone = pickle.loads(pickle.dumps(model)) if pickled else copy.deepcopy(model)
    nn.init.constant_(clone[0].weight, 2)
    assert run(clone, device, 5) == ([8], [] if pickled else ["conv norm"])
    assert run(model, device, 5) == ([3], ["conv norm"])


def test_a_transposed_convolution_is_not_taken_for_a_convolution(device):
    up = nn.ConvTranspose2d(1, 1, 2, bias=False)
    nn.init.ones_(up.weight)
    model = fuse(nn.Sequential(up, minus_two(), nn.ReLU()))
    layer = "conv norm relu" if device == "cuda" else "norm relu"  # Only a region convolves it.
    assert run(model, device, 5) == ([3] * 4, [layer])
