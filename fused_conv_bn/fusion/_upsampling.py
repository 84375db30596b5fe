"""Recognises upsampling, as a module or as ``F.interpolate``."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_conv_bn.fusion import _known
from fused_conv_bn.fusion._tracer.nodes import SEQUENCES, Effect, Node, Place

# As F.interpolate takes them and nn.Upsample has them.
SETTINGS = ("size", "scale_factor", "mode", "align_corners", "recompute_scale_factor")
_PLAIN = (int, float, bool, str, type(None))


class Recipe(NamedTuple):
    """The trace fixes nothing of it."""


class Interpolate:
    """A call's settings, as a module would have them. Any of them may change from call to call."""

    def __init__(self, *settings: Any) -> None:
        for name, value in zip(SETTINGS, settings, strict=True):
            items = tuple(value) if type(value) in SEQUENCES else (value,)
            if not all(type(item) in _PLAIN for item in items):
                value = "unusual"  # F.interpolate refuses that, so the call runs alone.
            setattr(self, name, items if type(value) in SEQUENCES else value)


class Upsampling(NamedTuple):
    nodes: tuple[Node]
    images: tuple[Node, ...]
    modules: list[tuple[Place | Node | None, str]]
    recipe: Recipe = Recipe()


def upsampling_of(node: Node) -> Upsampling | None:
    if isinstance(node.target, Place) and _known.callee_of(node) in _known.UPSAMPLERS:
        is_plain = _known.is_plain_call(node)
        return Upsampling((node,), node.args, [(node.target, "upsample")]) if is_plain else None
    if node.target is not F.interpolate or node.effect is Effect.ANY:
        return None
    defaults = dict.fromkeys(SETTINGS) | {"mode": "nearest", "antialias": False}
    given = _known.arguments_of(node, "input", **defaults)
    if given is None or given["antialias"] is not False or not isinstance(given["input"], Node):
        return None
    settings = Node(Interpolate, tuple(given[name] for name in SETTINGS))
    return Upsampling((node,), (given["input"],), [(settings, "upsample")])


def describe(
    module: Any, input: Tensor
) -> tuple[tuple[int, ...], torch.dtype, str, tuple[float, ...]] | None:
    """The output's shape and dtype, and then Upsample's settings. None unless the image grows."""
    size, factor, mode, corners, recomputes = settings = [
        getattr(module, name) for name in SETTINGS
    ]
    if mode not in ("nearest", "bilinear"):
        return None
    try:  # One plane shows what PyTorch refuses, and what autocast does.
        with torch.no_grad():
            output = F.interpolate(input.new_zeros((1, 1, *input.shape[2:])), *settings)
    except (NotImplementedError, RuntimeError, TypeError, ValueError):
        return None
    if any(output.shape[axis] <= input.shape[axis] for axis in (2, 3)):
        return None
    factors = (0.0, 0.0) if size is not None or recomputes else factor
    factors = factors if isinstance(factors, (tuple, list)) else (factors, factors)
    interpolation = (
        "nearest" if mode == "nearest" else "linear_from_corners" if corners else "linear"
    )
    return (
        (*input.shape[:2], *output.shape[2:]),
        output.dtype,
        interpolation,
        tuple(map(float, factors)),
    )
