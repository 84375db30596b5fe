"""Seeded random `forward`s, fused and plain. A failure prints the source."""

import collections
import os
import random
import textwrap
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune

from tests.between import shuffle
from tests.models import WIDTH, conv, devices, fused_layers, norm, twins

PROGRAMS = int(os.environ.get("EXAMPLES", 300))
SIZES = [(4, 6), (4, 6), (2, 7), (4, 6)]  # Of the batch and the image, call by call.

# In a template, $e is an expression, $v a variable, $i an index, $t a test and $s some statements.
LAYERS = [
    "self.bns[$i](self.convs[$i]($v))",
    "self.act(self.bn(self.conv($v)))",
    "F.relu(self.bn(self.conv($v)) * self.gain + $v)",
    "$v + self.act(self.bns[$i](self.conv($v)))",
    "self.bn(self.convs[$i]($v)) / 2",
    "self.layer($v)",
    "self.stack($v)",
    "self.bn(F.conv2d($v, self.conv.weight, self.convs[$i].bias, padding=self.config.padding))",
    "self.bns[$i](F.conv2d($v, self.conv.weight * self.config.gain, None, 1, 'same')).relu()",
    "self.bn(self.pruned($v)) + self.bns[$i](self.normalized($v))",
]
EXPRESSIONS = [
    *LAYERS,
    *LAYERS,
    "$v",
    "self.conv($v)",
    "self.bn($v)",
    "self.act($v)",
    "self.convs[self.index]($v)",
    "$e + $e",
    "($e).tanh() * self.gains[0]",
    "($e) * GAIN",
    "F.dropout($e, 0.5, self.training)",
    "$v.mean((2, 3), keepdim=True).expand_as(x) + $e",
    "$v.contiguous(memory_format=torch.channels_last)",
    "($e if $t else $e)",
    "sum(m($v) for m in self.convs) / 2",
    "torch.cat(tuple(t[:, :4] for t in ($v, $v)), 1)",
    "torch.cat([self.layer($v), $v], dim=1)[:, 3:11]",
    "torch.cat(list(self.layer($v).chunk(2, 1))[::-1], 1)",
    "torch.cat(($e).split([3, 5], 1)[::-1], 1)",
    "torch.cat((($e)[:, :3].relu_(), $v[:, 3:]), 1)",
    "shuffle($e, 2)",
    "F.avg_pool2d(F.interpolate($e, scale_factor=2), 2)",
    "F.interpolate(F.max_pool2d($e, 2), x.shape[2:], mode='bilinear')",
    "F.elu(self.conv($v) + $v, inplace=True)",
    "F.mish($e)",
    "parts[-1]",
    "self.meddle($e)",
    "squash($e)",
    "($e) * self.config.twice",
    "($e) / int($v.shape[-1])",
    "self.checked($e)",
    "(y := $e) * torch.sigmoid(y)",
    "Squash.apply($e)",
    "self.pruned.forward($v)",
]
TESTS = [
    "self.training",
    "self.index",
    "self.extra is None",
    "len(parts) > 1",
    "len(self.gains) > 2",
    "self.config.flag",
    "getattr(self.config, 'extra', 0)",
    "x.shape[2] % 2",
    "len(x) > 2",
    "($e).numel() > 1000",
    "$v.dim() == 4",
    "self.pool($v).size(-1) == 3",
]
STATEMENTS = [
    *["$v = $e"] * 12,
    "$v = $e\n$v += $v",
    "$v.relu_()",
    "a, b = b, $e",
    "parts.append($e)",
    "parts += ($e).chunk(1)",
    "parts = parts + [$e]",
    "held = self.conv\n$s\n$v = held($v)",
    "held = self.gains\n$s\n$v = $v * len(parts)",
    "gains = self.gains\n$s\n$v = $v * gains[0]",
    "self.meddle(x)",
    "assert $v.dim() == 4 and $v.shape[1:] == x.shape[1:], f'{x.shape}'",
    "c = $v * 1\nc.unsqueeze_(0)\nif c.dim() == 4:\n$>",
    "config = self.config\n$s\n$v = $v * config.gain",
    "self.pruned.weight_orig.mul_(0.9)",
    "if $t:\n$>",
    "for _ in range(2):\n$>",
    "for module in self.stack:\n    $v = module(self.meddle($v))",
    "while len(self.gains) > 3:\n    self.gains.pop(0)",
]


def expand(template, draw, depth=0):
    before, dollar, after = template.partition("$")
    if not dollar:
        return template
    if after[0] in "s>":
        lines = [draw.choice(STATEMENTS[: 12 if depth > 1 else None]) for _ in range(2)]
        text = expand("\n".join(lines), draw, depth + 1).replace("held", f"held{depth}")
        text = textwrap.indent(text, "    " * (after[0] == ">"))
    else:
        choices = {"e": EXPRESSIONS if depth < 3 else LAYERS, "t": TESTS, "v": "abx", "i": "01"}
        text = expand(draw.choice(choices[after[0]]), draw, depth + 1)
    return before + text + expand(after[1:], draw, depth)


class Config(types.SimpleNamespace):
    @property
    def twice(self):
        return 2 * self.gain


class Squash(torch.autograd.Function):
    @staticmethod
    def forward(ctx, input):
        return input.tanh_()


class Generated(nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.conv, self.bn, self.act, self.spare = conv(1), norm(), nn.LeakyReLU(0.1), conv(1)
        self.convs, self.bns = nn.ModuleList([conv(1), conv(1)]), nn.ModuleList([norm(), norm()])
        self.stack = nn.Sequential(conv(1), norm(), nn.SiLU())
        self.gain, self.gains, self.index, self.extra = 0.5, [0.5, 1.5], 0, None
        self.config, self.pool = Config(flag=True, gain=0.8, padding=0), nn.MaxPool2d(2)
        with torch.no_grad():  # Or they could not be copied.
            self.pruned = prune.l1_unstructured(conv(1), "weight", 0.5)
        self.normalized = parametrizations.weight_norm(conv(1))
        self.draw = random.Random(seed)

    def checked(self, x):
        if x.numel() == 0 or x.size(1) != self.conv.in_channels:
            raise ValueError(f"{x.shape} will not do")
        return x if x.shape[-1] < 7 else x * 0.5

    def layer(self, x):
        return self.bns[0](self.conv(x)).relu()

    def meddle(self, x):
        """No trace can see it."""
        change = self.draw.randrange(28)
        if change == 0:
            self.conv, self.spare = self.spare, self.conv
        elif change == 1:
            self.act = self.draw.choice([nn.ReLU, nn.Tanh, nn.LeakyReLU])()
        elif change == 2:
            self.act.negative_slope = self.gain = self.draw.random()
        elif change == 3:
            self.gains.insert(0, self.draw.random())
        elif change == 4:
            self.train(not self.training)
        elif change == 5:
            self.index, self.extra = 1 - self.index, None if self.extra else 1
        elif change == 6:
            self.stack[2] = self.draw.choice([nn.ReLU, nn.Tanh])()
        elif change == 7:
            self.bns[1].running_mean = self.bn.running_mean
        elif change == 8:
            squash = self.draw.choice([torch.sin, torch.relu])
            type(self).forward.__globals__.update(GAIN=self.draw.random(), squash=squash)
        elif change == 9:
            self.bn.register_forward_hook(lambda _, args, output: output * 0.9)
        elif change == 10:
            self.config.gain, self.config.flag = self.draw.random(), not self.config.flag
        elif change == 11:
            self.config = Config(flag=False, gain=0.3, padding=0, extra=1)
        elif change == 12:
            self.pool.ceil_mode = not self.pool.ceil_mode
        elif change == 13:
            self.pruned.register_forward_pre_hook(lambda _, args: args[0] * 0.9)
        return x


def outcomes(model, namespace, inputs, seed):
    namespace.update(GAIN=0.7, squash=torch.tanh)
    torch.manual_seed(1)
    outputs = []
    for input in inputs:
        outputs.append(model(input.clone()))
        if seed % 3 == 0:
            model.meddle(input)
    strides = [[tensor.stride() for tensor in output] for output in outputs]
    return outputs, strides, model.state_dict(), torch.rand(1, device=inputs[0].device)


@devices
@pytest.mark.timeout(600)
@torch.no_grad()
def test_random_forwards(device):
    counts = collections.Counter()
    for seed in range(PROGRAMS):
        draw = random.Random(seed)
        torch.manual_seed(seed)
        body = expand("\n".join(["a, b, parts = x * 2, x.cos(), [x]", *["$s"] * 2]), draw)
        source = (
            f"def forward(self, x):\n{textwrap.indent(body, '    ')}\n    return a, b, x, *parts"
        )
        namespace = {"torch": torch, "F": F, "GAIN": 0.7, "squash": torch.tanh, "Squash": Squash}
        namespace["shuffle"] = shuffle
        exec(source, namespace)
        kind = type("Generated", (Generated,), {"forward": namespace["forward"]})
        model = kind(seed)
        model.pruned.weight = model.pruned.weight.to(device)  # No parameter, so `to` leaves it.
        fused, plain = twins(model, device)
        inputs = [torch.randn(n, WIDTH, size, size, device=device) for n, size in SIZES]
        with fused_layers() as layers:
            ours = outcomes(fused, namespace, inputs, seed)
        torch.testing.assert_close(
            ours,
            outcomes(plain, namespace, inputs, seed),
            rtol=2e-3,
            atol=2e-3,
            msg=lambda text, seed=seed, source=source: f"{text}\nseed {seed}:\n{source}",
        )
        is_fused = any(layer != "conv norm silu" for layer in layers)  # That one is `stack`'s own.
        counts["meddled" if "meddle" in source else "quiet"] += is_fused
    assert counts["quiet"] > PROGRAMS / 4 and counts["meddled"] > PROGRAMS / 20, counts
