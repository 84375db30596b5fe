"""The planner is pure, so these tests describe GPUs to it. Only a launcher needs a real one."""

import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fused_conv_bn import _activations, _checks
from fused_conv_bn._call import Call
from fused_conv_bn._runtime import cache, gate, program
from fused_conv_bn._runtime.program import BACKWARD, FORWARD, Obstacle, Target
from tests.gpus import GPUS
from tests.layers import Layer, fused
from tests.models import step_names
from tests.test_random import geometries

HALF = dict(dtype=torch.bfloat16, layout="nhwc")
WIDENING = dict(size=(256, 64, 56, 56), out_channels=256, kernel=(1, 1), **HALF)


def call_of(arguments):
    defaults = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1, "process_group": None}
    activation = _activations.parse(arguments["activation"])
    return Call(**{**defaults, **arguments, "activation": activation})


def plan(layer, gpu="H100", forced=None, tf32=False):
    """A program, or the obstacle to one."""
    call = call_of(layer.arguments("meta"))
    graph = gate.describe(call, _checks.check(call))
    return program.plan(graph, GPUS[gpu].facts(), 0, Target(forced, tf32=tf32))


def decision(planned):
    (only,) = planned.binary.decisions
    return only


def tiles(planned, name):
    (step,) = (step for step in planned.binary.steps(FORWARD) if step.name == name)
    return dict(step.tiles)


def forward_scratch_bytes(planned):
    """With cuDNN turned off, which then has no workspace in it."""
    return planned.binary.launcher(FORWARD, 0, (False,) * 4, lambda _: None).scratch_bytes


def leaves_gradients_to_cudnn(planned):
    return bool({"dgrad", "wgrad"} & set(step_names(planned, BACKWARD)))


def reference_layer(training):
    return Layer((128, 8, 128, 128), 64, training=training, requires_grad=())


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize(
    "training, route, steps",
    [(True, "recomputed", ["thin_moments", "merge", "eval"]), (False, "folded", ["eval"])],
)
def test_the_reference_layer_never_stores_y(gpu, training, route, steps):
    chosen = plan(reference_layer(training), gpu)
    assert (decision(chosen).route, step_names(chosen, FORWARD)) == (route, steps)


@pytest.mark.gpu
@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("training", [True, False])
def test_the_reference_layer_needs_little_scratch(gpu, training):
    assert forward_scratch_bytes(plan(reference_layer(training), gpu)) < 1 << 20


@pytest.mark.parametrize(
    "options, reason",
    [
        (dict(size=(4, 24, 9, 9)), "need a 16-bit type"),
        (dict(size=(4, 24, 9, 9), dtype=torch.float16), "need channels_last"),
        (dict(size=(4, 17, 9, 9), **HALF), "multiples of 8"),
        (dict(size=(4, 24, 90, 90), stride=9, **HALF), "stride of at most 8"),
        (dict(size=(4, 24, 300, 300), dilation=64, **HALF), "below 128"),
        (dict(size=(4, 8, 9, 9), groups=2), "grouped kernels need a 16-bit type"),
        (dict(size=(4, 24, 9, 9), groups=24, stride=3, **HALF), "stride of 1 or 2"),
        (dict(size=(4, 144, 9, 9), groups=2, out_channels=144, **HALF), "too wide"),
        (dict(dilation=2), "dilated"),
        (dict(kernel=(8, 1)), "larger than 7"),
        (dict(stride=3), "larger than 2"),
        (dict(out_channels=None), "no convolution"),
        (dict(size=(1, 1, 40_000, 40_000), out_channels=1), "too large"),
    ],
)
def test_what_our_convolutions_decline_takes_the_library_route(options, reason):
    chosen, forced = decision(plan(Layer(**options))), plan(Layer(**options), forced="stored")
    assert chosen.route == "library" and isinstance(forced, Obstacle)
    assert reason in chosen.reason and reason in forced.reason


@pytest.mark.parametrize("route", ["library", "stored", "recomputed"])
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_uneven_padding_is_a_copy_in_front_of_any_route(route):
    uneven, even = (plan(Layer(kernel=(k, k), padding="same"), forced=route) for k in (2, 3))
    assert decision(uneven).route == route
    assert step_names(uneven, FORWARD) == ["copy", *step_names(even, FORWARD)]


@pytest.mark.parametrize(
    "options, route, reason",
    [
        (dict(training=True), "folded", "not known before"),
        (dict(training=False), "recomputed", "need no pass"),
        (dict(training=False, residual="before"), "folded", "no residual"),
        (dict(WIDENING), "recomputed", "only thin inputs"),
        (dict(WIDENING), "correlated", "only thin inputs"),
        (dict(size=(2, 16, 9, 9), kernel=(7, 7), requires_grad=()), "correlated", "too many"),
        (dict(), "correlated", "backward needs the mean"),
        (dict(HALF, requires_grad=()), "correlated", "only float32"),
        (dict(WIDENING, training=False), "folded", "backward needs y"),
        (dict(WIDENING, training=False), "gram", "need no pass"),
        (dict(WIDENING, kernel=(3, 3)), "gram", "1x1"),
        (dict(WIDENING, scale="per_sample"), "gram", "no scale for each sample"),
        (dict(out_channels=None), "gram", "no convolution"),
    ],
)
def test_a_forced_route_declines_with_its_reason(options, route, reason):
    declined = plan(Layer(**options), forced=route)
    assert isinstance(declined, Obstacle) and reason in declined.reason


@pytest.mark.parametrize(
    "options, route, family",
    [
        (dict(WIDENING, activation="relu"), "gram", "dense"),
        (dict(WIDENING, size=(256, 1024, 14, 14)), "stored", "dense"),
        (dict(WIDENING, kernel=(3, 3)), "stored", "dense"),
        (dict(WIDENING, training=False, requires_grad=(), kernel=(3, 3)), "folded", "dense"),
        (dict(WIDENING, training=False, requires_grad=(), out_channels=16), "folded", "resident"),
        (dict(WIDENING, out_channels=64, groups=64, kernel=(3, 3)), "stored", "depthwise"),
    ],
)
def test_wgmma_is_chosen_on_hopper_alone(options, route, family):
    for gpu in ("H100", "A100"):
        program = plan(Layer(**options), gpu, route if gpu == "A100" else None)
        assert (decision(program).route, decision(program).family) == (route, family)
        loops = {dict(step.tiles).get("wgmma") for step in program.binary.steps(FORWARD)} - {None}
        assert loops == ({gpu == "H100"} if family == "dense" else set())


@pytest.mark.parametrize(
    "options, ours", [(dict(), True), (dict(stride=2), False), (dict(kernel=(3, 3)), False)]
)
def test_a_small_matrix_products_gradients_spare_the_host_a_call_to_cudnn(options, ours):
    layer = Layer(**dict(WIDENING, size=(32, 576, 14, 14), out_channels=96, **options))
    assert leaves_gradients_to_cudnn(plan(layer, forced="stored")) != ours


@pytest.mark.parametrize("size, channels, ours", [(7, 160, False), (14, 96, True)])
def test_cudnn_has_the_gradients_where_weights_far_outnumber_pixels(size, channels, ours):
    layer = Layer(**dict(WIDENING, size=(256, 576, size, size), out_channels=channels))
    assert leaves_gradients_to_cudnn(plan(layer, forced="stored")) != ours


@pytest.mark.parametrize("channels", [72, 144])
def test_our_gradients_are_weighed_with_the_pixels_stacked(channels):
    planned = plan(Layer(**dict(WIDENING, size=(256, channels, 56, 56), out_channels=24)))
    assert "stack_weights" in step_names(planned, BACKWARD)
    assert not leaves_gradients_to_cudnn(planned)


@pytest.mark.parametrize(
    "size, channels, options, route",
    [
        ((256, 888, 7, 7), 888, dict(), "library"),
        ((96, 512, 14, 14), 1024, dict(kernel=(3, 3), stride=2, padding=1), "stored"),
    ],
)
def test_our_lead_over_cudnn_grows_with_a_layer_only_if_it_has_taps(size, channels, options, route):
    layer = Layer(**dict(WIDENING, size=size, out_channels=channels, **options))
    assert decision(plan(layer)).route == route


@pytest.mark.parametrize(
    "channels, options, route",
    [(960, dict(), "stored"), (1280, dict(training=False, requires_grad=()), "library")],
)
def test_a_near_tie_goes_to_our_kernels_only_if_backward_follows(channels, options, route):
    layer = Layer(**dict(WIDENING, size=(256, channels, 7, 7), out_channels=320, **options))
    assert decision(plan(layer)).route == route


def test_a_stem_keeps_no_y_and_leaves_nothing_to_cudnn():
    stem = Layer((256, 3, 224, 224), 64, (7, 7), 2, 3, requires_grad=("weight",), **HALF)
    chosen = plan(stem)
    assert decision(chosen).route == "recomputed" and not chosen.binary.calls_library
    assert "y" not in dict(chosen.binary.saved)


def test_the_gram_route_is_not_chosen_where_it_would_keep_more_than_y():
    assert decision(plan(Layer(**dict(WIDENING, size=(2, 64, 4, 4))))).route != "gram"


@pytest.mark.parametrize("gpu", ["H100", "A100", "RTX 4090"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_a_widening_layer_takes_the_gram_route_in_every_type(gpu, dtype):
    layer = Layer(**dict(WIDENING, dtype=dtype))
    assert decision(plan(layer, gpu, tf32=True)).route == "gram"


def grouped_layer(width):
    return Layer((64, 4 * width, 56, 56), 4 * width, padding=1, groups=4, **HALF)


@pytest.mark.parametrize("width", [4, 12, 24, 32, 40, 232])
def test_groups_are_padded_where_little_is_lost(width):
    steps = step_names(plan(grouped_layer(width), forced="library"), FORWARD)
    assert ("copy fprop copy" in " ".join(steps)) == ("copy" in steps) == (width in (12, 24))


@pytest.mark.gpu
@pytest.mark.parametrize("width, padded", [(12, 16), (24, 32)])
def test_groups_are_padded_to_the_next_power_of_two(width, padded):
    """The padded input and output are all that is large in the scratch arena."""
    bytes_per_channel = 2 * 64 * 4 * 56 * 56 * torch.bfloat16.itemsize
    assert (
        forward_scratch_bytes(plan(grouped_layer(width), forced="library")) // bytes_per_channel
        == padded
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@given(st.integers(1, 3000), st.integers(3, 300), st.integers(1, 3000), st.sampled_from([1, 3]))
def test_dense_tiles_fit_and_cover_the_output(dtype, batch, in_vectors, out_vectors, kernel):
    size = batch, 8 * in_vectors, 9, 7
    layer = Layer(size, 8 * out_vectors, (kernel, kernel), dtype=dtype, layout="nhwc")
    tiling = tiles(plan(layer, forced="stored", tf32=True), "store")
    pixel_boxes = math.ceil(batch * (10 - kernel) * (8 - kernel) / (64 * max(tiling["stacked"], 1)))
    pixel_boxes = batch if tiling["squares"] else pixel_boxes  # An image is less than a square.
    assert tiling["tiles"] * tiling["tile_n"] + tiling["longer_tiles"] == pixel_boxes
    assert 1 <= tiling["tile_n"] <= 4 - (tiling["longer_tiles"] > 0)
    assert tiling["grid_m"] == math.ceil(layer.out_channels / (64 * tiling["tile_m"]))
    assert min(tiling["stages"], tiling["buffers"]) >= 2
    assert tiling["shared_bytes"] <= GPUS["H100"].shared_kib << 10


def test_a_long_dot_product_is_left_to_cudnn():
    layer = Layer((64, 16, 64, 64), 64, (7, 7), layout="nhwc")
    assert decision(plan(layer, "A100")).route == "library"


@pytest.mark.parametrize(
    "activation, residual, trace",
    [
        (nn.ReLU(), "before", {"mask"}),
        (nn.SiLU(), "before", {"pre_activation"}),
        (nn.SiLU(), "after", set()),
        (None, "before", set()),
    ],
)
def test_only_a_residual_inside_an_activation_leaves_a_trace(activation, residual, trace):
    saved = plan(Layer(activation=activation, residual=residual)).binary.saved
    assert dict(saved).keys() & {"mask", "pre_activation"} == trace


@given(geometries(thin=True), st.sampled_from(["nchw", "nhwc"]), st.sampled_from(list(GPUS)))
def test_thin_tiles_fit_and_cover_the_output(geometry, layout, gpu):
    layer = Layer(**geometry, layout=layout)
    stored, recomputed = (plan(layer, gpu, route) for route in ("stored", "recomputed"))
    if isinstance(stored, Obstacle):
        assert gpu != "H100" and "does not fit" in stored.reason
        return
    width = (layer.size[3] + 2 * layer.padding[1] - layer.kernel[1]) // layer.stride[1] + 1
    steps = (stored, "store"), (recomputed, "thin_moments"), (recomputed, "eval")
    for tiling in (tiles(*step) for step in steps):
        assert 0 < tiling["shared_bytes"] <= GPUS[gpu].shared_kib << 10
        assert tiling["strips"] == math.ceil(width / tiling["strip_width"])
        assert tiling["channel_tiles"] == math.ceil(layer.out_channels / tiling["tile_channels"])


@given(
    st.tuples(st.integers(2, 300), st.integers(1, 3000), st.integers(1, 70), st.integers(1, 70)),
    st.sampled_from(["nchw", "nhwc"]),
    st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_a_sweep_has_a_step_for_every_vector(size, layout, dtype):
    sweep = tiles(plan(Layer(size, None, layout=layout, dtype=dtype)), "apply")
    vectors = sweep["tiles"] * sweep["splits"] * sweep["busy_threads"] * sweep["steps"]
    assert 16 * vectors >= math.prod(size) * dtype.itemsize
    assert sweep["busy_threads"] > 128 and sweep["tile_channels"] <= 256


def test_the_plan_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(cache, "LIMIT", 4)
    for batch in range(2, 12):
        fused(Layer((batch, 1, 3, 3), 1).arguments("cpu"))
        assert 0 < len(gate._cache.results) <= 4


@pytest.mark.parametrize("with_guards", [True, False])
@pytest.mark.parametrize(
    "name, change",
    [
        ("input", lambda t: t.contiguous(memory_format=torch.channels_last)),
        ("input", torch._neg_view),
        ("weight", lambda t: t.detach()),
        ("bias", lambda t: None),
        ("bn_bias", lambda t: t.double()),
        ("running_var", lambda t: t.repeat(2)[::2]),
        ("residual", lambda t: t.to("meta")),
        ("scale", lambda t: t[:1]),
        ("stride", float),
        ("training", lambda flag: not flag),
    ],
)
def test_the_plan_cache_tells_calls_apart(monkeypatch, with_guards, name, change):
    if not with_guards:
        monkeypatch.setattr(cache, "TensorGuards", None)
    monkeypatch.setattr(gate, "_cache", cache.SignatureCache())
    monkeypatch.setattr(gate, "_make_plan", lambda call: object())
    first, second = (Layer(residual="before", scale="per_sample").arguments("cpu") for _ in "ab")
    result = gate.plan(call_of(first))
    assert gate.plan(call_of(second)) is result
    assert gate.plan(call_of({**second, name: change(second[name])})) is not result
    assert gate.plan(call_of(first)) is result


def test_the_plan_cache_reads_each_entry_of_a_size(monkeypatch):
    monkeypatch.setattr(gate, "_cache", cache.SignatureCache())
    monkeypatch.setattr(gate, "_make_plan", lambda call: object())
    call, stride = call_of(Layer().arguments("cpu")), [1, 1]
    sizes = [1, (1,), (1, 1), (1, 2), (1, 1.0), (True, 1), (1, 1, 1), stride]
    results = [gate.plan(call._replace(stride=size)) for size in sizes]
    assert results == [gate.plan(call._replace(stride=copy.copy(size))) for size in sizes]
    stride[1] = 3
    assert len({*results, gate.plan(call._replace(stride=stride))}) == len(sizes) + 1
