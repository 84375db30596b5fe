"""Small models in the styles of the common packages, and comparisons with unfused twins."""

import contextlib
import copy
import importlib
import math
import sys
import textwrap
import warnings
from collections import OrderedDict
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import fused_conv_bn
from fused_conv_bn import _graph
from fused_conv_bn._runtime import autograd, dispatch, gate
from fused_conv_bn.fusion import _pools
from fused_conv_bn.fusion._regions import running
from fused_conv_bn.fusion._regions.region import Member, Region

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
devices = pytest.mark.parametrize("device", DEVICES)
WIDTH = 8


def package(name):
    try:
        return importlib.import_module(name)
    except (ImportError, RuntimeError) as error:  # torchvision's, when built for another torch.
        pytest.skip(f"needs {name}: {error}")


def conv(kernel=3, in_channels=WIDTH, **options):
    return nn.Conv2d(in_channels, WIDTH, kernel, **{"padding": kernel // 2, **options})


def norm(kind=nn.BatchNorm2d, **options):
    return randomized(kind(WIDTH, **options))


def randomized(model):
    """Gives every BatchNorm values that a result would show the loss of."""
    for module in model.modules():
        if hasattr(module, "running_var"):
            for name in ("weight", "bias", "running_mean", "running_var"):
                if getattr(module, name) is not None:
                    low = 0.5 if name in ("weight", "running_var") else -0.5
                    nn.init.uniform_(getattr(module, name), low, low + 1)
    return model


class Block(nn.Module):
    def __init__(self, **attributes):
        super().__init__()
        for name, value in {"conv": conv(), "bn": norm(), "act": nn.ReLU(), **attributes}.items():
            setattr(self, name, value)


def block(forward, **attributes):
    """A module with this forward. It has `conv`, `bn` and `act`, which `attributes` may replace."""
    return type("Block", (Block,), {"forward": forward})(**attributes)


def written(body, **attributes):
    """The same from the source of its body, whose `assert`s pytest does not rewrite."""
    namespace = {"torch": torch, "F": nn.functional, "math": math, "warnings": warnings}
    exec(f"def forward(self, x):\n{textwrap.indent(textwrap.dedent(body), '    ')}", namespace)
    return block(namespace["forward"], **attributes)


class Residual(nn.Module):
    def __init__(self, project=False):
        super().__init__()
        self.conv1, self.bn1 = conv(bias=False), norm()
        self.conv2, self.bn2 = conv(1, bias=False), norm()
        self.relu = nn.ReLU(inplace=True)
        self.downsample = nn.Sequential(conv(1, bias=False), norm()) if project else None

    def forward(self, x):
        identity = x
        out = self.relu(self.bn1(self.conv1(x)))
        out = self.bn2(self.conv2(out))
        if self.downsample is not None:
            identity = self.downsample(x)
        out += identity
        return self.relu(out)


class ResNet(nn.Module):
    LAYERS = 6

    def __init__(self):
        super().__init__()
        self.conv, self.bn, self.relu = conv(bias=False), norm(), nn.ReLU(inplace=True)
        self.blocks = nn.Sequential(Residual(project=True), Residual())
        self.fc = nn.Linear(WIDTH, 4)

    def forward(self, x):
        x = self.blocks(self.relu(self.bn(self.conv(x))))
        return self.fc(x.mean((2, 3)))


class YoloConv(nn.Module):
    default_act = nn.SiLU()

    def __init__(self, in_channels, out_channels, kernel):
        super().__init__()
        self.conv = nn.Conv2d(in_channels, out_channels, kernel, padding=kernel // 2, bias=False)
        self.bn, self.act = randomized(nn.BatchNorm2d(out_channels)), self.default_act

    def forward(self, x):
        return self.act(self.bn(self.conv(x)))


class YoloBottleneck(nn.Module):
    def __init__(self):
        super().__init__()
        self.cv1, self.cv2, self.add = YoloConv(WIDTH, WIDTH, 3), YoloConv(WIDTH, WIDTH, 3), True

    def forward(self, x):
        return x + self.cv2(self.cv1(x)) if self.add else self.cv2(self.cv1(x))


class YoloStage(nn.Module):
    def __init__(self):
        super().__init__()
        self.cv1, self.cv2 = YoloConv(WIDTH, 2 * WIDTH, 1), YoloConv(4 * WIDTH, WIDTH, 1)
        self.m = nn.ModuleList([YoloBottleneck(), YoloBottleneck()])

    def forward(self, x):
        y = list(self.cv1(x).chunk(2, 1))
        y.extend(m(y[-1]) for m in self.m)
        return self.cv2(torch.cat(y, 1))


class FrozenNorm(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.eps = 1e-3
        for name in ("weight", "bias", "running_mean", "running_var"):
            self.register_buffer(name, torch.ones(channels))

    def forward(self, x):
        w, b = self.weight.reshape(1, -1, 1, 1), self.bias.reshape(1, -1, 1, 1)
        scale = w * (self.running_var.reshape(1, -1, 1, 1) + self.eps).rsqrt()
        shift = b - self.running_mean.reshape(1, -1, 1, 1) * scale
        return x * scale + shift


class FeatureGetter(nn.ModuleDict):
    """Returns some children's outputs, as the backbones of detectors do."""

    def __init__(self):
        super().__init__({"conv": conv(), "bn": norm(), "act": nn.ReLU(), "block": Residual()})
        self.wanted = {"act": "low", "block": "high"}

    def forward(self, x):
        features = OrderedDict()
        for name, module in self.items():
            x = module(x)
            if name in self.wanted:
                features[self.wanted[name]] = x
        return features


def images(device="cpu", batch=4):
    return torch.randn(batch, WIDTH, 6, 6, device=device)


def twins(model, device="cpu"):
    """The model fused, and a plain copy."""
    plain = copy.deepcopy(model.to(device))
    return fused_conv_bn.fuse(model), plain


@contextlib.contextmanager
def programs_run():
    """Lists the programs that run outside compiled graphs: regions', and those of layers alone."""
    programs, run = [], autograd.run

    def record(program, *arguments):
        programs.append(program)
        return run(program, *arguments)

    with mock.patch.object(autograd, "run", record):
        yield programs


def regions_begun(model, *inputs):
    """How many regions one call has."""
    callers, obstacle = [], gate.context_obstacle

    def record():
        callers.append(sys._getframe(1).f_code)
        return obstacle()

    with mock.patch.object(gate, "context_obstacle", record):
        model(*inputs)
    return callers.count(running.begin.__code__)


def assert_same_compiled(fused, plain, *inputs, layers=None):
    """As one graph, with so many fused layers in it."""
    torch.compiler.reset()
    compiled = torch.compile(fused, fullgraph=True, backend="eager")
    torch.testing.assert_close(
        results(compiled, *inputs), results(plain, *inputs), rtol=1e-4, atol=1e-4
    )
    if layers is None or torch.__version__ < "2.10":  # That may trace the plain forward instead.
        return
    graphs, run = [], dispatch.run
    with mock.patch.object(dispatch, "run", lambda call: run(call).nextafter(call.input.sum())):
        torch.compiler.reset()
        torch.compile(fused, backend=lambda graph, _: graphs.append(graph) or graph)(*inputs)
    assert sum(node.target == "nextafter" for each in graphs for node in each.graph.nodes) == layers


def nodes_of(programs, kind):
    return [node for program in programs for node in program.graph.nodes if isinstance(node, kind)]


def step_names(program, which):
    return [step.name for step in program.binary.steps(which)]


def pool_alone(pool, input):
    """Runs a region of one pool. Returns None where fuse() would leave it to PyTorch."""
    kinds = {nn.MaxPool2d: "max", nn.AvgPool2d: "average", nn.AdaptiveAvgPool2d: "mean"}
    return _alone(_pools.Recipe(kinds[type(pool)]), [kinds[type(pool)]], (pool,), input)


def excite_alone(recipe, mean, reduce, expand, input):
    """Likewise for a squeeze-and-excitation block."""
    return _alone(recipe, ["mean", "conv", "conv"], (mean, reduce, expand), input)


def _alone(recipe, kinds, modules, input):
    member = Member(recipe, tuple(range(len(modules))), images=(0,), escapes=True)
    output = running.begin(Region(1, kinds, [member]), (input,), modules)
    return output if torch.is_tensor(output) else None


@contextlib.contextmanager
def fused_layers(every=False):
    """Lists the fused layers that run, in words. On a GPU, all but the tiniest take the kernels.

    On the CPU, where they would be left to their modules, they take the reference route. `every`
    adds those that only a region has: a bare BatchNorm, and layers with none.
    """
    layers, run_call, run_program, depth = [], dispatch.run, autograd.run, 0

    def record_call(call):
        nonlocal depth
        if not depth:
            if call.input.is_cuda and call.input.numel() > call.input.shape[1]:
                plan = dispatch.explain(call)
                assert plan.route != "reference", plan.reason
            layers.append(describe(call))
        depth += 1
        try:
            return run_call(call)
        finally:
            depth -= 1

    def record_program(program, arguments, scalars, group=None):
        for node, (_, scale, _, _) in zip(program.graph.nodes, scalars, strict=True):
            if not depth and isinstance(node, _graph.Layer):
                scale = scale if node.sample_scale is None else None
                words = _in_words(node, node.activation, scale)
                if every or (node.normalizes and words != "norm"):
                    layers.append(words)
        return run_program(program, arguments, scalars, group)

    with (
        mock.patch.object(dispatch, "run", record_call),
        mock.patch.object(autograd, "run", record_program),
        mock.patch.object(gate, "may_reach_kernels", lambda _: True),
    ):
        yield layers


def describe(call):
    scale = None if torch.is_tensor(call.scale) else call.scale
    return _in_words(call, call.activation.name, scale)


def _in_words(layer, activation, scale):
    """`layer` is a call or a node. `scale` is None where each sample has its own."""
    factor = "mask" if scale is None else "scale" * (scale != 1)
    activation = activation.replace("none", "") if layer.slopes is None else "prelu"
    ending = ["add" * (layer.residual is not None), activation]
    if layer.residual_after_activation:
        ending.reverse()
    start = "conv" * (layer.weight is not None), "norm" * layer.normalizes
    return " ".join(filter(None, [*start, factor, *ending]))


def results(model, *inputs, **keywords):
    """The outputs, gradients, state and next random number after one seeded step."""
    torch.manual_seed(1)
    model.zero_grad()
    leaves = [input.clone().requires_grad_() for input in inputs]
    outputs = tree_leaves(model(*(leaf.clone() for leaf in leaves), **keywords))
    sum(output.sin().mean() for output in outputs).backward()
    gradients = [tensor.grad for tensor in (*leaves, *model.parameters())]
    return (
        outputs,
        gradients,
        list(model.state_dict().values()),
        torch.rand(1, device=inputs[0].device),
    )


def assert_same_step(fused, plain, *inputs, tolerance=1e-4, **keywords):
    """Returns the fused layers that ran."""
    inputs = inputs or [images(next(plain.parameters()).device)]
    with fused_layers() as layers:
        ours = results(fused, *inputs, **keywords)
    theirs = results(plain, *inputs, **keywords)
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)
    return layers


def check(model, device):
    """Compares two steps in training and one in eval mode. Returns the first one's fused layers."""
    fused, plain = twins(model, device)
    layers = assert_same_step(fused, plain)
    assert_same_step(fused, plain)
    assert_same_step(fused.eval(), plain.eval())
    return layers
