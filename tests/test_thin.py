"""The thin-input convolution kernels."""

from unittest import mock

import pytest
import torch
from torch import nn

import fused_conv_bn
from fused_conv_bn._runtime import gate
from fused_conv_bn._runtime.program import FORWARD
from tests import oracle
from tests.gpus import SMALL_AMPERE, SMALL_HOPPER
from tests.layers import ACTIVATIONS, DTYPES, Layer, copied, fused, in_float64, requested_bytes
from tests.models import programs_run
from tests.routes import UNSTORED

pytestmark = pytest.mark.gpu
layouts = pytest.mark.parametrize("layout", ["nchw", "nhwc"])
modes = pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])

SHAPES = {
    "one_channel": dict(size=(3, 1, 28, 28), out_channels=32, kernel=(5, 5), padding=2),
    "two_channels": dict(size=(3, 2, 17, 19), out_channels=7, kernel=(2, 6), stride=2, padding=1),
    "rgb_stem": dict(size=(2, 3, 61, 64), out_channels=64, kernel=(7, 7), stride=2, padding=3),
    "odd_sizes": dict(size=(5, 5, 37, 41), out_channels=51, kernel=(3, 5), stride=(2, 1)),
    "pointwise": dict(size=(3, 16, 20, 22), out_channels=96, kernel=(1, 1)),
    "nine_channels": dict(size=(2, 9, 23, 30), out_channels=40, kernel=(4, 3), stride=2, padding=2),
    "largest_filter": dict(size=(2, 16, 20, 40), out_channels=70, kernel=(7, 7), padding=3),
    "many_filters": dict(size=(2, 8, 12, 14), out_channels=520, padding=1),
    "wide_image": dict(size=(1, 8, 9, 5001), out_channels=20, padding=1),
    "tall_image": dict(size=(1, 4, 3000, 3), out_channels=16),
    "several_tiles_each": dict(size=(60, 8, 90, 77), out_channels=40),
    "twelve_channels": dict(size=(3, 12, 19, 21), out_channels=72, stride=2, padding=1),
    "padding_past_the_kernel": dict(size=(2, 3, 5, 6), out_channels=8, padding=(4, 9)),
}


@layouts
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", SHAPES)
def test_shape(thin_route, shape, dtype, layout):
    oracle.check(Layer(**SHAPES[shape], dtype=dtype, layout=layout, scale=2.0), thin_route)


@layouts
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("channels", [72, 125])
def test_warpgroups_that_share_a_tile(thin_route, channels, dtype, layout):
    layer = Layer((5, 15, 61, 150), channels, stride=2, dtype=dtype, layout=layout)
    is_hopper = thin_route.wgmma and torch.cuda.get_device_capability() == (9, 0)
    facts = (SMALL_HOPPER if is_hopper else SMALL_AMPERE._replace(shared_kib=163)).facts()
    if torch.cuda.get_device_properties().shared_memory_per_block_optin < facts.shared_bytes:
        pytest.skip("needs more shared memory")
    with mock.patch.object(gate, "device_facts", lambda *_: facts), programs_run() as programs:
        oracle.check(layer, thin_route)
    assert any(
        dict(step.tiles).get("team_size", 0) > 1 for step in programs[0].binary.steps(FORWARD)
    )


@modes
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_activation_in_the_epilogue(activation, dtype, training):
    options = dict(activation=activation, dtype=dtype, training=training, scale="per_sample")
    oracle.check(Layer(out_channels=40, **options), UNSTORED)


@layouts
def test_batch_of_70000(thin_route, layout):
    oracle.check(Layer(size=(70_000, 3, 4, 5), out_channels=8, layout=layout), thin_route)


@pytest.mark.parametrize("source", ["input", "bias"])
def test_mean_a_thousand_times_the_deviation(kernel_route, source):
    def prepare(arguments):
        arguments["weight"].abs_()
        arguments[source] += 1000 if source == "bias" else 250

    oracle.check(Layer(size=(16, 3, 40, 40)), kernel_route, prepare)


@layouts
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_large_mean_costs_the_variance_nothing(thin_route, dtype, layout):
    layer = Layer((64, 3, 57, 55), dtype=dtype, layout=layout)
    oracle.check_variance_at_a_large_mean(layer, thin_route)


@modes
@pytest.mark.parametrize(
    "input_scale, weight_scale",
    [(1e-20, 1e20), (1e20, 1e-20), (1e-30, 1e30), (1e30, 1e-30), (1e6, 1e6)],
)
def test_magnitudes_far_outside_float16(thin_route, input_scale, weight_scale, training):
    def prepare(arguments):
        arguments["input"] *= input_scale
        arguments["weight"] *= weight_scale

    oracle.check(Layer(training=training), thin_route, prepare)


def test_input_channels_in_different_units(thin_route):
    def prepare(arguments):
        units = torch.tensor([1e5, 1, 1e-5], device="cuda").view(1, 3, 1, 1)
        arguments["input"] *= units
        arguments["weight"] /= units

    oracle.check(Layer(), thin_route, prepare)


@layouts
@pytest.mark.parametrize("outlier", [1e12, 1e30, float("inf"), float("nan")])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_an_outlier_reaches_only_the_outputs_that_see_it(thin_route, dtype, outlier, layout):
    layer = Layer((2, 3, 30, 30), 40, dtype=dtype, layout=layout, training=False, requires_grad=())
    arguments = layer.arguments("cuda")
    arguments["input"][1, 2, 14, 15] = outlier
    with thin_route.forced(training=False):
        output = fused(arguments)
    exact = oracle.formulas(in_float64(copied(arguments, torch.Tensor.cpu))).output
    tolerance = 16 * oracle.ROUNDING[dtype]
    torch.testing.assert_close(
        output.cpu().double(), exact, rtol=tolerance, atol=tolerance, equal_nan=True
    )


@modes
@pytest.mark.parametrize("size, channels", [((128, 8, 128, 128), 64), ((128, 3, 32, 32), 16)])
def test_reference_layer_matches_eager_with_no_temporary(size, channels, training):
    layer = fused_conv_bn.ConvBatchNorm2d(size[1], channels, 3, 2.0, device="cuda").train(training)
    conv, bn, input = layer.conv, layer.bn, torch.rand(size, device="cuda")
    vectors = (conv.bias, bn.weight, bn.bias, bn.running_mean, bn.running_var)
    with torch.no_grad():
        plan = fused_conv_bn.explain(input, conv.weight, *vectors, training=training)
        expected = bn(conv(input)) * 2
        torch.cuda.reset_peak_memory_stats()
        before = requested_bytes()
        output = layer(input)
    assert plan.route in (("recomputed", "correlated") if training else ("folded",))
    assert requested_bytes("peak") - before < 1.25 * output.nbytes
    assert (output - expected).abs().max() < 1e-4


@pytest.mark.parametrize("kernel, channels", [(7, 64), (3, 32)])
@pytest.mark.parametrize("training", [True, False])
def test_rgb_stems_take_our_convolution_under_autocast(kernel, channels, training):
    options = dict(stride=2, padding=kernel // 2, activation=nn.ReLU(), training=training)
    layer = Layer((32, 3, 224, 224), channels, (kernel, kernel), layout="nhwc", **options)
    with torch.autocast("cuda", torch.bfloat16):
        plan = fused_conv_bn.explain(**layer.arguments("cuda"))
    assert plan.route in ("folded", "recomputed", "stored")


def test_wgmma_runs_on_hopper_alone_and_can_be_turned_off(thin_route):
    arguments = Layer(training=False, requires_grad=()).arguments("cuda")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        with thin_route.forced(training=False):
            fused(arguments)
        torch.cuda.synchronize()
    (name,) = (event.name for event in profile.events() if "thin_" in event.name)
    wgmma = thin_route.wgmma and torch.cuda.get_device_capability() == (9, 0)
    assert f"<float, {str(wgmma).lower()}," in name
