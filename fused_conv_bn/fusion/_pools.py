"""Recognises pools."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from fused_conv_bn._call import Pair
from fused_conv_bn._graph import Pool
from fused_conv_bn.fusion import _known, _squeeze_excite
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
    def images(self) -> tuple[Node, ...]:
        return (self.nodes[0].args[0],)

    @property
    def modules(self) -> list[tuple[Place | Node | None, str]]:
        target = self.nodes[0].target
        return [(target if isinstance(target, Place) else None, self.recipe.kind)]


def settings_of(recipe: Recipe, module: Any) -> dict[str, Any]:
    defaults = SETTINGS[recipe.kind]
    if module is None:
        return defaults | dict(recipe.settings)
    return {name: getattr(module, name) for name in defaults}


def pooling_of(node: Node) -> Pooling | None:
    if len(node.inputs) != 1 or node.args[:1] != tuple(node.inputs) or node.effect is Effect.ANY:
        return None
    callee = _known.callee_of(node)
    if _squeeze_excite.is_mean(node):
        return Pooling((node,), Recipe("mean", keeps_format=callee not in ("mean", torch.mean)))
    kind = next((kind for known, kind in _KINDS.items() if callee is known), None)
    if kind is None:
        return None
    if isinstance(node.target, Place):
        return Pooling((node,), Recipe(kind)) if _known.is_plain_call(node) else None
    given = _known.arguments_of(node, "input", **SETTINGS[kind])
    if given is None:
        return None
    settings = tuple((name, given[name]) for name in SETTINGS[kind])
    return Pooling((node,), Recipe(kind, settings)) if is_constant(settings) else None


def node_of(output: int, input: int, **settings: Any) -> Pool | None:
    kernel, stride, ceil_mode = settings["kernel_size"], settings["stride"], settings["ceil_mode"]
    sizes = kernel, kernel if stride is None else stride, settings["padding"]
    pairs: Any = tuple(map(_pair, sizes))
    if None in pairs or type(ceil_mode) is not bool:
        return None
    pool = Pool._make((output, input, *pairs, ceil_mode, None))
    if "dilation" in settings:
        is_plain = _pair(settings["dilation"]) == (1, 1) and not settings["return_indices"]
        return pool if is_plain else None
    counts_padding, divisor = settings["count_include_pad"], settings["divisor_override"]
    is_valid = divisor is None or (type(divisor) is int and 0 < divisor < 2**24)
    if not is_valid or type(counts_padding) is not bool:
        return None
    return pool._replace(average=(counts_padding, divisor or 0))


def pooled(pool: Pool, image: Sequence[int]) -> tuple[int, ...] | None:
    sizes = []
    for size, k, s, p in zip(image, pool.kernel, pool.stride, pool.padding, strict=True):
        if not (0 < s and 0 <= 2 * p <= k and 0 < k <= size + 2 * p):
            return None
        windows = (size + 2 * p - k + (s - 1) * pool.ceil_mode) // s + 1
        sizes.append(windows - ((windows - 1) * s >= size + p))  # None starts in the padding.
    return tuple(sizes)


def _pair(size: Any) -> Pair | None:
    pair = (size, size) if type(size) is int else size
    valid = type(pair) is tuple and len(pair) == 2 and type(pair[0]) is type(pair[1]) is int
    return pair if valid else None
