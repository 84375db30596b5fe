"""The pools that fuse() puts beside a fused layer."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fused_conv_bn import _graph, fuse
from fused_conv_bn.fusion._regions import running
from tests.edges import features
from tests.guards import Guards
from tests.layers import DTYPES
from tests.models import devices, nodes_of, pool_alone, programs_run
from tests.regions import FLOAT32, MIXED, MIXED_NCHW, Sum, Twins, in_settings, step, unit
from tests.test_random_graphs import second_order
from tests.test_region_planning import described_gpu as described_gpu

POOLS = [
    nn.MaxPool2d(3, 2, 1),
    nn.MaxPool2d(2),
    nn.MaxPool2d(5, 1, 2),
    nn.MaxPool2d((2, 7), (3, 2), (1, 3)),
    nn.MaxPool2d(15, 4, 7),
    nn.MaxPool2d((5, 2), (2, 5), (1, 0)),
    nn.MaxPool2d(3, 2, ceil_mode=True),
    nn.MaxPool2d((2, 4), (3, 5), 1, ceil_mode=True),
]
AVERAGE_POOLS = [
    nn.AvgPool2d(2),
    nn.AvgPool2d(2, 2, ceil_mode=True, count_include_pad=False),
    nn.AvgPool2d(3, 1, 1),
    nn.AvgPool2d((4, 3), (3, 2), (2, 1), ceil_mode=True),
    nn.AvgPool2d((2, 7), (5, 2), (1, 3), ceil_mode=True, count_include_pad=False),
    nn.AvgPool2d(15, 4, 7, divisor_override=3),
]


def image(dtype=torch.float32, memory_format=torch.channels_last):
    """Small integers: there are many ties, and every sum is exact."""
    values = torch.randint(-3, 4, (5, 24, 17, 20), device="cuda")
    return values.to(dtype, memory_format=memory_format)


@pytest.mark.gpu
@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("memory_format", [torch.channels_last, torch.contiguous_format], ids=str)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("pool", POOLS, ids=str)
def test_values_and_gradients_are_pytorchs(pool, dtype, memory_format, create_graph):
    guards, input = Guards(), image(dtype, memory_format)
    input[0, 0, 3, 3:5], input[1, 1, 0, 0], input[2, 2, -1, -1] = torch.nan, -torch.inf, torch.inf
    input = guards.copy(input).requires_grad_()
    expected = pool(input)
    grad_output = torch.randint_like(expected, -2, 3)
    with guards.around_allocations():
        output = pool_alone(pool, input)
        gradient = torch.autograd.grad(output, input, grad_output, create_graph=create_graph)
    assert output.stride() == expected.stride()
    torch.testing.assert_close(output, expected, rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(gradient, torch.autograd.grad(expected, input, grad_output))
    guards.assert_intact()


@pytest.mark.gpu
@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("memory_format", [torch.channels_last, torch.contiguous_format], ids=str)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("pool", AVERAGE_POOLS, ids=str)
def test_averages_and_their_gradients_are_the_exact_ones_rounded(
    pool, dtype, memory_format, create_graph
):
    guards, input = Guards(), image(dtype, memory_format)
    input[0, 0, 3, 3], input[2, 2, -1, -1] = torch.nan, torch.inf
    input, exact = guards.copy(input).requires_grad_(), input.double().cpu().requires_grad_()
    grad_output = torch.randint_like(pool(input), -2, 3)
    with guards.around_allocations():
        output = pool_alone(pool, input)
        (gradient,) = torch.autograd.grad(output, input, grad_output, create_graph=create_graph)
    assert output.stride() == pool(input).stride()
    pool(exact).backward(grad_output.cpu().double())
    torch.testing.assert_close(output, pool(exact).to(output), equal_nan=True)
    torch.testing.assert_close(gradient, exact.grad.to(gradient))
    guards.assert_intact()


@pytest.mark.gpu
def test_double_backward():
    input, results = image().requires_grad_(), []
    for function in (lambda x: pool_alone(POOLS[0], x), POOLS[0]):
        (gradient,) = torch.autograd.grad(function(input).pow(3).sum(), input, create_graph=True)
        results.append(torch.autograd.grad(gradient.square().sum(), input))
    torch.testing.assert_close(*results)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [(3, 5, 9, 8), (3, 8, 1, 1), (2, 11, 2, 4)])
@pytest.mark.parametrize("pool", [nn.MaxPool2d(5, 1, 2), nn.AvgPool2d(3, 1, 1)], ids=str)
def test_odd_channels_and_images_smaller_than_the_window(pool, size):
    input = torch.randn(size, device="cuda", requires_grad=True)
    results = []
    for output in (pool_alone(pool, input), pool(input)):
        results.append((output, torch.autograd.grad(output.sin().sum(), input)))
    torch.testing.assert_close(*results)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "pool, change",
    [
        (nn.AvgPool2d(3, divisor_override=-1), None),
        (nn.MaxPool2d(3, dilation=2), None),
        (nn.MaxPool2d(3, return_indices=True), None),
        (nn.MaxPool2d([3]), None),
        (nn.MaxPool2d(16), None),
        (POOLS[0], torch.Tensor.double),
        (POOLS[0], lambda t: t[:0]),
    ],
)
def test_the_rest_is_left_to_pytorch(pool, change):
    input = change(image()) if change else image()
    assert pool_alone(pool, input) is None


@devices
def test_fuse_takes_the_pool_behind_a_layer_until_it_gets_a_hook(device):
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    plain = nn.Sequential(*layers).to(device, memory_format=torch.channels_last)
    input = torch.randn(4, 3, 12, 12, device=device)
    with (
        mock.patch.object(running, "begin", wraps=running.begin) as begin,
        programs_run() as programs,
    ):
        fused = fuse(copy.deepcopy(plain))
        for model in (plain, fused):
            model[3].stride = 3
        outputs = fused(input), plain(input)
        gradients = [
            torch.autograd.grad(output.sin().sum(), model[1].weight)
            for output, model in zip(outputs, (fused, plain), strict=True)
        ]
        torch.testing.assert_close(*outputs)
        torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)
        fused[3].register_forward_hook(lambda module, inputs, output: -output)
        torch.testing.assert_close(fused(input), -plain(input))
    assert ["max" in call.args[0].kinds for call in begin.call_args_list] == [True, False]
    assert [pool.stride for pool in nodes_of(programs, _graph.Pool)] == [(3, 3)] * (
        device == "cuda"
    )


@pytest.mark.gpu
@pytest.mark.parametrize("activation", [nn.ReLU, nn.ReLU6])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("pool", [each for each in POOLS if each.stride != 1], ids=str)
def test_pending_values_have_pytorchs_winners(pool, dtype, activation):
    """This BatchNorm is exact, with weights of either sign and of zero. It avoids the kinks."""
    norm = nn.BatchNorm2d(24, eps=2**-10).eval()
    with torch.no_grad():
        norm.weight.copy_(torch.tensor([1, -1, 0, 2] * 6)), norm.bias.fill_(0.5)
        norm.running_var.fill_(1 - norm.eps)
    plain, input = nn.Sequential(norm, activation(), pool).cuda(), image(dtype).requires_grad_()
    grad_output, results = torch.randint_like(pool(input), -2, 3), []
    with programs_run() as programs:
        for model in (fuse(copy.deepcopy(plain)), plain):
            output = model(input)
            results.append(
                (output, torch.autograd.grad(output, [input, *model.parameters()], grad_output))
            )
    assert features(programs) >= {"max_pool.pending", "max_pool.sums"}
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-3)


@pytest.mark.gpu
def test_a_pending_nan_wins():
    plain = nn.Sequential(nn.BatchNorm2d(24).eval(), nn.ReLU(), POOLS[0]).cuda()
    nn.init.zeros_(plain[0].weight[1])
    input = image().requires_grad_()
    input.data[0, 0, 3, 3], input.data[1, 1, 4, 5] = torch.nan, torch.inf
    with programs_run() as programs:
        output = fuse(copy.deepcopy(plain))(input)
    assert "max_pool.pending" in features(programs)
    torch.testing.assert_close(output, plain(input), equal_nan=True)


@pytest.mark.gpu
@pytest.mark.parametrize("memory_format", [torch.channels_last, torch.contiguous_format], ids=str)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("size", [(5, 24, 17, 20), (300, 520, 7, 7), (1, 8, 1, 3)], ids=str)
def test_a_means_values_and_gradients_are_pytorchs(size, dtype, memory_format):
    guards, pool = Guards(), nn.AdaptiveAvgPool2d(1)
    input = torch.randn(size, device="cuda").to(dtype, memory_format=memory_format)
    input = guards.copy(input + 1).requires_grad_()
    expected = pool(input)
    grad_output = torch.randn_like(expected)
    with guards.around_allocations():
        output = pool_alone(pool, input)
        gradient = torch.autograd.grad(output, input, grad_output)
    assert output.stride() == expected.stride()
    torch.testing.assert_close(output, expected)
    torch.testing.assert_close(gradient, torch.autograd.grad(expected, input, grad_output))
    guards.assert_intact()


class Averaged(nn.Module):
    def __init__(self, average):
        super().__init__()
        self.layers, self.average = nn.Sequential(unit(3), unit(), unit()), average

    def forward(self, x):
        return self.average(self.layers(x))


# Each way to write a pool, and whether fuse() takes it.
AVERAGES = {
    "windows": (lambda: copy.deepcopy(AVERAGE_POOLS[1]), True),
    "windows, as a function": (
        lambda: lambda x: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
        True,
    ),
    "max, as a function": (lambda: lambda x: F.max_pool2d(x, (2, 3), ceil_mode=True), True),
    "a traced size": (lambda: lambda x: F.avg_pool2d(x, x.size(2)), False),
    "module": (lambda: nn.AdaptiveAvgPool2d((1, 1)), True),
    "function": (lambda: lambda x: F.adaptive_avg_pool2d(x, 1), True),
    "method": (lambda: lambda x: x.mean((2, 3), keepdim=True), True),
    "four pixels": (lambda: nn.AdaptiveAvgPool2d(2), False),
    "second user": (lambda: lambda x: x.mean((2, 3), keepdim=True) * x, True),
}


@pytest.mark.parametrize("memory_format", [torch.channels_last, torch.contiguous_format], ids=str)
@pytest.mark.parametrize("name", AVERAGES)
def test_fuse_takes_a_pool_and_gives_it_pytorchs_strides(name, memory_format, described_gpu):
    make, is_taken = AVERAGES[name]
    model = Averaged(make()).to(memory_format=memory_format)
    input = torch.randn(4, 3, 9, 9).to(memory_format=memory_format)
    expected = model(input)
    output = fuse(model.to("meta"))(input.to("meta"))
    assert (output.shape, output.stride()) == (expected.shape, expected.stride())
    assert len(nodes_of(described_gpu, (_graph.Mean, _graph.Pool))) == is_taken


@pytest.mark.gpu
@in_settings(FLOAT32, MIXED, MIXED_NCHW)
@pytest.mark.parametrize("scenario", [step, second_order])
@pytest.mark.parametrize("name", ["module", "method", "windows, as a function"])
def test_a_region_that_ends_in_an_average(name, scenario, setting):
    twins = Twins(setting, Averaged(AVERAGES[name][0]()))
    assert nodes_of(
        twins.check_next(scenario, same_bits=scenario is step), (_graph.Mean, _graph.Pool)
    )


class PoolsFirst(nn.Module):
    """Something else comes between the pool and its layer, so the pool is a region by itself."""

    def __init__(self):
        super().__init__()
        self.layer = unit(16, 16)

    def forward(self, x):
        pooled, other = F.avg_pool2d(x, 2, 1), x[..., 1:, 1:].sin()
        return self.layer(pooled) * other


def test_fuse_takes_a_pool_before_a_layer(described_gpu):
    fuse(PoolsFirst().to("meta"))(torch.empty(2, 16, 8, 8, device="meta"))
    assert [type(*each.graph.nodes) for each in described_gpu] == [_graph.Pool, _graph.Layer]


@pytest.mark.gpu
@in_settings(FLOAT32, MIXED)
def test_a_pooled_shortcut_and_a_pool_by_itself(setting):
    shortcut = nn.Sequential(copy.deepcopy(AVERAGE_POOLS[1]), unit(16, 32, 1, nn.Identity))
    net = nn.Sequential(PoolsFirst(), unit(), Sum(unit(16, 32, stride=2), shortcut, nn.SiLU))
    assert len(nodes_of(Twins(setting, net, (4, 16, 9, 11)).check_next(), _graph.Pool)) == 2
