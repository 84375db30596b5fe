"""Allocates what a plan needs and launches it. Everything is allocated before the first launch."""

from typing import NamedTuple

import torch
from torch import Tensor

from fused_conv_bn import _C
from fused_conv_bn._call import Call
from fused_conv_bn._layout import conform
from fused_conv_bn._planning import Kernels


class Saved(NamedTuple):
    """What backward needs. A tensor that it will not read is None."""

    input: Tensor  # On the library route, y.
    weight: Tensor | None
    bias: Tensor | None
    bn_weight: Tensor | None
    bn_bias: Tensor | None
    sample_scale: Tensor | None
    y: Tensor | None  # On the stored route.
    trace: Tensor | None
    statistics: Tensor


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _new_output(kernels: Kernels, like: Tensor) -> Tensor:
    return like.new_empty_strided(*kernels.output, dtype=kernels.dtype)


def _readable(kernels: Kernels, input: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The operands as our convolution can read them."""
    if kernels.family == "thin":
        return input, weight
    return conform(input, kernels.operands[0]), conform(weight, kernels.operands[1])


def forward(
    kernels: Kernels, call: Call, input: Tensor, weight: Tensor | None, owns_input: bool
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """Returns the output, and y, the trace and the statistics where backward needs them.

    On the library route ``input`` is y, which ``owns_input`` lets the output overwrite.
    """
    y = trace = statistics = workspace = None
    residual = None if call.residual is None else conform(call.residual, kernels.output)
    if weight is None:
        input = conform(input, kernels.output)
    else:
        input, weight = _readable(kernels, input, weight)
    output = input if owns_input and not kernels.needs_grad else _new_output(kernels, input)
    if kernels.needs_grad:
        statistics = input.new_empty(*kernels.statistics_shape, dtype=torch.float32)
        if kernels.route == "stored":
            y = _new_output(kernels, input)
        if kernels.trace == "mask":
            trace = input.new_empty(kernels.mask_bytes, dtype=torch.uint8)
        elif kernels.trace == "pre_activation":
            trace = _new_output(kernels, input)
    if kernels.forward_workspace_bytes:
        workspace = input.new_empty(kernels.forward_workspace_bytes, dtype=torch.uint8)

    scale = call.scale
    sample_scale, scale = (scale.data_ptr(), 1.0) if isinstance(scale, Tensor) else (0, scale)
    output_address = output.data_ptr()
    kernels.plan.forward(
        torch._C._cuda_getCurrentRawStream(kernels.device),
        input.data_ptr(),
        _address(weight),
        _address(call.bias),
        _address(call.bn_weight),
        _address(call.bn_bias),
        _address(call.running_mean),
        _address(call.running_var),
        _address(call.num_batches_tracked),
        sample_scale,
        _address(residual),
        output_address if y is None else y.data_ptr(),
        output_address,
        _address(trace),
        _address(statistics),
        _address(workspace),
        call.eps,
        scale,
        call.activation.slope,
        call.momentum,
    )
    return output, y, trace, statistics


def _packed(vector: Tensor | None) -> Tensor | None:
    return None if vector is None else vector.contiguous()


def backward(
    kernels: Kernels,
    saved: Saved,
    grad_output: Tensor,
    scale: float,
    slope: float,
    needs: tuple[bool, ...],
) -> list[Tensor | None]:
    """The gradients of input, weight, bias, bn_weight, bn_bias and z that ``needs`` asks for.

    Unless the plan fuses the convolution's gradients, y's stands first and the second is None.
    """
    # A saved-tensor hook may hand a tensor back with other strides, so none are taken on trust.
    grad_output = conform(grad_output, kernels.output)
    input, weight = saved.input, saved.weight
    y = input if weight is None else saved.y
    y = None if y is None else conform(y, kernels.output)
    new, channels, dtypes = grad_output.new_empty, kernels.output.shape[1], kernels.vector_dtypes
    results = [
        new(channels, dtype=dtypes[0]) if needs[2] else None,
        new(channels, dtype=dtypes[1]) if needs[3] else None,
        new(channels, dtype=dtypes[2]) if needs[4] else None,
        _new_output(kernels, input) if needs[5] else None,
    ]
    operands = grad_y = grad_input = grad_weight = None
    if weight is not None and (y is None or kernels.fuses_gradients):
        input, weight = _readable(kernels, input, weight)
        if kernels.fuses_gradients:
            grad_input, grad_weight = (
                input.new_empty_strided(*layout, dtype=kernels.dtype) if need else None
                for layout, need in zip(kernels.operands, needs, strict=False)
            )
        operands = _C.Operands(
            input.data_ptr(),
            input.stride(),
            weight.data_ptr(),
            weight.stride(),
            _address(grad_input),
            _address(grad_weight),
            kernels.operands[1].strides,
        )
    if kernels.fuses_gradients:
        if kernels.needs_grad_y and not needs[5]:
            grad_y = _new_output(kernels, input)
    elif y is None:  # It is recomputed, and its gradient takes its place.
        y = _new_output(kernels, input)
        grad_input = grad_y = y if needs[0] or needs[1] else None
    elif needs[0] or needs[1]:
        grad_input = grad_y = _new_output(kernels, input)

    bn_weight, bn_bias, sample_scale = map(_packed, saved[3:6])
    trace = saved.trace
    if trace is not None and kernels.trace == "pre_activation":
        trace = conform(trace, kernels.output)
    workspace = new(kernels.backward_workspace_bytes, dtype=torch.uint8)
    kernels.plan.backward(
        torch._C._cuda_getCurrentRawStream(kernels.device),
        operands,
        grad_output.data_ptr(),
        _address(y),
        _address(trace),
        saved.statistics.data_ptr(),
        _address(bn_weight),
        _address(bn_bias),
        _address(sample_scale),
        workspace.data_ptr(),
        _address(grad_y),
        *map(_address, results),
        scale,
        slope,
    )
    return [grad_input, grad_weight, *results]
