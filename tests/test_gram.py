"""The Gram route."""

import pytest
import torch
from torch import nn

from tests import oracle
from tests.layers import ACTIVATIONS, DIFFERENTIABLE, HALF_DTYPES, copied, fused, half_layer
from tests.routes import GRAM

pytestmark = [pytest.mark.gpu, pytest.mark.hopper]
dtypes = pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)

SHAPES = {
    "less_than_a_box": dict(size=(2, 8, 3, 5), out_channels=8),
    "whole_boxes": dict(size=(16, 64, 16, 16), out_channels=256),
    "thin": dict(size=(31, 16, 57, 55), out_channels=96),
    "two_groups": dict(size=(37, 72, 29, 27), out_channels=136),
    "three_groups": dict(size=(37, 160, 14, 13), out_channels=968),
    "four_groups": dict(size=(90, 256, 14, 14), out_channels=1024),
    "three_tiles": dict(size=(60, 520, 7, 7), out_channels=584),
    "narrowing": dict(size=(20, 1032, 9, 7), out_channels=24),
    "fewer_pixels_than_channels": dict(size=(3, 200, 2, 2), out_channels=400),
    "strided": dict(size=(9, 72, 27, 30), out_channels=200, stride=2),
    "unevenly_strided": dict(size=(9, 264, 14, 11), out_channels=72, stride=(3, 1)),
}


def pointwise(size=(12, 40, 21, 19), out_channels=168, **options):
    return half_layer(GRAM, size=size, out_channels=out_channels, kernel=(1, 1), **options)


@dtypes
@pytest.mark.parametrize("shape", SHAPES)
def test_shape(shape, dtype):
    options = dict(SHAPES[shape], dtype=dtype, activation=nn.ReLU(), residual="before")
    oracle.check(pointwise(**options), GRAM)


@dtypes
@pytest.mark.parametrize("residual", [None, "before", "after"])
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_activation_and_residual(activation, residual, dtype):
    oracle.check(pointwise(activation=activation, residual=residual, dtype=dtype, scale=-1.5), GRAM)


@pytest.mark.parametrize("activation", [nn.ReLU(), nn.SiLU()], ids=str)
@pytest.mark.parametrize("wanted", [(), *zip(DIFFERENTIABLE, strict=True)], ids=str)
def test_each_gradient_alone(wanted, activation):
    oracle.check(pointwise(activation=activation, residual="before", requires_grad=wanted), GRAM)


def shift_mean(arguments):
    arguments["input"] += 100


def shift_some_means(arguments):
    arguments["input"][:, ::3] -= 100


def make_constant(arguments):
    arguments["input"][:, :9] = torch.arange(9.0).view(9, 1, 1) * 1.7


def make_all_constant(arguments):
    arguments["input"].fill_(3.3)


def duplicate(arguments):
    """The first filter's output is then exactly zero."""
    arguments["input"][:, 20:] = arguments["input"][:, :20]
    arguments["weight"][0, 20:] = -arguments["weight"][0, :20]


def clear_bn_weight(arguments):
    arguments["bn_weight"].zero_()


def add_an_outlier(arguments):
    shift_mean(arguments)
    arguments["input"][3, :, 4, 4] = -3000


@dtypes
@pytest.mark.parametrize(
    "prepare",
    [
        shift_mean,
        shift_some_means,
        make_constant,
        make_all_constant,
        duplicate,
        clear_bn_weight,
        add_an_outlier,
    ],
)
def test_degenerate_input(prepare, dtype):
    oracle.check(pointwise(dtype=dtype, activation=nn.ReLU(), residual="before"), GRAM, prepare)


@dtypes
def test_a_large_mean_costs_the_variance_nothing(dtype):
    arguments = pointwise((256, 64, 56, 56), 64, dtype=dtype, momentum=1.0).arguments("cuda")
    with torch.no_grad(), GRAM.forced(training=True):
        shift_mean(arguments)
        fused(arguments)
        y = arguments["input"].movedim(1, -1).double() @ arguments["weight"].flatten(1).T.double()
    exact = y.flatten(0, 2).var(0)
    assert ((arguments["running_var"] - exact).abs() < 2e-4 * exact).all()


@pytest.mark.parametrize(
    "input_scale, weight_scale, gradient_scale",
    [(1e4, 1e-3, 1e3), (1e-3, 1e4, 1e-2), (1, 1, 1e-3), (1, 1, 1e3)],
)
def test_float16_near_its_limits(input_scale, weight_scale, gradient_scale):
    def prepare(arguments):
        arguments["input"] *= input_scale
        arguments["weight"] *= weight_scale

    layer = pointwise(dtype=torch.float16, activation=nn.ReLU())
    oracle.check(layer, GRAM, prepare, gradient_scale=gradient_scale)


def test_float16_on_both_sides_of_a_large_pivot():
    def prepare(arguments):
        arguments["input"].mul_(100).add_(60_000)[1, :, 2, 2] = -60_000
        arguments["weight"] *= 1e-2

    oracle.check(pointwise(dtype=torch.float16), GRAM, prepare)


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
@pytest.mark.parametrize("name", ["input", "weight", "residual"])
def test_nan_and_infinity_reach_what_they_reach_in_pytorch(name, value):
    ours = pointwise(activation=nn.ReLU(), residual="before").arguments("cuda")
    ours[name].data[1, 2, 0, 0] = value
    theirs = copied(ours)
    with GRAM.forced(training=True):
        assert torch.equal(fused(ours).isfinite(), oracle.pytorch(theirs).isfinite())
    for statistic in ("running_mean", "running_var"):
        assert torch.equal(ours[statistic].isfinite(), theirs[statistic].isfinite())


@pytest.mark.parametrize("activation", [None, nn.ReLU(), nn.SiLU()], ids=str)
def test_an_overflowed_gradient_reaches_the_parameters(activation):
    """GradScaler relies on it."""
    arguments = pointwise(dtype=torch.float16, activation=activation).arguments("cuda")
    with GRAM.forced(training=True):
        output = fused(arguments)
    output.backward(torch.where(output == output.max(), torch.inf, torch.ones_like(output)))
    for name in ("input", "weight", "bn_weight", "bn_bias"):
        assert not arguments[name].grad.isfinite().all()


def test_nothing_of_the_outputs_size_is_kept_for_backward():
    arguments = pointwise((32, 64, 32, 32), 256, activation=nn.ReLU()).arguments("cuda")
    before = torch.cuda.memory_allocated()
    with GRAM.forced(training=True):
        output = fused(arguments)
    assert torch.cuda.memory_allocated() - before < 1.1 * output.nbytes
