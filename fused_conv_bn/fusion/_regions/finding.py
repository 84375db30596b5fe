"""Finds the regions of a trace."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fused_conv_bn.fusion import _pools, _squeeze_excite
from fused_conv_bn.fusion._matching import Chain
from fused_conv_bn.fusion._pools import Pooling
from fused_conv_bn.fusion._regions.region import Member, Region
from fused_conv_bn.fusion._squeeze_excite import Excitation
from fused_conv_bn.fusion._tracer.nodes import Effect, Node, Place, Role, find_users

Group = Chain | Excitation | Pooling  # Nodes that run together, where the last of them stands.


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
    users = find_users(nodes)
    groups += _pools.find(nodes, chains, {group.nodes[-1] for group in groups}, users)
    return [_found(run, users) for run in _runs(nodes, groups)]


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
    return [(group.module, group.recipe.kind)]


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
            recipe=group.recipe,
            modules=tuple(next(places) if place else None for place, _ in _modules(group)),
            input=numbers[input],
            residual=numbers.get(residual),
            escapes=not inside.issuperset(users[output]),
            needs_no_grad=isinstance(group, Chain) and group.cannot_be_differentiated,
        )
        members.append(member)
    region = Region(len(inputs), [kind for _, kind in modules], members)
    return Found(tuple(groups), inputs, tuple(place for place, _ in modules), region)
