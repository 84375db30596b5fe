"""The dense convolution kernels."""

import pytest
import torch
from torch import nn

import fused_conv_bn
from fused_conv_bn._runtime import gate
from fused_conv_bn._runtime.program import BACKWARD, FORWARD
from tests import oracle, routes
from tests.layers import ACTIVATIONS, fused, half_layer, in_float64
from tests.models import programs_run
from tests.regions import Setting, Sum, Twins, cudnn_set, unit
from tests.routes import DENSE_FOLDED, DENSE_STORED

pytestmark = pytest.mark.gpu
both_routes = routes.parametrize(DENSE_FOLDED, DENSE_STORED)
dtypes = routes.dense_loops()
on_wgmma = routes.dense_loops(on_mma_sync=False)

SHAPES = {
    "less_than_a_box": dict(size=(2, 24, 3, 5), out_channels=8, kernel=(1, 1)),
    "whole_boxes": dict(size=(4, 128, 16, 16), out_channels=256, kernel=(1, 1)),
    "one_group_many_tiles": dict(size=(37, 72, 57, 55), out_channels=56, kernel=(1, 1)),
    "nearly_empty_band": dict(size=(33, 24, 57, 55), out_channels=144, kernel=(1, 1)),
    "five_tiles_wide": dict(size=(70, 40, 29, 27), out_channels=584, kernel=(1, 1)),
    "more_bands_than_multiprocessors": dict(size=(2, 24, 6, 6), out_channels=36_008, kernel=(1, 1)),
    "deep": dict(size=(9, 2056, 7, 7), out_channels=136, kernel=(1, 1)),
    "strided_pointwise": dict(size=(5, 72, 27, 30), out_channels=200, kernel=(1, 1), stride=2),
    "padded_pointwise": dict(size=(3, 32, 5, 6), out_channels=32, kernel=(1, 1), padding=(2, 0)),
    "three_by_three": dict(size=(45, 64, 29, 28), out_channels=64, padding=1),
    "three_by_three_wide": dict(size=(150, 136, 14, 13), out_channels=264, padding=1),
    "no_padding": dict(size=(7, 40, 19, 23), out_channels=72),
    "strided": dict(size=(7, 40, 28, 29), out_channels=72, stride=2, padding=1),
    "dilated": dict(size=(3, 72, 33, 31), out_channels=40, padding=(12, 4), dilation=(12, 4)),
    "oblong": dict(size=(3, 32, 17, 45), out_channels=32, kernel=(1, 7), stride=(3, 8), padding=3),
    "single_pixels": dict(size=(70_000, 24, 1, 1), out_channels=16, padding=1),
    "wide_image": dict(size=(1, 24, 3, 5001), out_channels=16, padding=1),
}


SQUARES = {
    "whole": dict(size=(40, 64, 56, 56), out_channels=64, padding=1),
    "ragged": dict(size=(37, 40, 47, 63), out_channels=56, padding=1),
    "shallow": dict(size=(21, 24, 71, 80), out_channels=24, padding=(0, 2)),
    "deep": dict(size=(33, 200, 39, 32), out_channels=32, padding=1),
    "wide": dict(size=(19, 72, 64, 55), out_channels=136, padding=1),
    "two_boxes": dict(size=(20, 136, 64, 64), out_channels=128, padding=1),
    "few": dict(size=(9, 72, 23, 16), out_channels=40, padding=1),
    "dilated": dict(size=(40, 64, 40, 48), out_channels=64, padding=(3, 2), dilation=(3, 2)),
    "row": dict(size=(40, 64, 32, 48), out_channels=64, kernel=(1, 7), padding=(0, 3)),
    "column": dict(size=(40, 64, 48, 32), out_channels=64, kernel=(7, 1), padding=(3, 0)),
    "held_with_many_halos": dict(size=(40, 200, 32, 48), out_channels=64, kernel=(1, 3)),
    "held_with_two_halos": dict(size=(40, 128, 32, 48), out_channels=24, kernel=(3, 1)),
    "five": dict(size=(40, 48, 40, 40), out_channels=64, kernel=(5, 5), padding=2),
    "nine": dict(size=(40, 48, 24, 24), out_channels=64, kernel=(9, 9), padding=4),
}


@both_routes
@on_wgmma
@pytest.mark.parametrize("residual", [None, "before"])
@pytest.mark.parametrize("shape", SQUARES)
def test_squares_load_their_halo_once(way, shape, residual, dtype):
    options = dict(SQUARES[shape], dtype=dtype, residual=residual, activation=nn.ReLU())
    with programs_run() as programs:
        oracle.check(half_layer(way, **options), way)
    assert any(dict(step.tiles).get("squares") for step in programs[0].binary.steps(FORWARD))


@pytest.mark.hopper
@pytest.mark.parametrize("act", [nn.ReLU, nn.SiLU])
@pytest.mark.parametrize("size", [(40, 64, 32, 40), (37, 40, 47, 63)], ids=str)
def test_a_dgrad_on_squares_joins_and_gathers_sums(size, act):
    first, second, third = (unit(size[1], size[1], 3, each) for each in (act, act, nn.Identity))
    net = nn.Sequential(first, Sum(nn.Sequential(second, third), None, act))
    setting = Setting(torch.float16, channels_last=True, kinks=act is nn.ReLU)
    with fused_conv_bn.use_route("stored"):
        programs = Twins(setting, net, size).check_next()
    dgrads = [
        dict(s.tiles) for p in programs for s in p.binary.steps(BACKWARD) if s.name == "dense_dgrad"
    ]
    assert all(
        any(tiles["squares"] and tiles[work] for tiles in dgrads) for work in ("joins", "sums")
    )


@both_routes
@dtypes
@pytest.mark.parametrize("residual", [None, "before"])
@pytest.mark.parametrize("shape", SHAPES)
def test_shape(way, shape, residual, dtype):
    options = dict(SHAPES[shape], dtype=dtype, residual=residual, activation=nn.ReLU())
    with programs_run() as programs:
        oracle.check(half_layer(way, **options), way)
    assert tiles_of(programs, "wgmma") == {gate.allow_wgmma}


def tiles_of(programs, name):
    steps = [step for program in programs for step in program.binary.steps(FORWARD)]
    return {dict(step.tiles).get(name) for step in steps} - {None}


@both_routes
@on_wgmma
@pytest.mark.parametrize(
    "options, split_k",
    [
        (dict(size=(1, 512, 7, 7), out_channels=512, padding=1), 4),
        (dict(size=(3, 200, 13, 11), out_channels=72, stride=2, residual="before"), 4),
        (dict(size=(2, 2056, 7, 7), out_channels=136, kernel=(1, 1)), 4),
        (dict(size=(3, 264, 14, 13), out_channels=248, padding=1), 2),
    ],
)
def test_few_boxes_of_a_deep_product_are_split(way, options, split_k, dtype):
    with programs_run() as programs:
        oracle.check(half_layer(way, **options, dtype=dtype, activation=nn.ReLU()), way)
    assert tiles_of(programs, "split_k") == {split_k}


@routes.dense_loops(torch.float32)
def test_tf32_operands_are_rounded_and_the_rest_is_float32(dtype):
    arguments = half_layer(DENSE_FOLDED, **SHAPES["strided"], dtype=dtype).arguments("cuda")
    for name in oracle.OPERANDS:  # No value is a tie.
        arguments[name].view(torch.int32).bitwise_or_(1)
    exact = oracle.formulas(in_float64(oracle.with_tf32_operands(arguments))).output
    with DENSE_FOLDED.forced(training=False):
        assert (fused(arguments) - exact).norm() < 4e-6 * exact.norm()


@pytest.mark.hopper
@routes.dense_loops(torch.float32)
def test_on_hopper_both_loops_round_a_tie_to_even_as_the_gram_routes_algebra_does(dtype):
    arguments = half_layer(DENSE_FOLDED, **SHAPES["whole_boxes"], dtype=dtype).arguments("cuda")
    even = dict(arguments)
    for name in oracle.OPERANDS:
        bits = arguments[name].view(torch.int32).bitwise_and_(-0x2000).bitwise_or_(0x1000)
        even[name] = (bits + (bits >> 1 & 0x1000) & -0x2000).view(torch.float32)
    with DENSE_FOLDED.forced(training=False):
        assert torch.equal(fused(arguments), fused(even))


@pytest.mark.parametrize("switch", ["allow_tf32", "enabled"])
def test_float32_stays_float32_once_a_switch_is_off(switch):
    layer = half_layer(
        DENSE_FOLDED, size=(64, 64, 28, 28), out_channels=64, kernel=(1, 1), dtype=torch.float32
    )
    arguments = layer.arguments("cuda")
    exact = oracle.formulas(in_float64(arguments)).output
    with cudnn_set(allow_tf32=True), programs_run() as programs:
        fused(arguments)
        with cudnn_set(**{switch: False}):
            assert (fused(arguments) - exact).norm() < 4e-6 * exact.norm()
    assert [each.binary.decisions[0].family for each in programs] == ["dense", "none"]


@dtypes
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    "wanted", [("input",), ("weight", "residual"), ("bn_weight", "residual")], ids=str
)
@pytest.mark.parametrize("channels", [(24, 8), (584, 40), (584, 136), (2040, 72)], ids=str)
def test_a_1x1_layers_gradients_need_no_cudnn(channels, wanted, training, dtype):
    geometry = dict(size=(5, channels[0], 9, 11), out_channels=channels[1], kernel=(1, 1))
    options = dict(activation=nn.SiLU(), residual="before", scale="per_sample", training=training)
    layer = half_layer(DENSE_STORED, **geometry, **options, requires_grad=wanted, dtype=dtype)
    with programs_run() as programs:
        oracle.check(layer, DENSE_STORED)
    (program,) = programs
    is_long_tf32_dgrad = dtype == torch.float32 and "input" in wanted and channels[1] > 64
    assert not program.calls_library or is_long_tf32_dgrad


@dtypes
@pytest.mark.parametrize("residual", [None, "before", "after"])
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_epilogue(activation, residual, dtype):
    options = dict(SHAPES["no_padding"], activation=activation, residual=residual, scale=-1.5)
    oracle.check(half_layer(DENSE_FOLDED, **options, dtype=dtype), DENSE_FOLDED)


@both_routes
@pytest.mark.parametrize(
    "options",
    [dict(weight_layout="nchw"), dict(layout="sliced", weight_layout="nhwc"), dict(misalignment=1)],
    ids=str,
)
def test_operands_that_tma_cannot_read_are_copied(way, options):
    oracle.check(half_layer(way, **SHAPES["strided"], **options, residual="after"), way)


@both_routes
@dtypes
def test_mean_a_hundred_times_the_deviation(way, dtype):
    def prepare(arguments):
        arguments["weight"].abs_()
        arguments["input"] += 8

    oracle.check(half_layer(way, **SHAPES["no_padding"], dtype=dtype), way, prepare)


@dtypes
@pytest.mark.parametrize("kernel", [(1, 1), (3, 3)], ids=str)
def test_a_large_mean_costs_the_variance_nothing(kernel, dtype):
    options = dict(size=(64, 40, 57, 55), out_channels=72, kernel=kernel, dtype=dtype)
    oracle.check_variance_at_a_large_mean(half_layer(DENSE_STORED, **options), DENSE_STORED)
