"""Bad arguments: PyTorch's exception type, the argument's name, and no trace left behind."""

import pytest
import torch
from torch import nn

import fused_conv_bn
from tests import oracle
from tests.layers import STATE, Layer, copied, fused

devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])

# (the argument that the message names, its new value or how to spoil it, the exception)
REFUSED_BY_PYTORCH = [
    ("input", lambda t: t[0, 0], RuntimeError),
    ("input", lambda t: t[None], RuntimeError),
    ("input", lambda t: t[:, :2], RuntimeError),
    ("input", lambda t: t[:, :, :2], RuntimeError),
    ("input", lambda t: t[:, :, :0], RuntimeError),
    ("input", lambda t: t[:1, :, :3, :3], ValueError),
    ("input", lambda t: t.double(), RuntimeError),
    ("input", lambda t: t.to(torch.uint8), RuntimeError),
    ("input", lambda t: t.tolist(), TypeError),
    ("input", None, TypeError),
    ("weight", lambda t: t[0], RuntimeError),
    ("weight", lambda t: t[:0], RuntimeError),
    ("weight", lambda t: t.half(), RuntimeError),
    ("weight", 1.0, TypeError),
    ("bias", lambda t: t[1:], RuntimeError),
    ("bias", lambda t: t[None], RuntimeError),
    ("bias", lambda t: t.double(), RuntimeError),
    ("bn_weight", lambda t: t[1:], RuntimeError),
    ("bn_weight", lambda t: t.double(), RuntimeError),
    ("bn_bias", lambda t: t[:1], RuntimeError),
    ("bn_bias", lambda t: t.half(), RuntimeError),
    ("bn_bias", "zeros", TypeError),
    ("running_mean", lambda t: t[1:], RuntimeError),
    ("running_mean", lambda t: t.long(), RuntimeError),
    ("running_mean", lambda t: t.clone().requires_grad_(), RuntimeError),
    ("running_var", lambda t: t.repeat(2), RuntimeError),
    ("stride", 0, RuntimeError),
    ("stride", (1, 1, 1), RuntimeError),
    ("stride", 1.0, TypeError),
    ("stride", (1.0, 1), TypeError),
    ("padding", -1, RuntimeError),
    ("padding", "full", RuntimeError),
    ("padding", None, TypeError),
    ("dilation", 0, RuntimeError),
    ("dilation", 9, RuntimeError),
    ("groups", 0, RuntimeError),
    ("groups", 5, RuntimeError),
    ("groups", 3, RuntimeError),
    ("groups", 1.0, TypeError),
    ("eps", "small", TypeError),
    ("momentum", "high", TypeError),
    ("training", 1, TypeError),
    ("scale", None, TypeError),
    ("scale", lambda t: t[:3], RuntimeError),
    ("residual", lambda t: t[:, :5], RuntimeError),
]
# Refused by nn.BatchNorm2d, by recent releases of PyTorch, or by this package alone.
ALSO_REFUSED = [
    ("input", lambda t: t[0], ValueError),
    ("weight", None, TypeError),
    ("weight", lambda t: t.to("meta"), RuntimeError),
    ("bn_weight", lambda t: t.to("meta"), RuntimeError),
    ("running_var", lambda t: t.to("meta"), RuntimeError),
    ("residual", lambda t: t.to("meta"), RuntimeError),
    ("residual", 1.0, TypeError),
    ("running_var", None, ValueError),
    ("eps", 0.0, ValueError),
    ("eps", -1.0, ValueError),
    ("num_batches_tracked", lambda t: t.repeat(2), RuntimeError),
    ("activation", "swish", ValueError),
    ("activation", nn.Tanh(), TypeError),
    ("activation", nn.ReLU, TypeError),
    ("process_group", "world", TypeError),
]


def good_and_bad(device, name, change):
    good = Layer(residual="before", scale="per_sample").arguments(device)
    spoil = callable(change) and name != "activation"
    bad = {**good, name: change(good[name]) if spoil else change}
    if name in ("input", "stride", "padding", "dilation"):
        bad.update(residual=None, scale=1.0)
    return good, bad


@devices
@pytest.mark.parametrize("name, change, error", REFUSED_BY_PYTORCH + ALSO_REFUSED)
def test_bad_argument(device, name, change, error):
    good, bad = good_and_bad(device, name, change)
    fused(good)  # Its plan is in the cache now, and must not vouch for the bad call.
    fused({**good, "residual": None, "scale": 1.0})
    before = copied(good)
    for function in (fused_conv_bn.forward, fused_conv_bn.explain):
        with pytest.raises(error, match=name):
            function(**bad)
    assert all(torch.equal(good[state], before[state]) for state in STATE)
    torch.testing.assert_close(fused(good), oracle.pytorch(before), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name, change, error", REFUSED_BY_PYTORCH)
def test_pytorch_raises_the_same_type(name, change, error):
    with pytest.raises(error):
        oracle.pytorch(good_and_bad("cpu", name, change)[1])


@pytest.mark.parametrize(
    "options, changes, error, message",
    [
        (dict(training=False, absent=STATE), {}, RuntimeError, "running_mean"),
        (dict(momentum=None, absent=STATE[2:]), {}, TypeError, "num_batches_tracked"),
        (dict(stride=2), dict(padding="same"), RuntimeError, "stride"),
        (dict(out_channels=None), dict(bn_weight=torch.ones(2)), RuntimeError, "^weight"),
        (dict(out_channels=None), dict(input=torch.ones(3)), RuntimeError, "input"),
        (dict(out_channels=None), dict(input=torch.ones(2, 3).long()), RuntimeError, "input"),
    ],
)
def test_bad_combination(options, changes, error, message):
    with pytest.raises(error, match=message):
        fused({**Layer(**options).arguments("cpu"), **changes})


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["weight", "bias", "bn_bias", "running_mean", "residual", "scale"])
def test_argument_left_on_the_cpu(name):
    with pytest.raises(RuntimeError, match=f"{name} is on cpu"):
        fused(good_and_bad("cuda", name, torch.Tensor.cpu)[1])


def test_unknown_route():
    with pytest.raises(ValueError, match="name"), fused_conv_bn.use_route("fastest"):
        pass


def test_a_forced_route_says_why_it_cannot_serve_and_ends_with_its_block():
    arguments = Layer().arguments("cpu")
    with pytest.raises(RuntimeError, match=r"'stored' cannot serve.*cpu"):
        with fused_conv_bn.use_route("stored"):
            fused(arguments)
    assert arguments["num_batches_tracked"] == 3
    assert fused_conv_bn.explain(**arguments).route == "reference"
