"""What may run at another time than in PyTorch: a look at a size earlier, and a BatchNorm later."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fused_conv_bn._checks import PLAIN_TYPES
from fused_conv_bn._module_state import STATISTICS
from fused_conv_bn._torch_compat import has_storage
from fused_conv_bn.fusion._tracer import formulas
from fused_conv_bn.fusion._tracer.guards import Guards
from fused_conv_bn.fusion._tracer.nodes import NORMS, Node, Role, is_constant


def sizes_first(nodes: list[Node]) -> list[Node]:
    """Moves each look at a tensor's shape to where that is made, so that it ends no region."""
    behind: dict[Node, list[Node]] = {}  # Each node that stays, and those that follow it now.
    anchors: dict[Node, Node] = {}  # Of the tensors whose shapes cannot have changed, and those.
    for node in nodes:
        source = node.args[0] if node.args and is_constant((node.args[1:], node.kwargs)) else None
        if isinstance(source, Node) and source in anchors and _reads_shape(node, source):
            anchors[node] = anchors[source]
            behind[anchors[node]].append(node)
            continue
        behind[node] = [node]
        if formulas.may_change_a_shape(node):
            anchors.clear()
        elif node.known_type is Tensor:
            anchors[node] = node
    return list(itertools.chain.from_iterable(behind.values()))


def _reads_shape(node: Node, source: Node) -> bool:
    """In a way that cannot fail, unless the tensor has too few dimensions."""
    if source.known_type is not Tensor:
        return node.target is operator.getitem and type(node.args[1]) in (int, slice)
    return node.target == "size" or (node.target is getattr and node.args[1] == "shape")


def guard_statistics(nodes: list[Node], chains: Sequence[Sequence[Node]], guards: Guards) -> bool:
    """Returns whether the chains may run where their last nodes stand: whether each BatchNorm that
    waits has its statistics to itself.
    """
    position = {node: index for index, node in enumerate(nodes)}
    changes = [0] * (len(nodes) + 1)  # Of the number of BatchNorms that are waiting.
    for chain in chains:
        start = next(index for index, node in enumerate(chain) if node.role in NORMS)
        first, last = position[chain[start]], position[chain[-1]]
        if last - first >= len(chain) - start:
            changes[first] += 1
            changes[last] -= 1
    waiting = itertools.compress(nodes, itertools.accumulate(changes))
    places = dict.fromkeys(node.place for node in waiting if node.role in NORMS and node.place)
    if not places:
        return True
    tensors = dict.fromkeys(node.args for node in nodes if node.role is Role.ATTRIBUTE)
    if not are_apart([p.module for p in places], [getattr(p.module, name) for p, name in tensors]):
        return False
    modules = ", ".join(place.variable for place in places)
    others = ", ".join(f"getattr({place.variable}, {name!r})" for place, name in tensors)
    clash = f"not {guards.name(are_apart)}([{modules}], [{others}])"
    trains = " or ".join(f"{place.variable}.training" for place in places)
    guards.forbid(clash if others else f"({trains}) and {clash}")  # Otherwise nothing writes them.
    return True


def are_apart(norms: list[nn.Module], others: list[Tensor]) -> bool:
    """Whether no statistic of these BatchNorms is another's, or one of the other tensors."""
    identify = _itself if torch.compiler.is_compiling() else _address
    tensors = [norm._buffers.get(name) for norm in norms for name in STATISTICS]
    statistics = [identify(tensor) for tensor in tensors if tensor is not None]
    distinct = set(statistics)
    return len(distinct) == len(statistics) and not any(identify(t) in distinct for t in others)


def _itself(tensor: Tensor) -> Any:
    return tensor


def _address(tensor: Tensor) -> Any:
    has_data = type(tensor) in PLAIN_TYPES and has_storage(tensor)
    return (has_data and tensor.data_ptr()) or id(tensor)
