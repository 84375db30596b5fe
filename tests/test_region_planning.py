"""What the planner makes of a region. Most of it needs no GPU, only the description of one."""

import gc
import time
from unittest import mock

import pytest
import torch
from torch import nn

from fused_conv_bn._activations import Activation
from fused_conv_bn._runtime import autograd, cache, gate
from fused_conv_bn._runtime.program import BACKWARD, FORWARD
from fused_conv_bn.fusion._layer import Recipe
from fused_conv_bn.fusion._regions import cutting, running
from fused_conv_bn.fusion._regions.describing import Describer
from fused_conv_bn.fusion._regions.region import Member, Region
from tests.edges import bottleneck
from tests.gpus import GPUS
from tests.models import step_names
from tests.regions import forced_segments, fused_anew, sizes_of

RELU = Recipe(False, None, 1.0, None, Activation("relu"), False, None)


@pytest.fixture
def described_gpu():
    """Meta tensors pass for an H100's. Lists the programs that would run."""
    facts, programs = GPUS["H100"].facts(), []

    def run(program, *_):
        programs.append(program)
        shape, strides, dtype = program.output
        output = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
        return output.requires_grad_(program.needs_grad)

    with (
        mock.patch.multiple(
            gate,
            device_facts=lambda *_: facts,
            may_reach_kernels=lambda _: True,
            DEVICE_TYPE="meta",
        ),
        mock.patch.object(Describer, "_is_plain", lambda *_: True),
        mock.patch.object(autograd, "run", run),
    ):
        yield programs


def layer(channels=64, memory_format=torch.channels_last, trains=True, kernel=3):
    conv = nn.Conv2d(channels, channels, kernel, padding=kernel // 2, bias=False, device="meta")
    conv.to(torch.bfloat16, memory_format=memory_format)
    norm = nn.BatchNorm2d(channels, device="meta")
    return conv.requires_grad_(trains), norm.requires_grad_(trains)


def images(size=(8, 64, 16, 16), memory_format=torch.channels_last):
    return torch.empty(size, dtype=torch.bfloat16, device="meta", memory_format=memory_format)


class Chain:
    """A region of layers. With `skip`, each such number of them is a residual block."""

    def __init__(self, layers, skip=None, activated=RELU):
        members = []
        for index in range(len(layers)):
            adds = skip is not None and (index + 1) % skip == 0
            recipe = activated._replace(add="in_place") if adds else activated
            read, is_last = (
                (index, index + 1 - skip) if adds else (index,),
                index == len(layers) - 1,
            )
            members.append(Member(recipe, (None, 2 * index, 2 * index + 1), read, is_last))
        self.region = Region(1, ["conv", "norm"] * len(layers), members)
        self.modules = tuple(module for each in layers for module in each)

    def __call__(self, input):
        cursor = running.begin(self.region, (input,), self.modules)
        if not torch.is_tensor(cursor):
            for index in range(len(self.region.members)):
                if cursor.take(index) is None:  # It would run alone.
                    cursor.give(index, torch.empty_like(input))


def seconds_of(work):
    """The processor's, which other processes do not stretch."""
    gc.disable()
    try:
        start = time.thread_time()
        work()
        return time.thread_time() - start
    finally:
        gc.enable()


def assert_linear(seconds):
    """Ten times the layers would take a hundred times as long if the work were quadratic."""
    assert seconds(5000) < 30 * max(seconds(500), 0.01)


def reflecting():
    conv, norm = layer()
    conv.padding_mode = "reflect"
    return conv, norm


@pytest.mark.parametrize("kind", ["training", "one program", "many alone"])
def test_planning_is_linear_in_the_number_of_layers(kind, described_gpu):
    plain = layer(trains=kind != "one program")
    five = [plain] * 4 + [reflecting() if kind == "many alone" else plain]

    def seconds(count):
        chain = Chain(five * (count // 5), skip=2)
        described_gpu.clear()
        taken = seconds_of(lambda: chain(images((2, 64, 4, 4))))
        assert sum(sizes_of(described_gpu)) == (count * 4 // 5 if kind == "many alone" else count)
        return taken

    assert_linear(seconds)
    assert kind != "one program" or len(described_gpu) == 1


def test_an_equal_call_is_not_planned_again(described_gpu):
    chain = Chain([layer(), reflecting(), layer(), layer()])
    chain(images())
    chain.modules[1].momentum = 0.5
    with mock.patch.object(gate, "plan_graph", side_effect=AssertionError):
        chain(images())
    assert described_gpu[2:] == described_gpu[:2]


def test_the_cache_of_signatures_is_bounded_by_its_layers(described_gpu):
    with mock.patch.object(cache, "LIMIT", 40):
        chain = Chain([layer()] * 4)
        for batch in range(2, 50):
            chain(images((batch, 64, 4, 4)))
            assert 0 < len(chain.region.cache.results) <= 10
            assert len(chain.region.cache._latest) <= 10


def test_training_is_cut_into_a_few_segments_and_never_inside_a_block(described_gpu):
    Chain([layer()] * 48, skip=3)(images())
    sizes = sizes_of(described_gpu)
    assert 3 <= len(sizes) <= 6 and sum(sizes) == 48 and all(size % 3 == 0 for size in sizes)


def narrowing():
    """Its images shrink and its weights grow, as a ResNet's do."""
    layers = []
    for channels in (64, 128, 256, 512):
        halving = nn.Conv2d(channels // 2, channels, 3, 2, 1, bias=False, device="meta")
        halving.to(torch.bfloat16, memory_format=torch.channels_last)
        layers += [(halving, layer(channels)[1]), *[layer(channels)] * 5]
    return Chain(layers)


def peak_of(programs):
    """Of backward if there is one, or else of forward."""
    peaks, held = [], 0
    if not programs[-1].needs_grad:
        for program in programs:
            peaks.append(held + program.output.bytes + program.binary.scratch_bytes(FORWARD))
            held = program.output.bytes
        return max(peaks)
    held = sum(program.binary.saved_bytes + program.output.bytes for program in programs)
    for program in reversed(programs):
        held += sum(gradient.layout.bytes for gradient in program.gradients)
        peaks.append(held + program.binary.scratch_bytes(BACKWARD))
        held -= program.binary.saved_bytes + 2 * program.output.bytes
    return max(peaks)


@pytest.mark.parametrize("trains", [True, False])
@pytest.mark.parametrize("batch", [16, 256])
def test_segments_are_few_and_take_little_more_memory_than_layers(batch, trains, described_gpu):
    def planned():
        described_gpu.clear()
        with torch.set_grad_enabled(trains):
            narrowing()(images((batch, 32, 112, 112)))
        return len(described_gpu), peak_of(described_gpu)

    count, peak = planned()
    with forced_segments(of_one=True):
        assert count <= 24 / 3 and peak <= 1.03 * planned()[1] + (8 << 20)


@pytest.mark.parametrize(
    "dtype, groups, sizes",
    [(torch.bfloat16, 96, [2]), (torch.float32, 96, [1, 1]), (torch.bfloat16, 4, [1, 1])],
)
def test_only_a_possible_expansion_stays_with_its_reader(dtype, groups, sizes, described_gpu):
    convs = nn.Conv2d(16, 96, 1), nn.Conv2d(96, 96, 3, padding=1, groups=groups)
    placed = [conv.to("meta", dtype, memory_format=torch.channels_last) for conv in convs]
    with torch.no_grad():
        Chain([(conv, layer(96)[1]) for conv in placed])(images((256, 16, 56, 56)).to(dtype))
    assert sizes_of(described_gpu) == sizes


def test_a_cut_waits_for_a_narrow_value(described_gpu):
    def pointwise(*channels):
        conv = nn.Conv2d(*channels, 1, bias=False, device="meta", dtype=torch.bfloat16)
        return conv, nn.BatchNorm2d(channels[1], device="meta")

    Chain([pointwise(64, 256), pointwise(256, 256), pointwise(256, 64)] * 13)(images())
    assert len(described_gpu) > 1 and {each.output.shape[1] for each in described_gpu} == {64}


def test_blocks_that_are_narrow_inside_share_a_segment(described_gpu):
    """If each of their gradients counted as a wide one, they would be cut apart."""
    blocks = []
    for width in (64, 128):
        blocks += [bottleneck(2 * width, width, 4 * width, stride=2, kernel=3)]
        blocks += [bottleneck(4 * width, width, kernel=3) for _ in range(2)]
    net = nn.Sequential(*blocks).to("meta", torch.bfloat16, memory_format=torch.channels_last)
    input = images((64, 128, 96, 96))
    with forced_segments():
        fused_anew(net)(input)
    uncut = described_gpu.pop()
    fused_anew(net)(input)
    assert sizes_of(described_gpu) == [4, 10, 6] and peak_of(described_gpu) < peak_of([uncut])


def test_a_new_size_plans_only_the_segments_whose_images_are_new(described_gpu):
    chain = narrowing()
    chain(images((2, 32, 64, 64)))
    first = described_gpu.copy()
    chain(images((2, 32, 63, 64)))
    second = described_gpu[len(first) :]
    assert second[0] is not first[0] and second[1:] == first[1:] != []
    chain.modules[-1].requires_grad_(False)
    chain(images((2, 32, 64, 63)))
    assert len(described_gpu[-1].gradients) < len(first[-1].gradients)


def test_a_frozen_prefix_saves_nothing_and_has_no_backward(described_gpu):
    programs = []
    for frozen in (1, 5):
        Chain([layer(trains=False)] * frozen + [layer()] * 2)(images())
        programs.append(described_gpu.pop())
    short, long = programs
    assert long.binary.saved == short.binary.saved and len(long.saved) == len(short.saved)
    assert step_names(long, BACKWARD) == step_names(short, BACKWARD)
    assert len(long.binary.gradients) == 6


def test_inference_saves_nothing(described_gpu):
    with torch.no_grad():
        Chain([layer()] * 20, skip=2)(images())
    (program,) = described_gpu
    assert program.binary.saved_bytes == 0 and step_names(program, BACKWARD) == []


def test_a_segments_weights_are_cast_in_one_step_and_their_gradients_in_another(described_gpu):
    conv, norm = layer(kernel=5)  # Its wgrad is cuDNN's, which gives 16 bits.
    with mock.patch("fused_conv_bn._checks.autocast_dtype", return_value=torch.bfloat16):
        Chain([(conv.float(), norm)] * 8)(images())
    (program,) = described_gpu
    forward, backward = step_names(program, FORWARD), step_names(program, BACKWARD)
    assert forward.count("copy") == backward.count("copy") == 1
    assert forward[0] == backward[-1] == "copy"


@pytest.mark.parametrize("batch, casts", [(1, 6), (1024, 1)])
def test_inference_casts_weights_together_only_beside_a_large_image(batch, casts, described_gpu):
    conv, norm = layer(256)
    with (
        torch.no_grad(),
        mock.patch("fused_conv_bn._checks.autocast_dtype", return_value=torch.bfloat16),
        forced_segments(),
    ):
        Chain([(conv.float(), norm.eval())] * 6)(images((batch, 256, 16, 16)))
    (program,) = described_gpu
    assert step_names(program, FORWARD).count("copy") == casts


def test_an_nchw_segment_transposes_only_at_its_ends(described_gpu):
    nchw = torch.contiguous_format
    Chain([layer(memory_format=nchw)] * 8, skip=2)(images(memory_format=nchw))
    (program,) = described_gpu
    assert all(node.channels_last for node in program.graph.nodes)
    assert step_names(program, FORWARD).count("copy") == 3  # Weights, input and output.


def test_parameters_gradients_share_one_allocation_for_each_dtype(described_gpu):
    Chain([layer()] * 4)(images().requires_grad_())
    (program,) = described_gpu
    assert {pack.dtype for pack in program.packs} == {torch.bfloat16, torch.float32}
    assert [gradient.pack for gradient in program.gradients].count(None) == 1  # The input's.


@pytest.mark.parametrize("skip, alive", [(None, 2), (3, 3)])
def test_forwards_scratch_is_little_more_than_what_is_alive_at_once(skip, alive, described_gpu):
    input = images((4, 64, 32, 32))
    with torch.no_grad():
        Chain([layer()] * 60, skip)(input)
    (program,) = described_gpu
    assert program.binary.scratch_bytes(FORWARD) <= (alive + 0.5) * input.nbytes


@pytest.mark.parametrize("kernel", [3, 5])
@pytest.mark.parametrize("skip, alive", [(None, 2), (3, 3)])
def test_backwards_is_too(skip, alive, kernel, described_gpu):
    """The 3x3 wgrads share one room for their partial sums. cuDNN's workspace is not counted."""
    input = images((16, 64, 32, 32))
    leaky = RELU._replace(activation=Activation("leaky_relu", 0.1))  # So that no input is remade.
    with mock.patch.multiple(cutting, _LEAST_BYTES=1 << 30, _LEAST_MEMBERS=9):  # One segment.
        Chain([layer(kernel=kernel)] * 9, skip, leaky)(input)
    (program,) = described_gpu
    steps = [step for step in program.binary.steps(BACKWARD) if step.name == "halo_wgrad"]
    blocks = max((dict(step.tiles)["split_k"] for step in steps), default=0)
    assert len(steps) == 9 * (kernel == 3) and blocks <= GPUS["H100"].multiprocessors
    partials = blocks * (144 << 10)
    assert program.binary.scratch_bytes(BACKWARD) <= (alive + 0.5) * input.nbytes + partials


def test_packing_is_linear_in_the_number_of_layers(described_gpu):
    def seconds(count):
        with torch.no_grad():
            Chain([layer()] * count, skip=2)(images((2, 64, 4, 4)))
        return seconds_of(lambda: described_gpu.pop().binary.scratch_bytes(FORWARD))

    assert_linear(seconds)
