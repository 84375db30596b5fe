"""Inputs on which other Conv+BatchNorm code has gone wrong, on every route."""

import copy
import math

import pytest
import torch
from torch import nn

from fused_conv_bn import ConvBatchNorm2d
from tests import oracle
from tests.layers import ACTIVATIONS, DTYPES, Layer
from tests.routes import LIBRARY, STORED, UNSTORED


def identity_layer(route, bias=False, **options):
    """A 1x1 convolution of one channel with weight 1, and a new BatchNorm."""
    layer = ConvBatchNorm2d(1, 1, 1, bias=bias, device=route.device, **{"eps": 1e-12, **options})
    nn.init.ones_(layer.conv.weight)
    return layer


def evaluating(layer):
    """Mean 3, variance 4, weight 2 and bias 1: BatchNorm subtracts 2."""
    layer.bn.running_mean.fill_(3)
    layer.bn.running_var.fill_(4)
    if layer.bn.affine:
        nn.init.constant_(layer.bn.weight, 2)
        nn.init.constant_(layer.bn.bias, 1)
    return layer.eval()


def pixels(route, *values):
    return torch.tensor(values, dtype=torch.float32, device=route.device).view(-1, 1, 1, 1)


def run(route, layer, *values):
    return route.run(layer, pixels(route, *values)).flatten()


def test_convolution_bias_enters_only_the_running_mean(route):
    layer = identity_layer(route, bias=True)
    nn.init.constant_(layer.conv.bias, 10)
    output = run(route, layer, 1, 3)
    output[0].backward()
    assert output.tolist() == pytest.approx([-1, 1])
    assert layer.bn.running_mean.item() == pytest.approx(1.2)
    assert layer.conv.bias.grad.item() == pytest.approx(0, abs=1e-6)


def test_parts_that_are_absent(route):
    layer = evaluating(identity_layer(route, affine=False))
    assert run(route, layer, 5).tolist() == pytest.approx([1])


def test_without_running_statistics_eval_uses_the_batchs(route):
    layer = identity_layer(route, track_running_stats=False).eval()
    assert run(route, layer, 1, 3).tolist() == pytest.approx([-1, 1])


def test_cumulative_average(route):
    layer = identity_layer(route, momentum=None)
    run(route, layer, 1, 3)
    run(route, layer, 2, 6)
    assert [buffer.item() for buffer in layer.buffers()] == pytest.approx([3, 5, 2])


def test_cancellation(route):
    assert run(route, identity_layer(route), 9999, 10001).tolist() == pytest.approx([-1, 1])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_nan_passes_through_every_activation(route, activation, dtype):
    layer = evaluating(identity_layer(route, activation=activation, dtype=dtype, eps=1e-5))
    output = route.run(layer, pixels(route, math.nan, 5).to(dtype)).flatten()
    assert output.isnan().tolist() == [True, False]


def test_nan_in_training_reaches_the_whole_channel(route):
    layer = identity_layer(route, activation="relu")
    assert run(route, layer, 1, math.nan, 3).isnan().all()
    assert layer.bn.running_mean.isnan() and layer.bn.running_var.isnan()


def test_one_value_per_channel_is_refused(route):
    layer = identity_layer(route)
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        run(route, layer, 1)
    assert [buffer.item() for buffer in layer.buffers()] == [0, 1, 0]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_empty_batch_is_counted_and_changes_nothing_else(device):
    layer = ConvBatchNorm2d(1, 1, 3, activation="relu", device=device)
    output = layer(torch.empty(0, 1, 5, 5, device=device))
    output.sum().backward()
    assert output.shape == (0, 1, 3, 3)
    assert [buffer.item() for buffer in layer.buffers()] == [0, 1, 1]
    assert all(not parameter.grad.any() for parameter in layer.parameters())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_dtypes_under_autocast(route, dtype):
    residual = "before" if route.adds_residual else None
    results = oracle.check(Layer(dtype=dtype, autocast=True, residual=residual), route)
    assert results.pop("output").dtype == dtype
    assert {result.dtype for result in results.values()} == {torch.float32}


@pytest.mark.parametrize("layouts", ["nhwc nchw nchw", "nchw nhwc nchw", "nchw nchw nhwc"])
def test_mixed_layouts(route, layouts):
    options = dict(zip(["layout", "weight_layout", "other_layout"], layouts.split(), strict=True))
    residual = "before" if route.adds_residual else None
    oracle.check(Layer(residual=residual, activation=nn.ReLU(), **options), route)


def plain(layer, input, residual=0):
    z = layer.bn(layer.conv(input)) + residual
    return layer.activation(z) if layer.activation else z


@pytest.mark.parametrize("activation", [None, nn.ReLU6(), nn.SiLU()], ids=str)
def test_output_and_residual_may_be_overwritten_before_backward(route, activation):
    ours = ConvBatchNorm2d(3, 8, 3, bias=False, activation=activation, device=route.device)
    theirs = copy.deepcopy(ours)
    input = torch.randn(4, 3, 9, 9, device=route.device)
    other = torch.randn(4, 8, 7, 7, device=route.device)
    for call in (lambda *a: route.run(ours, *a), lambda *a: plain(theirs, *a)):
        residuals = [other.clone()] * route.adds_residual
        output = call(input, *residuals)
        output += other
        for residual in residuals:
            residual.zero_()
        torch.relu_(output).square().mean().backward()
    for our, their in zip(ours.parameters(), theirs.parameters(), strict=True):
        torch.testing.assert_close(our.grad, their.grad)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
def test_batch_of_65537(kernel_route, layout):
    oracle.check(Layer((65_537, 2, 2, 2), 3, (1, 1), layout=layout), kernel_route)


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("way", [LIBRARY, STORED, UNSTORED], ids=lambda way: way.label)
def test_more_than_2_to_the_31_elements(way, memory_format):
    """The batch repeats two samples, so its results are theirs."""
    small = ConvBatchNorm2d(8, 64, 1, bias=False, activation="silu", device="cuda")
    small.to(memory_format=memory_format).conv.bfloat16()
    large, repeats = copy.deepcopy(small), 260
    options = dict(device="cuda", dtype=torch.bfloat16)
    pair, grad_pair = (
        torch.randn(2, 8, 256, 256, **options),
        torch.randn(2, 64, 256, 256, **options),
    )
    results = []
    for layer, count in ((small, 1), (large, repeats)):
        input, grad_output = (
            tensor.repeat(count, 1, 1, 1).contiguous(memory_format=memory_format)
            for tensor in (pair, grad_pair)
        )
        output = way.run(layer, input.requires_grad_())
        output.backward(grad_output)
        last = [output[-2:].detach().clone(), input.grad[-2:].clone()]
        results.append([*last, layer.bn.weight.grad / count, layer.bn.running_mean])
    assert output.numel() > 2**31
    del input, output, grad_output
    torch.cuda.empty_cache()
    for expected, actual in zip(*results, strict=True):
        assert (actual - expected).abs().max() <= 2**-7 * expected.abs().max()
