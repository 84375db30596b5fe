"""Finds the squeeze-and-excitation blocks that follow fused layers."""

import itertools
import operator
from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from fused_conv_bn._activations import Activation
from fused_conv_bn.fusion import _known
from fused_conv_bn.fusion._matching import Chain
from fused_conv_bn.fusion._tracer.guards import same
from fused_conv_bn.fusion._tracer.nodes import Effect, Node, Place, Role

_IMAGE_AXES = ((2, 3), (-2, -1), [2, 3], [-2, -1])
_SIGMOIDS = (*_known.SIGMOIDS, "sigmoid_")
_HARD_SIGMOIDS = (nn.Hardsigmoid, F.hardsigmoid)


class Recipe(NamedTuple):
    """What the trace fixed."""

    activation: Activation
    hard_gate: bool


class Excitation(NamedTuple):
    """Mean, convolution, activation, convolution, gate and product, with nothing in between."""

    nodes: tuple[Node, ...]
    recipe: Recipe

    @property
    def images(self) -> tuple[Node, ...]:
        return (self.nodes[0].args[0],)

    @property
    def modules(self) -> list[tuple[Place | Node | None, str]]:
        """The pool if it is a module, and the convolutions. Their settings count at each call."""
        pool = self.nodes[0].target
        convolutions = [(self.nodes[index].place, "conv") for index in (1, 3)]
        return [(pool if isinstance(pool, Place) else None, "mean"), *convolutions]


def find(
    nodes: list[Node], chains: Iterable[Chain], users: dict[Node, list[Node]]
) -> list[Excitation]:
    outputs = {chain.nodes[-1] for chain in chains if chain.fuses}
    found = []
    for start in range(len(nodes) - 5):
        steps = mean, reduce, activate, expand, gate, product = tuple(nodes[start : start + 6])
        if not is_mean(mean) or mean.args[0] not in outputs:
            continue
        if any(node.effect is Effect.ANY for node in steps):
            continue
        if any(users[node] != [user] for node, user in itertools.pairwise(steps)):
            continue
        applied, hard_gate = (
            _known.activation_of(activate),
            _known.callee_of(gate) in _HARD_SIGMOIDS,
        )
        if (
            reduce.role is expand.role is Role.CONVOLUTION
            and applied is not None
            and applied.prelu is None
            and (hard_gate or _known.callee_of(gate) in _SIGMOIDS)
            and gate.args == (expand,)
            and set(gate.kwargs) <= ({"inplace"} if gate.target is F.hardsigmoid else set())
            and product.target in (operator.mul, torch.mul, "mul")
            and product.args in ((mean.args[0], gate), (gate, mean.args[0]))
            and not product.kwargs
        ):
            found.append(Excitation(steps, Recipe(applied.activation, hard_gate)))
    return found


def is_mean(node: Node) -> bool:
    """Over the image, keeping its dimensions."""
    if not node.args or not isinstance(node.args[0], Node):
        return False
    callee, settings = _known.callee_of(node), (node.args[1:], node.kwargs)
    if callee is nn.AdaptiveAvgPool2d:
        return same(settings, ((), {}))
    if callee is F.adaptive_avg_pool2d:
        return any(same(settings, ((size,), {})) for size in (1, (1, 1)))
    return callee in ("mean", torch.mean) and any(
        same(settings, ((axes,), {"keepdim": True}))
        or same(settings, ((), {"dim": axes, "keepdim": True}))
        for axes in _IMAGE_AXES
    )
