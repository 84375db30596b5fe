"""Describes a layer to the C++ planner, and turns its plan into what a launch allocates."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fused_conv_bn import _C
from fused_conv_bn._call import Call, Geometry
from fused_conv_bn._checks import Checked
from fused_conv_bn._layout import Layout, dense_layout, is_channels_last

ROUTES = tuple(_C.Route.__members__)
DTYPES = {name: getattr(torch, name) for name in _C.DType.__members__}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class Options(NamedTuple):
    """All that a plan depends on, but for the sizes of the large tensors. Each is a literal."""

    dtype: str
    channels_last: bool
    operands_channels_last: tuple[bool, ...]  # Of the input, and of the weight if there is one.
    geometry: Geometry | None
    training: bool
    synchronized: bool
    needs_grad: bool
    input_needs_grad: bool
    activation: str
    has_residual: bool
    residual_after_activation: bool
    vectors: tuple[tuple[str, str, int], ...]  # Each small tensor's name, dtype and stride.

    def output_layout(self, shape: Sequence[int]) -> Layout:
        return dense_layout(shape, DTYPES[self.dtype], self.channels_last)

    def operand_layouts(self, shapes: Sequence[Sequence[int]], family: str) -> tuple[Layout, ...]:
        """Dense. Only the thin family leaves each operand in its own memory format."""
        return tuple(
            dense_layout(shape, DTYPES[self.dtype], own if family == "thin" else self.channels_last)
            for shape, own in zip(shapes, self.operands_channels_last, strict=False)
        )

    def vector_layouts(self, channels: int) -> tuple[Layout, ...]:
        """Of the gradients of bias, bn_weight and bn_bias."""
        dtypes = {name: dtype for name, dtype, _ in self.vectors}
        return tuple(
            dense_layout([channels], DTYPES[dtypes.get(name, "float32")])
            for name in ("bias", "bn_weight", "bn_bias")
        )


@dataclass(frozen=True, slots=True)
class Kernels:
    """The C++ plan, and what Python needs of it on every call."""

    plan: _C.Plan
    route: str
    family: str
    device: int
    geometry: Geometry | None
    synchronized: bool
    needs_grad: bool
    master_weight: Layout | None  # A float32 weight that the launch casts, and its gradient.
    reads_any_strides: bool  # Otherwise input and weight must be as `operands` says.
    padded_group_channels: int
    fuses_gradients: bool
    needs_grad_y: bool
    trace: str
    masks_residual: bool  # An activation stands between the residual and the output.

    output: Layout
    operands: tuple[Layout, ...]  # Of input and weight, and of their gradients.
    vector_gradients: tuple[Layout, ...]
    # What forward allocates besides, or None: y, the trace, the statistics and the workspace.
    forward_buffers: tuple[Layout | None, Layout | None, Layout | None, Layout | None]
    statistics_shape: tuple[int, ...]
    backward_workspace: Layout


def vectors_of(call: Call) -> dict[str, Tensor]:
    vectors = call.channel_vectors()
    return {**vectors, "sample_scale": call.scale} if isinstance(call.scale, Tensor) else vectors


def describe(call: Call, checked: Checked) -> Options:
    operands = call.operands()
    needs_grad = torch.is_grad_enabled() and any(t.requires_grad for t in call.tensors())
    follows_operands = call.weight is None or torch.backends.cudnn.enabled
    return Options(
        dtype=DTYPE_NAMES[checked.dtype],
        channels_last=follows_operands and is_channels_last(*operands),
        operands_channels_last=tuple(map(is_channels_last, operands)),
        geometry=checked.geometry,
        training=call.training,
        synchronized=call.training and call.process_group is not None,
        needs_grad=needs_grad,
        input_needs_grad=needs_grad and call.input.requires_grad,
        activation=call.activation.name,
        has_residual=call.residual is not None,
        residual_after_activation=call.residual_after_activation,
        vectors=tuple(
            (name, DTYPE_NAMES[vector.dtype], int(vector.stride(0)))
            for name, vector in vectors_of(call).items()
        ),
    )


def make_problem(options: Options, shape: Sequence[int], operands: Sequence[Layout]) -> _C.Problem:
    """``shape`` is the output's, and ``operands`` are as the thin family would be given them."""
    problem = _C.Problem()
    problem.dtype = _C.DType.__members__[options.dtype]
    batch, channels, *image = shape
    problem.set_output((batch, channels, math.prod(image[:-1]), math.prod(image[-1:])))
    if options.geometry is not None:
        stride, padding, dilation, problem.groups, problem.uneven_padding = options.geometry
        input, weight = operands
        problem.set_convolution(
            input.shape, input.strides, weight.shape[2:], weight.strides, stride, padding, dilation
        )
    problem.channels_last = options.channels_last
    problem.batch_statistics = options.training
    problem.synchronized = options.synchronized
    problem.needs_grad = options.needs_grad
    problem.input_needs_grad = options.input_needs_grad
    problem.activation = _C.Activation.__members__[options.activation]
    problem.has_residual = options.has_residual
    problem.residual_after_activation = options.residual_after_activation
    for name, dtype, vector_stride in options.vectors:
        setattr(problem, name, _C.Vector(_C.DType.__members__[dtype], vector_stride))
        problem.has_sample_scale |= name == "sample_scale"
    return problem


def plan(
    options: Options,
    shape: Sequence[int],
    operands: Sequence[Layout],
    facts: _C.DeviceFacts,
    route: str | None,
) -> _C.Plan:
    forced = _C.Route.__members__[route] if route else None
    return _C.Plan(make_problem(options, shape, operands), facts, forced)


def bytes_layout(size: int) -> Layout:
    return Layout((size,), (1,), torch.uint8)


def saved_layouts(
    options: Options,
    route: str,
    trace: str,
    output: Layout,
    mask_bytes: int,
    statistics_shape: Sequence[int],
) -> tuple[Layout | None, Layout | None, Layout | None]:
    """Of y, the trace and the statistics, where forward leaves them for backward."""
    if not options.needs_grad:
        return None, None, None
    return (
        output if route == "stored" else None,
        {"mask": bytes_layout(mask_bytes), "pre_activation": output}.get(trace),
        dense_layout(statistics_shape, torch.float32),
    )


def _master_weight(given: Sequence[Layout], wanted: Sequence[Layout]) -> Layout | None:
    if len(given) < 2 or wanted[1].dtype == torch.float32:
        return None
    return given[1] if given[1].agrees_with(wanted[1]._replace(dtype=torch.float32)) else None


def prepare(
    plan: _C.Plan,
    options: Options,
    shape: Sequence[int],
    given: Sequence[Layout],
    device: int,
    *,
    conforms: bool,
) -> Kernels:
    """``given`` are the call's operands. ``conforms``: the plan was made for dense ones."""
    route, family, trace = plan.route.name, plan.family.name, plan.trace.name
    output, workspace_bytes = options.output_layout(shape), plan.forward_workspace_bytes
    operands = options.operand_layouts([operand.shape for operand in given], family)
    # The trailing ones tell backward which route made the tensors that it is given.
    statistics_shape = (plan.statistics_bytes // 4, *[1] * ROUTES.index(route))
    return Kernels(
        plan=plan,
        route=route,
        family=family,
        device=device,
        geometry=options.geometry,
        synchronized=options.synchronized,
        needs_grad=options.needs_grad,
        master_weight=None if route == "library" else _master_weight(given, operands),
        reads_any_strides=family == "thin" and not conforms,
        padded_group_channels=plan.padded_group_channels,
        fuses_gradients=plan.fuses_gradients,
        needs_grad_y=plan.needs_grad_y,
        trace=trace,
        masks_residual=trace != "none" and not options.residual_after_activation,
        output=output,
        operands=operands,
        vector_gradients=options.vector_layouts(shape[1]),
        forward_buffers=(
            *saved_layouts(options, route, trace, output, plan.mask_bytes, statistics_shape),
            bytes_layout(workspace_bytes) if workspace_bytes else None,
        ),
        statistics_shape=statistics_shape,
        backward_workspace=bytes_layout(plan.backward_workspace_bytes),
    )
