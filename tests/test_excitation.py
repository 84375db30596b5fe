"""The squeeze-and-excitation block that fuse() takes behind a fused layer."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from fused_conv_bn import _activations, _graph, fuse, use_route
from fused_conv_bn.fusion import _squeeze_excite
from fused_conv_bn.fusion._squeeze_excite import Recipe
from tests import models, oracle
from tests.guards import Guards
from tests.layers import DTYPES
from tests.models import WIDTH, devices, nodes_of, package, programs_run, twins

DEVICE = "cuda"
ACTIVATIONS = {"relu": nn.ReLU, "silu": nn.SiLU, "leaky_relu": lambda: nn.LeakyReLU(0.3)}


class Excitation(nn.Module):
    def __init__(self, channels=WIDTH, hidden=3, activation="silu", hard_gate=False, bias=True):
        super().__init__()
        self.pool = nn.AdaptiveAvgPool2d(1)
        self.reduce = nn.Conv2d(channels, hidden, 1, bias=bias)
        self.expand = nn.Conv2d(hidden, channels, 1, bias=bias)
        self.act = ACTIVATIONS[activation]()
        self.gate = nn.Hardsigmoid() if hard_gate else nn.Sigmoid()
        self.recipe = Recipe(_activations.parse(self.act), hard_gate)
        for conv in (self.reduce, self.expand):  # So that the gates differ, and some saturate.
            conv.weight.data *= 4

    def forward(self, x):
        return self.gate(self.expand(self.act(self.reduce(self.pool(x))))) * x

    def ours(self, x):
        return models.excite_alone(self.recipe, self.pool, self.reduce, self.expand, x)


def image(size=(4, WIDTH, 6, 5), dtype=torch.float32):
    values = torch.randn(size) + torch.randn(*size[:2], 1, 1)
    return values.to(DEVICE, dtype, memory_format=torch.channels_last)


def check(module, input, autocast=False, misalignment=0, create_graph=False):
    def results(function, owner, x):
        with torch.autocast(DEVICE, input.dtype, enabled=autocast and x.dtype is input.dtype):
            output = function(x.requires_grad_())
        leaves = [x, *(p for p in owner.parameters() if p.requires_grad)]
        seed = grad_output.to(x.dtype)
        return [output, *torch.autograd.grad(output, leaves, seed, create_graph=create_graph)]

    guards, grad_output = Guards(), torch.randn(input.shape).to(input)
    exact_module = copy.deepcopy(module).double()
    with guards.around_allocations():
        ours = results(module.ours, module, guards.copy(input, misalignment))
    theirs = results(module, module, input.clone())
    exact = results(exact_module, exact_module, input.double())
    memory_format = torch.contiguous_format if input.is_contiguous() else torch.channels_last
    assert ours[0].is_contiguous(memory_format=memory_format)
    for index, triple in enumerate(zip(ours, theirs, exact, strict=True)):
        flat, size = (tensor.flatten() for tensor in triple), 8 * triple[2].abs().max()
        oracle.assert_within_tolerance(str(index), *flat, size, oracle.ROUNDING[input.dtype])
    guards.assert_intact()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("activation, hard_gate", [("silu", False), ("relu", True)])
@pytest.mark.parametrize(
    "size, hidden",
    [
        ((5, 24, 7, 9), 1),
        ((1, 8, 151, 163), 1031),
        ((3, 264, 41, 43), 136),
        ((70, 1160, 2, 3), 7),
        ((301, 40, 3, 5), 10),
        ((2, 4096, 1, 2), 48),
    ],
    ids=str,
)
def test_values_and_gradients(size, hidden, activation, hard_gate, dtype):
    module = Excitation(size[1], hidden, activation, hard_gate).to(DEVICE, dtype)
    check(module, image(size, dtype))


@pytest.mark.gpu
@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_under_autocast(dtype, create_graph):
    module = Excitation(40, 10).to(DEVICE, memory_format=torch.channels_last)
    check(module, image((6, 40, 14, 14), dtype), autocast=True, create_graph=create_graph)


@pytest.mark.gpu
@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_an_nchw_input(dtype, create_graph):
    module = Excitation(40, 10).to(DEVICE, dtype)
    check(module, image((6, 40, 7, 9), dtype).contiguous(), create_graph=create_graph)


@pytest.mark.gpu
def test_no_bias_a_frozen_weight_and_a_misaligned_input():
    module = Excitation(activation="leaky_relu", bias=False).to(DEVICE)
    module.expand.requires_grad_(False)
    check(module, image(), misalignment=1)


@pytest.mark.gpu
def test_two_runs_give_the_same_bits_and_a_constant_input_needs_no_gradient():
    module, input = Excitation(40, 10).to(DEVICE), image((3, 40, 90, 70))
    parameters = list(module.parameters())
    first, second, expected = (
        torch.autograd.grad(function(input).sin().mean(), parameters)
        for function in (module.ours, module.ours, module)
    )
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("hard_gate", [False, True])
def test_nan_stays_in_its_sample(hard_gate):
    module, input = Excitation(hard_gate=hard_gate).to(DEVICE), image()
    input[1, 2, 3, 4] = torch.nan
    with torch.no_grad():
        torch.testing.assert_close(module.ours(input), module(input), equal_nan=True)


@pytest.mark.gpu
def test_double_backward_through_a_block_that_is_used_twice():
    module, input, results = Excitation().to(DEVICE), image().requires_grad_(), []
    leaves = [input, *module.parameters()]
    for function in (module.ours, module):
        loss = function(function(input)).sin().mean()
        gradients = torch.autograd.grad(loss, leaves, create_graph=True)
        results.append(torch.autograd.grad(sum(g.square().sum() for g in gradients), leaves))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-6)


@pytest.mark.gpu
def test_checkpointing_and_batched_gradients():
    module, input = Excitation().to(DEVICE), image().requires_grad_()
    seeds = torch.randn(3, *input.shape, device=DEVICE)
    expected = torch.autograd.grad(module(input), input, seeds, is_grads_batched=True)[0]
    batched = torch.autograd.grad(module.ours(input), input, seeds, is_grads_batched=True)[0]
    torch.testing.assert_close(batched, expected)
    output = checkpoint(module.ours, input, use_reentrant=False)
    torch.testing.assert_close(torch.autograd.grad(output, input, seeds[0])[0], expected[0])


@pytest.mark.gpu
@pytest.mark.parametrize(
    "change",
    [
        lambda m, x: x[..., ::2],
        lambda m, x: x[:0],
        lambda m, x: x[0],
        lambda m, x: x.half(),
        lambda m, x: m.double() and x.double(),
        lambda m, x: m.expand.half() and x,
        lambda m, x: m.cpu() and x,
        lambda m, x: m.__init__(hidden=4097) or (m.cuda() and x),
        lambda m, x: setattr(m.pool, "output_size", (6, 1)) or x,
        lambda m, x: setattr(m.reduce, "padding", (0, 2)) or x,
        lambda m, x: setattr(m, "expand", nn.Conv2d(3, 1, 1, device=DEVICE)) or x,
    ],
)
def test_the_rest_is_left_to_pytorch(change):
    module = Excitation().to(DEVICE)
    assert module.ours(change(module, image())) is None


class WithMean(Excitation):
    def forward(self, x):
        small = x.mean((2, 3), keepdim=True)
        return x * self.expand(F.relu(self.reduce(small))).sigmoid()


class WithFunctions(Excitation):
    def forward(self, x):
        small = self.expand(self.act(self.reduce(F.adaptive_avg_pool2d(x, 1))))
        return torch.mul(x, F.hardsigmoid(small, inplace=True))


class WithOtherAxes(Excitation):
    def forward(self, x):
        return x * self.gate(self.expand(self.act(self.reduce(x.mean((0, 3), keepdim=True)))))


class WithSecondUser(Excitation):
    def forward(self, x):
        gate = self.gate(self.expand(self.act(self.reduce(self.pool(x)))))
        return gate * x + gate


class WithOtherOperand(Excitation):
    def forward(self, x):
        other = x.sin()
        return self.gate(self.expand(self.act(self.reduce(self.pool(x))))) * other


TAKEN = {
    "modules": Excitation,
    "mean": WithMean,
    "functions": WithFunctions,
    "torchvision": lambda: package("torchvision.ops").SqueezeExcitation(WIDTH, 3),
    "timm": lambda: package("timm.layers").SEModule(WIDTH),
}
LEFT = {"axes": WithOtherAxes, "second user": WithSecondUser, "operand": WithOtherOperand}


def behind_a_layer(block, device):
    layer = nn.Sequential(models.conv(), models.norm(), nn.SiLU())
    return twins(nn.Sequential(layer, block).to(memory_format=torch.channels_last), device)


@devices
@pytest.mark.parametrize("style", [*TAKEN, *LEFT])
def test_fuse_takes_exactly_the_block(style, device, monkeypatch):
    found, find = [], _squeeze_excite.find
    monkeypatch.setattr(
        _squeeze_excite, "find", lambda *args: found.extend(find(*args)) or find(*args)
    )
    fused, plain = behind_a_layer({**TAKEN, **LEFT}[style](), device)
    with programs_run() as programs:
        models.assert_same_step(fused, plain)
    assert bool(found) == (style in TAKEN) <= ("forward" in vars(fused))
    assert len(nodes_of(programs, _graph.Excite)) == (style in TAKEN and device == "cuda")


@devices
@pytest.mark.parametrize("child", ["pool", "reduce", "act", "expand", "gate"])
def test_a_hook_inside_the_block_is_honoured(child, device):
    fused, plain = behind_a_layer(Excitation(), device)
    for model in (fused, plain):
        getattr(model[1], child).register_forward_hook(lambda module, inputs, output: output + 1)
    with programs_run() as programs:
        models.assert_same_step(fused, plain)
    assert not nodes_of(programs, _graph.Excite)


@devices
def test_the_compiler_and_the_reference_route_see_pytorchs_operations(device):
    fused, plain = behind_a_layer(Excitation(), device)
    input = models.images(device)
    torch.compiler.reset()
    with programs_run() as programs, torch.no_grad():
        compiled = torch.compile(fused, fullgraph=True, backend="aot_eager")(input)
        with use_route("reference"):
            forced = fused(input)
    torch.testing.assert_close([compiled, forced], [plain(input)] * 2, rtol=1e-4, atol=1e-4)
    assert not nodes_of(programs, _graph.Excite)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "source, name, count",
    [
        ("torchvision", "efficientnet_b0", 16),
        ("torchvision", "mobilenet_v3_large", 8),
        ("torchvision", "regnet_y_400mf", 16),
        ("timm", "efficientnet_b0", 16),
    ],
)
@torch.no_grad()
def test_every_block_of_real_networks_is_taken(source, name, count):
    create = package("timm").create_model if source == "timm" else package(source).models.get_model
    plain = create(name).to(DEVICE, memory_format=torch.channels_last)
    input, outputs = image((4, 3, 96, 96)), []
    with programs_run() as programs:
        for model in (fuse(copy.deepcopy(plain)), plain):
            torch.manual_seed(1)
            outputs.append(model(input))
    assert len(nodes_of(programs, _graph.Excite)) == count
    assert (outputs[0] - outputs[1]).norm() <= 2e-3 * outputs[1].norm()
