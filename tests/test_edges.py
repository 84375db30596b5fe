"""Fusion across layers changes no result by more than a rounding."""

import copy
import math
from dataclasses import replace

import pytest
import torch
from torch import nn

from fused_conv_bn._runtime.program import FORWARD
from tests.edges import (
    CASES,
    DEEP_PROJECTION,
    EXPANSION_CASES,
    HOPPER_CASES,
    HOPPER_TF32_CASES,
    INFERENCE_CASES,
    MMA_CASES,
    ORACLE_CASES,
    PHASES,
    POOL_CASES,
    PORTABLE_CASES,
    PROJECTION_CASES,
    STEM_CASES,
    TF32_CASES,
    Case,
    averaged,
    halved,
    plan,
)
from tests.models import programs_run
from tests.regions import (
    FLOORS,
    Autocast,
    Setting,
    Twins,
    cudnn_set,
    fused_anew,
    infer,
    sizes_of,
    step,
)
from tests.test_random_graphs import first_order, second_order, twins_of
from tests.test_region_planning import described_gpu as described_gpu

HALF = Setting(torch.float16, channels_last=True, kinks=True)
BFLOAT = Setting(torch.bfloat16, channels_last=True, kinks=True)
TF32 = Setting(channels_last=True, kinks=True, tf32=True)
FIRST_LAYERS = POOL_CASES | STEM_CASES
WITH_DEPTHWISE = EXPANSION_CASES | PROJECTION_CASES
PLANNED = (
    CASES
    | ORACLE_CASES
    | FIRST_LAYERS
    | WITH_DEPTHWISE
    | MMA_CASES
    | TF32_CASES
    | HOPPER_TF32_CASES
)
OTHERS = [Setting(kinks=True), Setting(channels_last=True, kinks=True)]
ONE_OF_EACH = [
    "sums-SiLU",
    "sums-gram",
    "phases-odd",
    "pending-half_empty-ReLU6",
    "covariance-72",
    "taps-strided",
    "halo-deep",
    "unsaved-72",
    "multiplies-input-odd",
    "subsampled-2",
    "depthwise-ReLU6-3-2",
    "gates-SiLU-3-1",
    "remade-gram",
    "remade-alone",
    "finished-ReLU-3-1",
    "activated-SiLU-3-1",
]


def on_gpu(names, settings, marks=(pytest.mark.gpu, pytest.mark.hopper)):
    return [
        pytest.param((CASES | ORACLE_CASES)[name], setting, id=f"{name}-{setting}", marks=marks)
        for name in names
        for setting in settings
    ]


PORTABLE = [
    each
    for each in on_gpu(PORTABLE_CASES, [HALF, *OTHERS], [pytest.mark.gpu])
    if each.values[1].channels_last or "excitation" not in each.id  # In NCHW, a copy comes between.
]
every_case = pytest.mark.parametrize(
    "case, setting", on_gpu(HOPPER_CASES, [HALF, BFLOAT]) + PORTABLE
)
some_cases = pytest.mark.parametrize("case, setting", on_gpu(ONE_OF_EACH, [HALF]) + PORTABLE[:1])


def with_odd_weights(net):
    """Negative and zero ones, and large ones that reach ReLU6's ceiling."""
    with torch.no_grad():
        for norm in (each for each in net.modules() if isinstance(each, nn.BatchNorm2d)):
            norm.weight[1::4] *= -1
            norm.weight[2::8] *= 4
            norm.weight[3::8] = 0
    return net


@pytest.mark.parametrize("name", PLANNED)
def test_the_planner_fuses(name, described_gpu):
    case = PLANNED[name]
    trains, dtype = case.route != "folded", torch.float32 if case.tf32 else torch.bfloat16
    net = case.build().to("meta", dtype, memory_format=torch.channels_last).train(trains)
    input = torch.empty(case.size, device="meta", dtype=dtype)
    input = input.contiguous(memory_format=torch.channels_last)
    input.requires_grad_(trains and name not in FIRST_LAYERS)
    with case.planned(), torch.set_grad_enabled(trains):
        fused_anew(net)(input)
    case.assert_features(described_gpu)


@pytest.mark.parametrize("name", ["taps-strided", "halo-deep", "unsaved-64"])
def test_a_value_that_is_pending_in_one_pass_is_neither_applied_by_a_pass_nor_kept(
    name, described_gpu
):
    case = CASES[name]
    plan(case)
    (program,) = described_gpu
    assert "input" not in program.binary.kept[1]
    writers = [step.node for step in program.binary.steps(FORWARD) if step.name == "apply"]
    assert 0 not in writers


@pytest.mark.parametrize("name", ["half_empty", "deep"])
def test_a_pending_input_keeps_four_stages_beside_its_table(name, described_gpu):
    plan(CASES[f"pending-{name}-ReLU"])
    (program,) = described_gpu
    steps = program.binary.steps(FORWARD)
    (tiles,) = (dict(step.tiles) for step in steps if step.name == "store_pending")
    assert tiles["stages"] == 4 and (tiles["buffers"] == 1) == (name == "deep")


@pytest.mark.parametrize(
    "pool, size, is_spread",
    [
        (nn.AvgPool2d(2), (24, 128), False),
        (nn.AvgPool2d(2), (24, 130), True),
        (nn.AvgPool2d(2, ceil_mode=True), (23, 24), True),
        (nn.AvgPool2d(2, ceil_mode=True), (24, 23), True),
        (nn.AvgPool2d(3, 2, 1), (24, 24), True),
    ],
    ids=["tiling", "wide", "ragged_rows", "ragged_columns", "overlapping"],
)
def test_a_pools_share_is_spread_unless_a_dgrad_can_read_it(pool, size, is_spread, described_gpu):
    net = averaged(2)[1:].to("meta", torch.bfloat16, memory_format=torch.channels_last)
    net[-1].shortcut[0] = pool
    input = torch.empty(7, *size, 136, device="meta", dtype=torch.bfloat16).movedim(-1, 1)
    spread, read = "average_pool_backward", "dense_dgrad.subsampled"
    case = Case(None, 136, *((spread, read) if is_spread else (read, spread)), route="gram")
    with case.planned():
        fused_anew(net)(input)
    case.assert_features(described_gpu)


@pytest.mark.parametrize(
    "size, kernel, options",
    [
        ((26, 29), 3, {}),
        ((27, 28), 3, {}),
        ((25, 25), 3, dict(stride=3)),
        ((27, 29), 3, dict(dilation=2)),
        ((27, 29), 2, dict(padding=2)),
    ],
    ids=["odd_rows", "odd_columns", "stride", "dilated", "padding"],
)
def test_cudnn_takes_a_strided_dgrad_that_has_no_even_phases(size, kernel, options, described_gpu):
    case = Case(lambda: halved(40, 40, kernel, options), 24, "dgrad", PHASES, route="stored")
    plan(case, (7, 24, *size))
    case.assert_features(described_gpu)


@pytest.mark.parametrize(
    "case, setting", on_gpu(HOPPER_CASES | ORACLE_CASES, [HALF, BFLOAT]) + PORTABLE
)
def test_a_step_is_as_accurate_as_pytorchs(case, setting):
    with case.planned():
        size = case.size if setting.dtype != torch.float32 else (3, case.channels, 7, 9)
        case.assert_features(twins_of(setting, with_odd_weights(case.build()), size).check_next())


@pytest.mark.gpu
@pytest.mark.parametrize("name", MMA_CASES | TF32_CASES)
def test_on_mma_sync_it_is_as_accurate_and_that_of_its_layers_alone(name):
    case = (MMA_CASES | TF32_CASES)[name]
    setting, scenario = TF32 if case.tf32 else HALF, infer if case.route == "folded" else step
    net = with_odd_weights(case.build()).train(scenario is step)
    with case.planned():
        case.assert_features(Twins(setting, copy.deepcopy(net), case.size).check_next(scenario))
    fused, alone = steps_with_and_without(case, setting, net, torch.randn(case.size), scenario)
    assert torch.equal(*fused["outputs"], *alone["outputs"])
    if scenario is step:
        assert_only_roundings_differ(fused, alone, setting.precision, same_bits=True)


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("name", HOPPER_TF32_CASES)
def test_in_tf32_on_wgmma_it_is_as_accurate(name):
    case = HOPPER_TF32_CASES[name]
    scenario = infer if case.route == "folded" else step
    net = with_odd_weights(case.build()).train(scenario is step)
    with case.planned():
        case.assert_features(Twins(TF32, net, case.size).check_next(scenario))


def steps_with_and_without(case, setting, net, input, step=step):
    """Of the region as one program, and with a program for each layer."""
    results = []
    for alone in (False, True):
        with case.planned(alone), cudnn_set(deterministic=True), programs_run() as programs:
            model = Autocast(fused_anew(setting.placed(copy.deepcopy(net))), setting)
            results.append(step(model, setting.placed(input)))
        assert (max(sizes_of(programs)) == 1) == alone
        if not alone:
            case.assert_features(programs)
    return results


def assert_only_roundings_differ(fused, alone, dtype, same_bits):
    """Forward's masks are the same, so this is far tighter than a comparison with PyTorch."""
    assert not same_bits or torch.equal(*fused["outputs"], *alone["outputs"])
    for name in ("outputs", "input", "parameters"):
        pairs = [
            (a.double(), b.double())
            for a, b in zip(fused[name], alone[name], strict=True)
            if b is not None
        ]
        sizes = torch.stack([b.square().mean().sqrt() for _, b in pairs])
        errors = torch.stack([(a - b).square().mean().sqrt() for a, b in pairs])
        assert (errors <= 4 * FLOORS[dtype] * sizes.fmax(sizes.median())).all(), errors / sizes


def linear_step(model, input):
    """The output's gradient does not depend on how the output was rounded."""
    outputs = []

    def call(input):
        outputs.append(model(input))
        return outputs[0] - outputs[0].detach()

    return {**step(model, input, call), "outputs": [outputs[0].detach()]}


@pytest.mark.parametrize("name", CASES)
def test_a_case_has_the_routes_and_families_of_its_layers_alone(name, described_gpu):
    """The next test relies on that."""

    def decisions(alone):
        described_gpu.clear()
        plan(CASES[name], in_segments_of_one=alone)
        return [(d.route, d.family) for each in described_gpu for d in each.binary.decisions]

    assert decisions(False) == decisions(True) != []


@every_case
def test_a_step_is_that_of_its_layers_alone(case, setting):
    net, input = with_odd_weights(case.build()), torch.randn(case.size)
    results = steps_with_and_without(
        case, setting, net, input, step if case.same_bits else linear_step
    )
    assert_only_roundings_differ(*results, setting.dtype, case.same_bits)


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("setting", [HALF, BFLOAT], ids=str)
@pytest.mark.parametrize("name", INFERENCE_CASES)
def test_inference_has_the_bits_of_its_layers_alone(name, setting):
    case = INFERENCE_CASES[name]
    net, input = with_odd_weights(case.build()).eval(), torch.randn(case.size)
    fused, alone = steps_with_and_without(case, setting, net, input, infer)
    assert torch.equal(*fused["outputs"], *alone["outputs"])


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("setting", [HALF, BFLOAT], ids=str)
def test_a_deep_shortcut_in_inference_is_as_accurate_as_pytorchs(setting):
    case = DEEP_PROJECTION
    with case.planned():
        twins = Twins(setting, with_odd_weights(case.build()).eval(), case.size)
        case.assert_features(twins.check_next(infer))


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("setting", [HALF, BFLOAT], ids=str)
@pytest.mark.parametrize("statistics", ["batch", "frozen"])
@pytest.mark.parametrize("name", FIRST_LAYERS)
def test_a_pending_first_layer_is_as_accurate_as_pytorchs(name, statistics, setting):
    case = FIRST_LAYERS[name]
    net = with_odd_weights(case.build()).train(statistics == "batch")
    with case.planned():
        case.assert_features(Twins(setting, net, case.size).check_next(first_order(False)))


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("setting", [HALF, BFLOAT], ids=str)
@pytest.mark.parametrize("size", [(7, 27, 29), (2, 5, 150), (40, 7, 7)], ids=str)
@pytest.mark.parametrize("name", WITH_DEPTHWISE)
def test_a_layer_inside_a_depthwise_one_is_as_accurate_as_pytorchs(name, size, setting):
    case = WITH_DEPTHWISE[name]
    twins = Twins(
        setting, with_odd_weights(case.build()).eval(), (size[0], case.channels, *size[1:])
    )
    with case.planned():
        case.assert_features(twins.check_next(infer))


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("value", [float("inf"), float("nan")])
@pytest.mark.parametrize("name", ["40-248-SiLU-5-1", "odd"])
def test_a_value_that_is_not_finite_stays_in_its_depthwise_window(name, value):
    case = WITH_DEPTHWISE[name]
    plain, input = HALF.placed(case.build()).eval(), HALF.placed(torch.randn(case.size))
    input[1, 0, 0, 0] = input[2, -1, 9, 15] = value
    with case.planned(), programs_run() as programs, torch.no_grad():
        output = fused_anew(copy.deepcopy(plain))(input)
    case.assert_features(programs)
    assert torch.equal(output.isfinite(), plain(input).isfinite())


@pytest.mark.parametrize("frozen", ["statistics", "weights"])
@pytest.mark.parametrize(
    "case, setting",
    on_gpu(
        ["sums-ReLU", "pending-one_box-ReLU", "halo-deep", "subsampled-stored", "gates-SiLU-3-1"],
        [HALF],
    ),
)
def test_with_frozen_parts(case, setting, frozen):
    net = case.build().train(frozen != "statistics")
    for conv in (each for each in net.modules() if isinstance(each, nn.Conv2d)):
        conv.requires_grad_(frozen != "weights")
    results = steps_with_and_without(case, setting, net, torch.randn(case.size))
    assert_only_roundings_differ(*results, setting.dtype, case.same_bits)


@pytest.mark.parametrize("case, setting", on_gpu(["unsaved-64", "unsaved-72"], [HALF, BFLOAT]))
def test_filters_that_cancel_a_pending_input(case, setting):
    """The Gram route's dgrad then multiplies that input a second time."""

    def correlated_step(model, input):
        output = model(input.requires_grad_())
        gradients = torch.autograd.grad(output, [input, *model.parameters()], output.detach() / 256)
        return {"outputs": [output.detach()], "input": gradients[:1], "parameters": gradients[1:]}

    net, case = case.build()[:2], replace(case, has="dense_dgrad.pending", lacks="")
    with torch.no_grad():
        shared, weight = net[0].conv.weight, net[1].conv.weight
        shared.copy_(shared[:1] + shared / 10), net[0].bn.reset_parameters()
        weight -= weight.mean(1, keepdim=True)
    results = steps_with_and_without(case, setting, net, torch.randn(case.size), correlated_step)
    assert_only_roundings_differ(*results, setting.dtype, same_bits=True)


@some_cases
def test_double_backward(case, setting):
    with case.planned():
        twins = Twins(setting, case.build(), case.size)
        case.assert_features(twins.check_next(second_order, same_bits=False))


@pytest.mark.parametrize("value", [float("inf"), float("nan")])
@some_cases
def test_a_gradient_that_is_not_finite_reaches_the_parameters(case, setting, value):
    def are_finite(model):
        output = Autocast(model, setting)(input)
        gradient = torch.randn_like(output)
        gradient[-1, :, -1, -1] = value
        found = torch.autograd.grad(output, list(model.parameters()), gradient)
        return [bool(each.isfinite().all()) for each in found]

    plain, input = setting.placed(case.build()), setting.placed(torch.randn(case.size))
    with case.planned():
        assert are_finite(fused_anew(copy.deepcopy(plain))) == are_finite(plain)


@pytest.mark.parametrize(
    "case, setting",
    on_gpu(
        [
            "pending-half_empty-ReLU",
            "pending-one_box-ReLU",
            "taps-strided",
            "halo-in_turns",
            "unsaved-64",
        ],
        [HALF],
    ),
)
def test_what_lies_past_a_pending_tensor_is_not_activated(case, setting):
    """A y of zero would be an infinite float16 here."""
    net = case.build().train(case.route != "stored")  # The Gram route needs batch statistics.
    net[0].eval()
    with torch.no_grad():
        net[0].conv.weight.zero_()[:, 0] = 1
        net[0].bn.running_mean.fill_(-1024), net[0].bn.running_var.fill_(1e-4)
    fused, alone = steps_with_and_without(case, setting, net, torch.full(case.size, -1024.0))
    assert torch.equal(*fused["outputs"], *alone["outputs"])
    assert fused["parameters"][3].isfinite().all()


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.large
@pytest.mark.parametrize(
    "name, width",
    [
        ("pending-deep-ReLU", 712),
        ("depthwise-ReLU6-3-1", 192),
        ("shortcut-wide", 256),
        ("subsampled-2", 136),
        ("phases-odd", 136),
        ("taps-strided", 136),
        ("halo-in_turns", 64),
        ("unsaved-64", 256),
        ("gates-SiLU-3-1", 72),
        ("remade-by_pass", 72),
        ("finished-SiLU-3-2", 192),
        ("stem", 40),
    ],
)
def test_more_than_2_to_the_31_elements(name, width):
    """On an edge of that width. The batch repeats two samples, so its results are theirs."""
    case = (CASES | POOL_CASES)[name]
    size = (251, 255) if name.startswith("phases") else (250, 254)
    net = BFLOAT.placed(case.build())
    pair, results = torch.randn(2, case.channels, *size, device="cuda").bfloat16(), []
    for count in (1, int(1.1 * 2**30 / (width * math.prod(size))) + 1):
        input = torch.cat([BFLOAT.placed(pair)] * count).requires_grad_(name in CASES)
        with case.planned(small_gpu=False), programs_run() as programs:
            output = fused_anew(net)(input)
        weights = [each for each in net.parameters() if each.dim() == 4]
        output.backward(output.detach().sin())
        last = [each[-2:].detach().float() for each in (output, input.grad) if each is not None]
        results.append([*last, *(each.grad.float() / count for each in weights)])
        net.zero_grad()
        del input, output
        torch.cuda.empty_cache()
    case.assert_features(programs)
    for expected, actual in zip(*results, strict=True):
        assert (actual - expected).norm() <= 2**-3 * expected.norm()


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.large
@pytest.mark.parametrize("name", ["24-144-ReLU6-3-1", "widening"])
def test_more_than_2_to_the_31_elements_in_a_layer_inside_a_depthwise_one(name):
    case = WITH_DEPTHWISE[name]
    net = BFLOAT.placed(case.build()).eval()
    pair = BFLOAT.placed(torch.randn(2, case.channels, 250, 254))
    with case.planned(small_gpu=False), programs_run() as programs, torch.no_grad():
        small, large = (fused_anew(net)(torch.cat([pair] * count)) for count in (1, 130))
    case.assert_features(programs[-1:])
    assert torch.equal(small, large[-2:])
