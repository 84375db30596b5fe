"""Plans for other GPUs: they respect their limits, and give right results on the one at hand."""

import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
from torch import nn

from fused_conv_bn._runtime import architecture, gate
from fused_conv_bn._runtime.program import BACKWARD, FORWARD
from tests.gpus import GPUS, Gpu
from tests.layers import Layer
from tests.regions import FLOAT32, MIXED, Excitation, Sum, Twins, in_settings, infer, step, unit
from tests.test_planner import HALF, decision, plan

other_gpus = pytest.mark.parametrize("gpu", [name for name in GPUS if name != "H100"])
STEM = dict(size=(256, 3, 224, 224), out_channels=64, kernel=(7, 7), stride=2, padding=3)


def assert_within_limits(programs, gpu):
    """Returns the families that they use."""
    families = {each.family for program in programs for each in program.binary.decisions}
    for program in programs:
        for each in (*program.binary.steps(FORWARD), *program.binary.steps(BACKWARD)):
            assert dict(each.tiles).get("shared_bytes", 0) <= GPUS[gpu].shared_kib << 10
            assert not dict(each.tiles).get("wgmma")
    return families


@other_gpus
@pytest.mark.parametrize("training", [True, False])
def test_the_layers_of_common_networks_respect_its_limits(gpu, training):
    pytest.importorskip("tqdm")
    from benchmarks.networks import distinct_layers, read_networks

    wanted = {} if training else dict(requires_grad=())
    layers = [
        Layer(
            each.size, each.out_channels, (each.kernel,) * 2, each.stride, each.padding,
            each.dilation, each.groups, training=training, **HALF, **wanted,
        )
        for each in distinct_layers(read_networks())
    ]  # fmt: skip
    families = assert_within_limits([plan(layer, gpu) for layer in layers], gpu)
    assert families >= {"thin", "dense" if training else "resident", "depthwise", "grouped"}
    assert not (training and "resident" in families)


@pytest.mark.parametrize(
    "gpu, route", [("A100", "stored"), ("L4", "recomputed"), ("RTX 4090", "recomputed")]
)
def test_slow_memory_has_a_stem_convolve_again(gpu, route):
    assert decision(plan(Layer(**STEM, **HALF, requires_grad=()), gpu)).route == route
    trained = plan(Layer(**STEM, **HALF, requires_grad=("weight",)), gpu)
    assert "y" not in dict(trained.binary.saved)


@pytest.mark.parametrize(
    "size, out_channels, family",
    [
        ((256, 512, 14, 14), 512, "resident"),
        ((256, 1024, 14, 14), 512, "dense"),  # The weights leave room for half of the warps.
        ((32, 256, 56, 56), 128, "resident"),
        ((256, 256, 56, 56), 128, "dense"),  # Two blocks read each pixel, far apart in time.
    ],
)
def test_the_resident_kernel_yields_where_it_waits(size, out_channels, family):
    layer = Layer(size, out_channels, (1, 1), padding=0, training=False, requires_grad=(), **HALF)
    facts = GPUS["H100"].facts()
    with mock.patch.object(architecture, "CHOSEN", "8.0"):
        architecture.limit(facts)
    with mock.patch.object(Gpu, "facts", lambda _: facts):
        assert decision(plan(layer, forced="folded")).family == family


def test_what_fits_the_l2_cache_is_not_priced_as_slow_memory():
    def cycles(batch, gpu):
        return plan(Layer((batch, 64, 56, 56), None, requires_grad=(), **HALF), gpu).binary.cycles

    assert cycles(16, "RTX 4090") < 1.1 * cycles(16, "H100")
    assert cycles(1024, "RTX 4090") > 3.5 * cycles(1024, "H100")


def mixed_network(act):
    inverted = unit(32, 96, 1, act), unit(96, 96, 5, act, groups=96), Excitation(96)
    return nn.Sequential(
        unit(3, 32, 7, act, stride=2),
        Sum(nn.Sequential(*inverted, unit(96, 32, 1, nn.Identity))),
        unit(32, 32, 3, act, groups=32, stride=2),
        unit(32, 120, 1, act),
        Sum(unit(120, 120, 3, nn.Identity, groups=5), None, act),
    )


@pytest.mark.gpu
@other_gpus
@in_settings(FLOAT32, MIXED)
@pytest.mark.parametrize("scenario", [step, infer])
def test_its_plans_give_pytorchs_results(gpu, setting, scenario):
    facts, own = GPUS[gpu].facts(), torch.cuda.get_device_properties(0)
    if own.shared_memory_per_block_optin < facts.shared_bytes:
        pytest.skip("this GPU has less shared memory")
    net = mixed_network(nn.ReLU if setting.kinks else nn.SiLU).train(scenario is step)
    with mock.patch.object(gate, "device_facts", lambda *_: facts):
        programs = Twins(setting, net, (12, 3, 110, 118)).check_next(scenario)
    families = assert_within_limits(programs, gpu)
    pointwise = "dense" if scenario is step else "resident"
    assert setting is FLOAT32 or families >= {"thin", pointwise, "depthwise", "grouped"}


@pytest.mark.gpu
def test_the_devices_own_rates_are_read():
    facts, own = gate.device_facts(0, True), torch.cuda.get_device_properties(0)
    assert (facts.architecture, facts.l2_bytes) == (10 * own.major + own.minor, own.L2_cache_size)
    assert 2 < facts.dram_bytes_per_cycle < 40
    if own.name.endswith("H100 80GB HBM3"):
        published = GPUS["H100"].facts().dram_bytes_per_cycle
        assert facts.dram_bytes_per_cycle == pytest.approx(published, rel=1e-3)


@pytest.mark.parametrize(
    "chosen, limits",
    [("", (227, True, True)), ("8.0", (163, False, False)), ("12.0", (99, False, True))],
)
def test_the_variable_takes_away_what_an_architecture_lacks(monkeypatch, chosen, limits):
    monkeypatch.setattr(architecture, "CHOSEN", chosen)
    architecture.limit(facts := GPUS["H100"].facts(dependent_launch=True))
    assert (facts.shared_bytes >> 10, facts.wgmma, facts.dependent_launch) == limits


def run_under(chosen, code):
    environment = os.environ | {"FUSED_CONV_BN_ARCH": chosen}
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_an_unknown_architecture_is_refused():
    assert "FUSED_CONV_BN_ARCH must be one of 8.0" in run_under("80", "import fused_conv_bn").stderr


@pytest.mark.gpu
def test_the_variable_reaches_the_planner():
    code = """
from fused_conv_bn._runtime import gate
print(gate.device_facts(0, True).wgmma)
"""
    assert run_under("8.0", code).stdout.strip() == "False"
