"""Finds the regions of a trace."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from fused_conv_bn.fusion import _channels, _pools, _squeeze_excite, _upsampling
from fused_conv_bn.fusion._channels import Rearrangement
from fused_conv_bn.fusion._matching import Chain
from fused_conv_bn.fusion._pools import Pooling
from fused_conv_bn.fusion._regions.region import Member, Region
from fused_conv_bn.fusion._squeeze_excite import Excitation
from fused_conv_bn.fusion._tracer.nodes import Effect, Node, Place
from fused_conv_bn.fusion._upsampling import Upsampling

# Nodes that run together, where the last of them stands.
Group = Chain | Excitation | Pooling | Rearrangement | Upsampling
_Users = dict[Node, list[Node]]


class Found(NamedTuple):
    groups: tuple[Group, ...]  # One for each member.
    inputs: tuple[Node, ...]
    modules: tuple[Place | Node, ...]  # A node gives a Filter or an Interpolate.
    region: Region

    @property
    def spans_children(self) -> bool:
        """Whether it takes this forward to see it. Otherwise one child holds all of it."""
        calls = {node.child_call for group in self.groups for node in group.nodes}
        return len(calls) > 1 or 0 in calls


def statements_of(group: Group) -> tuple[Node, ...]:
    """What it does alone, in PyTorch."""
    return (
        (group.shortened,) if isinstance(group, Rearrangement) and group.shortened else group.nodes
    )


def find(nodes: list[Node], chains: Sequence[Chain], users: _Users) -> list[Found]:
    """Among these nodes. The chains and the users may reach beyond them."""
    if not any(chain.fuses for chain in chains):
        return []
    position = {node: index for index, node in enumerate(nodes)}
    excitations = _squeeze_excite.find(nodes, chains, users)
    taken = {node for excitation in excitations for node in excitation.nodes}
    others = (
        *chains,
        *map(_pools.pooling_of, nodes),
        *map(_upsampling.upsampling_of, nodes),
        *_channels.find(position, users),
    )
    groups = [*excitations, *(each for each in others if each and taken.isdisjoint(each.nodes))]
    groups = [group for group in groups if group.nodes[-1] in position]
    groups = _connected(sorted(groups, key=lambda group: position[group.nodes[-1]]))
    while True:
        runs = list(_runs(nodes, groups))
        unfit = {node for run in runs for group in _unfit(run, users) for node in group.nodes}
        if not unfit:
            return [_found(_continued(run), users) for run in runs]
        groups = [group for group in groups if unfit.isdisjoint(group.nodes)]


def _is_layer(group: Group) -> bool:
    return group.fuses if isinstance(group, Chain) else isinstance(group, Excitation)


def _is_mean(group: Group) -> bool:
    return isinstance(group, Pooling) and group.recipe.kind == "mean"


def _connected(groups: list[Group]) -> list[Group]:
    """The layers, and what leads from them or to them. The rest may not even be about images."""
    outputs: set[Node] = set()
    for group in groups:
        if _is_layer(group) or not outputs.isdisjoint(group.images):
            outputs.add(group.nodes[-1])
    read: set[Node] = set()
    for group in reversed(groups):
        if group.nodes[-1] in outputs or group.nodes[-1] in read:
            outputs.add(group.nodes[-1])
            read.update(group.images)
    return [group for group in groups if group.nodes[-1] in outputs]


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


def _unfit(run: list[Group], users: _Users) -> Iterable[Group]:
    """Those that PyTorch must run, or runs as fast."""
    if not any(
        _is_layer(g) or (isinstance(g, (Pooling, Upsampling)) and not _is_mean(g)) for g in run
    ):
        return run
    inside = {node for group in run for node in group.nodes}
    # Tensors of their own, into which no other code could see a write.
    private = {
        group.nodes[-1]
        for group in run
        if len(users[group.nodes[-1]]) == 1
        and not (isinstance(group, Rearrangement) and group.recipe.kind != "concat")
    }

    def is_fit(group: Group) -> bool:
        if isinstance(group, Rearrangement) and group.is_view:  # Others might write through it.
            return all(inside.issuperset(users[node]) for node in group.nodes)
        return (
            not (isinstance(group, Chain) and group.overwrites_input) or group.images[0] in private
        )

    return itertools.filterfalse(is_fit, run)


def _continued(run: list[Group]) -> list[Group]:
    """Where a concatenation begins as an earlier one, as in a DenseNet, it reads that instead."""
    overwritten = {g.images[0] for g in run if isinstance(g, Chain) and g.overwrites_input}
    latest: dict[Node, Rearrangement] = {}  # By the first tensor.
    groups = []
    for group in run:
        if isinstance(group, Rearrangement) and group.recipe.kind == "concat":
            earlier = latest.pop(group.images[0], None)
            if group.nodes[-1] not in overwritten and len(group.images) > 1:
                latest[group.images[0]] = group
            if earlier and group.images[: len(earlier.images)] == earlier.images:
                group = group.continuing(earlier.nodes[-1], len(earlier.images))
        groups.append(group)
    return groups


def _found(groups: list[Group], users: _Users) -> Found:
    inside = {node for group in groups for node in group.nodes}
    read = (node for group in groups for node in group.images)
    inputs = tuple(dict.fromkeys(node for node in read if node not in inside))
    outputs = [group.nodes[-1] for group in groups]
    numbers = {node: n for n, node in enumerate((*inputs, *outputs))}
    modules = [(place, kind) for group in groups for place, kind in group.modules if place]
    places, members = itertools.count(), []
    for group, output in zip(groups, outputs, strict=True):
        member = Member(
            recipe=group.recipe,
            modules=tuple(next(places) if place else None for place, _ in group.modules),
            images=tuple(numbers[image] for image in group.images),
            escapes=not inside.issuperset(users[output]),
            needs_no_grad=isinstance(group, Chain) and group.cannot_be_differentiated,
        )
        members.append(member)
    region = Region(len(inputs), [kind for _, kind in modules], members)
    return Found(tuple(groups), inputs, tuple(place for place, _ in modules), region)
