"""The lookups that read a module's call agree with its forward, or leave the call to that."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.modules import module as torch_module

from fused_conv_bn import ConvBatchNorm1d, ConvBatchNorm2d, ConvBatchNorm3d, _usual_call
from fused_conv_bn._runtime import dispatch

INPUT, RESIDUAL = torch.ones(1), torch.ones(1)


@pytest.fixture(autouse=True)
def calls_are_returned(monkeypatch):
    monkeypatch.setattr(dispatch, "run_for", lambda _, call: call)


def call_by_forward(layer):
    with mock.patch.object(_usual_call, "run", return_value=None):
        return layer(INPUT, RESIDUAL)


@pytest.mark.parametrize("kind", [ConvBatchNorm1d, ConvBatchNorm2d, ConvBatchNorm3d])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        dict(scaling_factor=2.0, stride=2, padding=3, dilation=4, groups=2, eps=0.5, momentum=0.3),
        dict(padding="same", bias=False, affine=False, momentum=None, activation="silu"),
        dict(activation=nn.LeakyReLU(0.3), residual_after_activation=True),
        dict(activation=nn.PReLU(8)),
    ],
)
def test_a_usual_call_is_the_one_that_forward_makes(kind, training, options):
    layer = kind(4, 8, 3, **options)
    layer.bn.train(training)
    found, expected = _usual_call.run(layer, INPUT, RESIDUAL), call_by_forward(layer)
    assert type(found) is type(expected)
    for name, one, other in zip(expected._fields, found, expected, strict=True):
        assert one is other or (type(one), one) == (type(other), other), name


def attribute(child, name, value):
    return lambda layer: mock.patch.object(getattr(layer, child), name, value)


CHANGES = {
    "padding_mode": attribute("conv", "padding_mode", "reflect"),
    "no weight": lambda layer: mock.patch.dict(layer.conv._parameters, weight=None),
    "no statistics": lambda layer: mock.patch.dict(layer.bn._buffers, running_var=None),
    "no counter": lambda layer: mock.patch.dict(layer.bn._buffers, num_batches_tracked=None),
    "untracked": attribute("bn", "track_running_stats", False),
    "compiled": attribute("activation", "_compiled_call_impl", print),
    "other class": lambda layer: mock.patch.dict(layer._modules, bn=nn.SyncBatchNorm(8)),
    **{
        f"{child}'s {hook}": lambda layer, child=child, hook=hook: getattr(
            getattr(layer, child), f"register_{hook}"
        )(print)
        for child in ("conv", "bn", "activation")
        for hook in ("forward_hook", "forward_pre_hook", "backward_hook", "full_backward_pre_hook")
    },
    **{
        f"global {when}": lambda _, when=when: mock.patch.object(
            torch_module, f"_global_{when}_hooks", {0: print}
        )
        for when in ("forward", "forward_pre", "backward", "backward_pre")
    },
}


@pytest.mark.parametrize("change", CHANGES)
def test_an_unusual_call_is_left_to_forward(change):
    layer = ConvBatchNorm2d(4, 8, 3, activation=nn.ReLU())
    with CHANGES[change](layer):
        assert _usual_call.run(layer, INPUT, None) is None
    assert _usual_call.run(layer, INPUT, None) is not None


def test_forward_leaves_a_usual_call_to_the_lookups():
    with mock.patch.object(ConvBatchNorm2d, "_obstacle", side_effect=AssertionError):
        assert ConvBatchNorm2d(4, 8, 3)(INPUT).input is INPUT


def test_a_subclass_may_compute_its_settings():
    class Doubled(ConvBatchNorm2d):
        def __getattribute__(self, name):
            value = super().__getattribute__(name)
            return 2 * value if name in ("scaling_factor", "residual_after_activation") else value

    call = Doubled(4, 8, 3, 3.0, residual_after_activation=True)(INPUT)
    assert (call.scale, call.residual_after_activation) == (6.0, 2)
