"""Allocates what a plan needs and launches it. Everything is allocated before the first launch."""

from typing import NamedTuple

import torch
from torch import Tensor

from fused_conv_bn._call import Call
from fused_conv_bn._layout import ALIGNMENT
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
    return like.new_empty_strided(kernels.shape, kernels.strides, dtype=kernels.dtype)


def _conform(kernels: Kernels, tensor: Tensor) -> Tensor:
    """The tensor itself if the passes can read it, or else a copy that they can."""
    strides, address = tensor.stride(), tensor.data_ptr()
    if address and address % ALIGNMENT == 0 and not tensor.is_neg():
        if strides == kernels.strides or all(
            size == 1 or own == wanted
            for size, own, wanted in zip(kernels.shape, strides, kernels.strides, strict=True)
        ):
            return tensor
    return _new_output(kernels, tensor).copy_(tensor)


def forward(
    kernels: Kernels, call: Call, input: Tensor, owns_input: bool
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """Returns the output, and y, the trace and the statistics where backward needs them.

    On the library route ``input`` is y, which ``owns_input`` lets the output overwrite.
    """
    y = trace = statistics = workspace = None
    residual = None if call.residual is None else _conform(kernels, call.residual)
    if kernels.route == "library":
        input = _conform(kernels, input)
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
        _address(call.weight),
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


def _recompute(kernels: Kernels, saved: Saved, weight: Tensor) -> Tensor:
    """y less its mean, on the routes that did not keep it."""
    centered = _new_output(kernels, weight)
    kernels.plan.recompute(
        torch._C._cuda_getCurrentRawStream(kernels.device),
        saved.input.data_ptr(),
        saved.input.stride(),
        weight.data_ptr(),
        weight.stride(),
        saved.statistics.data_ptr(),
        centered.data_ptr(),
    )
    return centered


def backward(
    kernels: Kernels,
    saved: Saved,
    grad_output: Tensor,
    scale: float,
    slope: float,
    needs: tuple[bool, ...],
) -> list[Tensor | None]:
    """Those of the gradients of y, bias, bn_weight, bn_bias and z that ``needs`` asks for."""
    # A saved-tensor hook may hand a tensor back with other strides, so none are taken on trust.
    grad_output = _conform(kernels, grad_output)
    if saved.weight is None or saved.y is not None:
        y = _conform(kernels, saved.input if saved.y is None else saved.y)
        grad_y = _new_output(kernels, y) if needs[0] else None
    else:
        y = _recompute(kernels, saved, saved.weight)
        grad_y = y if needs[0] else None
    bn_weight, bn_bias, sample_scale = map(_packed, saved[3:6])
    trace = saved.trace
    if trace is not None and kernels.trace == "pre_activation":
        trace = _conform(kernels, trace)
    channels = kernels.shape[1]
    gradients = [
        grad_y,
        y.new_empty(channels, dtype=kernels.vector_dtypes[0]) if needs[1] else None,
        y.new_empty(channels, dtype=kernels.vector_dtypes[1]) if needs[2] else None,
        y.new_empty(channels, dtype=kernels.vector_dtypes[2]) if needs[3] else None,
        _new_output(kernels, y) if needs[4] else None,
    ]
    workspace = y.new_empty(kernels.backward_workspace_bytes, dtype=torch.uint8)
    kernels.plan.backward(
        torch._C._cuda_getCurrentRawStream(kernels.device),
        grad_output.data_ptr(),
        y.data_ptr(),
        _address(trace),
        saved.statistics.data_ptr(),
        _address(bn_weight),
        _address(bn_bias),
        _address(sample_scale),
        workspace.data_ptr(),
        *map(_address, gradients),
        scale,
        slope,
    )
    return gradients
