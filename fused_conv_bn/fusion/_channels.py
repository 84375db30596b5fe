"""Recognises what only moves channels: concatenations, slices and shuffles."""

import operator
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from fused_conv_bn.fusion import _known
from fused_conv_bn.fusion._tracer import formulas
from fused_conv_bn.fusion._tracer.guards import same
from fused_conv_bn.fusion._tracer.nodes import SEQUENCES, Effect, Node, Place, is_constant, unpack

_Users = Mapping[Node, list[Node]]


class Recipe(NamedTuple):
    """What the trace fixed."""

    kind: str  # "concat", "slice", "chunk", "split" or "shuffle".
    sizes: Any = None  # A slice's ends, the argument of chunk or split, or a shuffle's groups.
    item: int = 0  # Which of a chunk's or a split's slices it is, and
    items: int | None = None  # how many the code expects.
    rank: int = 2  # The least that its input must have.


class Rearrangement(NamedTuple):
    nodes: tuple[Node, ...]  # The slices of one chunk or split all have its nodes.
    images: tuple[Node, ...]
    recipe: Recipe
    shortened: Node | None = None  # Runs in the place of a concatenation that continues another.

    @property
    def modules(self) -> list[tuple[Place | Node | None, str]]:
        return []

    @property
    def is_view(self) -> bool:
        return self.recipe.kind in ("slice", "chunk", "split")

    def continuing(self, earlier: Node, count: int) -> "Rearrangement":
        """A concatenation, with the earlier one for so many of its first tensors."""
        images = (earlier, *self.images[count:])
        return self._replace(
            images=images, shortened=replace(self.nodes[0], args=(images, 1), kwargs={})
        )


def channels_of(recipe: Recipe, channels: int) -> range | None:
    """Those that a slice takes. None where PyTorch raises, or gives an empty tensor."""
    if recipe.kind == "slice":
        return range(channels)[slice(*recipe.sizes)] or None
    sizes = recipe.sizes
    if type(sizes) is int:
        size = -(-channels // sizes) if recipe.kind == "chunk" else sizes
        sizes = [min(size, channels - first) for first in range(0, channels, size)]
    if sum(sizes) != channels or recipe.items not in (None, len(sizes)):
        return None
    if not -len(sizes) <= recipe.item < len(sizes):
        return None
    first = sum(sizes[: recipe.item])
    return range(first, first + sizes[recipe.item])


def find(position: Mapping[Node, int], users: _Users) -> Iterator[Rearrangement]:
    """Among the nodes that have a position."""
    for node in position:
        if node.effect is Effect.ANY:
            continue
        if found := _concatenation(node) or _slice(node) or _shuffle(node, position, users):
            yield found
        yield from _items(node, users)


def _concatenation(node: Node) -> Rearrangement | None:
    given = node.target in _known.CONCATENATIONS and _known.arguments_of(node, "tensors", dim=0)
    if not given or type(given["tensors"]) not in SEQUENCES or not same(given["dim"], 1):
        return None
    images = tuple(given["tensors"])
    is_known = len(images) > 0 and all(isinstance(image, Node) for image in images)
    return Rearrangement((node,), images, Recipe("concat")) if is_known else None


def _slice(node: Node) -> Rearrangement | None:
    """``x[:, start:stop]``, and then whole axes."""
    whole = formulas.sliced(node)
    if whole is None or whole is not node.args[0] or not is_constant(index := node.args[1]):
        return None
    others = index[:1] + index[2 : -1 if index[-1:] == (...,) else None]
    if len(index) < 2 or index[1] is ... or any(each != slice(None) for each in others):
        return None
    ends = index[1].start, index[1].stop
    if index[1].step is not None or not all(type(end) in (int, type(None)) for end in ends):
        return None
    return Rearrangement((node,), (whole,), Recipe("slice", ends, rank=len(others) + 1))


def _items(node: Node, users: _Users) -> Iterator[Rearrangement]:
    """Of a chunk or a split, if the code does nothing with it but to take its items."""
    cut = formulas.cut_of(node)
    if cut is None:
        return
    shared, count = [node], None
    if [user.target for user in users[node]] == [unpack]:
        shared.append(users[node][0])
        count = shared[1].args[1]
    items = users[shared[-1]]
    if all(formulas.sliced(item) for item in items):
        shared += [item for item in items if not users[item]]
        for item in (item for item in items if users[item]):
            recipe = Recipe("chunk" if cut.is_chunk else "split", cut.sizes, item.args[1], count)
            yield Rearrangement((*shared, item), (cut.input,), recipe)


# ShuffleNet's, in which the sizes are the input's:
# x.view(N, groups, C // groups, H, W).transpose(1, 2).contiguous().view(N, C, H, W)

_VIEWS = ("view", "reshape", torch.reshape)


def _shuffle(last: Node, position: Mapping[Node, int], users: _Users) -> Rearrangement | None:
    if last.target not in _VIEWS or not last.inputs:
        return None
    swap = last.args[0] if last.args else None
    is_copied = isinstance(swap, Node) and swap.target == "contiguous" and len(swap.args) == 1
    if isinstance(swap, Node) and is_copied and not swap.kwargs:
        swap = swap.args[0]
    elif last.target == "view":
        return None
    if not isinstance(swap, Node) or not _swaps_groups(swap):
        return None
    first = swap.args[0]
    if not isinstance(first, Node) or first.target not in _VIEWS or not first.args:
        return None
    input, parts = first.args[0], {first, swap, last.args[0], last}
    split, joined = (_shape_of(view, input, parts) for view in (first, last))
    groups = split[1] if len(split) == 5 else None
    if type(groups) is not int or groups < 1 or input.known_type is not torch.Tensor:
        return None
    if not _fits(split, ["N", groups, ("C", groups), "H", "W"]) or not _fits(joined, list("NCHW")):
        return None
    # It may have asked for sizes that it does not use.
    parts |= {
        user for part in parts - {last} for user in users[part] if _size_of(user, input, set())
    }
    is_closed = all(parts.issuperset(users[part]) for part in parts - {last})
    if not is_closed or any(part.effect is Effect.ANY or part not in position for part in parts):
        return None
    # Nothing else may run between the first view, which shows the input's writes, and the copy.
    own = tuple(sorted(parts, key=position.__getitem__))
    if position[last] - position[first] != len(own) - 1 - own.index(first):
        return None
    return Rearrangement(own, (input,), Recipe("shuffle", groups))


def _swaps_groups(node: Node) -> bool:
    forms = {
        **dict.fromkeys(("transpose", torch.transpose), ((1, 2), (2, 1))),
        "permute": ((0, 2, 1, 3, 4), ((0, 2, 1, 3, 4),)),
    }
    return not node.kwargs and any(same(node.args[1:], form) for form in forms.get(node.target, ()))


def _fits(shape: list[Any], wanted: list[Any]) -> bool:
    if len(shape) != len(wanted) or shape.count(-1) > 1:
        return False
    return all(size in (-1, other) for size, other in zip(shape, wanted, strict=True))


def _shape_of(view: Node, input: Node, parts: set[Node]) -> list[Any]:
    sizes = view.args[1:] if not view.kwargs else ()
    sizes = sizes[0] if len(sizes) == 1 and type(sizes[0]) in SEQUENCES else sizes
    return [_size_of(size, input, parts) for size in sizes]


def _size_of(value: Any, input: Node, parts: set[Node], depth: int = 0) -> Any:
    """A number, a letter of the input's "NCHW" or all four, a quotient as a pair, or else None.
    ``parts`` gets the nodes that compute it.
    """
    if not isinstance(value, Node):
        return value if type(value) is int else None
    if value.kwargs or not value.args or depth > 4:
        return None
    parts.add(value)
    target, (first, *rest) = value.target, value.args
    if first is input and (target == "size" or (target is getattr and rest == ["shape"])):
        whole, rest = "NCHW", rest if target == "size" else []
    elif target in (unpack, operator.getitem, operator.floordiv):
        whole = _size_of(first, input, parts, depth + 1)
    else:
        return None
    if not rest:
        return whole
    if len(rest) > 1 or type(rest[0]) is not int:
        return None
    if target is operator.floordiv:
        return (whole, rest[0]) if whole == "C" else None
    if target is unpack:
        return whole if whole == "NCHW" and rest[0] == 4 else None
    return whole[rest[0]] if whole == "NCHW" and -4 <= rest[0] < 4 else None
