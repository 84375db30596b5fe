"""What fuse() finds. Each model must match its unfused twin, and run the layers that are named."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fused_conv_bn import ConvBatchNorm2d, fuse
from tests import models
from tests.models import assert_same_step, block, check, conv, devices, images, norm, twins

pytestmark = devices

ACTIVATIONS = [
    (nn.ReLU(inplace=True), "relu"),
    (nn.ReLU6(), "relu6"),
    (nn.LeakyReLU(0.3), "leaky_relu"),
    (nn.SiLU(inplace=True), "silu"),
    (nn.Hardswish(), "hardswish"),
    (nn.GELU(), "gelu"),
    (nn.GELU("tanh"), "gelu_tanh"),
    (F.relu, "relu"),
    (torch.relu_, "relu"),
    (lambda y: y.relu_(), "relu"),
    (lambda y: F.leaky_relu(y, 0.2, True), "leaky_relu"),
    (nn.Identity(), ""),
    (nn.Hardtanh(0, 1), ""),
    (nn.PReLU(), "prelu"),
    (nn.Mish(inplace=True), "mish"),
    (nn.ELU(0.4), "elu"),
    (lambda y: F.elu(y, inplace=True), "elu"),
    (nn.Softplus(), ""),
]


@pytest.mark.parametrize(("activation", "name"), ACTIVATIONS)
def test_activations(device, activation, name):
    model = block(lambda self, x: self.act(self.bn(self.conv(x))), act=activation)
    assert check(model, device) == [f"conv norm {name}".strip()]


ENDINGS = {
    "conv norm add relu": [
        lambda y, x: F.relu(y + x),
        lambda y, x: torch.add(x, y).relu(),
        lambda y, x: y.add_(x).relu_(),
        lambda y, x: F.relu(y + F.avg_pool2d(x, 3, 1, 1)),
    ],
    "conv norm silu add": [lambda y, x: x + F.silu(y), lambda y, x: (F.silu(y) + x).relu()],
    "conv norm scale add relu": [
        lambda y, x: (0.2 * y + x).relu(),
        lambda y, x: (y / 4 + x).relu(),
    ],
    "conv norm scale": [lambda y, x: y.mul_(-3)],
    "conv norm add": [lambda y, x: (y + x) * 2, lambda y, x: y + x + x],
    "conv norm relu": [lambda y, x: y.relu() * 2, lambda y, x: y.relu().relu()],
    "conv norm": [
        lambda y, x: torch.add(y, x, alpha=2),
        lambda y, x: y - x,
        lambda y, x: y * x,
        lambda y, x: y + 1,
        lambda y, x: y + y,
        lambda y, x: 1 / (y.abs() + 1),
        lambda y, x: (y.relu(), y),
    ],
}


@pytest.mark.parametrize(
    ("layer", "ending"), [(layer, ending) for layer in ENDINGS for ending in ENDINGS[layer]]
)
def test_what_follows_the_norm(device, layer, ending):
    model = block(lambda self, x: ending(self.bn(self.conv(x)), x))
    assert check(model, device) == [layer]


@pytest.mark.parametrize(
    "options",
    [
        {"stride": 2, "bias": False},
        {"dilation": 2, "groups": 4},
        {"padding": "same"},
        {"padding_mode": "reflect"},
    ],
    ids=str,
)
def test_the_convolutions_settings(device, options):
    assert check(nn.Sequential(conv(**options), norm()), device) == ["conv norm"]


@pytest.mark.parametrize(
    "options",
    [{"affine": False}, {"track_running_stats": False}, {"momentum": None}, {"eps": 0.5}],
    ids=str,
)
@pytest.mark.parametrize("kind", [nn.BatchNorm2d, nn.SyncBatchNorm])
def test_the_norms_settings(device, kind, options):
    assert check(nn.Sequential(conv(), norm(kind, **options)), device) == ["conv norm"]


def test_a_resnet(device):
    ends = ["conv norm relu", "conv norm add relu"]
    assert check(models.ResNet(), device) == [ends[0], ends[0], "conv norm", ends[1], *ends]


def test_a_yolo_stage(device):
    plain, added = "conv norm silu", "conv norm silu add"
    assert check(models.YoloStage(), device) == [plain, plain, added, plain, added, plain]


def test_a_backbone_that_returns_a_dictionary(device):
    fused, plain = twins(models.FeatureGetter(), device)
    assert len(assert_same_step(fused, plain)) == 3
    fused.wanted["bn"] = plain.wanted["bn"] = "raw"
    assert assert_same_step(fused, plain)[0] == "conv norm"
    assert list(fused(images(device))) == ["raw", "low", "high"]


def test_a_dense_layer_takes_a_list_or_a_tensor(device):
    def forward(self, features):
        features = [features] if isinstance(features, torch.Tensor) else features
        return self.conv(self.act(self.bn(torch.cat(features, 1))))

    fused, plain = twins(block(forward), device)
    assert assert_same_step(fused, plain) == ["norm relu"]
    halves = list(images(device).chunk(2, 1))
    with models.fused_layers() as layers:
        torch.testing.assert_close(fused(halves), plain(halves))
    assert layers == ["norm relu"]


def test_a_frozen_norm_is_known_by_its_arithmetic(device):
    class Shifted(models.FrozenNorm):
        def forward(self, x):
            return x + self.bias.reshape(1, -1, 1, 1)

    for kind, layers in ((models.FrozenNorm, ["conv norm relu"]), (Shifted, [])):
        assert check(nn.Sequential(conv(), norm(kind), nn.ReLU()), device) == layers


def test_a_frozen_norm_returns_16_bits_under_autocast(device):
    fused, plain = twins(nn.Sequential(conv(), norm(models.FrozenNorm)), device)
    input = images(device)
    with torch.autocast(device, torch.bfloat16), models.fused_layers():
        ours, theirs = fused(input), plain(input)
    assert (ours.dtype, theirs.dtype) == (torch.bfloat16, torch.float32)
    torch.testing.assert_close(ours.float(), theirs, rtol=0.02, atol=0.03)


def test_a_frozen_norm_of_another_dtype_is_left_alone(device):
    fused, plain = twins(nn.Sequential(conv(), norm(models.FrozenNorm).double()), device)
    assert assert_same_step(fused, plain) == []


def test_an_add_that_promotes_is_left_alone(device):
    fused, plain = twins(block(lambda self, x: self.act(self.bn(self.conv(x)) + x)), device)
    with torch.autocast(device, torch.bfloat16):
        assert assert_same_step(fused, plain, tolerance=0.05) == ["conv norm"]
        input = images(device).bfloat16()
        assert assert_same_step(fused, plain, input, tolerance=0.05) == ["conv norm add relu"]


def test_our_own_layer_stays_as_it_is(device):
    model = nn.Sequential(ConvBatchNorm2d(8, 8, 1, activation="silu"), conv(), norm(), nn.ReLU())
    assert check(model, device) == ["conv norm silu", "conv norm relu"]


def test_bad_input_raises_what_it_raises_unfused(device):
    model = fuse(nn.Sequential(conv(), norm()).to(device))
    with pytest.raises(ValueError, match="4D"):
        model(images(device)[0])
    with pytest.raises(RuntimeError, match="channels"):
        model(images(device)[:, :3])
    with pytest.raises(TypeError, match="positional"):
        model()


@pytest.mark.parametrize(
    ("ending", "layer"),
    [
        ("y * torch.sigmoid(y)", "conv norm silu"),
        ("y.sigmoid().mul(y) + x", "conv norm silu add"),
        ("torch.mul(y, self.act(y))", "conv norm silu"),
        ("x * y.sigmoid()", "conv norm"),
        ("(s := y.sigmoid()) * y + s", "conv norm"),
        ("y.sigmoid() * y.sigmoid()", "conv norm"),
        ("(print(end=''), y * torch.sigmoid(y))[1]", "conv norm"),
    ],
)
def test_silu_may_be_written_out(device, ending, layer):
    model = models.written(f"y = self.bn(self.conv(x))\nreturn {ending}", act=nn.Sigmoid())
    assert models.check(model, device) == [layer]
