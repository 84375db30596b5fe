"""Finds the regions of a trace."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import nn

from fused_conv_bn.fusion import _known, _squeeze_excite
from fused_conv_bn.fusion._matching import Chain
from fused_conv_bn.fusion._regions.region import AnyRecipe, MeanRecipe, Member, Region
from fused_conv_bn.fusion._squeeze_excite import Excitation
from fused_conv_bn.fusion._tracer.nodes import Effect, Node, Place, Role, find_users


class MaxPool(NamedTuple):
    """A call of an nn.MaxPool2d on a fused layer's output."""

    nodes: tuple[Node]


class ImageMean(NamedTuple):
    """A global average pool, right behind a fused layer and its output's only user."""

    nodes: tuple[Node]


# Nodes that run together, where the last of them stands.
Group = Chain | Excitation | MaxPool | ImageMean


class Found(NamedTuple):
    groups: tuple[Group, ...]  # One for each member.
    inputs: tuple[Node, ...]
    modules: tuple[Place | Node, ...]  # A node gives a Filter.
    region: Region

    @property
    def spans_children(self) -> bool:
        """Whether it takes this forward to see it. Otherwise one child holds all of it."""
        calls = {node.child_call for group in self.groups for node in group.nodes}
        return len(calls) > 1 or 0 in calls


def find(nodes: list[Node], chains: Sequence[Chain]) -> list[Found]:
    groups: list[Group] = [*chains, *_squeeze_excite.find(nodes, chains)]
    outputs = {group.nodes[-1] for group in groups}
    groups += [
        MaxPool((node,)) for node in nodes if _is_max_pool(node) and node.inputs[0] in outputs
    ]
    users = find_users(nodes)
    groups += [
        ImageMean((node,))
        for before, node in itertools.pairwise(nodes)
        if before in outputs and users[before] == [node] and _is_mean_of(node, before)
    ]
    return [_found(run, users) for run in _runs(nodes, groups)]


def _is_max_pool(node: Node) -> bool:
    """The trace gives a module no effect only where the guards rule out hooks."""
    is_pool = isinstance(node.target, Place) and type(node.target.module) is nn.MaxPool2d
    return (
        is_pool
        and node.effect is Effect.NONE
        and len(node.args) == len(node.inputs) == 1
        and not node.kwargs
    )


def _is_mean_of(node: Node, input: Node) -> bool:
    is_seen = Effect.ANY not in (node.effect, input.effect)
    return is_seen and _squeeze_excite.is_mean(node) and node.args[0] is input


def _runs(nodes: list[Node], groups: list[Group]) -> Iterator[list[Group]]:
    ending_at = {group.nodes[-1]: group for group in groups}
    delayed = {node for group in groups for node in group.nodes[:-1]}
    run: list[Group] = []
    for node in (node for node in nodes if node not in delayed):
        if node in ending_at:
            run.append(ending_at[node])
        if run and (node not in ending_at or node.effect is Effect.ANY):
            yield run
            run = []


def _operands(group: Group) -> tuple[Node, Node | None]:
    """Its input and its residual."""
    return group.nodes[0].inputs[0], group.residual if isinstance(group, Chain) else None


def _modules(group: Group) -> list[tuple[Place | Node | None, str]]:
    """With their kinds."""
    if isinstance(group, Chain):
        norm = "frozen" if group.norm.role is Role.FROZEN_NORM else "norm"
        return [(group.filter, "conv"), (group.place, norm)]
    if isinstance(group, Excitation):
        return list(zip(group.modules, ("mean", "conv", "conv"), strict=True))
    target = group.nodes[0].target
    kind = "pool" if isinstance(group, MaxPool) else "mean"
    return [(target if isinstance(target, Place) else None, kind)]


def _recipe(group: Group) -> AnyRecipe:
    if isinstance(group, ImageMean):
        callee = _known.callee_of(group.nodes[0])
        return MeanRecipe(keeps_format=callee not in ("mean", torch.mean))
    return None if isinstance(group, MaxPool) else group.recipe


def _found(groups: list[Group], users: dict[Node, list[Node]]) -> Found:
    inside = {node for group in groups for node in group.nodes}
    read = (node for group in groups for node in _operands(group) if node is not None)
    inputs = tuple(dict.fromkeys(node for node in read if node not in inside))
    outputs = [group.nodes[-1] for group in groups]
    numbers: dict[Node | None, int] = {node: n for n, node in enumerate((*inputs, *outputs))}
    modules = [(place, kind) for group in groups for place, kind in _modules(group) if place]
    places, members = itertools.count(), []
    for group, output in zip(groups, outputs, strict=True):
        input, residual = _operands(group)
        member = Member(
            recipe=_recipe(group),
            modules=tuple(next(places) if place else None for place, _ in _modules(group)),
            input=numbers[input],
            residual=numbers.get(residual),
            escapes=not inside.issuperset(users[output]),
            needs_no_grad=isinstance(group, Chain) and group.cannot_be_differentiated,
        )
        members.append(member)
    region = Region(len(inputs), [kind for _, kind in modules], members)
    return Found(tuple(groups), inputs, tuple(place for place, _ in modules), region)
