"""What the benchmarks measure, and their command."""

import itertools
import math
import subprocess
import sys

import pytest
import torch

pytest.importorskip("tqdm")

from benchmarks import __main__ as command
from benchmarks import (
    engines,
    host,
    inference,
    models,
    networks,
    passes,
    results,
    routes,
    sizes,
    startup,
    thin,
    thin_shapes,
    timing,
)
from benchmarks.layer import Layer
from benchmarks.model import CASES, Instance, Workload
from benchmarks.peers import speed_up
from fused_conv_bn import _zoo as zoo
from fused_conv_bn._runtime import gate
from tests.models import package

TINY = "tests.tiny_model:create"
DENSE = Layer((2, 64, 8, 8), 64, 3, padding=1, activation="relu")


def test_a_speed_up_is_over_the_fastest_peer():
    row = {"ours": 2.0, "our kernels": 0.1, "eager": 8.0, "compile": None, "reduce-overhead": 1.0}
    assert speed_up(row) == {"speed-up": 0.5, "over": "reduce-overhead"}
    assert speed_up({**row, "eager": 0.5}) == {"speed-up": 0.25, "over": "eager"}


def test_a_rows_spread_is_the_widest_of_its_times():
    times = {"ours": [90, 95, 100, 105, 900], "eager": [200, 200, 202], "once": [30]}
    assert timing.columns(times, unit=10) == {"ours": 10, "eager": 20, "once": 3, "spread": 10}


def test_a_network_that_lost_a_layer_is_not_summed():
    counts = networks.read_networks(["resnet18"])
    times = {"ours": 1.0, "eager": 3.0, "compile": 4.0, "speed-up": 3.0, "spread": 2.0}
    rows = [{"layer": str(layer), **times} for layer in counts["resnet18"]]
    whole = next(networks.summarize(counts, rows))
    assert whole["layers"] == "resnet18" and whole["ours"] == pytest.approx(20 / 1000)
    assert (whole["speed-up"], whole["spread"]) == pytest.approx((3, 2))
    assert "resnet18" not in [row["layers"] for row in networks.summarize(counts, rows[1:])]


def test_batch_changes_every_case_but_the_small_ones():
    batches = {w.case: w.batch for w in models.workloads([TINY], list(CASES), 7, 32)}
    assert (batches.pop("train-small"), batches.pop("infer-small")) == (32, 1)
    assert set(batches.values()) == {7}


def test_the_stored_command_leaves_out_what_changes_no_figure():
    words = "everyday --json a.json --jobs 5 --timeout=9 --case sgd".split()
    assert command.describe_command(words) == "python -m benchmarks everyday --jobs 5 --case sgd"


@pytest.mark.parametrize(
    "case, weights, computed, channels_last, learns",
    [
        ("train", torch.float32, torch.bfloat16, True, False),
        ("infer-float32", torch.float32, torch.float32, False, False),
        ("sgd", torch.float32, torch.bfloat16, True, True),
        ("sgd-float16", torch.float32, torch.float16, False, True),
        ("sgd-float32", torch.float32, torch.float32, False, True),
        ("serve", torch.bfloat16, torch.bfloat16, True, False),
    ],
)
@pytest.mark.parametrize("form", ["ours", "eager"])
def test_a_cases_step_is_what_the_manual_says(form, case, weights, computed, channels_last, learns):
    instance = Instance(Workload(TINY, case, 2, 8), device="cpu")
    weight, outputs = instance.model[0].weight, []
    before = weight.detach().clone()
    instance.model.register_forward_hook(lambda *call: outputs.append(call[-1]))
    instance.step(form)()
    assert (weight.dtype, outputs[0].dtype) == (weights, computed)
    assert instance.input.is_contiguous() == weight.is_contiguous() == (not channels_last)
    assert (weight.grad is not None) == instance.model.training == outputs[0].requires_grad
    assert instance.model.training == case.startswith(("train", "sgd"))
    assert torch.equal(weight, before) != learns and instance.is_finite()


def test_weights_that_diverge_are_noticed():
    instance = Instance(Workload(TINY, "sgd", 2, 8), device="cpu")
    instance.input.fill_(math.inf)
    instance.step("eager")()
    assert not instance.is_finite()


def test_a_models_layers_are_found_with_their_sizes():
    assert routes.layers_of(TINY, 5, 12)[0].size == (5, 3, 12, 12)


def test_a_video_model_gets_frames_and_a_wrong_name_a_sentence():
    package("torchvision"), package("timm")
    with torch.device("meta"):
        assert zoo.create("r3d_18", 112)[1] == (3, 16, 112, 112)
    with pytest.raises(SystemExit, match="neither torchvision nor timm"):
        zoo.create("resnet51", 224)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_a_gpu_the_benchmarks_say_so():
    result = subprocess.run([sys.executable, "-m", "benchmarks", "host"], capture_output=True)
    assert result.returncode == 1 and b"need a CUDA GPU" in result.stderr


def measured(words, tmp_path):
    command.main([*words.split(), "--json", str(tmp_path / "results.json")])
    return results.read(tmp_path / "results.json")


@pytest.mark.gpu
def test_a_model_is_timed_into_json_with_command_card_and_versions(tmp_path):
    package("torchvision")
    words = "models --model resnet18 --case infer --batch 2 --size 32 --no-compile --kernels"
    (table,) = measured(words, tmp_path)
    assert table.command == f"python -m benchmarks {words}"
    assert table.machine["card"] == torch.cuda.get_device_name()
    assert table.machine["torch"] == torch.__version__
    (row,) = table.rows
    assert row["ours"] > 0 and row["our kernels"] > 0 and row["spread"] >= 0
    assert row["over"] == "eager" and row["compile"] is None
    assert any("fcb::" in kernel["kernel"] for kernel in row["our kernels, ms"])


@pytest.mark.gpu
def test_the_everyday_peers_replay_cuda_graphs(tmp_path):
    (table,) = measured(
        f"everyday --model {TINY} --case sgd --case serve --size 32 --jobs 3", tmp_path
    )
    assert [row["batch"] for row in table.rows] == [32, 64, 1]
    for row in table.rows:
        assert row["graph replays"] >= 1 + CASES[row["case"]].training
        fastest = min(row[peer] for peer in ("eager", "compile", "reduce-overhead"))
        assert row["speed-up"] == pytest.approx(fastest / row["ours"], rel=2e-3)


@pytest.fixture
def as_in_a_worker():
    with torch.cuda.stream(timing.side_stream()):
        yield


TRAINING = Workload(TINY, "train", 2, 32)
# For each suite, a small row and one of its columns.
SMALL_ROWS = {
    "networks": (lambda: networks.prepare(DENSE, "bfloat16 channels_last", True)(), "compile"),
    "thin, wall": (lambda: thin.prepare(thin.SMALL, thin.TRAINING, ("compile",))(), "compile"),
    "thin": (
        lambda: thin.prepare(Layer((2, 3, 32, 32), 16, 3), thin.INFERENCE, ())(),
        "over floor",
    ),
    "thin, backward": (
        lambda: thin.prepare(Layer((2, 8, 32, 32), 16, 3), thin.BACKWARD, ())(),
        "error",
    ),
    "stem": (lambda: thin.measure_stem(Layer((2, 3, 32, 32), 64, 7)), "speed-up"),
    "inference": (lambda: inference.measure(DENSE), "fused cuDNN"),
    "routes": (lambda: routes.measure(DENSE, True), "library"),
    "passes": (lambda: passes.measure(*passes.TENSORS[5], torch.bfloat16, True), "sums"),
    "sizes": (lambda: sizes.measure(TRAINING, "ours", calls=6), "time"),
    "host": (lambda: host.prepare_model(TRAINING)(), "of eager"),
    "startup": (lambda: startup.measure(TRAINING, compile=False, rounds=1), "ours"),
}


@pytest.mark.gpu
@pytest.mark.parametrize("suite", SMALL_ROWS)
def test_each_suite_measures_a_row(suite, as_in_a_worker):
    measure, column = SMALL_ROWS[suite]
    row = measure()
    assert row[column] > 0 and "spread" in row


@pytest.mark.gpu
def test_the_planners_route_is_timed_unforced_and_each_other_forced(monkeypatch, as_in_a_worker):
    forced = set()
    layer_step = routes.Instance.ours

    def watched(instance):
        step = layer_step(instance)
        return lambda: (forced.add(gate.forced_route), step())

    monkeypatch.setattr(routes.Instance, "ours", watched)
    row = routes.measure(DENSE, True)
    others = {route for route in routes.ROUTES if row[route] and route != row["chosen"]}
    assert others and forced == {None, *others}


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("layer, setting, route", [case for case in host.LAYERS if case[2]])
def test_host_time_covers_the_dense_kernels(layer, setting, route):
    for training, forced in ((True, route), (False, "folded")):
        row = host.measure_layer(layer, setting, forced, training)
        assert row["route"] == forced and row["of eager"] > 0


@pytest.mark.gpu
@pytest.mark.hopper
def test_a_prologue_is_timed_beside_cudnns(as_in_a_worker):
    pytest.importorskip("cudnn")
    row = engines.measure(Layer((64, 64, 56, 56), 64, 3, padding=1))
    assert 0 < row["our statistics"] < row["our prologue"] and row["cuDNN's prologue"] > 0


def test_random_thin_layers_cover_their_ranges_and_stay_inside():
    layers = list(itertools.islice(thin_shapes.random_layers(0), 2000))
    assert layers[:5] == list(itertools.islice(thin_shapes.random_layers(0), 5))
    assert {layer.size[1] for layer in layers} == set(range(1, 17))
    assert {layer.out_channels for layer in layers} == set(range(16, 129))
    assert {(layer.kernel, layer.stride) for layer in layers} == set(
        itertools.product(range(1, 8), (1, 2))
    )
    for layer in layers[:200]:
        weight = torch.empty(layer.out_channels, layer.size[1], *[layer.kernel] * 2, device="meta")
        input = torch.empty(layer.size, device="meta")
        output = torch.conv2d(input, weight, None, layer.stride, layer.padding)
        assert weight[0].numel() <= 200 and output.nbytes >= 50e6
