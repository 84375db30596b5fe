"""Describes a region's members as nodes, without running any."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fused_conv_bn import _checks, _graph
from fused_conv_bn._call import Call, Pair
from fused_conv_bn._graph import Concat, Excite, Mean, Node, Piece, Scalars, Upsample, Value
from fused_conv_bn._layout import Layout, dense_layout, has_channels_last
from fused_conv_bn._module_state import STATISTICS, weight_and_bias
from fused_conv_bn._runtime import gate
from fused_conv_bn._runtime.program import DTYPES, Obstacle
from fused_conv_bn.fusion import _channels, _layer, _pools, _squeeze_excite, _upsampling
from fused_conv_bn.fusion._regions.region import (
    PARAMETERS,
    Member,
    Memo,
    Region,
)

POINTWISE = ((1, 1), (0, 0), (1, 1), 1)  # Stride, padding, dilation and groups.
_ONE_PIXEL = (1, (1, 1))
_NO_NORM = (None, None, None, None, 0.0, False, 0.0, None)  # As _layer.norm_state gives it.
_REMEMBERED = 64  # Descriptions, for each member.


class Described(NamedTuple):
    node: Node
    channels_last: bool  # The memory format in which PyTorch computes it.
    scalars: Scalars = (0.0, 1.0, 0.0, 0.0)
    momentum_of: int | None = None  # The place of the module that has its momentum.


class Describer:
    """Takes members in their order. Each value gets the layout that PyTorch would give it."""

    def __init__(
        self, region: Region, modules: Sequence[Any], values: Sequence[Any], memo: Memo
    ) -> None:
        self._region, self._modules, self._given = region, modules, values
        self._known = memo.descriptions
        self._outputs: set[int] = set()
        self._stand_ins: dict[int, Tensor] = {}
        self.values: dict[int, Value] = {}
        self.device: int | None = None

    def describe(self, index: int) -> Described | None:
        """None for a member that must run alone, which includes all that PyTorch refuses."""
        member = self._region.members[index]
        ids = member.images
        if not self._outputs.issuperset(ids):
            described = self._describe(index, member)
        elif known := self._known.get(key := (index, self.device, *map(self.values.get, ids))):
            described, values = known
            self.values.update(values)
        elif described := self._describe(index, member):
            if len(self._known) >= _REMEMBERED * len(self._region.members):
                self._known.clear()
            own = (*described.node.parameters(), described.node.output)
            self._known[key] = described, {id: self.values[id] for id in own if id is not None}
        if described:
            self._outputs.add(described.node.output)
        return described

    def _describe(self, index: int, member: Member) -> Described | None:
        images = [self._image(id) for id in member.images]
        if not all(map(self._is_fit, images)):
            return None
        if not self._outputs:
            self._first = images[0]
        if isinstance(member.recipe, _layer.Recipe):
            return self._layer(index, member, member.recipe, *images)
        if isinstance(member.recipe, _channels.Recipe):
            described = self._rearrangement(index, member, member.recipe)
        elif images[0].dim() != 4:
            return None
        elif isinstance(member.recipe, _pools.Recipe):
            described = self._pool(index, member, member.recipe)
        elif isinstance(member.recipe, _upsampling.Recipe):
            described = self._upsampling(index, member, images[0])
        else:
            described = self._excite(index, member, member.recipe, images[0])
        if described is None:
            return None
        # Asking now keeps planning linear where the planner declines many.
        planned = gate.plan_graph(_graph.graph([described.node], self.values), self.device or 0)
        return None if isinstance(planned, Obstacle) else described

    def _is_fit(self, image: Any) -> bool:
        if type(image) is not Tensor or not self._is_plain(image) or not 2 <= image.dim() <= 5:
            return False
        return image.numel() > 0

    def _is_plain(self, tensor: Any) -> bool:
        """The first decides the device."""
        if type(tensor) not in _checks.PLAIN_TYPES or not tensor.is_cuda or tensor.is_nested:
            return False
        if self.device is None:
            self.device = tensor.get_device()
        is_strided = tensor.layout == torch.strided and not tensor.is_neg()
        return bool(is_strided and tensor.get_device() == self.device and tensor.dtype in DTYPES)

    def _modules_of(self, member: Member) -> list[Any]:
        return [None if place is None else self._modules[place] for place in member.modules]

    def _image(self, id: int) -> Any:
        if id in self._outputs and id not in self._stand_ins:
            (shape, _, dtype), gradient = self.values[id]
            self._stand_ins[id] = _stand_in(self._first, shape, dtype, gradient is not None)
        return self._stand_ins.get(id, self._given[id])

    def _layout(self, id: int) -> Layout:
        if id not in self.values:
            self._define(id, self._given[id])
        return self.values[id].layout

    def _define(self, id: int, tensor: Tensor) -> None:
        needs_grad = tensor.requires_grad and torch.is_grad_enabled()
        self.values[id] = _graph.parameter(Layout.of(tensor), needs_grad)

    def _finish(self, node: Node, layout: Layout) -> None:
        for id in _graph.operands(node):
            self._layout(id)
        needs_grad = any(self.values[id].gradient is not None for id in _graph.operands(node))
        self.values[node.output] = Value(layout, layout if needs_grad else None)

    def _layer(
        self,
        index: int,
        member: Member,
        recipe: _layer.Recipe,
        input: Tensor,
        residual: Tensor | None = None,
    ) -> Described | None:
        prelu, conv, norm = self._modules_of(member)
        if input.dim() not in recipe.ranks or (member.needs_no_grad and torch.is_grad_enabled()):
            return None
        given = self._layout(member.images[0])
        if conv is norm is None and not _is_in_a_format(given):  # PyTorch's result has its strides.
            return None
        try:
            found = _call_of(recipe, prelu, conv, norm, input, residual)
            if found is None:
                return None
            call, extra_padding = found
            checked = _checks.check(call)
        except (ArithmeticError, IndexError, RuntimeError, TypeError, ValueError):
            return None  # Alone, it raises when PyTorch would.
        if gate.tensor_obstacle(call, checked):
            return None
        if residual is not None and residual.dtype != checked.dtype:  # PyTorch's add promotes.
            return None
        if checked.geometry is not None and recipe.same_padding:
            geometry = checked.geometry._replace(extra_padding=extra_padding)
            checked = checked._replace(geometry=geometry)

        numbers, (of_prelu, of_conv, of_norm) = self._region.numbers, member.modules
        known = {
            **dict(zip(("input", "residual"), member.images, strict=False)),
            "slopes": numbers.get((of_prelu, "weight")),
            "sample_scale": self._region.draw_of(index),
            **{name: numbers.get((of_conv, name)) for name in PARAMETERS},
            **{f"bn_{name}": numbers.get((of_norm, name)) for name in PARAMETERS},
            **{name: numbers.get((of_norm, name)) for name in STATISTICS},
        }
        ids: dict[str, Any] = {name: known[name] for name in _graph.tensors_of(call)}
        if isinstance(call.scale, Tensor):
            drawn = dense_layout(call.scale.shape, call.scale.dtype)
            self.values[ids["sample_scale"]] = Value(drawn, None)
        channels_last = _graph.computes_channels_last(
            has_channels_last(given),
            None if conv is None else has_channels_last(self._layout(ids["weight"])),
        )
        layout = dense_layout(checked.shape, checked.dtype, channels_last)
        if residual is not None:
            other = self._layout(member.images[1]).strides
            layout = layout._replace(strides=_layer.output_strides(recipe, layout, other))
        node = _graph.layer(call, checked, self._region.output_of(index), ids, channels_last)
        self._finish(node, layout)
        scale = 1.0 if isinstance(call.scale, Tensor) else call.scale
        updates = call.training and call.running_mean is not None
        scalars = (call.eps, scale, recipe.activation.slope, 0.0)
        return Described(node, channels_last, scalars, of_norm if updates else None)

    def _pool(self, index: int, member: Member, recipe: _pools.Recipe) -> Described | None:
        settings = _pools.settings_of(recipe, *self._modules_of(member))
        (input,) = member.images
        layout, ids = self._layout(input), (self._region.output_of(index), input)
        node: Node | None
        image: Sequence[int] | None
        if recipe.kind == "mean":
            node, image = Mean(*ids) if settings["output_size"] in _ONE_PIXEL else None, (1, 1)
        else:
            node = _pools.node_of(*ids, **settings)
            image = node and _pools.pooled(node, layout.shape[2:])
        if node is None or image is None:
            return None
        channels_last, shape = has_channels_last(layout), (*layout.shape[:2], *image)
        self._finish(node, dense_layout(shape, layout.dtype, channels_last and recipe.keeps_format))
        return Described(node, channels_last)

    def _rearrangement(
        self, index: int, member: Member, recipe: _channels.Recipe
    ) -> Described | None:
        """A slice is dense here. Only members read it, and they take on only its memory format."""
        layouts = [self._layout(id) for id in member.images]
        batch, channels, *image = layouts[0].shape
        if len(image) + 2 < recipe.rank:
            return None
        if any(each.shape[:1] + each.shape[2:] != (batch, *image) for each in layouts):
            return None
        pieces = [
            Piece(id, 0, each.shape[1]) for id, each in zip(member.images, layouts, strict=True)
        ]
        groups, channels_last = 1, all(map(has_channels_last, layouts))
        if recipe.kind == "shuffle":  # With groups of one channel, or one group, it is a view.
            groups, channels_last = recipe.sizes, False
            if len(image) != 2 or channels % groups or groups in (1, channels):
                return None
        elif recipe.kind != "concat":
            taken = _channels.channels_of(recipe, channels)
            if taken is None or not _is_in_a_format(layouts[0]):
                return None
            pieces = [Piece(member.images[0], taken.start, len(taken))]
        dtype = functools.reduce(torch.promote_types, (each.dtype for each in layouts))
        shape = batch, sum(piece.channels for piece in pieces), *image
        node = Concat(
            self._region.output_of(index), tuple(pieces), groups, channels_last or groups > 1
        )
        self._finish(node, dense_layout(shape, dtype, channels_last))
        return Described(node, channels_last)

    def _upsampling(self, index: int, member: Member, input: Tensor) -> Described | None:
        (module,), layout = self._modules_of(member), self._layout(member.images[0])
        found = _upsampling.describe(module, input)
        if found is None:
            return None
        shape, dtype, *settings = found
        node = Upsample._make((self._region.output_of(index), *member.images, *settings))
        self._finish(node, dense_layout(shape, dtype, has_channels_last(layout)))
        return Described(node, has_channels_last(layout))

    def _excite(
        self, index: int, member: Member, recipe: _squeeze_excite.Recipe, input: Tensor
    ) -> Described | None:
        mean, *convs = self._modules_of(member)
        if mean is not None and mean.output_size not in _ONE_PIXEL:
            return None
        if any((c.stride, c.padding, c.dilation, c.groups) != POINTWISE for c in convs):
            return None
        tensors = [tensor for conv in convs for tensor in weight_and_bias(conv)]
        if tensors[0] is None or tensors[2] is None or tensors[0].dim() != 4:
            return None
        channels, hidden, dtype = input.shape[1], tensors[0].shape[0], tensors[0].dtype
        shapes = (hidden, channels, 1, 1), (hidden,), (channels, hidden, 1, 1), (channels,)
        for tensor, shape in zip(tensors, shapes, strict=True):
            if tensor is not None and not (
                self._is_plain(tensor) and (tensor.shape, tensor.dtype) == (shape, dtype)
            ):
                return None
        layout = self._layout(member.images[0])
        channels_last = has_channels_last(layout)
        if not hidden or input.dtype != (_checks.autocast_dtype("cuda") or dtype):
            return None
        if layout != dense_layout(layout.shape, layout.dtype, channels_last):
            return None
        keys: Any = [(place, name) for place in member.modules[1:] for name in PARAMETERS]
        ids: Any = [
            None if tensor is None else self._region.numbers[key]
            for tensor, key in zip(tensors, keys, strict=True)
        ]
        output = self._region.output_of(index)
        node = Excite._make(
            (output, *member.images, *ids, recipe.activation.name, recipe.hard_gate)
        )
        self._finish(node, layout)
        return Described(node, channels_last, (0.0, 1.0, recipe.activation.slope, 0.0))


def _is_in_a_format(layout: Layout) -> bool:
    """Whether its dimensions lie in the order of NCHW or of channels_last."""
    dense = dense_layout(layout.shape, layout.dtype, has_channels_last(layout))
    axes = [axis for axis, size in enumerate(layout.shape) if size > 1]
    strides = [layout.strides[axis] for axis in sorted(axes, key=dense.strides.__getitem__)]
    return all(inner < outer for inner, outer in itertools.pairwise([0, *strides]))


def _stand_in(like: Tensor, shape: Sequence[int], dtype: torch.dtype, needs_grad: bool) -> Tensor:
    """For the checks. It has one element's memory."""
    strides = (0,) * len(shape)
    return like.new_empty_strided(shape, strides, dtype=dtype, requires_grad=needs_grad)


def _call_of(
    recipe: _layer.Recipe, prelu: Any, conv: Any, norm: Any, input: Tensor, residual: Tensor | None
) -> tuple[Call, Pair] | None:
    """As ``_layer.run`` would make it, and the padding that it would add to the input."""
    if isinstance(norm, nn.SyncBatchNorm) and norm.training:
        return None
    state = _NO_NORM if norm is None else _layer.norm_state(recipe, conv, norm, input)
    if state is None or isinstance(state[4], Tensor):
        return None
    bn_weight, bn_bias, mean, variance, eps, training, momentum, counter = state
    scale: float | Tensor = recipe.scale
    if recipe.stochastic_depth is not None:
        dtype = _layer.output_dtype(input, conv) if scale == 1 else torch.float32
        scale = _stand_in(input, (input.shape[0], *[1] * (input.dim() - 1)), dtype, False)
    weight = bias = None
    stride, padding, dilation, groups, extra = 1, (0, 0), 1, 1, (0, 0)
    if conv is not None:
        weight, bias = weight_and_bias(conv)
        stride, padding, dilation, groups = conv.stride, conv.padding, conv.dilation, conv.groups
        if weight is None or weight.dim() != input.dim():
            return None
        if conv.padding_mode != "zeros" and not recipe.same_padding:
            return None
        if recipe.same_padding:
            padding, extra = _layer.same_padding(conv, weight, input)
            shape = (*input.shape[:2], input.shape[2] + extra[0], input.shape[3] + extra[1])
            input = _stand_in(input, shape, input.dtype, False)
    call = Call(
        input, weight, bias, bn_weight, bn_bias, mean, variance, eps, scale, training, momentum,
        stride, padding, dilation, groups, recipe.activation, residual,
        recipe.residual_after_activation, counter, None, prelu and prelu.weight, norm is not None,
        conv.output_padding if recipe.is_transposed else None,
    )  # fmt: skip
    return call, extra
