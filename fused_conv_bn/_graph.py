"""What the planner is asked for: nodes, and the numbered values that they read and write.

csrc/python/graph.cpp reads these tuples, and csrc/program/graph.h says what they mean.
"""

import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, get_args

import torch
import torch.distributed as dist

from fused_conv_bn._call import Call, Geometry, Pair
from fused_conv_bn._checks import Checked
from fused_conv_bn._layout import Layout, dense_layout, has_channels_last, is_dense

# A node's eps, scale, slope and momentum. They come with each call.
Scalars = tuple[float, float, float, float | None]


class Value(NamedTuple):
    layout: Layout
    gradient: Layout | None  # None unless it needs one.


class Layer(NamedTuple):
    output: int
    input: int
    residual: int | None
    weight: int | None
    bias: int | None
    bn_weight: int | None
    bn_bias: int | None
    running_mean: int | None
    running_var: int | None
    num_batches_tracked: int | None
    sample_scale: int | None
    slopes: int | None
    normalizes: bool
    geometry: Geometry | None
    channels_last: bool
    training: bool
    ranks: Pair  # This process's, and the number of those that merge their statistics, or 0.
    activation: str
    residual_after_activation: bool

    def images(self) -> Sequence[int | None]:
        return self[1:3]

    def parameters(self) -> Sequence[int | None]:
        return self[3:12]


class Pool(NamedTuple):
    output: int
    input: int
    kernel: Pair
    stride: Pair
    padding: Pair
    ceil_mode: bool = False
    # None for a max pool. Whether the padding counts, and the divisor or 0.
    average: tuple[bool, int] | None = None

    def images(self) -> Sequence[int | None]:
        return self[1:2]

    def parameters(self) -> Sequence[int | None]:
        return ()


class Mean(NamedTuple):
    """Of each channel, over the image."""

    output: int
    input: int

    def images(self) -> Sequence[int | None]:
        return self[1:2]

    def parameters(self) -> Sequence[int | None]:
        return ()


class Excite(NamedTuple):
    output: int
    input: int
    reduce_weight: int
    reduce_bias: int | None
    expand_weight: int
    expand_bias: int | None
    activation: str
    hard_gate: bool

    def images(self) -> Sequence[int | None]:
        return self[1:2]

    def parameters(self) -> Sequence[int | None]:
        return self[2:6]


class Piece(NamedTuple):
    value: int
    first: int
    channels: int


class Concat(NamedTuple):
    """Runs of channels, one after the other, and then shuffled as so many groups are."""

    output: int
    pieces: tuple[Piece, ...]
    groups: int
    channels_last: bool

    def images(self) -> Sequence[int | None]:
        return [piece.value for piece in self.pieces]

    def parameters(self) -> Sequence[int | None]:
        return ()


class Upsample(NamedTuple):
    output: int
    input: int
    interpolation: str  # "nearest", "linear" or "linear_from_corners".
    factors: tuple[float, float]  # Zeros where the sizes give them.

    def images(self) -> Sequence[int | None]:
        return self[1:2]

    def parameters(self) -> Sequence[int | None]:
        return ()


Node = Layer | Pool | Mean | Excite | Concat | Upsample
_KINDS = {kind.__name__: kind for kind in get_args(Node)}


class Graph(NamedTuple):
    """Every node feeds the last, whose output is the graph's."""

    nodes: tuple[Node, ...]
    values: dict[int, Value]
    arguments: tuple[int, ...]  # The caller's tensors, those that need a gradient first.

    @property
    def output(self) -> Value:
        return self.values[self.nodes[-1].output]

    def images(self) -> set[int | None]:
        return {image for node in self.nodes for image in node.images()}


def operands(node: Node) -> Iterator[int]:
    return (value for value in (*node.images(), *node.parameters()) if value is not None)


def graph(nodes: Sequence[Node], values: Mapping[int, Value]) -> Graph:
    """``values`` may have more than these nodes use."""
    results = {node.output: values[node.output] for node in nodes}
    given = {id: values[id] for node in nodes for id in operands(node) if id not in results}
    arguments = sorted(given, key=lambda id: given[id].gradient is None)
    return Graph(tuple(nodes), given | results, tuple(arguments))


def image(layout: Layout, needs_grad: bool, channels_last: bool) -> Value:
    """Its gradient has the memory format in which it is read."""
    gradient = dense_layout(layout.shape, layout.dtype, channels_last) if needs_grad else None
    return Value(layout, gradient)


def parameter(layout: Layout, needs_grad: bool) -> Value:
    """Its gradient has its own strides, so that autograd keeps it without a copy."""
    if needs_grad and is_dense(layout):
        return Value(layout, layout)
    return image(layout, needs_grad, needs_grad and has_channels_last(layout))


# A call's tensors, as Layer names them, and where they stand in the call.
CALL_VALUES = {
    name: Call._fields.index("scale" if name == "sample_scale" else name)
    for name in Layer._fields[1:12]
}
CALL_OUTPUT = len(Call._fields)


def tensors_of(call: Call) -> dict[str, torch.Tensor]:
    """Those that the kernels read, by their names in Layer."""
    found = {name: call[index] for name, index in CALL_VALUES.items()}
    if not call.training:
        del found["num_batches_tracked"]
    return {name: tensor for name, tensor in found.items() if isinstance(tensor, torch.Tensor)}


def ranks_of(call: Call) -> Pair:
    if not call.training or call.process_group is None:
        return 0, 0
    return dist.get_rank(call.process_group), dist.get_world_size(call.process_group)


def computes_channels_last(input: bool, weight: bool | None) -> bool:
    """PyTorch's choice, from the operands'. Without cuDNN, its convolutions give NCHW."""
    return input if weight is None else (input or weight) and torch.backends.cudnn.enabled


def layer(
    call: Call, checked: Checked, output: int, ids: Mapping[str, int], channels_last: bool
) -> Layer:
    """``ids`` has a number for each of ``tensors_of(call)``."""
    settings = call.normalizes, checked.geometry, channels_last, call.training, ranks_of(call)
    activation = call.activation.name, call.residual_after_activation
    return Layer._make((output, *map(ids.get, CALL_VALUES), *settings, *activation))


def of_call(
    call: Call, checked: Checked, layouts: Mapping[str, Layout], channels_last: bool
) -> Graph:
    """A graph of one layer. ``layouts`` are those of ``tensors_of(call)``, and of the "output"."""
    tensors, values = tensors_of(call), {}
    needs = {name: t.requires_grad and torch.is_grad_enabled() for name, t in tensors.items()}
    for name, needs_grad in needs.items():
        if name in ("input", "residual"):
            values[CALL_VALUES[name]] = image(layouts[name], needs_grad, channels_last)
        else:
            values[CALL_VALUES[name]] = parameter(layouts[name], needs_grad)
    values[CALL_OUTPUT] = image(layouts["output"], any(needs.values()), channels_last)
    ids = {name: CALL_VALUES[name] for name in tensors}
    return graph([layer(call, checked, CALL_OUTPUT, ids, channels_last)], values)


_name_of_dtype = functools.cache(str)


def to_text(graph: Graph, *settings: Any) -> str:
    nodes = [(type(node).__name__, *node) for node in graph.nodes]
    fields = [settings, nodes, list(graph.values.items()), graph.arguments]
    return json.dumps(fields, check_circular=False, default=_name_of_dtype)


def from_text(text: str) -> tuple[Graph, tuple[Any, ...]]:
    def tuples(item: Any) -> Any:
        return tuple(map(tuples, item)) if type(item) is list else item

    def layout(fields: Any) -> Any:
        return fields and Layout(
            fields[0], fields[1], getattr(torch, fields[2].removeprefix("torch."))
        )

    def node(kind: str, *fields: Any) -> Node:
        made: Node = _KINDS[kind](*fields)
        if isinstance(made, Layer) and made.geometry is not None:
            return made._replace(geometry=Geometry(*made.geometry))
        if isinstance(made, Concat):
            return made._replace(pieces=tuple(map(Piece._make, made.pieces)))
        return made

    settings, nodes, values, arguments = tuples(json.loads(text))
    by_id = {id: Value(*map(layout, layouts)) for id, layouts in values}
    return Graph(tuple(node(*each) for each in nodes), by_id, arguments), settings
