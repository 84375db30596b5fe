"""A layer under torch.compile.

Dynamo records one operator, ``layer``. It is a composite, so it runs as plain Python on fake
tensors: it can ask the planner, and it leaves casts, cuDNN's convolution and the operators of
_ops.py in the graph.
"""

import math
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fused_conv_bn import _C, _checks, _kernels, _library, _ops, _planning, _reference
from fused_conv_bn._activations import Activation
from fused_conv_bn._call import Call
from fused_conv_bn._kernels import Kernels, Options

# Before 2.8, a strict torch.export cannot be told from torch.compile.
_TELLS_EXPORT_APART = torch.__version__ >= "2.8"
# The compiler's caches on disk see only Dynamo's graph. This tells them that the planner changed.
_BUILD = f"{os.path.getsize(_C.__file__)} bytes at {os.path.getmtime(_C.__file__)}"


def run(call: Call) -> Tensor:
    """What Dynamo traces."""
    checked = _checks.check(call)
    _checks.check_eps(call)
    obstacle = _obstacle(call) or _planning.tensor_obstacle(call, checked)
    if obstacle is not None:
        _planning.reference_plan(obstacle)
        return _reference.forward(call)
    geometry = checked.geometry or ((1, 1), (0, 0), (1, 1), 1, False)
    stride, padding, dilation, groups, uneven = geometry
    sample_scale, scale = (
        (call.scale, 1.0) if isinstance(call.scale, Tensor) else (None, call.scale)
    )
    output: Tensor = layer(
        call.input, call.weight, call.bias, call.bn_weight, call.bn_bias, call.running_mean,
        call.running_var, call.num_batches_tracked, call.residual, sample_scale, call.eps, scale,
        call.training, call.momentum, stride, None if uneven else padding, dilation, groups,
        call.activation.name, call.activation.slope, call.residual_after_activation,
        _planning.forced_route, _planning.allow_wgmma, _BUILD,
    )  # fmt: skip
    return output


def _obstacle(call: Call) -> str | None:
    """Why the graph must hold standard operators."""
    if _planning.forced_route == "reference":
        return "forced"
    if not _TELLS_EXPORT_APART or _planning.is_exporting():
        return _planning.COMPILING
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return "a torch.func transform or forward-mode differentiation is active"
    if call.training and call.process_group is not None:
        return "the compiler must see the collectives, to keep their order on every rank"
    if isinstance(call.eps, Tensor) or isinstance(call.momentum, Tensor):
        return "eps or momentum is a tensor"
    return None


def _layer(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    bn_weight: Tensor | None,
    bn_bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    num_batches_tracked: Tensor | None,
    residual: Tensor | None,
    sample_scale: Tensor | None,
    eps: float,
    scale: float,
    training: bool,
    momentum: float | None,
    stride: Sequence[int],
    padding: Sequence[int] | None,  # None is "same".
    dilation: Sequence[int],
    groups: int,
    activation: str,
    slope: float,
    residual_after_activation: bool,
    route: str | None,
    wgmma: bool,
    build: str,  # Only for the compiler's caches to see.
) -> Tensor:
    call = Call(
        input, weight, bias, bn_weight, bn_bias, running_mean, running_var, eps,
        scale if sample_scale is None else sample_scale, training, momentum, stride,
        "same" if padding is None else padding, dilation, groups, Activation(activation, slope),
        residual, residual_after_activation, num_batches_tracked, None,
    )  # fmt: skip
    checked = _checks.check(call)
    options = _kernels.describe(call, checked)
    kernels = _plan_example(call, options, checked.shape, route, wgmma)
    if isinstance(kernels, str):
        _planning.reference_plan(kernels)
        return _reference.forward(call)

    if weight is not None and kernels.route == "library":
        input, weight = _library.convolve(kernels, call, weight), None
        options = options._replace(geometry=None, operands_channels_last=(options.channels_last,))
    # The operators would make these copies themselves, but here the compiler can fuse them.
    own_formats = options.operands_channels_last if kernels.family == "thin" else None
    formats = own_formats or (options.channels_last,) * 2
    input = _cast(input, checked.dtype, formats[0])
    weight = None if weight is None else _cast(weight, checked.dtype, formats[1])
    residual = None if residual is None else _cast(residual, checked.dtype, options.channels_last)

    mask_bytes = kernels.plan.mask_bytes
    if mask_bytes and not all(isinstance(size, int) for size in (*input.shape, *checked.shape)):
        mask_bytes = most_mask_bytes(kernels.route, checked.shape, options)
    decision = _ops.Decision(
        options, kernels.route, kernels.family, kernels.trace, kernels.statistics_shape, wgmma
    )
    differentiable = (input, weight, bias, bn_weight, bn_bias, residual)
    others = (
        sample_scale, running_mean, running_var, num_batches_tracked if training else None,
        eps, scale, slope, momentum, checked.shape, mask_bytes, decision.text(),
    )  # fmt: skip
    if options.needs_grad:
        output: Tensor = _Operators.apply(*differentiable, others, options, kernels)
    else:
        output = (_ops.train if training else _ops.infer)(*differentiable, *others)[0]
    return output


def _example(shape: Sequence[Any]) -> tuple[int, ...]:
    """The sizes of the call that is being traced. Reading them does not tie the graph to them."""
    return tuple(size if isinstance(size, int) else int(size.node.hint) for size in shape)


def _plan_example(
    call: Call, options: Options, shape: Sequence[int], route: str | None, wgmma: bool
) -> Kernels | str:
    """The plan for the traced call's sizes, or why there is none."""
    device = call.input.device.index
    facts = _planning.device_facts(device, wgmma)
    if isinstance(facts, str):
        return facts
    # int() does tie it, to the sizes that decide the route and the size of the statistics.
    shape = _example((shape[0], int(shape[1]), *shape[2:]))
    shapes = [_example(call.input.shape)]
    if call.weight is not None:
        shapes.append(tuple(int(size) for size in call.weight.shape))
    operands = options.operand_layouts(shapes, "thin")
    plan = _kernels.plan(options, shape, operands, facts, route)
    if plan.route == _C.Route.reference:
        return plan.reason
    return _kernels.prepare(plan, options, shape, operands, device, conforms=True)


def most_mask_bytes(route: str, shape: Sequence[int], options: Options) -> int:
    """A bound on the planner's mask for an output of symbolic size. The operators check it."""
    batch, channels, *sides = shape
    image: int = math.prod(sides)
    if route == "gram":  # A bit for each element of whole boxes of 64 x 64.
        return (batch * image + 63) * ((channels + 63) // 64 * 8)
    # A pass walks whole rows of up to 8 pixels, or 8 samples in NCHW, and takes a byte for each 16.
    # Three times that allows for idle threads, and the last term for each tile's last step.
    pixels = batch * image + 7 * (1 if options.channels_last else image)
    pixel_bytes: int = channels * _kernels.DTYPES[options.dtype].itemsize
    return pixels * ((3 * pixel_bytes + 15) // 16) + 4096 * channels


def _cast(tensor: Tensor, dtype: torch.dtype, channels_last: bool) -> Tensor:
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    memory_format = formats[tensor.dim()] if channels_last else torch.contiguous_format
    return tensor.to(dtype).contiguous(memory_format=memory_format)


class _Operators(torch.autograd.Function):
    """``register_autograd`` refuses an operator that updates the running statistics."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *differentiable, others, options, kernels = arguments
        input, weight, _, bn_weight, bn_bias, _ = differentiable
        sample_scale, *_, scale, slope, _, _, _, decision = others
        operator = _ops.train if options.training else _ops.infer
        results: Sequence[Tensor] = operator(*differentiable, *others)
        output, statistics = results[0], results[3]
        y = results[1] if kernels.route == "stored" else None
        trace = None if kernels.trace == "none" else results[2]
        ctx.save_for_backward(input, weight, bn_weight, bn_bias, sample_scale, y, trace, statistics)
        ctx.settings = (scale, slope, decision, options, kernels.masks_residual)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("double backward through a compiled layer is not supported")
        scale, slope, decision, options, masks_residual = ctx.settings
        needs = [*ctx.needs_input_grad[:5], ctx.needs_input_grad[5] and masks_residual]
        dense = _cast(grad_output, grad_output.dtype, options.channels_last)
        results = iter(_ops.backward(dense, *ctx.saved_tensors, scale, slope, needs, decision))
        gradients = [next(results) if need else None for need in needs]
        if ctx.needs_input_grad[5] and not masks_residual:
            gradients[5] = grad_output
        return *gradients, None, None, None


_ops.library.define(
    "layer(Tensor input, Tensor? weight, Tensor? bias, Tensor? bn_weight, Tensor? bn_bias, "
    "Tensor(a!)? running_mean, Tensor(b!)? running_var, Tensor(c!)? num_batches_tracked, "
    "Tensor? residual, Tensor? sample_scale, float eps, float scale, bool training, "
    "float? momentum, int[] stride, int[]? padding, int[] dilation, int groups, str activation, "
    "float slope, bool residual_after_activation, str? route, bool wgmma, str build) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag,),
)
_ops.library.impl("layer", _layer, "CompositeImplicitAutograd")
layer = torch.ops.fused_conv_bn.layer.default
