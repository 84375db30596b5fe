"""The chained kernel: a 1x1 layer and its leader, on wgmma."""

import copy
from dataclasses import replace

import pytest
import torch
from torch import nn

from tests.between import Wired
from tests.edges import CHAINED_INFERENCE_CASES as INFERENCE
from tests.edges import CHAINED_TRAINING_CASES as TRAINING
from tests.edges import Case, bottleneck, pair, plan
from tests.gpus import GPUS, SMALL_HOPPER
from tests.regions import Sum, Twins, fused_anew, infer, step, unit
from tests.test_edges import (
    BFLOAT,
    HALF,
    assert_only_roundings_differ,
    linear_step,
    steps_with_and_without,
    with_odd_weights,
)
from tests.test_random_graphs import second_order
from tests.test_region_planning import described_gpu as described_gpu
from tests.test_resident import among_concatenations

settings = pytest.mark.parametrize("setting", [HALF, BFLOAT], ids=str)
modes = pytest.mark.parametrize("cases", [INFERENCE, TRAINING], ids=["inference", "training"])


def on_hopper(test):
    return pytest.mark.gpu(pytest.mark.hopper(test))


def families(programs):
    return [decision.family for program in programs for decision in program.binary.decisions]


@modes
def test_the_planner_can_chain(cases, described_gpu):
    for case in cases.values():
        described_gpu.clear()
        plan(case)
        case.assert_features(described_gpu)


@pytest.mark.parametrize("route", ["folded", None])
@pytest.mark.parametrize("gpu", GPUS)
def test_only_hopper_chains_large_blocks_unasked(gpu, route, described_gpu):
    def build():
        return nn.Sequential(*(bottleneck(384, 96, kernel=3) for _ in range(3)))

    plan(Case(build, 384, "", route=route, gpu=GPUS[gpu]), (200, 384, 30, 30))
    assert families(described_gpu).count("chained") == (2 if gpu == "H100" else 0)


@pytest.mark.parametrize(
    "first, second",
    [
        ((24, 328, 1, nn.ReLU), (328, 264, 1, nn.ReLU)),
        ((584, 136, 1, nn.ReLU), (136, 24, 1, nn.ReLU)),
        ((24, 72, 1, nn.SiLU), (72, 24, 1, nn.ReLU)),
        ((24, 72, 3, nn.ReLU), (72, 24, 1, nn.ReLU)),
        ((24, 72, 1, nn.ReLU, dict(stride=2)), (72, 24, 1, nn.ReLU)),
        ((24, 72, 1, nn.ReLU), (72, 24, 1, nn.ReLU, dict(stride=2))),
        ((24, 72, 1, nn.ReLU), (72, 24, 3, nn.ReLU)),
    ],
    ids=["wide", "deep", "smooth", "3x3_leader", "strided_leader", "strided", "3x3"],
)
def test_it_chains_nothing_that_the_kernel_cannot_compute(first, second, described_gpu):
    plan(Case(pair(first, second), first[0], "", route="folded", family="chained"))
    assert "chained" not in families(described_gpu)


def without_norm(net):
    net[1].bn = nn.Identity()


@pytest.mark.parametrize(
    "edit, grad, chains",
    [
        (lambda net: net, True, True),
        (lambda net: net.eval(), False, True),
        (lambda net: net, False, False),
        (lambda net: net[0].eval(), False, False),
        (lambda net: net[1].eval(), False, False),
        (lambda net: net[0].eval().requires_grad_(False), True, False),
        (without_norm, True, False),
    ],
    ids=["training", "inference", "no_grad", "eval_leader", "eval_reader", "frozen", "no_norm"],
)
def test_it_chains_only_in_plain_training_and_inference(edit, grad, chains, described_gpu):
    case = TRAINING["bare"]
    net = case.build().to("meta", torch.bfloat16, memory_format=torch.channels_last)
    edit(net)
    input = torch.empty(21, 27, 29, 24, device="meta", dtype=torch.bfloat16).movedim(3, 1)
    with case.planned(), torch.set_grad_enabled(grad):
        fused_anew(net)(input)
    assert len(families(described_gpu)) == 2
    assert ("chained" in families(described_gpu)) == chains


@on_hopper
@settings
@pytest.mark.parametrize("name", INFERENCE)
def test_inference_is_as_accurate_and_that_of_its_layers_alone(name, setting):
    case = replace(INFERENCE[name], gpu=SMALL_HOPPER._replace(l2_mib=0))  # In both directions.
    net = with_odd_weights(case.build()).eval()
    with case.planned():
        case.assert_features(Twins(setting, copy.deepcopy(net), case.size).check_next(infer))
    fused, alone = steps_with_and_without(case, setting, net, torch.randn(case.size), infer)
    assert torch.equal(*fused["outputs"], *alone["outputs"])


@on_hopper
@settings
@pytest.mark.parametrize("name", TRAINING)
def test_training_is_as_accurate_and_that_of_its_layers_alone(name, setting):
    case = TRAINING[name]
    net = with_odd_weights(case.build())
    with case.planned():
        case.assert_features(Twins(setting, copy.deepcopy(net), case.size).check_next())
    results = steps_with_and_without(case, setting, net, torch.randn(case.size), linear_step)
    assert_only_roundings_differ(*results, setting.dtype, same_bits=False)


@on_hopper
@pytest.mark.parametrize("size", [(1, 1, 1), (1, 8, 8), (1, 5, 13), (2, 8, 8), (3, 8, 8)], ids=str)
def test_few_pixels(size):
    case = INFERENCE["ragged"]
    twins = Twins(HALF, case.build().eval(), (size[0], case.channels, *size[1:]))
    with case.planned():
        case.assert_features(twins.check_next(infer))


@on_hopper
@pytest.mark.parametrize("size", [(16, 32, 32), (257, 8, 8), (165, 9, 11)], ids=str)
@pytest.mark.parametrize("scenario", [step, second_order], ids=lambda each: each.__name__)
def test_batch_statistics_wherever_the_last_tile_ends(scenario, size):
    case = replace(TRAINING["ragged"], has="store_with_leader")
    twins = Twins(HALF, case.build(), (size[0], case.channels, *size[1:]))
    with case.planned():
        case.assert_features(twins.check_next(scenario, same_bits=scenario is step))


@on_hopper
def test_frozen_statistics_behind_a_leader():
    case = TRAINING["even"]
    net = case.build()
    net[-1].eval()
    with case.planned():
        case.assert_features(Twins(HALF, net, case.size).check_next())


@on_hopper
def test_a_leader_that_adds_last():
    def build():
        return nn.Sequential(Sum(unit(72, 72, 1, nn.ReLU), None, nn.Identity), unit(72, 40, 1))

    case = replace(INFERENCE["even"], build=build, channels=72)
    with case.planned():
        case.assert_features(Twins(HALF, build().eval(), case.size).check_next(infer))


@on_hopper
@modes
def test_its_tensors_may_be_parts_of_others(cases):
    widths = (24, 80), (40, 264), (264, 40), (344, 24)
    net = Wired(among_concatenations, *(unit(*each, 1, nn.ReLU) for each in widths))
    case, trains = replace(cases["even"], channels=24), cases is TRAINING
    with case.planned():
        programs = Twins(HALF, net.train(trains), case.size).check_next(step if trains else infer)
    case.assert_features(programs)
