"""The Gram route."""

import math

import pytest
import torch
from torch import nn

from tests import oracle
from tests.layers import (
    ACTIVATIONS,
    DIFFERENTIABLE,
    copied,
    fused,
    half_layer,
    in_float64,
    requested_bytes,
)
from tests.routes import GRAM, dense_loops

pytestmark = pytest.mark.gpu
dtypes = dense_loops()
wide_dtypes = dense_loops(torch.float32, torch.bfloat16)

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
@wide_dtypes
def test_each_gradient_alone(wanted, activation, dtype):
    oracle.check(
        pointwise(activation=activation, dtype=dtype, residual="before", requires_grad=wanted), GRAM
    )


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
def test_a_large_constant_input(dtype):
    layer = pointwise((64, 64, 56, 56), 64, dtype=dtype, activation=nn.ReLU())
    oracle.check(layer, GRAM, make_all_constant)


@dtypes
def test_a_large_mean_costs_the_variance_nothing(dtype):
    arguments = pointwise((256, 64, 56, 56), 64, dtype=dtype, momentum=1.0).arguments("cuda")
    with torch.no_grad(), GRAM.forced(training=True):
        shift_mean(arguments)
        arguments = oracle.with_tf32_operands(arguments)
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


def change_units(arguments, units):
    """Leaves y as it is."""
    arguments["input"] *= units
    arguments["weight"] /= units


def units_between(least, most):
    exponents = torch.linspace(math.log2(least), math.log2(most), 40).round()
    return torch.tensor([2.0**exponent for exponent in exponents.tolist()]).view(40, 1, 1)


def keep_few_pixels(arguments, rest=0):
    """So few that a sample finds only the rest, in every other channel."""
    kept = arguments["input"][1::4, ::2, 2, 2].clone()
    arguments["input"][:, ::2] *= rest
    arguments["input"][1::4, ::2, 2, 2] = kept


@pytest.mark.parametrize(
    "input_scale, weight_scale",
    [(1e30, 1e-30), (1e30, 1e-15), (1e18, 0.03), (1e-30, 1e30), (1e-30, 1e15), (1e-20, 1e35)],
)
@wide_dtypes
def test_near_the_limits_of_float32(input_scale, weight_scale, dtype):
    def prepare(arguments):
        arguments["input"] *= input_scale
        arguments["weight"] *= weight_scale
        arguments["eps"] *= min(input_scale * weight_scale, 1) ** 2

    oracle.check(
        pointwise(activation=nn.ReLU(), absent=("bias",), momentum=1.0, dtype=dtype), GRAM, prepare
    )


@pytest.mark.parametrize(
    "prepare, limit", [(None, 1e30), (shift_some_means, 1e28), (keep_few_pixels, 1e25)]
)
@wide_dtypes
def test_channels_in_units_of_their_own(prepare, limit, dtype):
    def prepare_in_units(arguments):
        if prepare:
            prepare(arguments)
        change_units(arguments, units_between(1 / limit, limit).to(GRAM.device))

    oracle.check(pointwise(activation=nn.ReLU(), dtype=dtype), GRAM, prepare_in_units)


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("prepare", [shift_some_means, keep_few_pixels, make_constant])
@pytest.mark.parametrize("least, most", [(1e20, 1e20), (1e-20, 1e-20), (1e-20, 1e20)])
def test_a_change_of_units_changes_no_bit(least, most, prepare, stride):
    def results(units):
        def prepare_in_units(arguments):
            prepare(arguments)
            change_units(arguments, units)

        torch.manual_seed(0)
        found = oracle.check(pointwise(stride=stride), GRAM, prepare_in_units)
        return found["output"], found["input"] * units, found["weight"] / units

    units = units_between(least, most).to(GRAM.device)
    torch.testing.assert_close(results(units), results(torch.ones_like(units)), rtol=0, atol=0)


@pytest.mark.parametrize(
    "rest, input_scale, weight_scale",
    [(1e-30, 1e3, 1), (1e-16, 1e16, 1e-16), (0, 1, 1e-35), (0, 1, 0)],
    ids=["tiny_sample", "huge_outliers", "decayed_weights", "pruned_weights"],
)
def test_a_sample_that_misleads(rest, input_scale, weight_scale):
    def prepare(arguments):
        keep_few_pixels(arguments, rest)
        arguments["input"][:, ::2] *= input_scale
        arguments["weight"][:, ::2] *= weight_scale

    oracle.check(pointwise(activation=nn.ReLU()), GRAM, prepare)


def share_a_signal(arguments, cancellation, filters=slice(None)):
    """The filters cancel it, and pass only noise that is `cancellation` times smaller."""
    input, weight = arguments["input"], arguments["weight"]
    input.copy_(torch.randn_like(input[:, :1]).float() + input.float() / cancellation)
    weight[filters] -= weight[filters].mean(1, keepdim=True)
    arguments["eps"] /= cancellation**2


def errors_under_cancellation(layer, cancellation, correlation, filters=slice(None)):
    """Ours and PyTorch's, relative and as roots of mean squares. `correlation` is of g and y."""
    arguments = layer.arguments(GRAM.device)
    with torch.no_grad():
        share_a_signal(arguments, cancellation, filters)
    ours, theirs, exactly = (
        copied(arguments),
        oracle.with_tf32_operands(arguments),
        in_float64(arguments),
    )
    exact = oracle.formulas(exactly)
    with GRAM.forced(training=True):
        output = fused(ours)
    # Small, or dW would overflow in float16.
    noise = torch.randn_like(exact.normalized) * (1 - correlation**2) ** 0.5
    grad_output = ((correlation * exact.normalized.detach() + noise) / 256).to(layer.dtype)

    def results(output, of):
        leaves = of["input"], of["weight"]
        return output, *torch.autograd.grad(output, leaves, grad_output.to(output.dtype))

    found = results(output, ours), results(oracle.pytorch(theirs), theirs)
    return {
        name: [((value - right).norm() / right.norm()).item() for value in values]
        for name, right, *values in zip(
            ("output", "input", "weight"), results(exact.output, exactly), *found, strict=True
        )
    }


def cancelling(size=(4, 64, 32, 32), out_channels=128, **options):
    return pointwise(size, out_channels, absent=("bias", "bn_bias"), **options)


@dtypes
@pytest.mark.parametrize("shape", SHAPES)
def test_the_input_gradient_where_filters_cancel(shape, dtype):
    errors = errors_under_cancellation(cancelling(**SHAPES[shape], dtype=dtype), 10, 0.7)
    ours, theirs = errors["input"]
    assert ours < 2 * theirs


@dtypes
@pytest.mark.parametrize("index", [0, 77, 519])
def test_one_filter_that_cancels_is_noticed(index, dtype):
    layer = cancelling(out_channels=520, dtype=dtype)
    ours, theirs = errors_under_cancellation(layer, 20, 0.7, slice(index, index + 1))["input"]
    assert ours < 2 * theirs


@pytest.mark.parametrize("correlation", [0, 0.03, 0.1, 0.7])
@pytest.mark.parametrize("cancellation", [1, 1.5, 3, 10, "limit"])
@dtypes
def test_cancellation_up_to_its_limit(dtype, cancellation, correlation):
    limit = 100 if dtype == torch.bfloat16 else 30
    cancellation = limit if cancellation == "limit" else cancellation
    errors = errors_under_cancellation(cancelling(dtype=dtype), cancellation, correlation)
    for name in ("output", "input", "weight") if correlation == 0 else ("output", "input"):
        ours, theirs = errors[name]
        assert ours < 2 * theirs, name


@dtypes
@pytest.mark.parametrize("correlation", [0, 0.7])
@pytest.mark.parametrize("cancellation", [10, 100, 300])
def test_errors_grow_as_the_square_of_the_cancellation(cancellation, correlation, dtype):
    layer = cancelling(dtype=dtype)
    pixels = math.prod(layer.size) / layer.size[1]
    for name, (ours, theirs) in errors_under_cancellation(layer, cancellation, correlation).items():
        growth = 1 + correlation * pixels**0.5 * (name == "weight")
        assert ours < 2 * theirs + 1e-6 * cancellation**2 * growth, name


@dtypes
@pytest.mark.parametrize("size", [(4, 64, 32, 32), (64, 64, 56, 56), (64, 512, 7, 7)], ids=str)
def test_the_variance_where_filters_cancel(size, dtype):
    arguments = cancelling(size, dtype=dtype, momentum=1.0).arguments(GRAM.device)
    with torch.no_grad(), GRAM.forced(training=True):
        share_a_signal(arguments, 100)
        arguments = oracle.with_tf32_operands(arguments)
        fused(arguments)
        input = arguments["input"].movedim(1, -1).flatten(0, 2).double()
        weight = arguments["weight"].flatten(1).double()
    exact, uncancelled = (input @ weight.T).var(0), weight.square() @ input.var(0)
    bound = 1e-6 * dtype.itemsize / 2  # In TF32 a part may have twice the pixels.
    assert ((arguments["running_var"] - exact).abs() < bound * uncancelled).all()


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
@pytest.mark.parametrize("name", ["input", "weight", "residual"])
@dtypes
def test_nan_and_infinity_reach_what_they_reach_in_pytorch(name, value, dtype):
    ours = pointwise(activation=nn.ReLU(), residual="before", dtype=dtype).arguments("cuda")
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
    before = requested_bytes()
    with GRAM.forced(training=True):
        output = fused(arguments)
    assert requested_bytes() - before < 1.1 * output.nbytes
