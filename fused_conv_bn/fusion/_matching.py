"""Finds the operations of a trace that one fused layer can replace: first around each BatchNorm,
and then behind each convolution, sum and activation that is left.
"""

import functools
import math
from dataclasses import dataclass, field, replace

from torch import Tensor

from fused_conv_bn import _module_state
from fused_conv_bn._activations import Activation
from fused_conv_bn.fusion import _known, _ordering
from fused_conv_bn.fusion._layer import Add, Recipe
from fused_conv_bn.fusion._tracer.guards import Guards
from fused_conv_bn.fusion._tracer.nodes import (
    CONVOLUTIONS,
    NORMS,
    Effect,
    Node,
    Place,
    Role,
    find_users,
)

_NO_ACTIVATION = Activation("none")


@dataclass(frozen=True)
class Chain:
    """Operations of which each is the only user of the one before. They run where the last did."""

    norm: Node | None
    nodes: tuple[Node, ...]
    convolution: Node | None = None
    scale: float | None = None
    stochastic_depth: _known.StochasticDepth | None = None
    activation: Activation = _NO_ACTIVATION
    prelu: Place | None = None
    residual: Node | None = None
    residual_after_activation: bool = False
    add: Add | None = None
    before_add: "Chain | None" = None  # For a call whose residual is left to PyTorch.
    saves_output: bool = False  # PyTorch's activation keeps its result for backward.

    @property
    def cannot_be_differentiated(self) -> bool:
        """PyTorch's backward would raise, since the add overwrites what the activation saved."""
        return self.saves_output and self.residual_after_activation and self.add == "in_place"

    @property
    def place(self) -> Place | None:
        return self.norm.place if self.norm else None

    @property
    def images(self) -> tuple[Node, ...]:
        input = self.nodes[0].inputs[0]
        return (input,) if self.residual is None else (input, self.residual)

    @property
    def modules(self) -> list[tuple[Place | Node | None, str]]:
        recipe = self.recipe
        conv = "transposed" if recipe.is_transposed else "conv"
        norm = "norm" if recipe.frozen_eps is None else "frozen"
        return [(self.prelu, "prelu"), (self.filter, conv), (self.place, norm)]

    @property
    def overwrites_input(self) -> bool:
        applied = _known.activation_of(self.nodes[0])
        return applied.in_place if applied else self.nodes[0].target in _known.IN_PLACE

    def behind_convolution(self) -> "Chain":
        before_add = self.before_add and self.before_add.behind_convolution()
        return replace(self, nodes=self.nodes[1:], convolution=None, before_add=before_add)

    @property
    def filter(self) -> Place | Node | None:
        """What has the convolution's weight and settings: its module, or a Filter's node."""
        return self.convolution and (self.convolution.place or self.convolution.args[1])

    @property
    def fuses(self) -> bool:
        """Whether it gains something even where nothing else joins it."""
        return len(self.nodes) > 1 and (self.norm or self.convolution) is not None

    @functools.cached_property
    def recipe(self) -> Recipe:
        role = self.convolution and self.convolution.role
        ranks = (_ranks(node) for node in (self.convolution, self.norm) if node)
        return Recipe(
            ranks=tuple(sorted({2, 3, 4, 5}.intersection(*ranks))),
            is_transposed=role is Role.TRANSPOSED,
            same_padding=role is Role.SAME_CONVOLUTION,
            frozen_eps=self.norm.setting if self.norm else None,
            scale=1.0 if self.scale is None else self.scale,
            stochastic_depth=self.stochastic_depth,
            activation=self.activation,
            residual_after_activation=self.residual_after_activation,
            add=self.add,
        )


def _ranks(node: Node) -> tuple[int, ...]:
    if node.place is None or node.role is Role.FROZEN_NORM:
        return (4,)
    kinds = enumerate((*_module_state.CONVOLUTIONS, *_module_state.TRANSPOSED))
    ranks = {kind: (3 + index % 3,) for index, kind in kinds} | _module_state.NORMS
    return next(each for kind, each in ranks.items() if isinstance(node.place.module, kind))


@dataclass
class Match:
    chain: Chain
    skipped: dict[Node | None, str] = field(default_factory=dict)  # Why a node stays out.


def match(nodes: list[Node], guards: Guards) -> list[Match]:
    """One for each BatchNorm, and then those that have none.

    A BatchNorm that waits for the rest of its chain moves its statistics later than PyTorch would.
    That is allowed while no other node can tell, which a guard then checks.
    """
    matches = _Matcher(nodes, norms_may_wait=True).matches()
    if _ordering.guard_statistics(nodes, [m.chain.nodes for m in matches if m.chain.norm], guards):
        return matches
    return _Matcher(nodes, norms_may_wait=False).matches()


class _Matcher:
    def __init__(self, nodes: list[Node], norms_may_wait: bool) -> None:
        self._nodes, self._norms_may_wait = nodes, norms_may_wait
        self._users = find_users(nodes)
        self._position = {node: index for index, node in enumerate(nodes)}
        self._taken: set[Node] = set()
        # For each node, the position of the next one that is not harmless, and of the next one
        # that belongs to the same module.
        self._next_harmful: dict[Node, int] = {}
        self._next_of_module: dict[Node, int] = {}
        harmful, of_modules = len(nodes), dict[Place, int]()
        for index, node in reversed(list(enumerate(nodes))):
            self._next_harmful[node] = harmful
            harmful = harmful if self._is_harmless(node) else index
            if node.place is not None:
                self._next_of_module[node] = of_modules.get(node.place, len(nodes))
                of_modules[node.place] = index

    def matches(self) -> list[Match]:
        matches = [self._around(node) for node in self._nodes if node.role in NORMS]
        for found in matches:  # What one chain had to leave, another may have taken.
            found.skipped = {n: why for n, why in found.skipped.items() if n not in self._taken}
        for roles in (CONVOLUTIONS, (Role.OTHER,)):
            heads = (node for node in self._nodes if node.role in roles and node not in self._taken)
            matches += [self._grown(Match(chain)) for chain in map(_start, heads) if chain]
        return matches

    def _around(self, norm: Node) -> Match:
        found = Match(Chain(norm, (norm,)))
        source = norm.inputs[0]
        if source.role not in CONVOLUTIONS:
            if not source.is_argument:
                remark = f": {source.remark}" if source.remark else ""
                found.skipped[None] = f"follows {source.label}{remark}"
        elif len(self._users[source]) > 1:
            found.skipped[source] = "the convolution's output has a second user"
        else:
            self._accept(found, Chain(norm, (source, norm), source), source)
        return self._grown(found)

    def _grown(self, found: Match) -> Match:
        while users := self._users[found.chain.nodes[-1]]:
            user = users[0]
            longer = None if user in self._taken else _extend(found.chain, user)
            if longer is None:
                if user.remark and found.chain.activation.name == "none":
                    found.skipped[user] = f"{user.label}: {user.remark}"
                break
            if len(users) > 1:
                found.skipped[user] = f"{user.label}: its input has a second user"
                break
            if not self._accept(found, longer, user) or user.effect is Effect.ANY:
                break  # What follows unseen code belongs to a stretch.
        self._taken.update(found.chain.nodes)
        return found

    def _accept(self, found: Match, longer: Chain, joining: Node) -> bool:
        """Takes the longer chain if the rest of it may wait for its last node."""
        delayed, last = longer.nodes[-2:]
        obstacle = self._next_harmful[delayed]
        if longer.norm not in (last, None):
            obstacle = min(obstacle, self._next_of_module[longer.norm])
            if not self._norms_may_wait:
                obstacle = self._position[delayed] + 1
        if obstacle < self._position[last]:
            between = self._nodes[obstacle]
            found.skipped[joining] = f"{joining.label}: {between.label} runs in between"
            return False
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
        return node.role in (*CONVOLUTIONS, *NORMS) and len(self._users[node]) == 1


def _start(node: Node) -> Chain | None:
    """Of a chain with no BatchNorm."""
    if node.role in CONVOLUTIONS:
        return Chain(None, (node,), node)
    is_of_tensors = all(isinstance(x, Node) and x.known_type is Tensor for x in node.args[:2])
    if node.effect is Effect.ANY or not node.inputs or node.args[:1] != tuple(node.inputs[:1]):
        return None
    if node.target in _known.ADDS and len(node.args) == 2 and is_of_tensors and not node.kwargs:
        add: Add = "in_place" if node.target in _known.IN_PLACE else "right"
        return Chain(None, (node,), residual=node.args[1], add=add)
    return _extend(Chain(None, ()), node) if _known.activation_of(node) else None


def _extend(chain: Chain, node: Node) -> Chain | None:
    """The chain with its output's user, if the layer's formula has room for that."""
    longer = replace(chain, nodes=(*chain.nodes, node))
    activated = chain.activation != _NO_ACTIVATION
    applied = _known.activation_of(node)
    if applied is not None:
        if activated:
            return None
        return replace(
            longer,
            activation=applied.activation,
            prelu=applied.prelu,
            saves_output=applied.saves_output,
        )
    if chain.residual is not None:
        return None
    if node.role is Role.STOCHASTIC_DEPTH:
        has_room = chain.norm is not None and not activated and chain.stochastic_depth is None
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
            add="in_place" if node.target in _known.IN_PLACE else "left" if is_right else "right",
            before_add=chain,
        )
    has_room = chain.norm is not None and not activated and chain.scale is None
    if not has_room or type(other) not in (int, float):
        return None
    if node.target in _known.PRODUCTS and math.isfinite(other):
        return replace(longer, scale=float(other))
    if node.target in _known.QUOTIENTS and other != 0 and math.isfinite(other):
        return replace(longer, scale=1 / other)
    return None
