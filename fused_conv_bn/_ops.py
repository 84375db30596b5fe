"""The kernel routes as registered operators, which is how a compiled graph launches them.

A graph may serve many sizes. Its route is fixed, and so is all that decides the results' dtypes,
strides and sizes; the tiles are planned for each size when it comes. The operators accept any
strides.
"""

import ast
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_conv_bn import _C, _kernels, _launch, _planning
from fused_conv_bn._activations import Activation
from fused_conv_bn._call import Call, Geometry
from fused_conv_bn._kernels import Kernels, Options
from fused_conv_bn._layout import Layout, conform

library = torch.library.Library("fused_conv_bn", "DEF")


class Decision(NamedTuple):
    """What was settled when the graph was made. An operator gets it as text."""

    options: Options
    route: str
    family: str
    trace: str
    statistics_shape: tuple[int, ...]
    wgmma: bool

    def text(self) -> str:
        geometry = self.options.geometry and tuple(self.options.geometry)
        return repr((tuple(self.options._replace(geometry=geometry)), *self[1:]))  # type: ignore[arg-type]


@functools.lru_cache(4096)
def _decision(text: str) -> Decision:
    fields, *rest = ast.literal_eval(text)
    options = Options(*fields)
    return Decision(
        options._replace(geometry=options.geometry and Geometry(*options.geometry)), *rest
    )


def _shapes(input: Tensor, weight: Tensor | None) -> tuple[torch.Size, ...]:
    return (input.shape,) if weight is None else (input.shape, weight.shape)


@functools.lru_cache(4096)
def _plan(
    text: str,
    shape: tuple[int, ...],
    operand_shapes: tuple[torch.Size, ...],
    device: int,
    mask_bytes: int,
    vector_strides: tuple[int, ...] | None,
) -> Kernels:
    decision = _decision(text)
    options, facts = decision.options, _planning.device_facts(device, decision.wgmma)
    if vector_strides is not None:
        vectors = zip(options.vectors, vector_strides, strict=True)
        options = options._replace(vectors=tuple((*old[:2], stride) for old, stride in vectors))
    if isinstance(facts, str):
        raise RuntimeError(f"the compiled graph needs the kernels, but {facts}")
    operands = options.operand_layouts(operand_shapes, "thin")
    plan = _kernels.plan(options, shape, operands, facts, decision.route)
    if plan.route == _C.Route.reference or plan.mask_bytes > mask_bytes:
        reason = plan.reason if plan.route == _C.Route.reference else "its mask would be too large"
        raise RuntimeError(
            f"the graph was compiled for the {decision.route!r} route, which cannot serve an input "
            f"of size {list(operand_shapes[0])}: {reason}. Compile with dynamic=False."
        )
    kernels = _kernels.prepare(plan, options, shape, operands, device, conforms=True)
    if (kernels.family, kernels.trace, kernels.statistics_shape) != decision[2:5]:
        raise RuntimeError(f"the graph was compiled for another layer or build: {text}")
    y, trace, statistics, workspace = kernels.forward_buffers
    if kernels.trace == "mask":
        trace = _kernels.bytes_layout(mask_bytes)
    return dataclasses.replace(kernels, forward_buffers=(y, trace, statistics, workspace))


def _forward(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    bn_weight: Tensor | None,
    bn_bias: Tensor | None,
    residual: Tensor | None,
    sample_scale: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    num_batches_tracked: Tensor | None,
    eps: float,
    scale: float,
    slope: float,
    momentum: float | None,
    shape: Sequence[int],
    mask_bytes: int,
    decision: str,
) -> tuple[Tensor, ...]:
    options, device = _decision(decision).options, input.get_device()
    call = Call(
        input, weight, bias, bn_weight, bn_bias, running_mean, running_var, eps,
        scale if sample_scale is None else sample_scale, options.training, momentum, 1, 0, 1, 1,
        Activation(options.activation, slope), residual, options.residual_after_activation,
        num_batches_tracked, None,
    )  # fmt: skip
    strides = tuple(vector.stride(0) for vector in _kernels.vectors_of(call).values())
    kernels = _plan(decision, tuple(shape), _shapes(input, weight), device, mask_bytes, strides)
    with torch.cuda.device(device):
        *results, _ = _launch.forward(kernels, call, input, weight, False)
    return tuple(input.new_empty(0) if result is None else result for result in results)


def _fake(like: Tensor, layout: Layout | None) -> Tensor:
    if layout is None:
        return like.new_empty(0)
    return like.new_empty_strided(layout.shape, layout.strides, dtype=layout.dtype)


def _fake_forward(input: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    *_, shape, mask_bytes, text = arguments
    options, route, _, trace, statistics_shape, _ = _decision(text)
    output = options.output_layout(shape)
    saved = _kernels.saved_layouts(options, route, trace, output, mask_bytes, statistics_shape)
    return tuple(_fake(input, layout) for layout in (output, *saved))


def _backward(
    grad_output: Tensor,
    input: Tensor,
    weight: Tensor | None,
    bn_weight: Tensor | None,
    bn_bias: Tensor | None,
    sample_scale: Tensor | None,
    y: Tensor | None,
    trace: Tensor | None,
    statistics: Tensor,
    scale: float,
    slope: float,
    needs: Sequence[bool],
    decision: str,
) -> list[Tensor]:
    device, mask_bytes = input.get_device(), 0 if trace is None else trace.nbytes
    kernels = _plan(decision, grad_output.shape, _shapes(input, weight), device, mask_bytes, None)
    saved = (input, weight, None, bn_weight, bn_bias, sample_scale, y, trace, statistics)
    with torch.cuda.device(device):
        gradients = _launch.backward(kernels, saved, grad_output, scale, slope, needs, needs[5])
        for index, layout in enumerate(kernels.operands):  # cuDNN picks its own strides.
            gradient = gradients[index]
            if gradient is not None and needs[index]:
                gradients[index] = conform(gradient, layout)
    return [grad for grad, need in zip(gradients, needs, strict=True) if need and grad is not None]


def _fake_backward(
    grad_output: Tensor, input: Tensor, weight: Tensor | None, *arguments: Any
) -> list[Tensor]:
    *_, needs, text = arguments
    options, _, family, *_ = _decision(text)
    operands = (*options.operand_layouts(_shapes(input, weight), family), None)[:2]
    output = options.output_layout(grad_output.shape)
    layouts = (*operands, *options.vector_layouts(output.shape[1]), output)
    return [_fake(input, layout) for layout, need in zip(layouts, needs, strict=True) if need]


def _define(schema: str, kernel: Any, fake: Any) -> Any:
    name = library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    library.impl(name, kernel, "CUDA")
    library.impl(name, torch.library.fallthrough_kernel, "Autograd")  # The caller differentiates.
    torch.library.register_fake(f"fused_conv_bn::{name}", fake, lib=library)
    return getattr(torch.ops.fused_conv_bn, name).default


# The results are the output, y, the trace and the statistics. One that is not needed is empty.
_FORWARD = (
    "{}(Tensor input, Tensor? weight, Tensor? bias, Tensor? bn_weight, Tensor? bn_bias, "
    "Tensor? residual, Tensor? sample_scale, Tensor{}? running_mean, Tensor{}? running_var, "
    "Tensor{}? num_batches_tracked, float eps, float scale, float slope, float? momentum, "
    "SymInt[] shape, SymInt mask_bytes, str decision) -> (Tensor, Tensor, Tensor, Tensor)"
)
train = _define(_FORWARD.format("train", "(a!)", "(b!)", "(c!)"), _forward, _fake_forward)
infer = _define(_FORWARD.format("infer", "", "", ""), _forward, _fake_forward)

# Of the gradients of input, weight, bias, bn_weight, bn_bias and z, those that `needs` asks for.
backward = _define(
    "backward(Tensor grad_output, Tensor input, Tensor? weight, Tensor? bn_weight, "
    "Tensor? bn_bias, Tensor? sample_scale, Tensor? y, Tensor? trace, Tensor statistics, "
    "float scale, float slope, bool[] needs, str decision) -> Tensor[]",
    _backward,
    _fake_backward,
)
