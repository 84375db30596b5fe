"""The kernels for narrow groups, and for depthwise filters that are large or dilated."""

import pytest
import torch
from torch import nn

from tests import oracle, routes
from tests.layers import ACTIVATIONS, HALF_DTYPES, copied, fused, half_layer, in_float64, leaves
from tests.models import programs_run
from tests.routes import GROUPED_FOLDED, GROUPED_STORED

pytestmark = pytest.mark.gpu
both_routes = routes.parametrize(GROUPED_FOLDED, GROUPED_STORED)
dtypes = pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)

# Groups, and each one's input and output channels.
GROUPS = [(32, 4, 4), (5, 8, 8), (7, 16, 16), (5, 24, 24), (3, 32, 32), (2, 56, 56), (2, 64, 40)]
GROUPS += [(6, 12, 20), (24, 1, 2), (12, 2, 6), (40, 3, 1)]
SIZES = {
    "single_pixels": (70_000, 1, 1),
    "small_images": (67, 7, 7),
    "odd_sizes": (19, 29, 31),
    "large_image": (3, 112, 112),
    "wide_image": (2, 1, 3001),
    "tall_image": (2, 2000, 2),
}
FILTERS = [
    dict(kernel=(7, 7), padding=3),
    dict(kernel=(7, 7), padding=(0, 5), stride=2),
    dict(kernel=(3, 3), padding=2, dilation=2),
    dict(kernel=(5, 5), padding=(8, 2), dilation=(4, 2), stride=(1, 2)),
    dict(kernel=(1, 11), padding=(2, 5)),
    dict(kernel=(2, 4), stride=(2, 1)),
    dict(kernel=(1, 1), stride=2),
]


def grouped(way, groups=(5, 24, 24), size=(5, 15, 18), **options):
    count, in_channels, out_channels = groups
    size, options = (size[0], count * in_channels, *size[1:]), {"padding": 1, **options}
    return half_layer(way, size=size, out_channels=count * out_channels, groups=count, **options)


def check_without_cudnn(layer, way, prepare=None):
    with programs_run() as programs:
        oracle.check(layer, way, prepare)
    assert not programs[0].calls_library


@both_routes
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("groups", GROUPS, ids=str)
def test_groups(way, groups, stride):
    oracle.check(grouped(way, groups, stride=stride, activation=nn.ReLU()), way)


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("groups", [GROUPS[0], GROUPS[3]], ids=str)
@pytest.mark.parametrize("size", SIZES)
def test_size(size, groups, stride):
    check_without_cudnn(grouped(GROUPED_STORED, groups, SIZES[size], stride=stride), GROUPED_STORED)


@both_routes
@pytest.mark.parametrize("groups", [(40, 1, 1), (3, 8, 16)], ids=str)
@pytest.mark.parametrize("options", FILTERS, ids=str)
def test_filter(way, options, groups):
    check_without_cudnn(grouped(way, groups, **{"padding": 0, **options}), way)


@both_routes
@dtypes
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_activation(way, activation, dtype):
    oracle.check(grouped(way, activation=activation, dtype=dtype, scale=-1.5), way)


@pytest.mark.parametrize(
    "options",
    [
        dict(training=False),
        dict(residual="before", scale="per_sample"),
        dict(requires_grad=("input",)),
        dict(requires_grad=("weight",), autocast=True, weight_layout="nchw"),
        dict(weight_layout="sliced", misalignment=1),
    ],
    ids=str,
)
def test_backward(options):
    check_without_cudnn(grouped(GROUPED_STORED, activation=nn.SiLU(), **options), GROUPED_STORED)


@dtypes
def test_a_large_mean_costs_the_variance_nothing(dtype):
    layer = grouped(GROUPED_STORED, (5, 8, 8), (64, 57, 55), padding=0, dtype=dtype)
    oracle.check_variance_at_a_large_mean(layer, GROUPED_STORED)


@pytest.mark.parametrize("poison", [torch.inf, torch.nan])
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("groups", [(32, 4, 4), (16, 1, 2), (5, 24, 24)], ids=str)
def test_a_value_that_is_not_finite_stays_in_its_group(groups, stride, poison):
    arguments = grouped(GROUPED_STORED, groups, stride=stride, training=False).arguments("cuda")
    arguments["input"].data[1, 5, 6, -1] = poison
    ours, exact = copied(arguments), in_float64(arguments)
    with GROUPED_STORED.forced(training=False):
        output = fused(ours)
    grad_output = torch.randn_like(output)
    grad_output[2, 11, 3, 4] = poison
    exact = {
        name: t.cpu().detach().requires_grad_(t.requires_grad) if torch.is_tensor(t) else t
        for name, t in exact.items()
    }
    results = []
    for result, tensors in ((output, ours), (oracle.pytorch(exact), exact)):
        wanted = [leaves(tensors)[name] for name in ("input", "weight")]
        gradients = torch.autograd.grad(result, wanted, grad_output.to(result))
        results.append([each.detach().cpu().double() for each in (result, *gradients)])
    for own, theirs in zip(*results, strict=True):
        assert torch.equal(own.isfinite(), theirs.isfinite()) and not own.isfinite().all()
        largest = theirs.nan_to_num(0, 0, 0).abs().max().item()
        torch.testing.assert_close(
            own.nan_to_num(0, 0, 0), theirs.nan_to_num(0, 0, 0), rtol=0, atol=0.02 * largest
        )
