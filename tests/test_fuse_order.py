"""A fused model's sums, and the order of its side effects, are the plain model's."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fused_conv_bn import fuse
from tests import models
from tests.layers import arrange
from tests.models import assert_same_step, block, conv, devices, fused_layers, images, norm, twins

pytestmark = devices
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def add_in_place(self, x, other):
    y = self.bn(self.conv(x))
    y += other
    return y


SUMS = {
    "left": lambda self, x, other: other + self.bn(self.conv(x)),
    "right": lambda self, x, other: self.bn(self.conv(x)) + other,
    "in place": add_in_place,
    "left, activated": lambda self, x, other: torch.add(other, self.bn(self.conv(x))).relu(),
}
ADDENDS = {
    **{name: lambda t, name=name: arrange(t, name) for name in ("nchw", "nhwc", "sliced")},
    "transposed": lambda t: arrange(t, "transposed"),
    "swapped": lambda t: t.mT.contiguous().mT,
    "half of the channels": lambda t: arrange(torch.cat((t, t), 1), "nhwc")[:, : t.shape[1]],
    "expanded over the image": lambda t: t.mean((2, 3), keepdim=True).expand_as(t),
    "expanded over the channels": lambda t: t[:, :1].expand_as(t),
}


@pytest.mark.parametrize("size", [(4, 6, 6), (1, 6, 5), (4, 1, 1)], ids=str)
@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
@pytest.mark.parametrize("form", SUMS)
@torch.no_grad()
def test_a_sum_has_pytorchs_strides(device, form, layout, size):
    fused, plain = twins(block(SUMS[form]), device)
    input = arrange(torch.randn(size[0], models.WIDTH, *size[1:], device=device), layout)
    for name, make in ADDENDS.items():
        other = make(torch.randn_like(input))
        with fused_layers() as layers:
            ours, theirs = fused(input, other), plain(input, other)
        assert "add" in layers[0]
        torch.testing.assert_close(ours, theirs, **CLOSE)
        if form == "left, activated":  # That gives dimensions of size 1 strides of its own.
            ours, theirs = ours.squeeze(), theirs.squeeze()
        assert ours.stride() == theirs.stride(), name


@pytest.mark.parametrize("form", SUMS)
def test_an_addend_of_another_size_is_left_to_pytorch(device, form):
    (fused, plain), input = twins(block(SUMS[form]), device), images(device)
    smaller = (input[:1, :, :1, :1], input[0, 0, 0], input.sum(), 0.5)
    for other in smaller:
        with fused_layers() as layers:
            ours, theirs = fused(input, other), plain(input, other)
        torch.testing.assert_close(ours, theirs, check_stride=True, **CLOSE)
        assert layers == ["conv norm"]
    for small, other in ((input[:1], input), (input, input.expand(2, -1, -1, -1, -1))):
        if form == "in place":
            with pytest.raises(RuntimeError, match="match the broadcast shape"), fused_layers():
                fused(small, other)
        else:
            torch.testing.assert_close(fused(small, other), plain(small, other), **CLOSE)


def test_an_in_place_add_of_a_complex_tensor_raises(device):
    (fused, _), input = twins(block(add_in_place), device), images(device)
    with pytest.raises(RuntimeError, match="can't be cast"), fused_layers():
        fused(input, input * 1j)


@pytest.mark.parametrize("act", [nn.ReLU(), nn.LeakyReLU(inplace=True)], ids=str)
def test_an_add_into_an_activations_saved_output_raises_in_backward(device, act):
    def forward(self, x):
        return self.act(self.bn(self.conv(x))).add_(x)

    pair, input = twins(block(forward, act=act), device), images(device)
    for model in pair:
        with pytest.raises(RuntimeError, match="inplace operation"), fused_layers():
            model(input).sum().backward()
    with torch.no_grad(), fused_layers() as layers:
        torch.testing.assert_close(*(model(input) for model in pair), **CLOSE)
    assert len(layers) == 1 and layers[0].endswith("relu add")


def pass_another_norm(self, x):
    a, b = self.bn(self.conv(x)), F.relu(self.other(x + 5))
    return F.relu(a) * b


def pass_a_reader(self, x):
    a, b = self.bn(self.conv(x)), x * self.shift
    return a + b


def tie(name, how=lambda tensor: tensor):
    return lambda model: setattr(model.other, name, how(getattr(model.bn, name)))


@pytest.mark.parametrize("early", [False, True], ids=["after", "before"])
@pytest.mark.parametrize(
    ("forward", "edit"),
    [
        (pass_another_norm, tie("running_mean")),
        (pass_another_norm, tie("running_var", torch.Tensor.detach)),
        (pass_another_norm, tie("num_batches_tracked")),
        (pass_another_norm, lambda model: setattr(model, "other", model.bn)),
        (
            pass_a_reader,
            lambda model: setattr(model, "shift", model.bn.running_mean.view(-1, 1, 1)),
        ),
    ],
    ids=["mean", "alias", "counter", "module", "reader"],
)
@torch.no_grad()
def test_tied_statistics_move_in_order(device, forward, edit, early):
    shift = nn.Buffer(torch.ones(models.WIDTH, 1, 1))
    model = block(forward, bn=norm(momentum=None), other=norm(momentum=None), shift=shift)
    (fused, plain), input = twins(model, device), images(device)
    for each in (fused, plain):
        edit(each)
    if early:
        fuse(fused)
    with fused_layers() as layers:
        for _ in range(2):
            torch.testing.assert_close(fused(input), plain(input), **CLOSE)
    torch.testing.assert_close(fused.state_dict(), plain.state_dict(), **CLOSE)
    assert "conv norm" in layers


@torch.no_grad()
def test_statistics_that_were_tied_in_eval_mode_move_in_order(device):
    model = block(pass_another_norm, bn=norm(momentum=None), other=norm(momentum=None))
    (fused, plain), input = twins(model, device), images(device)
    for training in (False, True):
        for each in (fused, plain):
            tie("running_mean")(each.train(training))
        torch.testing.assert_close(fused(input), plain(input), **CLOSE)
    torch.testing.assert_close(fused.state_dict(), plain.state_dict(), **CLOSE)


def test_statistics_in_one_buffer_are_not_tied(device):
    fused, plain = twins(models.Residual(project=True), device)
    norms = (fused.bn2, fused.downsample[1])
    for bn, mean in zip(norms, torch.stack([bn.running_mean for bn in norms]), strict=True):
        bn.running_mean = mean
    assert assert_same_step(fused, plain)[-1] == "conv norm add relu"


def test_a_block_that_is_called_twice_keeps_its_adds(device):
    def forward(self, x):
        return self.bn(self.conv(self.inner(x) * self.inner(x + 1)))

    inner = nn.Sequential(models.Residual(project=True), conv())
    layers = assert_same_step(*twins(block(forward, inner=inner), device))
    assert layers.count("conv norm add relu") == 2
