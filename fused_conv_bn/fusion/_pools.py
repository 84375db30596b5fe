"""Finds the pools that stand beside fused layers."""

import itertools
from collections.abc import Sequence, Set
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from fused_conv_bn.fusion import _known, _squeeze_excite
from fused_conv_bn.fusion._matching import Chain
from fused_conv_bn.fusion._tracer.nodes import Effect, Node, Place, is_constant

# Each kind's settings, as its function takes them and its module has them, with their defaults.
_WINDOW = {"kernel_size": None, "stride": None, "padding": 0}
SETTINGS: dict[str, dict[str, Any]] = {
    "max": {**_WINDOW, "dilation": 1, "ceil_mode": False, "return_indices": False},
    "average": {**_WINDOW, "ceil_mode": False, "count_include_pad": True, "divisor_override": None},
    "mean": {"output_size": 1},
}
_KINDS = {
    nn.MaxPool2d: "max",
    F.max_pool2d: "max",
    nn.AvgPool2d: "average",
    F.avg_pool2d: "average",
}


class Recipe(NamedTuple):
    """What the trace fixed."""

    kind: str
    settings: tuple[tuple[str, Any], ...] = ()  # A function's. A module's count at each call.
    keeps_format: bool = True  # A pool gives one pixel channels_last strides, unlike ``mean``.


class Pooling(NamedTuple):
    nodes: tuple[Node]
    recipe: Recipe

    @property
    def module(self) -> Place | None:
        target = self.nodes[0].target
        return target if isinstance(target, Place) else None


def settings_of(recipe: Recipe, module: Any) -> dict[str, Any]:
    defaults = SETTINGS[recipe.kind]
    if module is None:
        return defaults | dict(recipe.settings)
    return {name: getattr(module, name) for name in defaults}


def find(
    nodes: list[Node], chains: Sequence[Chain], outputs: Set[Node], users: dict[Node, list[Node]]
) -> list[Pooling]:
    """``outputs`` are those of the chains and of the excitations."""
    inputs, found = {chain.nodes[0].inputs[0] for chain in chains}, []
    for before, node in itertools.pairwise(nodes):
        if (
            len(node.inputs) != 1
            or node.args[:1] != tuple(node.inputs)
            or node.effect is Effect.ANY
        ):
            continue
        if _squeeze_excite.is_mean(node):  # Alone, it is no faster than PyTorch's.
            is_pool = _known.callee_of(node) not in ("mean", torch.mean)
            joins = (
                before in outputs and users[before] == [node] and before.effect is not Effect.ANY
            )
            recipe = Recipe("mean", keeps_format=is_pool) if joins else None
        else:
            recipe = _of_windows(node) if node.args[0] in outputs or node in inputs else None
        if recipe is not None:
            found.append(Pooling((node,), recipe))
    return found


def _of_windows(node: Node) -> Recipe | None:
    callee = _known.callee_of(node)
    kind = next((kind for known, kind in _KINDS.items() if callee is known), None)
    if kind is None:
        return None
    if isinstance(node.target, Place):
        # The trace gives a module no effect only where the guards rule out hooks.
        is_plain = node.effect is Effect.NONE and len(node.args) == 1 and not node.kwargs
        return Recipe(kind) if is_plain else None
    given = dict(zip(SETTINGS[kind], node.args[1:], strict=False)) | node.kwargs
    binds = (
        len(given) == len(node.args) - 1 + len(node.kwargs)
        and given.keys() <= SETTINGS[kind].keys()
    )
    return (
        Recipe(kind, tuple(given.items()))
        if binds and all(map(is_constant, given.values()))
        else None
    )
