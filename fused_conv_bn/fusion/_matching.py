"""Finds, around each BatchNorm of a trace, the operations that one fused layer can replace."""

import math
from dataclasses import dataclass, field, replace

from fused_conv_bn._activations import Activation
from fused_conv_bn.fusion import _known
from fused_conv_bn.fusion._graph import Effect, Node, Place, Role, find_users

_CONVOLUTIONS = (Role.CONVOLUTION, Role.SAME_CONVOLUTION)
_NORMS = (Role.NORM, Role.FROZEN_NORM)
_NO_ACTIVATION = Activation("none")


@dataclass(frozen=True)
class Chain:
    """Operations of which each is the only user of the one before. They run where the last did."""

    norm: Node
    nodes: tuple[Node, ...]
    convolution: Node | None = None
    scale: float | None = None
    stochastic_depth: _known.StochasticDepth | None = None
    activation: Activation = _NO_ACTIVATION
    residual: Node | None = None
    residual_after_activation: bool = False
    residual_is_left: bool = False
    before_add: "Chain | None" = None  # For a call whose residual would change the dtype.

    @property
    def place(self) -> Place:
        assert self.norm.place is not None
        return self.norm.place

    @property
    def fuses(self) -> bool:
        return len(self.nodes) > 1

    @property
    def spans_children(self) -> bool:
        """Whether it takes this forward to see it. Otherwise one child holds all of it."""
        calls = {node.child_call for node in self.nodes}
        return self.fuses and (len(calls) > 1 or 0 in calls)


@dataclass
class Match:
    chain: Chain
    skipped: dict[Node | None, str] = field(default_factory=dict)  # Why a node stays out.
    passed_norms: list[Place] = field(default_factory=list)  # They must stay other modules.


def match(nodes: list[Node]) -> list[Match]:
    """One for each BatchNorm. A chain of one node has nothing to fuse."""
    matcher = _Matcher(nodes)
    matches = [matcher.around(node) for node in nodes if node.role in _NORMS]
    for found in matches:  # What one chain had to leave, another may have taken.
        found.skipped = {n: why for n, why in found.skipped.items() if n not in matcher.taken}
    return matches


class _Matcher:
    def __init__(self, nodes: list[Node]) -> None:
        self._nodes = nodes
        self._users = find_users(nodes)
        self._position = {node: index for index, node in enumerate(nodes)}
        self.taken: set[Node] = set()

    def around(self, norm: Node) -> Match:
        found = Match(Chain(norm, (norm,)))
        source = norm.inputs[0]
        if source.role not in _CONVOLUTIONS:
            if source.role is not Role.INPUT:
                remark = f": {source.remark}" if source.remark else ""
                found.skipped[None] = f"follows {source.label}{remark}"
        elif len(self._users[source]) > 1:
            found.skipped[source] = "the convolution's output has a second user"
        else:
            self._accept(found, Chain(norm, (source, norm), source), source)

        while users := self._users[found.chain.nodes[-1]]:
            user = users[0]
            longer = None if user in self.taken else _extend(found.chain, user)
            if longer is None:
                if user.remark and found.chain.activation.name == "none":
                    found.skipped[user] = f"{user.label}: {user.remark}"
                break
            if len(users) > 1:
                found.skipped[user] = f"{user.label}: its input has a second user"
                break
            if not self._accept(found, longer, user):
                break
        self.taken.update(found.chain.nodes)
        return found

    def _accept(self, found: Match, longer: Chain, joining: Node) -> bool:
        """Takes the longer chain if the rest of it may wait for its last node."""
        delayed, last = (self._position[node] for node in longer.nodes[-2:])
        between = self._nodes[delayed + 1 : last]
        for node in between:
            shares_norm = node.place is not None and node.place.module is longer.place.module
            if shares_norm or not self._is_harmless(node):
                found.skipped[joining] = f"{joining.label}: {node.label} runs in between"
                return False
        found.passed_norms += [n.place for n in between if n.role is Role.NORM and n.place]
        found.chain = longer
        return True

    def _is_harmless(self, node: Node) -> bool:
        """Whether it draws no random numbers, and writes into no tensor that another node reads."""
        if node.effect is not Effect.TENSORS:
            return node.effect is Effect.NONE
        applied = _known.activation_of(node)
        if applied is not None:
            return not applied.in_place or self._is_private(node.args[0])
        return node.target in _known.EFFECTLESS_CALLS and "out" not in node.kwargs

    def _is_private(self, node: Node) -> bool:
        return node.role in (*_CONVOLUTIONS, *_NORMS) and len(self._users[node]) == 1


def _extend(chain: Chain, node: Node) -> Chain | None:
    """The chain with its output's user, if the layer's formula has room for that."""
    longer = replace(chain, nodes=(*chain.nodes, node))
    activated = chain.activation != _NO_ACTIVATION
    applied = _known.activation_of(node)
    if applied is not None:
        return None if activated else replace(longer, activation=applied.activation)
    if chain.residual is not None:
        return None
    if node.role is Role.STOCHASTIC_DEPTH:
        has_room = not activated and chain.stochastic_depth is None
        return replace(longer, stochastic_depth=node.setting) if has_room else None
    if len(node.args) != 2 or node.kwargs or chain.nodes[-1] not in node.args:
        return None
    is_right = node.args[0] is not chain.nodes[-1]
    other = node.args[0 if is_right else 1]
    if is_right and node.target in (*_known.IN_PLACE, *_known.QUOTIENTS):
        return None
    if node.target in _known.ADDS and isinstance(other, Node):
        return replace(
            longer,
            residual=other,
            residual_after_activation=activated,
            residual_is_left=is_right,
            before_add=chain,
        )
    if activated or chain.scale is not None or type(other) not in (int, float):
        return None
    if node.target in _known.PRODUCTS and math.isfinite(other):
        return replace(longer, scale=float(other))
    if node.target in _known.QUOTIENTS and other != 0 and math.isfinite(other):
        return replace(longer, scale=1 / other)
    return None
