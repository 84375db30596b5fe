"""The planner is pure, so these tests describe GPUs to it and need none."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fused_conv_bn import _C, _activations, _cache, _checks, _kernels, _planning
from fused_conv_bn._call import Call
from fused_conv_bn._layout import Layout
from tests.layers import Layer, fused
from tests.test_random import geometries

GPUS = {
    "H100": (132, 227 << 10, True),
    "A100": (108, 163 << 10, False),
    "L4": (58, 99 << 10, False),
}
HALF = dict(dtype=torch.bfloat16, layout="nhwc")
WIDENING = dict(size=(256, 64, 56, 56), out_channels=256, kernel=(1, 1), **HALF)


def call_of(arguments):
    defaults = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1, "process_group": None}
    activation = _activations.parse(arguments["activation"])
    return Call(**{**defaults, **arguments, "activation": activation})


def plan(layer, gpu="H100", forced=None):
    call = call_of(layer.arguments("meta"))
    checked = _checks.check(call)
    options = _kernels.describe(call, checked)._replace(channels_last=layer.layout == "nhwc")
    operands = [Layout(t.shape, t.stride(), t.dtype) for t in call.operands()]
    problem = _kernels.make_problem(options, checked.shape, operands)
    return _C.Plan(problem, _C.DeviceFacts(0, *GPUS[gpu], False), forced)


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("training, route", [(True, "recomputed"), (False, "folded")])
def test_the_reference_layer_never_stores_y(gpu, training, route):
    chosen = plan(Layer((128, 8, 128, 128), 64, training=training, requires_grad=()), gpu)
    assert chosen.route.name == route
    assert chosen.forward_workspace_bytes < 1 << 20


@pytest.mark.parametrize(
    "options, reason",
    [
        (dict(size=(4, 24, 9, 9)), "need a 16-bit type"),
        (dict(size=(4, 24, 9, 9), dtype=torch.float16), "need channels_last"),
        (dict(size=(4, 17, 9, 9), **HALF), "multiples of 8"),
        (dict(size=(4, 24, 90, 90), stride=9, **HALF), "stride of at most 8"),
        (dict(size=(4, 24, 300, 300), dilation=64, **HALF), "below 128"),
        (dict(size=(4, 8, 9, 9), groups=2), "one input and one output channel in each group"),
        (dict(size=(4, 24, 9, 9), groups=24, kernel=(7, 7), **HALF), "3x3 or 5x5"),
        (dict(dilation=2), "dilated"),
        (dict(kernel=(8, 1)), "larger than 7"),
        (dict(stride=3), "larger than 2"),
        (dict(kernel=(2, 2), padding="same"), "padding differs"),
        (dict(out_channels=None), "no convolution"),
        (dict(size=(1, 1, 40_000, 40_000), out_channels=1), "too large"),
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_what_our_convolutions_decline_takes_the_library_route(options, reason):
    chosen, forced = plan(Layer(**options)), plan(Layer(**options), forced=_C.Route.stored)
    assert (chosen.route.name, forced.route.name) == ("library", "reference")
    assert reason in chosen.reason and reason in forced.reason


@pytest.mark.parametrize(
    "options, route, reason",
    [
        (dict(training=True), _C.Route.folded, "not known before"),
        (dict(training=False), _C.Route.recomputed, "need no pass"),
        (dict(training=False, residual="before"), _C.Route.folded, "no residual"),
        (dict(WIDENING), _C.Route.recomputed, "only thin inputs"),
        (dict(WIDENING, training=False), _C.Route.folded, "backward needs y"),
        (dict(WIDENING, training=False), _C.Route.gram, "need no pass"),
        (dict(WIDENING, kernel=(3, 3)), _C.Route.gram, "1x1"),
        (dict(WIDENING, scale="per_sample"), _C.Route.gram, "no scale for each sample"),
        (dict(out_channels=None), _C.Route.gram, "no convolution"),
    ],
)
def test_a_forced_route_declines_with_its_reason(options, route, reason):
    declined = plan(Layer(**options), forced=route)
    assert declined.route.name == "reference" and reason in declined.reason


@pytest.mark.parametrize(
    "options, route, family",
    [
        (WIDENING, "gram", "dense"),
        (dict(WIDENING, size=(256, 1024, 14, 14)), "stored", "dense"),
        (dict(WIDENING, kernel=(3, 3)), "stored", "dense"),
        (dict(WIDENING, training=False, requires_grad=(), residual="before"), "folded", "dense"),
        (dict(WIDENING, out_channels=64, groups=64, kernel=(3, 3)), "stored", "depthwise"),
    ],
)
def test_hopper_kernels_are_chosen_on_hopper_alone(options, route, family):
    on_hopper, elsewhere = plan(Layer(**options)), plan(Layer(**options), "A100")
    assert (on_hopper.route.name, on_hopper.family.name) == (route, family)
    assert elsewhere.family.name == ("none" if family == "dense" else family)
    assert plan(Layer(**options), "A100", _C.Route.gram).route.name == "reference"


@pytest.mark.parametrize(
    "options, ours", [(dict(), True), (dict(stride=2), False), (dict(kernel=(3, 3)), False)]
)
def test_a_small_matrix_products_gradients_spare_the_host_a_call_to_cudnn(options, ours):
    layer = Layer(**dict(WIDENING, size=(32, 576, 14, 14), out_channels=96, **options))
    assert plan(layer, forced=_C.Route.stored).fuses_gradients == ours


@pytest.mark.parametrize(
    "channels, options, route",
    [(960, dict(), "stored"), (1152, dict(training=False, requires_grad=()), "library")],
)
def test_a_near_tie_goes_to_our_kernels_only_if_backward_follows(channels, options, route):
    layer = Layer(**dict(WIDENING, size=(256, channels, 7, 7), out_channels=320, **options))
    assert plan(layer).route.name == route


def test_a_stem_keeps_no_y_and_leaves_nothing_to_cudnn():
    stem = Layer((256, 3, 224, 224), 64, (7, 7), 2, 3, requires_grad=("weight",), **HALF)
    chosen = plan(stem)
    assert chosen.route.name == "recomputed" and chosen.fuses_gradients


def test_the_gram_route_is_not_chosen_where_it_would_keep_more_than_y():
    assert plan(Layer(**dict(WIDENING, size=(2, 64, 4, 4)))).route.name != "gram"


@pytest.mark.parametrize("width, padded", [(4, 0), (12, 16), (24, 32), (32, 0), (40, 0), (232, 0)])
def test_groups_are_padded_where_little_is_lost(width, padded):
    layer = Layer((64, 4 * width, 56, 56), 4 * width, groups=4, **HALF)
    assert plan(layer).padded_group_channels == padded


@given(st.integers(1, 3000), st.integers(3, 300), st.integers(1, 3000), st.sampled_from([1, 3]))
def test_dense_tiles_fit_and_cover_the_output(batch, in_vectors, out_vectors, kernel):
    layer = Layer((batch, 8 * in_vectors, 9, 7), 8 * out_vectors, (kernel, kernel), **HALF)
    tiling = plan(layer, forced=_C.Route.stored).dense
    chunks = math.ceil(batch * (10 - kernel) * (8 - kernel) / 64)
    assert tiling["tiles"] * tiling["tile_chunks"] + tiling["longer_tiles"] == chunks
    assert 1 <= tiling["tile_chunks"] <= 4 - (tiling["longer_tiles"] > 0)
    assert tiling["bands"] == math.ceil(layer.out_channels / (64 * tiling["tile_groups"]))
    assert min(tiling["stages"], tiling["buffers"]) >= 2
    assert tiling["shared_bytes"] <= GPUS["H100"][1]


def test_a_long_dot_product_is_left_to_cudnn():
    assert plan(Layer((64, 16, 64, 64), 64, (7, 7), layout="nhwc")).route.name == "library"


@pytest.mark.parametrize(
    "activation, residual, trace",
    [
        (nn.ReLU(), "before", "mask"),
        (nn.SiLU(), "before", "pre_activation"),
        (nn.SiLU(), "after", "none"),
        (None, "before", "none"),
    ],
)
def test_only_a_residual_inside_an_activation_leaves_a_trace(activation, residual, trace):
    assert plan(Layer(activation=activation, residual=residual)).trace.name == trace


@given(geometries(thin=True), st.sampled_from(["nchw", "nhwc"]), st.sampled_from(list(GPUS)))
def test_thin_tiles_fit_and_cover_the_output(geometry, layout, gpu):
    layer = Layer(**geometry, layout=layout)
    chosen = plan(layer, gpu, _C.Route.stored)
    if gpu != "H100" and "does not fit" in chosen.reason:
        return
    width = (layer.size[3] + 2 * layer.padding[1] - layer.kernel[1]) // layer.stride[1] + 1
    for tiling in (chosen.writing, chosen.measuring):
        assert 0 < tiling["shared_bytes"] <= GPUS[gpu][1]
        assert tiling["strips"] == math.ceil(width / tiling["strip_width"])
        assert tiling["channel_tiles"] == math.ceil(layer.out_channels / tiling["tile_channels"])


@given(
    st.tuples(st.integers(2, 300), st.integers(1, 3000), st.integers(1, 70), st.integers(1, 70)),
    st.sampled_from(["nchw", "nhwc"]),
    st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_a_sweep_has_a_step_for_every_vector(size, layout, dtype):
    sweep = plan(Layer(size, None, layout=layout, dtype=dtype)).sweep
    vectors = sweep["tiles"] * sweep["slices"] * sweep["busy_threads"] * sweep["steps"]
    assert 16 * vectors >= math.prod(size) * dtype.itemsize
    assert sweep["busy_threads"] > 128 and sweep["tile_channels"] <= 256


def test_the_plan_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(_cache, "LIMIT", 4)
    for batch in range(2, 12):
        fused(Layer((batch, 1, 3, 3), 1).arguments("cpu"))
        assert 0 < len(_planning._cache.results) <= 4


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
        monkeypatch.setattr(_cache, "_TensorGuards", None)
    cache = _cache.SignatureCache(lambda call: object())
    first, second = (Layer(residual="before", scale="per_sample").arguments("cpu") for _ in "ab")
    result = cache.get(call_of(first), ())
    assert cache.get(call_of(second), ()) is result
    assert cache.get(call_of({**second, name: change(second[name])}), ()) is not result
    assert cache.get(call_of(first), ()) is result
