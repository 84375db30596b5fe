"""PyTorch's convolution, for the library route, and its gradients."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_conv_bn._call import Call, Geometry
from fused_conv_bn._kernels import Kernels
from fused_conv_bn._layout import aligned

_aten_convolution_backward = torch.ops.aten.convolution_backward.default


def convolve(kernels: Kernels, call: Call, weight: Tensor) -> Tensor:
    """Without the bias. That joins BatchNorm's shift, which saves the pass that would add it."""
    if kernels.padded_group_channels:
        operands = call.input.to(kernels.output.dtype), weight.to(kernels.output.dtype)
        output: Tensor = _PaddedGroups.apply(
            *operands, kernels.geometry, kernels.padded_group_channels
        )
        return output
    options: Any = call.stride, call.padding, call.dilation, call.groups
    return torch.conv2d(aligned(call.input), aligned(weight), None, *options)


def convolution_backward(
    grad_y: Tensor, input: Tensor, weight: Tensor, geometry: Geometry, needs: Sequence[bool]
) -> tuple[Tensor | None, Tensor | None]:
    """The gradients of input and weight, where the first two of ``needs`` ask for them."""
    stride, padding, dilation, groups, _ = geometry
    wanted = (needs[0], needs[1], False)
    grad_input, grad_weight, _ = _aten_convolution_backward(
        grad_y,
        aligned(input),
        aligned(weight),
        None,
        stride,
        padding,
        dilation,
        False,
        (0, 0),
        groups,
        wanted,
    )
    return grad_input, grad_weight


def _resize_groups(tensor: Tensor, groups: int, channels: int) -> Tensor:
    """Pads each group of dimension 1 with zeros, or crops it. The result is channels_last."""
    grouped = tensor.movedim(1, -1).unflatten(-1, (groups, -1))
    resized = F.pad(grouped, (0, channels - grouped.shape[-1])).contiguous()
    return resized.flatten(-2).movedim(-1, 1)


def _resize_filters(weight: Tensor, groups: int, channels: int) -> Tensor:
    grouped = weight.movedim(1, -1).unflatten(0, (groups, -1))
    change = channels - weight.shape[1]
    resized = F.pad(grouped, (0, change, 0, 0, 0, 0, 0, change)).contiguous()
    return resized.flatten(0, 1).movedim(-1, 1)


class _PaddedGroups(torch.autograd.Function):
    """A grouped convolution at a width that suits cuDNN. It saves only the unpadded operands."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, geometry: Geometry, padded: int) -> Tensor:
        ctx.save_for_backward(input, weight)
        ctx.geometry, ctx.padded = geometry, padded
        groups = geometry.groups
        operands = _resize_groups(input, groups, padded), _resize_filters(weight, groups, padded)
        output = torch.conv2d(operands[0], operands[1], None, *geometry[:4])
        return _resize_groups(output, groups, weight.shape[1])

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = ctx.saved_tensors
        groups, channels = ctx.geometry.groups, weight.shape[1]
        grad_input, grad_weight = convolution_backward(
            _resize_groups(grad_y, groups, ctx.padded),
            _resize_groups(input, groups, ctx.padded),
            _resize_filters(weight, groups, ctx.padded),
            ctx.geometry,
            ctx.needs_input_grad,
        )
        return (
            None if grad_input is None else _resize_groups(grad_input, groups, channels),
            None if grad_weight is None else _resize_filters(grad_weight, groups, channels),
            None,
            None,
        )
