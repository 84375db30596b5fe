"""A thin layer may cast its own input, and do the work of a max pool behind it."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn

from fused_conv_bn import _checks
from tests.edges import Case
from tests.gpus import SMALL_AMPERE, SMALL_HOPPER
from tests.models import programs_run
from tests.regions import Autocast, Setting, Twins, fused_anew, infer, unit
from tests.test_edges import BFLOAT, HALF, steps_with_and_without, with_odd_weights
from tests.test_region_planning import described_gpu as described_gpu

POOLS = {
    "resnet": nn.MaxPool2d(3, 2, 1),
    "unpadded": nn.MaxPool2d(3, 2),
    "ceiling": nn.MaxPool2d(3, 2, 1, ceil_mode=True),
    "halving": nn.MaxPool2d(2),
    "mixed": nn.MaxPool2d((2, 3), 2, (1, 0), ceil_mode=True),
    "mixed_turned": nn.MaxPool2d((3, 2), 2, (0, 1)),
}
# Channels in and out, filter, stride, and the input's batch, height and width.
STEMS = {
    "7x7": (3, 64, 7, 2, (3, 46, 224)),
    "strips": (1, 24, 3, 1, (3, 21, 301)),
    "wide": (16, 136, 3, 1, (5, 12, 128)),
    "tiny": (4, 20, 5, 2, (9, 5, 7)),
}
on_both_products = pytest.mark.parametrize(
    "gpu",
    [pytest.param(SMALL_HOPPER, marks=pytest.mark.hopper), SMALL_AMPERE],
    ids=["wgmma", "mma"],
)


def stem_of(name, *behind, act=nn.ReLU):
    channels, width, kernel, stride, (batch, *image) = STEMS[name]
    net = nn.Sequential(unit(channels, width, kernel, act, stride=stride), *behind)
    return with_odd_weights(net), (batch, channels, *image)


def planning(has, route, gpu=SMALL_HOPPER):
    return Case(None, 0, has, "max_pool", route, gpu=gpu)


@pytest.mark.parametrize(
    "pool, trains, has",
    [
        (nn.MaxPool2d(3, 2, 1), False, "eval_with_pool"),
        (nn.MaxPool2d(3, 2, 1), True, "store_winners"),
        (nn.MaxPool2d(3, 1, 1), False, "max_pool"),
        (nn.MaxPool2d(4, 2, 1), True, "max_pool"),
    ],
)
def test_a_large_stem_takes_the_pools_that_it_can(pool, trains, has, described_gpu):
    net = stem_of("7x7", pool)[0].to("meta", torch.bfloat16, memory_format=torch.channels_last)
    input = torch.empty(128, 224, 224, 3, device="meta", dtype=torch.bfloat16).movedim(-1, 1)
    with torch.set_grad_enabled(trains):
        fused_anew(net.train(trains))(input)
    Case(None, 0, has, "" if has == "max_pool" else "eval store").assert_features(described_gpu)


def test_a_crop_of_a_huge_image_is_cast_by_a_copy(described_gpu):
    net = stem_of("7x7")[0].to("meta").eval()
    input = torch.empty(1, 8000, 100_000, 3, device="meta").movedim(-1, 1)[..., :512]
    with torch.no_grad(), mock.patch.object(_checks, "autocast_dtype", lambda _: torch.bfloat16):
        fused_anew(net)(input)
    Case(None, 0, "copy eval", "eval.casts").assert_features(described_gpu)


@pytest.mark.parametrize("depth", [dict(stride=(2, 1, 1)), dict(padding=(1, 0, 0))], ids=str)
def test_the_thin_kernels_do_not_take_a_cropped_frames_rows_for_one(depth, described_gpu):
    net = nn.Sequential(nn.Conv3d(3, 16, 1, **depth), nn.BatchNorm3d(16), nn.ReLU())
    input = torch.empty(8, 1, 64, 70, 3, device="meta", dtype=torch.bfloat16).movedim(-1, 1)
    with torch.no_grad():
        fused_anew(net.to("meta", torch.bfloat16).eval())(input[..., :64])
    assert [each.family for each in described_gpu[0].binary.decisions] != ["thin"]


@pytest.mark.gpu
@on_both_products
@pytest.mark.parametrize("pool", POOLS)
@pytest.mark.parametrize("name", STEMS)
def test_a_pooled_stem_has_the_bits_of_its_layers_alone(name, pool, gpu):
    setting, act = (HALF, nn.ReLU) if name in ("7x7", "tiny") else (BFLOAT, nn.SiLU)
    net, size = stem_of(name, POOLS[pool], act=act)
    input = torch.randn(size)
    input[0, 0, 0, 0], input[0, -1, -1, -1] = float("nan"), float("inf")
    case = planning("eval_with_pool", "folded", gpu)
    fused, alone = steps_with_and_without(case, setting, net.eval(), input, infer)
    (fused,), (alone,) = fused["outputs"], alone["outputs"]
    assert torch.equal(fused[1:], alone[1:])
    # The tiles around those two values add up in another order, and end elsewhere in each.
    torch.testing.assert_close(fused[0], alone[0], equal_nan=True)


@pytest.mark.gpu
@on_both_products
def test_a_stem_is_pooled_with_batch_statistics_and_no_gradient(gpu):
    net, size = stem_of("strips", POOLS["resnet"])
    case = planning("eval_with_pool", "recomputed", gpu)
    with case.planned():
        case.assert_features(Twins(HALF, net, size).check_next(infer))


@pytest.mark.gpu
@on_both_products
@pytest.mark.parametrize("pool", POOLS)
@pytest.mark.parametrize("name", STEMS)
def test_the_winners_are_pytorchs_and_the_statistics_count_each_pixel_once(name, pool, gpu):
    """With small whole numbers, y is exact and ties are common."""
    net, size = stem_of(name, POOLS[pool], act=nn.ReLU6)
    with torch.no_grad():
        net[0].conv.weight.random_(-1, 2)
    net[0].bn.momentum = 1.0
    setting = Setting(torch.float16, autocast=True, channels_last=True)
    input, net = setting.placed(torch.randint(-1, 3, size).float()), setting.placed(net)
    exact, case = copy.deepcopy(net).double(), planning("store_winners", "stored", gpu)
    with case.planned(), programs_run() as programs:
        output = Autocast(fused_anew(net), setting)(input)
    case.assert_features(programs)
    expected, gradient = exact(input.double()), torch.randn_like(output)
    output.backward(gradient), expected.backward(gradient.double())

    torch.testing.assert_close(output, expected.half(), rtol=2**-9, atol=2**-12)
    for ours, theirs in zip(net.buffers(), exact.buffers(), strict=True):
        torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-5, check_dtype=False)
    for ours, theirs in zip(net.parameters(), exact.parameters(), strict=True):
        assert (ours.grad - theirs.grad).norm() <= 2**-8 * theirs.grad.norm()


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize("has, route", [("eval_with_pool", "folded"), ("store_winners", "stored")])
def test_a_pooled_stem_of_more_than_2_to_the_32_elements(has, route):
    """The batch repeats two samples, so its statistics and results are theirs."""
    trains, case = route == "stored", planning(has, route)
    net = BFLOAT.placed(nn.Sequential(unit(3, 64, 3, nn.ReLU), POOLS["resnet"])).train(trains)
    pair = BFLOAT.placed(torch.randn(2, 3, 250, 254))
    with case.planned(small_gpu=False), programs_run() as programs, torch.set_grad_enabled(trains):
        small, large = (fused_anew(net)(torch.cat([pair] * count)) for count in (1, 550))
    case.assert_features(programs[-1:])
    assert large.nbytes > 2**31
    torch.testing.assert_close(large[-2:], small)


@pytest.mark.gpu
@on_both_products
def test_double_backward_takes_the_stems_winners(gpu):
    net, size = stem_of("7x7", POOLS["resnet"])
    twins, case = Twins(HALF, net, size), planning("store_winners", "stored", gpu)

    def of_parameters(model, input):
        loss, parameters = model(input).float().square().mean(), list(model.parameters())
        first = torch.autograd.grad(loss, parameters, create_graph=True)
        penalty = sum(each.float().square().sum() for each in first)
        return {"parameters": list(torch.autograd.grad(penalty, parameters))}

    with case.planned():
        case.assert_features(twins.check_next(of_parameters, same_bits=False))


@pytest.mark.gpu
@on_both_products
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("layout", ["nchw", "nhwc", "cropped"])
@pytest.mark.parametrize("route", ["folded", "recomputed", "stored"])
def test_a_stem_casts_its_input_as_autocast_does(route, layout, dtype, gpu):
    net, size = stem_of("tiny")
    net, input = net.cuda().train(route != "folded"), torch.randn(size, device="cuda")
    if layout != "nchw":
        input = input.contiguous(memory_format=torch.channels_last)
    if layout == "cropped":
        input = input[:, :, 1:, 1::2]
    if route == "folded":
        input[0, 0, 0, 0] = 3.4e38  # The cast makes it infinite.
    case = planning("store.casts" if route == "stored" else "eval.casts", route, gpu)
    with case.planned(), programs_run() as programs, torch.no_grad(), torch.autocast("cuda", dtype):
        outputs = [fused_anew(copy.deepcopy(net))(each) for each in (input, input.to(dtype))]
    case.assert_features(programs[:1])
    torch.testing.assert_close(*outputs, rtol=0, atol=0, equal_nan=True)
