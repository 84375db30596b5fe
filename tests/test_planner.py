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
        (dict(size=(4, 17, 9, 9)), "more than 16 channels"),
        (dict(size=(4, 8, 9, 9), groups=2), "grouped"),
        (dict(dilation=2), "dilated"),
        (dict(kernel=(8, 1)), "larger than 7"),
        (dict(stride=3), "larger than 2"),
        (dict(kernel=(2, 2), padding="same"), "padding differs"),
        (dict(out_channels=None), "no convolution"),
        (dict(size=(1, 1, 40_000, 40_000), out_channels=1), "too large"),
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_what_the_thin_kernels_decline_takes_the_library_route(options, reason):
    chosen, forced = plan(Layer(**options)), plan(Layer(**options), forced=_C.Route.stored)
    assert (chosen.route.name, forced.route.name) == ("library", "reference")
    assert reason in chosen.reason and reason in forced.reason


@pytest.mark.parametrize(
    "options, route, reason",
    [
        (dict(training=True), _C.Route.folded, "not known before"),
        (dict(training=False), _C.Route.recomputed, "need no pass"),
        (dict(training=False, residual="before"), _C.Route.folded, "no residual"),
    ],
)
def test_a_forced_route_declines_with_its_reason(options, route, reason):
    declined = plan(Layer(**options), forced=route)
    assert declined.route.name == "reference" and reason in declined.reason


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
