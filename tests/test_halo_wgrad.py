"""The dense family's wgrad of 3x3 filters."""

import pytest
import torch
from torch import nn

from fused_conv_bn._runtime.program import BACKWARD
from tests import oracle
from tests.layers import HALF_DTYPES, Layer, half_layer
from tests.models import programs_run
from tests.routes import DENSE_STORED, STORED, UNSTORED
from tests.test_planner import plan, step_names

STRAIGHT, TURNED = 0, 1
# With whether the operands change places, and a tile's right channels.
SHAPES = {
    "whole": (dict(size=(40, 64, 56, 56), out_channels=64, padding=1), STRAIGHT, 64),
    "narrow": (dict(size=(21, 32, 40, 48), out_channels=64, padding=1), STRAIGHT, 32),
    "narrowing": (dict(size=(21, 128, 28, 28), out_channels=32, padding=1), TURNED, 32),
    "ragged": (dict(size=(37, 40, 47, 63), out_channels=56, padding=1), STRAIGHT, 64),
    "unpadded": (dict(size=(7, 24, 19, 23), out_channels=120), STRAIGHT, 32),
    "unpadded_turned": (dict(size=(9, 120, 35, 21), out_channels=24, padding=(0, 2)), TURNED, 32),
    "overpadded": (dict(size=(5, 72, 9, 12), out_channels=24, padding=(3, 4)), STRAIGHT, 32),
    "many_tiles": (dict(size=(3, 200, 14, 13), out_channels=328, padding=1), STRAIGHT, 32),
    "more_tiles_than_blocks": (dict(size=(2, 1024, 6, 6), out_channels=1024), STRAIGHT, 64),
    "dilated": (
        dict(size=(9, 64, 40, 45), out_channels=64, padding=(3, 2), dilation=(3, 2)),
        STRAIGHT,
        64,
    ),
    "dilated_turned": (
        dict(size=(9, 64, 33, 31), out_channels=16, padding=(2, 5), dilation=(2, 5)),
        TURNED,
        32,
    ),
    "single_pixels": (dict(size=(700, 24, 1, 1), out_channels=24, padding=1), STRAIGHT, 32),
}


def assert_tiles(program, is_turned, tile_channels):
    (step,) = (step for step in program.binary.steps(BACKWARD) if step.name == "halo_wgrad")
    tiles = dict(step.tiles)
    assert (tiles["turned"], tiles["tile_channels"]) == (is_turned, tile_channels)


@pytest.mark.parametrize("shape", SHAPES)
def test_the_narrower_operand_has_the_halo(shape):
    options, *tiles = SHAPES[shape]
    assert_tiles(plan(half_layer(DENSE_STORED, **options), forced="stored"), *tiles)


@pytest.mark.parametrize(
    "gpu, options, is_taken",
    [
        ("H100", {}, True),
        ("H100", dict(size=(64, 16, 112, 112)), True),
        ("H100", dict(size=(64, 512, 7, 7), out_channels=512), False),
        ("H100", dict(stride=2), False),
        ("H100", dict(kernel=(3, 5)), False),
        ("H100", dict(dilation=40), False),
        ("A100", {}, False),
    ],
    ids=str,
)
def test_it_is_chosen_for_narrow_layers_on_hopper(gpu, options, is_taken):
    usual = dict(size=(64, 32, 112, 112), out_channels=32, padding=1, dtype=torch.bfloat16)
    steps = step_names(plan(Layer(**usual | options, layout="nhwc"), gpu, tf32=True), BACKWARD)
    assert ("halo_wgrad" in steps, "wgrad" in steps) == (is_taken, not is_taken)


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
@pytest.mark.parametrize("shape", SHAPES)
def test_shape(shape, dtype):
    options, *tiles = SHAPES[shape]
    layer = half_layer(DENSE_STORED, **options, dtype=dtype, activation=nn.ReLU())
    with programs_run() as programs:
        oracle.check(layer, DENSE_STORED)
    assert_tiles(programs[0], *tiles)


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("shape", ["narrow", "narrowing"])
@pytest.mark.parametrize(
    "more",
    [
        dict(weight_layout="nchw", autocast=True),
        dict(layout="sliced", weight_layout="nhwc"),
        dict(misalignment=1),
        dict(training=False, requires_grad=("weight",)),
    ],
    ids=str,
)
def test_other_operands(shape, more):
    options, *tiles = SHAPES[shape]
    with programs_run() as programs:
        oracle.check(half_layer(DENSE_STORED, **options, **more), DENSE_STORED)
    assert_tiles(programs[0], *tiles)


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("way", [STORED, UNSTORED], ids=lambda way: way.label)
@pytest.mark.parametrize("more", [{}, dict(misalignment=1)], ids=str)
@pytest.mark.parametrize("channels", [8, 16])
def test_behind_the_thin_family(channels, more, way):
    layer = half_layer(way, size=(5, channels, 27, 29), out_channels=40, padding=1, **more)
    with programs_run() as programs:
        oracle.check(layer, way)
    assert_tiles(programs[0], STRAIGHT, 32)
