"""Says of a node whether it gives a tensor, and which formula gives its shape or its number."""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fused_conv_bn.fusion import _known
from fused_conv_bn.fusion._tracer import shapes
from fused_conv_bn.fusion._tracer.guards import same
from fused_conv_bn.fusion._tracer.nodes import (
    CONVOLUTIONS,
    NORMS,
    SEQUENCES,
    Effect,
    Node,
    Place,
    Role,
    is_mutable,
    leaves,
    unpack,
)


class Formula(NamedTuple):
    """Among its arguments, a tensor's node stands for its shape, and any other for its value."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


_ARITHMETIC = (
    *(*_known.ADDS, *_known.PRODUCTS, *_known.QUOTIENTS),
    *(operator.sub, torch.sub, "sub", operator.isub, "sub_"),
)
_ELEMENTWISE = (
    *(*_known.SIGMOIDS, "sigmoid_", F.hardsigmoid, torch.tanh, "tanh"),
    *(F.dropout, F.dropout2d, "contiguous", "clone", "detach", "float"),
    *(nn.Hardsigmoid, nn.Tanh, nn.PReLU, nn.GroupNorm),
    *(nn.Dropout, nn.Dropout2d),
)
# These take the call's own arguments.
_OF_CALLS: dict[Any, Callable[..., Any]] = {
    torch.cat: shapes.concatenated,
    torch.concat: shapes.concatenated,
    torch.mean: shapes.averaged,
    "mean": shapes.averaged,
    F.pad: shapes.padded,
    F.adaptive_avg_pool2d: shapes.resized,
}
# These take the input and the module.
_OF_MODULES: dict[Any, Callable[..., Any]] = {
    Role.CONVOLUTION: shapes.convolved,
    Role.SAME_CONVOLUTION: shapes.convolved_as_tensorflow,
    **dict.fromkeys((nn.MaxPool2d, nn.AvgPool2d), shapes.pooled),
    nn.AdaptiveAvgPool2d: shapes.adaptively_pooled,
    nn.ZeroPad2d: shapes.zero_padded,
}
_WITHOUT_FORMULA = (
    *(*_known.UPSAMPLERS, F.interpolate, F.avg_pool2d, torch.flatten, torch.stack),
    *(torch.reshape, torch.transpose, torch.permute),
    *("view", "reshape", "flatten", "permute", "transpose", "expand_as", "sum"),
)
_SIZES: dict[Any, Callable[..., Any]] = {
    "shape": shapes.unchanged,
    "size": shapes.size,
    **dict.fromkeys(("dim", "ndim", "ndimension"), len),
    **dict.fromkeys(("numel", "nelement", torch.numel), shapes.numel),
}
_ON_NUMBERS = (int, float, len, math.ceil, math.floor, unpack)


def gives_tensor(node: Node) -> bool:
    """An nn.MaxPool2d does only without ``return_indices``, which is left to the caller."""
    inputs, callee = node.inputs, _known.callee_of(node)
    if node.effect is Effect.ANY or any(input.foreign for input in inputs):
        return False
    if isinstance(callee, str) and not (node.args and _is_tensor(node.args[0])):
        return False  # An array has such methods too.
    if callee in _ARITHMETIC:
        is_repetition = any(type(arg) in SEQUENCES for arg in node.args)
        return any(map(_is_tensor, inputs)) and not is_repetition
    if callee is operator.getitem:
        return sliced(node) is not None
    tables = _OF_CALLS, _OF_MODULES, _WITHOUT_FORMULA
    return _is_elementwise(node) or any(callee in table for table in tables)


class Cut(NamedTuple):
    """A call of ``chunk`` or ``split`` along the channels."""

    input: Node
    is_chunk: bool
    sizes: int | tuple[int, ...]


def cut_of(node: Node) -> Cut | None:
    if node.effect is Effect.ANY or node.target not in (*_known.CHUNKS, *_known.SPLITS):
        return None
    is_chunk = node.target in _known.CHUNKS
    name = {"split": "split_size", torch.split: "split_size_or_sections"}.get(node.target, "chunks")
    given = _known.arguments_of(node, "input", name, dim=0)
    if given is None or not _is_tensor(given["input"]) or not same(given["dim"], 1):
        return None
    is_list = type(given[name]) in SEQUENCES and not is_chunk
    sizes = tuple(given[name]) if is_list else (given[name],)
    if not sizes or not all(type(size) is int and size > 0 for size in sizes):
        return None
    return Cut(given["input"], is_chunk, sizes if is_list else sizes[0])


def sliced(node: Node) -> Node | None:
    """The tensor of which this node takes a slice, or an item of a Cut."""
    if node.target is not operator.getitem or not isinstance(node.args[0], Node):
        return None
    whole, index = node.args
    if _is_tensor(whole):
        is_slice = type(index) is tuple and all(
            type(each) is slice or each is ... for each in index
        )
        return whole if is_slice else None
    cut = cut_of(whole.args[0] if whole.target is unpack else whole)
    return cut.input if cut and type(index) is int else None


def may_keep_rank(node: Node) -> list[Node]:
    """The operands that have no more dimensions than its result."""
    if node.known_type is not Tensor or node.effect is Effect.ANY:
        return []
    if whole := sliced(node):
        return [whole]
    kinds = (*_ARITHMETIC, *_known.CONCATENATIONS, *_known.EFFECTLESS_MODULES, F.interpolate)
    if node.role in CONVOLUTIONS or _is_elementwise(node):
        return node.inputs[:1]
    return list(filter(_is_tensor, node.inputs)) if _known.callee_of(node) in kinds else []


def convolution_before(node: Node) -> Node | None:
    """That of a plain module, if only elementwise operations lie between the two."""
    while node.role is not Role.CONVOLUTION:
        if not _is_elementwise(node) or not node.inputs:
            return None
        node = node.inputs[0]
    return node


def may_change_a_shape(node: Node) -> bool:
    """Of a tensor that exists already, or by giving a module another tensor."""
    if node.effect is Effect.ANY or node.role is Role.WEIGHT_HOOKS or "out" in node.kwargs:
        return True
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    is_in_place = name.endswith("_") and node.target not in (operator.and_, operator.or_)
    return is_in_place and node.target not in _ARITHMETIC and not _is_elementwise(node)


def formula_of(node: Node) -> Formula | None:
    return _shape(node) if node.known_type is Tensor else _number(node)


def _is_elementwise(node: Node) -> bool:
    return (
        node.role in (*NORMS, Role.STOCHASTIC_DEPTH)
        or _known.callee_of(node) in _ELEMENTWISE
        or _known.activation_of(node) is not None
    )


def _is_tensor(value: Any) -> bool:
    return isinstance(value, Node) and value.known_type is Tensor


def _shape(node: Node) -> Formula | None:
    callee, args = _known.callee_of(node), node.args
    if node.role is Role.ATTRIBUTE:
        return Formula(shapes.of_attribute, args, {})
    if callee in _OF_CALLS:
        has_tensor_setting = any(map(_is_tensor, leaves((args[1:], node.kwargs))))
        return None if has_tensor_setting else Formula(_OF_CALLS[callee], args, node.kwargs)
    input = next((arg for arg in args if not isinstance(arg, Place)), None)
    if callee in _ARITHMETIC and len(args) == 2:
        operands = tuple(arg if _is_tensor(arg) else () for arg in args)
        # What is not known to be a tensor may still be one.
        is_sure = all(_is_tensor(arg) or not isinstance(arg, Node) for arg in args)
        return Formula(shapes.broadcast, operands, {}) if is_sure else None
    if not _is_tensor(input):
        return None
    if _is_elementwise(node):
        return Formula(shapes.unchanged, (input,), {})
    if node.role is Role.FUNCTIONAL_CONVOLUTION:
        weight, _, stride, padding, dilation, _ = args[1].args
        return Formula(shapes.filtered, (input, weight, stride, padding, dilation), {})
    function = _OF_MODULES.get(node.role) or _OF_MODULES.get(callee)
    return function and Formula(function, (input, node.place or node.target), {})


def _number(node: Node) -> Formula | None:
    """Or a tuple of numbers."""
    target, args = node.target, node.args
    if target is getattr and node.role is Role.OTHER:
        target, args = args[1], args[:1]
    if not any(map(_is_tensor, node.inputs)):
        is_operator = getattr(target, "__module__", None) == "_operator"
        is_pure = (is_operator and target is not operator.setitem) or target in _ON_NUMBERS
        return Formula(target, args, {}) if is_pure and not is_mutable(args) else None  # type: ignore[arg-type]
    if not args or not _is_tensor(args[0]) or len(node.inputs) > 1:
        return None
    if target is len:
        return Formula(shapes.size, (args[0], 0), {})
    return Formula(_SIZES[target], args, node.kwargs) if target in _SIZES else None
