"""The resident kernel, alone and behind a leader."""

import copy
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch import nn

from fused_conv_bn._runtime import gate
from fused_conv_bn._runtime.program import FORWARD
from tests import oracle
from tests.between import Wired
from tests.edges import LEADER, LEADER_CASES, RESIDENT_GRAM_CASES, Case, features, led, pair, plan
from tests.gpus import GPUS, SMALL_AMPERE, SMALL_HOPPER
from tests.layers import ACTIVATIONS, HALF_DTYPES, half_layer
from tests.models import programs_run
from tests.regions import Sum, Twins, fused_anew, infer, unit
from tests.routes import RESIDENT
from tests.test_edges import BFLOAT, HALF, steps_with_and_without, with_odd_weights
from tests.test_region_planning import described_gpu as described_gpu

SHAPES = {
    "less_than_a_slab": dict(size=(2, 24, 3, 5), out_channels=8),
    "whole_slabs": dict(size=(4, 128, 16, 16), out_channels=256),
    "many_tiles": dict(size=(77, 72, 57, 55), out_channels=56),
    "many_tiles_in_two_blocks": dict(size=(41, 72, 57, 55), out_channels=120),
    "a_block_with_fewer_groups": dict(size=(70, 72, 29, 27), out_channels=136),
    "all_groups_from_a_held_input": dict(size=(170, 40, 29, 27), out_channels=136),
    "few_groups_from_a_held_input": dict(size=(1, 24, 29, 27), out_channels=328),
    "deep": dict(size=(9, 584, 17, 17), out_channels=40),
    "strided": dict(size=(5, 72, 27, 30), out_channels=200, stride=(2, 3)),
    "padded": dict(size=(3, 32, 5, 6), out_channels=32, padding=(2, 0)),
}
SMALL_GPUS = {
    "hopper": pytest.param(SMALL_HOPPER, marks=pytest.mark.hopper),
    "ampere": SMALL_AMPERE._replace(shared_kib=163, l2_mib=0),  # Its steps take turns in direction.
}
small_gpus = pytest.mark.parametrize("gpu", SMALL_GPUS.values(), ids=SMALL_GPUS)


def check(**options):
    with programs_run() as programs:
        oracle.check(half_layer(RESIDENT, kernel=(1, 1), **options), RESIDENT)
    assert "eval.resident" in features(programs)
    return dict(programs[0].binary.steps(FORWARD)[-1].tiles)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
@pytest.mark.parametrize("residual", [None, "before"])
@pytest.mark.parametrize("shape", SHAPES)
def test_shape(shape, residual, dtype):
    check(**SHAPES[shape], dtype=dtype, residual=residual, activation=nn.ReLU())


@pytest.mark.gpu
@pytest.mark.parametrize("residual", [None, "before", "after"])
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
@pytest.mark.parametrize("channels", [56, 72])
def test_epilogue(channels, activation, residual):
    shape = {**SHAPES["strided"], "size": (5, channels, 27, 30)}
    tiles = check(**shape, activation=activation, residual=residual, scale=-1.5)
    assert tiles["holds_input"] == (channels == 56)


@pytest.mark.gpu
@pytest.mark.parametrize("channels, warps", [(24, 16), (584, 4)])
def test_a_block_has_the_warps_that_fit(channels, warps):
    facts = SMALL_AMPERE.facts()
    with mock.patch.object(gate, "device_facts", lambda *_: facts):
        tiles = check(size=(9, channels, 27, 29), out_channels=56, residual="before")
    assert tiles["warps"] == warps


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("setting", [HALF, BFLOAT], ids=str)
@pytest.mark.parametrize("name", RESIDENT_GRAM_CASES)
def test_it_computes_a_gram_layer_that_writes_no_mask(name, setting):
    case = RESIDENT_GRAM_CASES[name]
    net = with_odd_weights(case.build())
    with case.planned():
        case.assert_features(Twins(setting, net, case.size).check_next())


@pytest.mark.parametrize("name", RESIDENT_GRAM_CASES)
def test_the_planner_can_choose_it_for_that(name, described_gpu):
    plan(RESIDENT_GRAM_CASES[name])
    RESIDENT_GRAM_CASES[name].assert_features(described_gpu)


def planned(net, channels, programs, gpu=SMALL_HOPPER, trains=False):
    input = torch.empty(7, 27, 29, channels, device="meta", dtype=torch.bfloat16).movedim(3, 1)
    net = net.to("meta", torch.bfloat16, memory_format=torch.channels_last).eval()
    case = Case(None, channels, "", route=None if trains else "folded", gpu=gpu)
    with case.planned(), torch.set_grad_enabled(trains):
        fused_anew(net)(input)
    return programs


@pytest.mark.parametrize("name", LEADER_CASES)
def test_the_planner_takes_a_leader(name, described_gpu):
    case = LEADER_CASES[name]
    case.assert_features(planned(case.build(), case.channels, described_gpu))


def read_by_another_first(x, first, beside, narrow):
    wide = first(x)
    return narrow(beside(wide)) + narrow(wide)


@pytest.mark.parametrize(
    "build, channels, trains",
    [
        (pair((72, 136, 1, nn.ReLU), (136, 24, 1, nn.ReLU)), 72, False),
        (pair((24, 200, 1, nn.ReLU), (200, 136, 1, nn.ReLU)), 24, False),
        (pair((24, 40, 1, nn.ReLU), (40, 72, 1, nn.ReLU)), 24, False),
        (pair((24, 72, 1, nn.SiLU), (72, 24, 1, nn.ReLU)), 24, False),
        (pair((24, 72, 3, nn.ReLU), (72, 24, 1, nn.ReLU)), 24, False),
        (pair((24, 72, 1, nn.ReLU), (72, 24, 1, nn.ReLU, dict(stride=2))), 24, False),
        (pair((24, 72, 1, nn.ReLU), (72, 24, 1, nn.ReLU)), 24, True),
        (
            lambda: Wired(
                read_by_another_first, unit(24, 72, 1, nn.ReLU), unit(72, 72), unit(72, 24, 1)
            ),
            24,
            False,
        ),
    ],
    ids=["deep", "wide", "widening", "smooth", "3x3", "strided", "with_backward", "not_first"],
)
def test_it_takes_none_that_the_kernel_cannot_compute(build, channels, trains, described_gpu):
    gpu = SMALL_AMPERE._replace(shared_kib=163)
    assert LEADER not in features(planned(build(), channels, described_gpu, gpu, trains))


@pytest.mark.parametrize("gpu", GPUS)
def test_leaders_respect_the_shared_memory(gpu, described_gpu):
    (program,) = planned(led(64, 64, 256, 128), 64, described_gpu, GPUS[gpu])
    sizes = [dict(step.tiles).get("shared_bytes", 0) for step in program.binary.steps(FORWARD)]
    assert 0 < max(sizes) <= GPUS[gpu].shared_kib << 10


@pytest.mark.gpu
@small_gpus
@pytest.mark.parametrize("setting", [HALF, BFLOAT], ids=str)
@pytest.mark.parametrize("name", LEADER_CASES)
def test_behind_a_leader_it_is_as_accurate_and_that_of_its_layers_alone(name, setting, gpu):
    case = replace(LEADER_CASES[name], gpu=gpu)
    net = with_odd_weights(case.build()).eval()
    with case.planned():
        case.assert_features(Twins(setting, copy.deepcopy(net), case.size).check_next(infer))
    fused, alone = steps_with_and_without(case, setting, net, torch.randn(case.size), infer)
    assert torch.equal(*fused["outputs"], *alone["outputs"])


def among_concatenations(x, first, widen, narrow, last):
    left, right = first(x).chunk(2, 1)
    wide = widen(left)
    return last(torch.cat([wide, narrow(wide) + right, left], 1))


@pytest.mark.gpu
@small_gpus
def test_its_tensors_may_be_parts_of_others(gpu):
    widths = (24, 80), (40, 136), (136, 40), (216, 24)
    net = Wired(among_concatenations, *(unit(*each, 1, nn.ReLU) for each in widths)).eval()
    case = Case(None, 24, LEADER, route="folded", gpu=gpu, family="resident")
    with case.planned():
        (program,) = programs = Twins(HALF, net, case.size).check_next(infer)
    case.assert_features(programs)
    assert [step.name for step in program.binary.steps(FORWARD)].count("gather") <= 1


@pytest.mark.gpu
@pytest.mark.parametrize("value", [float("inf"), float("nan")])
@pytest.mark.parametrize(
    "gpu, family",
    [(SMALL_AMPERE, "resident"), pytest.param(SMALL_HOPPER, "chained", marks=pytest.mark.hopper)],
)
def test_a_value_that_is_not_finite_spreads_as_in_pytorch(gpu, family, value):
    """With positive weights an infinity stays one, unless it meets a zero of padding."""
    case = replace(LEADER_CASES["inverted"], has=f"{LEADER}.{family}", gpu=gpu, family=family)
    plain = HALF.placed(pair((24, 72, 1, nn.ReLU), (72, 24, 1, nn.Identity))()).eval()
    for parameter in plain.parameters():
        parameter.detach().abs_().add_(0.01)
    input = HALF.placed(torch.randn(case.size))
    input[1, 0, 0, 0] = input[-1, -1, -1, -1] = value
    with case.planned(), programs_run() as programs, torch.no_grad():
        output, expected = fused_anew(copy.deepcopy(plain))(input), plain(input)
    case.assert_features(programs)
    assert torch.equal(output.isnan(), expected.isnan())
    assert torch.equal(output.isinf(), expected.isinf())


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.large
@pytest.mark.parametrize(
    "family, has",
    [
        ("", f"{LEADER}.shortcut"),
        ("resident", f"{LEADER} eval.resident"),
        ("chained", f"{LEADER}.chained"),
    ],
)
def test_more_than_2_to_the_31_elements(family, has):
    case = replace(LEADER_CASES["even"], has=has, family=family)
    net = BFLOAT.placed(nn.Sequential(case.build(), Sum(unit(128, 128, 1)))).eval()
    two = BFLOAT.placed(torch.randn(2, 64, 250, 254))
    with case.planned(small_gpu=False), programs_run() as programs, torch.no_grad():
        small, large = (fused_anew(net)(torch.cat([two] * count)) for count in (1, 140))
    case.assert_features(programs[-1:])
    assert torch.equal(small, large[-2:])
