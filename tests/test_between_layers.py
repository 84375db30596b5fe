"""Regions take what stands between layers, and change no result by more than a rounding."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fused_conv_bn
from fused_conv_bn._runtime import gate
from fused_conv_bn._runtime.program import BACKWARD, FORWARD
from tests import between
from tests.between import CASES, Wired
from tests.models import assert_same_step, programs_run, step_names, twins
from tests.regions import (
    Setting,
    Twins,
    cudnn_set,
    fused_anew,
    host_steps_run,
    infer,
    on_tensor_cores,
    sizes_of,
    step,
    unit,
)
from tests.routes import on_mma_sync
from tests.test_random_graphs import first_order, second_order, twins_of
from tests.test_region_planning import described_gpu as described_gpu

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")
every_case = pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))
SETTINGS = {
    "float32": (torch.float32, False, False),
    "float32-channels_last": (torch.float32, False, True),
    "autocast": (torch.float16, True, False),
    "autocast-channels_last": (torch.float16, True, True),
    "bfloat16-channels_last": (torch.bfloat16, False, True),
}


def in_settings(*names):
    return pytest.mark.parametrize("options", [SETTINGS[name] for name in names], ids=names)


def assert_routes(case, programs):
    routes = {decision.route for each in programs for decision in each.binary.decisions}
    assert routes >= set(case.routes.split())


def planned(net, size, described_gpu, trains=True):
    memory_format = {4: torch.channels_last, 5: torch.channels_last_3d}.get(len(size))
    options = {"memory_format": memory_format} if memory_format else {}
    input = torch.empty(size, device="meta").to(torch.bfloat16, **options)
    with torch.set_grad_enabled(trains):
        fused_anew(net.to("meta", torch.bfloat16, **options).train(trains))(
            input.requires_grad_(trains)
        )
    return described_gpu


def count_steps(programs, name):
    """In forward, and in backward."""
    return tuple(
        sum(step_names(each, which).count(name) for each in programs)
        for which in (FORWARD, BACKWARD)
    )


@every_case
@pytest.mark.parametrize("trains", [True, False], ids=["training", "inference"])
def test_all_of_it_is_planned(case, trains, described_gpu):
    net = case.build()
    programs = planned(net, case.size, described_gpu, trains)
    assert_routes(case, programs)
    assert trains or len(programs) <= case.programs
    read = sum(
        id is not None for p in programs for node in p.graph.nodes for id in node.parameters()
    )
    assert read == sum(trains or each.is_floating_point() for each in net.state_dict().values())


@every_case
def test_it_runs_as_pytorchs_operations_where_there_are_no_kernels(case):
    fused, plain = twins(case.build())
    assert_same_step(fused, plain, torch.randn(case.size))


LARGE = (32, 32, 56, 56)


def test_branches_write_into_their_concatenation(described_gpu):
    programs = planned(between.inception(64, 64, 128), LARGE, described_gpu, trains=False)
    assert count_steps(programs, "gather") == count_steps(programs, "copy") == (0, 0)


def test_branches_read_their_gradients_from_the_concatenations(described_gpu):
    net = Wired(between.side_by_side, unit(128, 32), unit(32, 64), unit(32, 64))
    assert count_steps(planned(net, LARGE, described_gpu), "gather") == (0, 0)


def test_a_slice_is_no_copy(described_gpu):
    programs = planned(between.cross_stage_block(64), LARGE, described_gpu, trains=False)
    assert count_steps(programs, "gather") == (0, 0)


def test_a_dense_block_saves_each_feature_once(described_gpu):
    def saved_bytes(count):
        described_gpu.clear()
        programs = planned(between.dense_block(count=count), LARGE, described_gpu)
        assert count_steps(programs, "add") == (0, 0)
        return sum(each.binary.saved_bytes for each in programs)

    channel = 32 * 56 * 56 * 2
    assert (
        saved_bytes(4) - saved_bytes(3) < 200 * channel
    )  # Its own are 64 + 64 + 32, the rest 160.


def test_odd_channels_cost_no_copy_between_layers(described_gpu):
    (program,) = planned(CASES["odd"].build(), (4, 32, 56, 56), described_gpu)
    assert {decision.family for decision in program.binary.decisions} >= {"dense", "depthwise"}
    for which in (FORWARD, BACKWARD):  # Those of the weights remain.
        assert all(step.cycles < 500 for step in program.binary.steps(which) if step.name == "copy")


def test_a_folded_layer_is_one_kernel(described_gpu):
    (program,) = planned(CASES["folded-relu"].build(), (2, 32, 14, 14), described_gpu, trains=False)
    assert [decision.route for decision in program.binary.decisions] == ["folded"] * 4


def test_a_long_block_is_halved_so_that_gradients_come_early(described_gpu):
    def net(width):
        deep = nn.Sequential(
            unit(32, width), *(unit(width, width) for _ in range(16)), unit(width, 32)
        )
        return Wired(between.u_shaped, unit(32, 32), deep, nn.Identity(), unit(64, 32))

    assert max(sizes_of(planned(net(64), (2, 32, 8, 8), described_gpu))) == 21
    described_gpu.clear()
    assert max(sizes_of(planned(net(1024), (2, 32, 8, 8), described_gpu))) <= 12


@pytest.mark.gpu
@every_case
@in_settings(*SETTINGS)
def test_a_step_is_as_accurate_as_pytorchs(case, options):
    pair = twins_of(Setting(*options, case.kinks), case.build(), case.size)
    assert_routes(case, pair.check_next())


@pytest.mark.gpu
@every_case
@on_mma_sync
def test_so_is_a_step_on_mma_sync(case, dtype):
    assert_routes(
        case, Twins(on_tensor_cores(dtype, case.kinks), case.build(), case.size).check_next()
    )


@pytest.mark.gpu
@on_mma_sync
@pytest.mark.parametrize("scenario", [step, infer])
def test_the_loop_on_mma_sync_skips_the_gaps_of_a_concatenation(scenario, dtype, monkeypatch):
    monkeypatch.setattr(gate, "preferred_family", "dense")
    net = between.cross_stage_block(64).train(scenario is step)
    with fused_conv_bn.use_route("stored" if scenario is step else "folded"):
        programs = Twins(on_tensor_cores(dtype, False), net, (3, 32, 13, 11)).check_next(scenario)
    assert scenario is step or count_steps(programs, "gather") == (0, 0)
    assert "dense" in {each.family for p in programs for each in p.binary.decisions}


@pytest.mark.gpu
@every_case
@in_settings("float32", "autocast-channels_last")
def test_inference_is_too(case, options):
    pair = Twins(Setting(*options, case.kinks), case.build().eval(), case.size)
    assert_routes(case, pair.check_next(infer))


@pytest.mark.gpu
@every_case
@in_settings("float32-channels_last", "autocast-channels_last")
def test_the_second_order_is_too(case, options):
    pair = twins_of(Setting(*options, case.kinks), case.build(), case.size)
    assert_routes(case, pair.check_next(second_order, same_bits=False))


@pytest.mark.gpu
@every_case
def test_fine_tuning_is_too(case):
    net = case.build().eval()
    for parameter in list(net.parameters())[::3]:
        parameter.requires_grad_(False)
    pair = twins_of(Setting(*SETTINGS["autocast-channels_last"], case.kinks), net, case.size)
    assert_routes(case, pair.check_next(first_order(input_needs_grad=False)))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name", ["concat", "cross_stage", "dense", "shuffle-odd", "nearest", "odd"]
)
def test_on_the_routes_of_large_images(name):
    case = CASES[name]
    pair = Twins(Setting(*SETTINGS["autocast-channels_last"], case.kinks), case.build(), LARGE)
    assert_routes(case, pair.check_replayed())
    pair.change(nn.Module.eval).check_next(infer)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["transposed-norm", "transposed-groups", "1d", "3d"])
def test_pytorch_convolves_where_cudnn_is_switched_off(name):
    pair = Twins(Setting(), CASES[name].build(), CASES[name].size)
    with cudnn_set(enabled=False), host_steps_run() as names:
        pair.check_next(same_bits=False)
    assert {"fprop", "dgrad", "wgrad"} <= set(names)


@pytest.mark.gpu
@every_case
@in_settings("float32", "autocast", "autocast-channels_last")
def test_what_leaves_a_region_has_pytorchs_strides_and_dtype(case, options):
    net, setting = case.build(), Setting(*options)
    if isinstance(net, nn.Sequential):
        net = net[:-1]
    else:
        net.parts[-1 if len(net.parts) < 3 else 0].requires_grad_(False)
    pair = Twins(setting, net, case.size)
    ours, theirs = pair.fused(pair.input), pair.plain(pair.input)
    assert ours.dtype == theirs.dtype
    assert all(
        a == b or size == 1
        for a, b, size in zip(ours.stride(), theirs.stride(), ours.shape, strict=True)
    )


def slice_written_through(x, first, last):
    y = first(x)
    y[:, :8].mul_(2)
    left, right = y.chunk(2, 1)
    return torch.cat((last(F.relu(left, inplace=False)), right), 1), right


def rectified_in_place(x, first, last):
    y = first(x)
    joined = torch.cat((y, x), 1)
    view = joined[:, 4:20]
    return last(F.relu(view, inplace=True)) + joined[:, :16]


def added_in_place(x, first, last):
    y = F.avg_pool2d(first(x), 1)
    alias = y
    y += x
    return last(y) + alias


def earlier_concatenation_overwritten(x, first, last):
    y = first(x)
    z = torch.cat((x, y), 1).relu_()
    return last(torch.cat((x, y, z), 1)[:, 8:24])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "wiring",
    [slice_written_through, rectified_in_place, added_in_place, earlier_concatenation_overwritten],
)
def test_a_write_into_a_tensor_shows_wherever_it_does_in_pytorch(wiring, device):
    last = unit(8 if wiring is slice_written_through else 16, 16)
    fused, plain = twins(Wired(wiring, unit(16, 16), last), device)
    assert assert_same_step(fused, plain, torch.randn(3, 16, 6, 7, device=device))


@pytest.mark.gpu
def test_a_slice_that_leaves_the_region_is_a_view():
    def wiring(x, first, last):
        y = first(x)
        left, right = y.chunk(2, 1)
        return last(left), right, y

    fused = fused_anew(Wired(wiring, unit(16, 16), unit(8, 16)).cuda())
    _, right, whole = fused(torch.randn(3, 16, 6, 7, device="cuda"))
    assert right._base is whole


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("channels", [1, 2, 3, 7])
def test_the_number_of_chunks_follows_the_channels(channels, device):
    def wiring(x, first):
        return torch.cat(list(first(x).chunk(3, 1))[::-1], 1)

    fused, plain = twins(Wired(wiring, unit(8, 6)), device)
    input = torch.randn(3, 8, 6, 7, device=device)
    assert_same_step(fused, plain, input)
    replacement = unit(8, channels).to(device)
    for model in (fused, plain):
        model.parts[0].conv, model.parts[0].bn = copy.deepcopy((replacement.conv, replacement.bn))
    assert assert_same_step(fused, plain, input) == ["conv norm silu"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name, size",
    [("nearest", (3, 32, 9, 14)), ("split-input", (3, 48, 5, 5)), ("transposed", (3, 32, 10, 13))],
)
def test_sizes_that_do_not_fit_raise_as_in_pytorch(name, size):
    fused, plain = twins(CASES[name].build(), "cuda")
    errors = []
    for model in (plain, fused):
        with pytest.raises((RuntimeError, ValueError)) as caught:
            model(torch.randn(size, device="cuda"))
        errors.append((caught.type, "unpack" in str(caught.value) or str(caught.value)))
    assert errors[0] == errors[1]


@pytest.mark.gpu
def test_an_upsamplers_new_settings_count():
    pair = Twins(Setting(), between.between(nn.Upsample(scale_factor=2)), (3, 32, 6, 7))
    pair.check_next()
    for name, value in (("scale_factor", 3.0), ("mode", "bilinear"), ("align_corners", True)):
        programs = pair.change(lambda net, n=name, v=value: setattr(net[1], n, v)).check_next()
        assert sizes_of(programs) == [3]
    with programs_run() as programs:
        step(pair.change(lambda net: setattr(net[1], "mode", "bicubic")).fused, pair.input)
    assert sizes_of(programs) == [1, 1]
