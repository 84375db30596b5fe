"""Narrow 1x1 layers that take several pixels for one. tests/edges.py has them between others."""

from unittest import mock

import pytest
import torch
from torch import nn

from fused_conv_bn._runtime import gate
from fused_conv_bn._runtime.program import BACKWARD, FORWARD
from tests import oracle
from tests.gpus import SMALL_AMPERE, SMALL_HOPPER
from tests.layers import half_layer
from tests.models import programs_run
from tests.routes import DENSE_STORED, GRAM, dense_loops
from tests.test_gram import cancelling, errors_under_cancellation
from tests.test_planner import plan

NARROW = dict(size=(76, 32, 57, 55), out_channels=16, kernel=(1, 1))


def stacked_steps(program):
    steps = (*program.binary.steps(FORWARD), *program.binary.steps(BACKWARD))
    return {step.name for step in steps if dict(step.tiles).get("stacked")}


@pytest.fixture
def small_gpu(dtype):
    """To which small tensors are large."""
    gpu = SMALL_HOPPER if gate.allow_wgmma else SMALL_AMPERE
    with mock.patch.object(gate, "device_facts", lambda *_: gpu.facts()):
        yield


@pytest.mark.parametrize("gpu", ["H100", "A100"])
@pytest.mark.parametrize(
    "options, is_stacked",
    [
        ({}, True),
        (dict(size=(75, 32, 57, 55)), False),
        (dict(size=(2, 32, 8, 8)), False),
        (dict(size=(76, 128, 56, 56), out_channels=64), False),
        (dict(kernel=(3, 3)), False),
        (dict(training=False), False),
    ],
    ids=str,
)
def test_a_large_narrow_product_with_batch_statistics_is_stacked(gpu, options, is_stacked):
    program = plan(half_layer(DENSE_STORED, **NARROW | options), gpu, "stored")
    assert ("store" in stacked_steps(program)) == is_stacked


@pytest.mark.gpu
@dense_loops()
@pytest.mark.parametrize("batch", [18, 20])
@pytest.mark.parametrize("channels", [(32, 16), (24, 8), (24, 24)], ids=str)
def test_stored(channels, batch, dtype, small_gpu):
    geometry = dict(NARROW, size=(batch, channels[0], 57, 55), out_channels=channels[1])
    layer = half_layer(DENSE_STORED, **geometry, activation=nn.ReLU(), dtype=dtype)
    with programs_run() as programs:
        oracle.check(layer, DENSE_STORED)
    memory_is_the_limit = channels == (32, 16) and dtype == torch.float32 and gate.allow_wgmma
    assert ("store" in stacked_steps(programs[0])) != memory_is_the_limit


@pytest.mark.gpu
@dense_loops()
@pytest.mark.parametrize("channels", [(16, 96), (8, 40), (24, 72)], ids=str)
def test_the_gram_routes_dgrad_with_and_without_its_remainder(channels, dtype, small_gpu):
    layer = cancelling((12, channels[0], 57, 55), channels[1], dtype=dtype)
    with programs_run() as programs:
        oracle.check(layer, GRAM)
        ours, theirs = errors_under_cancellation(layer, 10, 0.7)["input"]
    assert ours < 2 * theirs
    memory_is_the_limit = channels[0] > 8 and dtype == torch.float32 and gate.allow_wgmma
    assert all(("dense_dgrad" in stacked_steps(each)) != memory_is_the_limit for each in programs)


@pytest.mark.gpu
@dense_loops()
def test_a_large_mean_costs_the_variance_nothing(dtype, small_gpu):
    with programs_run() as programs:
        narrower = dict(NARROW, size=(76, 24, 57, 55), out_channels=8)
        layer = half_layer(DENSE_STORED, **narrower, dtype=dtype)
        oracle.check_variance_at_a_large_mean(layer, DENSE_STORED)
    assert "store" in stacked_steps(programs[0])


@pytest.mark.gpu
@dense_loops()
@pytest.mark.parametrize(
    "options",
    [
        dict(out_channels=16),
        dict(out_channels=24, residual="before"),
        dict(out_channels=16, activation=nn.SiLU()),
        dict(out_channels=8, activation=nn.ReLU(), residual="after", requires_grad=()),
    ],
    ids=str,
)
def test_the_gram_routes_output_where_it_has_no_mask(options, dtype, small_gpu):
    layer = half_layer(GRAM, **NARROW | dict(size=(20, 16, 57, 55)) | options, dtype=dtype)
    with programs_run() as programs:
        oracle.check(layer, GRAM)
    assert "eval" in stacked_steps(programs[0])
