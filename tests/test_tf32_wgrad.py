"""The wgrad in TF32, for thin inputs and for filters of several taps."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch import nn

from fused_conv_bn._runtime import gate
from fused_conv_bn._runtime.program import BACKWARD
from tests import oracle
from tests.gpus import GPUS, SMALL_AMPERE
from tests.layers import Layer, copied, fused
from tests.models import programs_run
from tests.regions import cudnn_set
from tests.routes import DENSE_STORED, STORED, UNSTORED
from tests.test_planner import plan, step_names

STEM = Layer((128, 3, 224, 224), 64, (7, 7), 2, 3, requires_grad=("weight",))
THIN = {
    "stem": replace(STEM, size=(9, 3, 61, 75)),
    "small_stem": Layer((9, 3, 50, 47), 32, stride=2, padding=1),
    "one_column": Layer((5, 1, 33, 140), 4, (1, 1)),
    "eight": Layer((7, 8, 30, 131), 72),
    "oblong": Layer((4, 5, 40, 9), 20, (6, 2), (2, 1), 1),
    "single_pixels": Layer((700, 6, 1, 1), 24, padding=1),
}
DENSE = {
    "whole": Layer((12, 64, 56, 56), 64, padding=1),
    "ragged": Layer((9, 40, 47, 63), 56, padding=1),
    "narrowing": Layer((9, 136, 14, 13), 24, padding=(0, 2)),
    "more_tiles_than_blocks": Layer((2, 1024, 6, 6), 584),
    "strided": Layer((7, 72, 28, 29), 72, stride=2, padding=1),
    "dilated": Layer((5, 64, 33, 31), 40, padding=(3, 2), dilation=(3, 2)),
    "oblong": Layer((3, 32, 17, 45), 32, (1, 7), (3, 4), 3),
    "many_taps": Layer((3, 24, 20, 20), 16, (11, 11), padding=5),
}


@pytest.fixture(params=["own", "small"])
def gpu(request):
    """On the small one, a block has many tiles and few stages."""
    facts = gate.device_facts if request.param == "own" else lambda *_: SMALL_AMPERE.facts()
    with mock.patch.object(gate, "device_facts", facts), cudnn_set(allow_tf32=True):
        yield


def check(layer, way):
    with programs_run() as programs:
        oracle.check(layer, way)
    assert "tf32_wgrad" in step_names(programs[0], BACKWARD)


@pytest.mark.parametrize(
    "name, layer, tf32, is_taken",
    [
        ("H100", STEM, True, True),
        ("A100", STEM, True, True),
        ("H100", STEM, False, False),
        ("H100", replace(STEM, out_channels=62), True, False),
        ("H100", Layer((128, 64, 56, 56), 64, layout="nhwc"), True, True),
        ("H100", Layer((128, 64, 56, 56), 64), True, False),
        ("H100", Layer((128, 64, 56, 56), 64, (1, 1), layout="nhwc"), True, False),
        ("H100", Layer((256, 16, 112, 112), 96, (1, 1)), True, False),
        ("B200", Layer((128, 256, 14, 14), 256, layout="nhwc"), True, False),
    ],
)
def test_it_is_chosen_where_cudnn_is_slow(name, layer, tf32, is_taken):
    assert ("tf32_wgrad" in step_names(plan(layer, name, tf32=tf32), BACKWARD)) == is_taken


@pytest.mark.parametrize("name", GPUS)
def test_its_stages_fit(name):
    for layer in (*THIN.values(), *DENSE.values()):
        steps = plan(replace(layer, layout="nhwc"), name, "stored", True).binary.steps(BACKWARD)
        (tiles,) = (dict(step.tiles) for step in steps if step.name == "tf32_wgrad")
        assert tiles["stages"] >= 2 and tiles["shared_bytes"] <= GPUS[name].shared_kib << 10


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
@pytest.mark.parametrize("shape", THIN)
def test_thin(shape, layout, gpu):
    check(replace(THIN[shape], layout=layout, activation=nn.ReLU()), STORED)


@pytest.mark.gpu
@pytest.mark.hopper
def test_a_thin_filter_with_more_columns_than_a_block():
    with cudnn_set(allow_tf32=True):
        check(Layer((3, 15, 21, 19), 132, (7, 7), padding=(0, 6)), STORED)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", DENSE)
def test_dense(shape, gpu):
    check(replace(DENSE[shape], layout="nhwc", activation=nn.ReLU()), DENSE_STORED)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "more",
    [
        dict(layout="sliced"),
        dict(layout="transposed", weight_layout="nhwc"),
        dict(layout="nhwc", misalignment=1),
        dict(training=False),
    ],
    ids=str,
)
def test_other_operands(more, gpu):
    check(replace(THIN["stem"], **more), UNSTORED)
    check(
        replace(DENSE["ragged"], **more | dict(layout="nhwc", weight_layout="nhwc")), DENSE_STORED
    )


@pytest.mark.gpu
@pytest.mark.parametrize("place", [(0, 0), (-1, -1), (20, -1)], ids=str)
@pytest.mark.parametrize("layer, way", [(THIN["stem"], STORED), (DENSE["strided"], DENSE_STORED)])
def test_an_infinity_reaches_only_the_taps_that_see_it(layer, way, place, gpu):
    ours = replace(layer, layout="nhwc", training=False).arguments("cuda")
    ours["input"].data[(-1, 1, *place)] = float("inf")
    exact = copied(ours, lambda tensor: tensor.cpu())
    with way.forced(training=False), programs_run() as programs:
        outputs = [fused(ours)]
    outputs.append(oracle.pytorch(exact))
    are_finite = [
        torch.autograd.grad(output, arguments["weight"], torch.ones_like(output))[0]
        .isfinite()
        .cpu()
        for output, arguments in zip(outputs, (ours, exact), strict=True)
    ]
    assert "tf32_wgrad" in step_names(programs[0], BACKWARD)
    assert torch.equal(*are_finite) and not are_finite[0].all()
