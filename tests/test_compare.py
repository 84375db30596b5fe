"""What compare() finds, and what it leaves as it was."""

import copy
import json
import math
import random
import runpy
import sys
import threading
import time
from unittest import mock

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from fused_conv_bn import ConvBatchNorm2d, compare, fuse, fusion, report
from fused_conv_bn._comparing import accuracy, progress
from fused_conv_bn._comparing.result import Error
from tests import models
from tests.models import block, devices

KINDS = ["outputs", "gradients", "running statistics"]


def net(device="cpu"):
    layers = []
    for channels, out, kernel in ((3, 32, 3), (32, 64, 3), (64, 256, 1)):
        layers += nn.Conv2d(channels, out, kernel), nn.BatchNorm2d(out), nn.SiLU()
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(), nn.Linear(256, 10)
    return nn.Sequential(*layers, *head).to(device)


def images(device="cpu"):
    return (torch.randn(8, 3, 20, 20, device=device),)


@devices
@pytest.mark.parametrize("autocast", [False, True])
def test_a_model_in_training_is_checked_both_ways(device, autocast):
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        result = compare(net(device), images(device))
    assert result.is_right and list(result.errors) == KINDS, result
    assert ("against float32" if autocast else "against float64") in result.verdict
    least, most = (1e-5, 0.3) if autocast else (1e-9, 1e-3)
    assert all(least < error.plain < most for error in result.errors.values()), result
    assert list(result.speeds) == ["plain", "fused"]
    questions = ["Is it right?", "Is it faster?", "What ran?", "What would help?"]
    assert [line for line in str(result).splitlines() if line.endswith("?")] == questions


@devices
@pytest.mark.parametrize(
    "training, mode, kinds",
    [
        (False, torch.enable_grad, KINDS[:1]),
        (False, torch.inference_mode, KINDS[:1]),
        (True, torch.no_grad, KINDS[::2]),
    ],
)
def test_backward_runs_only_in_training_with_gradients(device, training, mode, kinds):
    model = net(device).train(training)
    with mode():
        result = compare(model, images(device))
    assert result.is_right and list(result.errors) == kinds and "backward" not in result.setting


def draws(self, x):
    random.random(), numpy.random.rand(), torch.rand(1, device=x.device)
    return self.body(x.mul_(1.001))


@devices
@pytest.mark.parametrize("fused", [False, True])
def test_it_leaves_everything_as_it_was(device, fused):
    def state():
        gradients = [parameter.grad for parameter in model.parameters()]
        draw = random.getstate(), numpy.random.get_state()[1:3], torch.get_rng_state()
        on_gpu = torch.cuda.get_rng_state() if device == "cuda" else None
        return copy.deepcopy((model.state_dict(), gradients, args, draw[1:], draw[0][1], on_gpu))

    model, args = block(draws, body=net()).to(device), images(device)
    (fuse(model) if fused else model)(*args).sum().backward()
    torch.backends.cudnn.allow_tf32 = True
    before, rows = state(), report(model).rows
    weight = model.body[0].weight
    assert compare(model, args, loss=lambda y: y.square().mean() + weight.square().sum()).is_right
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert report(model).rows == rows and torch.backends.cudnn.allow_tf32
    assert all(module.training for module in model.modules())


def in_containers(self, batch, *, gain):
    y = self.body(batch["images"].pop()) * gain
    return {"logits": y, "more": [y.argmax(1), (y.exp(), None)], "mask": y.detach() * math.inf}


def test_inputs_and_outputs_may_be_containers():
    batch = {"images": [images()[0].requires_grad_()]}
    result = compare(block(in_containers, body=net()), (batch,), {"gain": 2})
    assert result.is_right and list(result.errors) == KINDS
    assert batch["images"][0].grad is None


class Boxed:
    def __init__(self, logits):
        self.logits = logits


def test_a_loss_reaches_into_any_output():
    model = block(lambda self, x: Boxed(self.body(x)), body=net())
    with pytest.raises(ValueError, match=r"returns a Boxed.*Pass loss"):
        compare(model, images())
    assert compare(model, images(), loss=lambda boxed: boxed.logits.square().sum()).is_right


def test_a_loss_may_hold_targets_and_the_model_a_reentrant_checkpoint():
    model = block(lambda self, x: checkpoint(self.body, x, use_reentrant=True), body=net())
    args, target = (images()[0].requires_grad_(),), torch.randn(8, 10)
    result = compare(model, args, loss=lambda y: F.mse_loss(y, target))
    assert result.is_right and 0 < result.errors["gradients"].fused < 1e-4


def scales_gradients(model):
    model[0].weight.register_hook(lambda gradient: gradient * 0.8)


FAULTS = {
    "outputs": lambda model: model.register_forward_hook(lambda _, __, y: y + 1e-3),
    "gradients": scales_gradients,
    "running statistics": lambda model: setattr(model[4], "momentum", 0.11),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_wrong_result_is_called_wrong(kind):
    with mock.patch.object(fusion, "_fuse", FAULTS[kind]):
        result = compare(net(), images())
    assert result.is_right is False and f"the fused model's {kind} are" in result.verdict


@pytest.mark.parametrize(
    "outputs, gradients, is_right, words",
    [
        ((1e-3, 1e-3), (1.1, 1.0), True, "gradients say little"),
        ((1e-7, 1e-7), (1e-3, 1e-6), True, "across zero"),
        ((math.inf, 1e-3), (1e-3, 1e-3), False, "outputs are much further"),
        ((math.inf, math.inf), (0.9, 0.9), None, "Unknown"),
    ],
)
def test_the_verdict_says_what_the_errors_can_tell(outputs, gradients, is_right, words):
    errors = {"outputs": Error(*outputs), "gradients": Error(*gradients)}
    found, verdict = accuracy.judge(errors, 2**-23, "float64")
    assert found is is_right and words in verdict


def test_without_a_higher_precision_there_is_no_verdict():
    result = compare(block(lambda self, x: self.body(x.float()), body=net()), images())
    assert result.is_right is None and "does not run in float64" in result.verdict
    assert result.speeds["fused"].milliseconds > 0


def branching(self, x):
    return self.bn(self.conv(x)) if x.any() else x


def test_a_block_that_cannot_be_traced_is_named_once_with_its_line():
    model = nn.Sequential(block(branching), block(branching), nn.GroupNorm(1, models.WIDTH))
    on_cpu, untraced, uncovered = compare(model, (models.images(),)).advice
    line = branching.__code__.co_firstlineno + 1
    assert untraced.startswith("2 BatchNorms are not fused. First, 0: its forward branches")
    assert untraced.endswith(f"({__file__}:{line})")
    assert "CUDA GPU" in on_cpu and "GroupNorm" in uncovered


def test_the_cpu_runs_none_of_our_kernels():
    result = compare(nn.Sequential(ConvBatchNorm2d(3, 8, 3), nn.Tanh()), images())
    ((name, shape, route, reason, time),) = (vars(layer).values() for layer in result.layers)
    assert (name, shape, route, time) == ("0.bn", (8, 8, 18, 18), "reference", None)
    assert "cpu" in reason and "aten::tanh" in [operation.name for operation in result.outside]
    assert result.speeds["fused"].limit == "CPU"


@pytest.mark.gpu
def test_each_layer_has_its_name_route_and_time():
    model, args = net("cuda").to(memory_format=torch.channels_last), images("cuda")
    with models.programs_run() as programs, torch.autocast("cuda", torch.bfloat16):
        result = compare(model, args)
    print(result)
    assert [(layer.name, layer.shape) for layer in result.layers] == [
        ("1", (8, 32, 18, 18)), ("4", (8, 64, 16, 16)), ("7", (8, 256, 16, 16)),
        ("9", (8, 256, 1, 1)),
    ]  # fmt: skip
    routes = [decision.route for decision in programs[-1].binary.decisions]
    assert [layer.route for layer in result.layers] == routes
    assert all(layer.milliseconds > 0 for layer in result.layers)
    outside = [operation.name for operation in result.outside]
    assert "aten::addmm" in outside and not any("conv" in name for name in outside)
    fused = result.speeds["fused"]
    total = sum(each.milliseconds for each in (*result.layers, *result.outside))
    assert 0.3 < total / fused.gpu_milliseconds < 3 and fused.peak_bytes > 0
    assert not any("autocast" in each or "channels_last" in each for each in result.advice)


@pytest.mark.gpu
def test_advice_follows_the_setting():
    assert "autocast" in str(compare(net("cuda"), images("cuda")).advice)
    with torch.autocast("cuda", torch.float16):
        assert "channels_last" in str(compare(net("cuda"), images("cuda")).advice)


def test_the_compiler_is_a_third_form():
    torch.compiler.reset()
    compiled, compile = [], torch.compile

    def backend(graph, _):
        compiled.append(graph)
        return graph

    with mock.patch.object(torch, "compile", lambda model: compile(model, backend=backend)):
        result = compare(net(), images(), compile=True)
    assert list(result.speeds) == ["plain", "fused", "compiled"] and len(compiled) == 1


def test_it_shows_progress_only_when_it_takes_long(capsys, monkeypatch):
    monkeypatch.setattr(progress, "PATIENCE", 600)
    compare(net(), images())
    assert "compare" not in capsys.readouterr().err
    monkeypatch.setattr(progress, "PATIENCE", 0.01)
    compare(net(), images(), loss=lambda y: time.sleep(0.02) or y.sum())
    assert "compare: timing" in capsys.readouterr().err


@pytest.mark.parametrize(
    "changed, error, name",
    [
        (dict(model=len), TypeError, "model"),
        (
            dict(model=block(draws, lock=threading.Lock())),
            TypeError,
            "model must allow copy.deepcopy",
        ),
        (dict(model=net("meta")), ValueError, "model and args"),
        (dict(args=torch.ones(1)), TypeError, "args"),
        (dict(kwargs=[1]), TypeError, "kwargs"),
        (dict(loss="mse"), TypeError, "loss"),
        (dict(loss=lambda y: y), ValueError, "loss"),
        (dict(compile="yes"), TypeError, "compile"),
    ],
)
def test_a_bad_argument_is_named(changed, error, name):
    with pytest.raises(error, match=f"^{name}"):
        compare(**dict(model=net(), args=images()) | changed)


@pytest.fixture
def command(capsys, monkeypatch):
    def run(line):
        monkeypatch.setattr(sys, "argv", ["fused_conv_bn", *line.split()])
        monkeypatch.delitem(sys.modules, "fused_conv_bn.__main__", raising=False)
        with torch.backends.cudnn.flags(enabled=True):
            runpy.run_module("fused_conv_bn", run_name="__main__")
        return capsys.readouterr().out

    return run


def test_the_command_compares_a_model_by_its_name(command):
    models.package("torchvision")
    line = "--model resnet18 --batch 4 --resolution 64 --eval"
    assert "ResNet in eval mode" in command(line)
    fields = json.loads(command(f"{line} --json --dtype bfloat16 --channels-last"))
    assert fields["is_right"] and "bfloat16 autocast" in fields["setting"]
    layers_and_pools = 20 + 2
    assert len(fields["layers"]) == (layers_and_pools if torch.cuda.is_available() else 0)


@pytest.mark.parametrize("line", ["--json", "--batch 8", "--model resnet18 --batch 0"])
def test_the_command_refuses_what_it_would_ignore(command, line):
    with pytest.raises(SystemExit, match="2"):
        command(line)
