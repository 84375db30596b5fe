"""Random layers on every route, against the oracle. EXAMPLES in the environment sets how many."""

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from tests import oracle
from tests.layers import ACTIVATIONS, DIFFERENTIABLE, DTYPES, STATE, Layer

LAYOUTS = st.sampled_from(["nchw", "nhwc", "nchw", "nhwc", "sliced", "transposed"])
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def pairs(least, most):
    return st.tuples(st.integers(least, most), st.integers(least, most))


@st.composite
def geometries(draw, thin):
    groups = 1 if thin else draw(st.sampled_from([1, 1, 2, 3, 8]))
    in_channels = groups * draw(st.integers(1, 16 if thin else 24 // groups))
    kernel = draw(pairs(1, 7))
    stride = draw(pairs(1, 2 if thin else 3))
    dilation = (1, 1) if thin else draw(pairs(1, 2))
    padding = draw(pairs(0, 4))
    image = [
        max(1, d * (k - 1) + 1 - 2 * p) + draw(st.integers(0, most))
        for k, d, p, most in zip(kernel, dilation, padding, (20, 150 if thin else 20), strict=True)
    ]
    size = (draw(st.integers(1, 5)), in_channels, *image)
    if not thin and draw(st.booleans()):
        assume(size[0] * size[2] * size[3] > 1)
        return dict(size=size, out_channels=None)
    pixels = [
        (i + 2 * p - d * (k - 1) - 1) // s + 1
        for i, k, s, d, p in zip(image, kernel, stride, dilation, padding, strict=True)
    ]
    assume(size[0] * pixels[0] * pixels[1] > 1)
    if not thin and stride == (1, 1) and size[0] > 1 and draw(st.booleans()):
        padding = "same"
    out_channels = groups * draw(st.integers(1, (140 if thin else 48) // groups))
    return dict(size=size, out_channels=out_channels, kernel=kernel, stride=stride,
                padding=padding, dilation=dilation, groups=groups)  # fmt: skip


@st.composite
def layers(draw, route):
    geometry = draw(geometries(thin=route.name in ("stored", "unstored")))
    # The CPU's 16-bit convolutions are slow, and their accuracy is not ours to test.
    dtype = draw(st.sampled_from(DTYPES if route.device == "cuda" else DTYPES[:1]))
    autocast = dtype != torch.float32 and draw(st.booleans())
    training = draw(st.booleans())
    absent = draw(st.sets(st.sampled_from(["bias", "bn_weight", "bn_bias"])))
    momentum = draw(st.sampled_from([0.1, 1.0, None]))
    if training and momentum is not None and draw(st.booleans()):
        absent |= set(STATE)
    return Layer(
        **geometry,
        dtype=dtype,
        parameter_dtype=None if autocast else draw(st.sampled_from([None, dtype])),
        autocast=autocast,
        layout=draw(LAYOUTS),
        weight_layout=draw(st.none() | LAYOUTS),
        other_layout=draw(st.none() | LAYOUTS),
        misalignment=draw(st.sampled_from([0, 0, 1, 4])),
        training=training,
        momentum=momentum,
        activation=draw(st.sampled_from(ACTIVATIONS)),
        residual=draw(
            st.sampled_from([None, "before", "after"] if route.adds_residual else [None])
        ),
        scale=draw(st.sampled_from([1.0, 2.0, -0.5, "per_sample"])),
        absent=tuple(sorted(absent)),
        requires_grad=tuple(n for n in DIFFERENTIABLE if draw(st.integers(0, 3)) < 3),
    )


@given(data=st.data(), seed=st.integers(0, 1000))
def test_random_layer(route, data, seed):
    layer = data.draw(layers(route))
    torch.manual_seed(seed)
    oracle.check(layer, route)
