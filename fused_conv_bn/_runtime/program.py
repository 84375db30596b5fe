"""Asks the C++ planner for a graph's program, and works out what each call of it allocates."""

import math
import operator
from collections.abc import Callable, Sequence, Set
from typing import Any, NamedTuple

import torch

from fused_conv_bn import _C, _graph
from fused_conv_bn._graph import Graph, Layer
from fused_conv_bn._layout import Layout, bytes_layout

ROUTES = (*_C.ROUTES, "reference")
DTYPES = frozenset(getattr(torch, name) for name in _C.DTYPES)
FORWARD, BACKWARD, UNMASK = range(3)  # PassId, in csrc/program/program.h.

# So many parameters' gradients share one allocation. That is cheaper than one for each, and its
# address comes back more often than all of theirs.
_LEAST_PACKED = 8
_PACKED_ALIGNMENT = 256


class Target(NamedTuple):
    """What a program depends on, besides its graph and its GPU."""

    route: str | None = None
    wgmma: bool = True
    red_zones: bool = False
    tf32: bool = False
    family: str = ""


class Obstacle(NamedTuple):
    node: int
    reason: str


class Gradient(NamedTuple):
    layout: Layout
    pack: int | None  # The allocation that it shares, and
    offset: int  # the elements before it there.


def picker(indices: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    if len(indices) > 1:
        return operator.itemgetter(*indices)
    return operator.itemgetter(slice(indices[0], indices[0] + 1 or None) if indices else slice(0))


class Program:
    """Its "arguments" are tensors in the order of ``graph.arguments``."""

    def __init__(self, graph: Graph, binary: _C.Program, device: int, target: Target) -> None:
        self.graph, self.binary, self.device, self.target = graph, binary, device, target
        self.output = graph.output.layout
        self.needs_grad = graph.output.gradient is not None
        self.calls_library = binary.calls_library
        self.launchers: dict[Any, tuple[_C.Launcher, tuple[int]]] = {}  # With the scratch's shape.
        self.pick_arguments = picker(graph.arguments)  # From a sequence with each at its number.
        position = {id: index for index, id in enumerate(graph.arguments)}
        layers = [node for node in graph.nodes if isinstance(node, Layer)]
        counters = [node.num_batches_tracked for node in layers]
        self.pick_counters = picker([position[id] for id in counters if id is not None])
        self.is_synchronized = any(node.ranks[1] for node in layers)
        if self.needs_grad:
            self._prepare_backward(position)

    def _prepare_backward(self, position: dict[int, int]) -> None:
        graph, binary = self.graph, self.binary
        values = [graph.values[id] for id in graph.arguments]
        self.text = _graph.to_text(graph, *self.target)
        self.arena = bytes_layout(binary.saved_bytes)
        self.saved = binary.saved_arguments
        self.pick_saved = picker(self.saved)
        self.saved_layouts = [values[index].layout for index in self.saved]
        self.saved_guards: Any = None
        # Programs with the same fingerprint can read what each other saved.
        routes = [(decision.route, decision.family) for decision in binary.decisions]
        self.fingerprint = hash((graph.nodes, *routes, *binary.saved, *self.saved)) & 0xFFFF
        self.stamp: torch.Tensor | None = None

        self.differentiable = sum(value.gradient is not None for value in values)
        self.passed = binary.passed_gradients
        images = {position[id] for id in graph.images() if id in position}
        self.lay_out_gradients(images)

        unsaved = sorted(set(range(self.differentiable)).difference(self.saved))
        self.held = [index for index in unsaved if index not in images]
        self.pick_held = picker(self.held)
        self.linked = [
            index
            for index in unsaved
            if index in images and _shapes_gradients(graph, graph.arguments[index])
        ]

    def lay_out_gradients(self, unshared: Set[int]) -> None:
        """Those of the arguments at these positions never share an allocation."""
        values = [self.graph.values[id] for id in self.graph.arguments]
        written = {index: values[index].gradient for index in self.binary.gradients}
        self.packs, self.gradients = _pack(written, unshared)
        # Backward allocates the packs and the gradients that are in none, and carves out the rest.
        by_index = dict(zip(written, self.gradients, strict=True))
        alone = {index: each for index, each in by_index.items() if each.pack is None}
        packed = {index: each for index, each in by_index.items() if each.pack is not None}
        self.allocated = _columns([*self.packs, *(each.layout for each in alone.values())])
        self.pick_packs = picker([each.pack or 0 for each in packed.values()])
        self.carved = _columns([(*each.layout[:2], each.offset) for each in packed.values()])
        order = {index: n for n, index in enumerate((*alone, *packed), len(self.packs))}
        self.pick_written = picker([order[index] for index in written])
        # The output's gradient stands last.
        self.pick_gradients = picker([order.get(i, -1) for i in range(self.differentiable)])


def _pack(layouts: dict[int, Any], unshared: Set[int]) -> tuple[list[Layout], list[Gradient]]:
    """A pack for each dtype."""
    packs = len(layouts.keys() - unshared) >= _LEAST_PACKED
    sizes: dict[torch.dtype, int] = {}
    gradients = []
    for index, layout in layouts.items():
        if not packs or index in unshared:
            gradients.append(Gradient(layout, None, 0))
            continue
        offset = sizes.setdefault(layout.dtype, 0)
        gradients.append(Gradient(layout, list(sizes).index(layout.dtype), offset))
        padded = math.ceil(layout.bytes / _PACKED_ALIGNMENT) * _PACKED_ALIGNMENT
        sizes[layout.dtype] += padded // layout.dtype.itemsize
    return [Layout((size,), (1,), dtype) for dtype, size in sizes.items()], gradients


def _columns(rows: Sequence[Sequence[Any]]) -> tuple[tuple[Any, ...], ...]:
    """Equal entries become one object, so that there is less to fetch from memory."""
    known: dict[Any, Any] = {}
    return tuple(
        zip(*([known.setdefault(each, each) for each in row] for row in rows), strict=True)
    )


def _shapes_gradients(graph: Graph, image: int) -> bool:
    """Whether gradients change smoothly with an image, which double backward must then reach."""
    *others, last = graph.nodes
    if not isinstance(last, Layer) or image == last.input:
        return True
    if any(image in node.images() for node in others):
        return True
    is_linear = last.activation in ("none", "relu", "relu6", "leaky_relu") and last.slopes is None
    return not (is_linear or last.residual_after_activation)


def plan(graph: Graph, facts: _C.DeviceFacts, device: int, target: Target) -> Program | Obstacle:
    binary = _C.plan(graph, facts, target.route, target.red_zones, target.tf32, target.family)
    if isinstance(binary, tuple):
        return Obstacle(*binary)
    return Program(graph, binary, device, target)
