"""Runs one chain as a fused layer, with its modules' tensors, modes and settings of the moment."""

from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from fused_conv_bn import _checks, _dispatch
from fused_conv_bn._activations import Activation
from fused_conv_bn._call import Call
from fused_conv_bn.fusion._known import StochasticDepth
from fused_conv_bn.modules import _batch_norm_state, _padded, _weight_and_bias

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class Recipe(NamedTuple):
    """What the trace fixed."""

    same_padding: bool
    frozen_eps: float | None
    scale: float
    stochastic_depth: StochasticDepth | None
    activation: Activation
    residual_after_activation: bool
    residual_is_left: bool


def run(recipe: Recipe, conv: Any, norm: Any, input: Any, residual: Any = None) -> Tensor | None:
    """Returns None, having done nothing, where the result might not be the unfused one."""
    if type(input) is not Tensor or input.dim() != 4:
        return None
    same_padding, eps, constant, depth, activation, after_activation, residual_is_left = recipe
    group = None
    if eps is None:
        eps = norm.eps
        bn_weight, bn_bias = _weight_and_bias(norm)
        mean, variance, counter, training, momentum = _batch_norm_state(norm)
        if isinstance(norm, nn.SyncBatchNorm) and norm.training:
            group = _process_group(norm)
    else:
        buffers = norm._buffers
        bn_weight, bn_bias = buffers["weight"], buffers["bias"]
        mean, variance = buffers["running_mean"], buffers["running_var"]
        counter, training, momentum = None, False, 0.0
        if not _acts_as_batch_norm(input, conv, bn_weight, bn_bias, mean, variance):
            return None
    if eps <= 0 or (residual is not None and residual.dtype != _output_dtype(input, conv)):
        return None

    scale: float | Tensor = constant
    if depth is not None:
        scale = _survivors(depth, input, _output_dtype(input, conv))
        scale = scale if constant == 1 else scale.float() * constant
    if conv is None:
        weight = bias = None
        stride, padding, dilation, groups = 1, 0, 1, 1
    else:
        weight, bias = _weight_and_bias(conv)
        stride, dilation, groups = conv.stride, conv.dilation, conv.groups
        input, padding = _same_padded(conv, weight, input) if same_padding else _padded(conv, input)
    output = _dispatch.run(
        Call(input, weight, bias, bn_weight, bn_bias, mean, variance, eps, scale, training,
             momentum, stride, padding, dilation, groups, activation, residual, after_activation,
             counter, group)
    )  # fmt: skip
    if residual_is_left and residual.is_contiguous() != output.is_contiguous():
        return _laid_out_like(residual, output)
    return output


def _laid_out_like(left: Tensor, total: Tensor) -> Tensor:
    """A sum takes its left operand's memory format, and a later ``view`` may rely on that."""
    if left.shape != total.shape or left.dim() != 4:
        return total
    channels_last = left.stride(1) == 1 and left.shape[1] > 1
    memory_format = torch.channels_last if channels_last else torch.contiguous_format
    return total.contiguous(memory_format=memory_format)


def _output_dtype(input: Tensor, conv: nn.Module | None) -> torch.dtype:
    if conv is None or input.dtype == torch.float64:
        return input.dtype
    return _checks.autocast_dtype("cuda" if input.is_cuda else input.device.type) or input.dtype


def _acts_as_batch_norm(input: Tensor, conv: nn.Module | None, *vectors: Tensor) -> bool:
    """A frozen norm's arithmetic promotes dtypes and differentiates its statistics."""
    dtype, (weight, bias, mean, variance) = _output_dtype(input, conv), vectors
    if mean.requires_grad or variance.requires_grad:
        return False
    if not weight.dtype == bias.dtype == mean.dtype == variance.dtype:
        return False
    return weight.dtype == dtype or (
        weight.dtype == torch.float32 and dtype == _checks.autocast_dtype(input.device.type)
    )


def _process_group(norm: nn.SyncBatchNorm) -> "ProcessGroup | None":
    if not (dist.is_available() and dist.is_initialized()):
        return None
    group = norm.process_group or dist.group.WORLD
    return group if dist.get_world_size(group) > 1 else None


def _survivors(depth: StochasticDepth, input: Tensor, dtype: torch.dtype) -> Tensor:
    """Draws what torchvision and timm draw."""
    batch = input.shape[0]
    noise = input.new_empty((batch if depth.per_sample else 1, 1, 1, 1), dtype=dtype)
    noise = noise.bernoulli_(depth.survival)
    if depth.rescales:
        noise = noise.div_(depth.survival)
    return noise if depth.per_sample else noise.repeat(batch, 1, 1, 1)


def _same_padded(conv: nn.Conv2d, weight: Tensor, input: Tensor) -> tuple[Tensor, Any]:
    """TensorFlow's padding, which depends on the input's size and is larger at the far side."""
    totals = []
    for axis in (0, 1):
        size, stride = input.shape[2 + axis], conv.stride[axis]
        window = (weight.shape[2 + axis] - 1) * conv.dilation[axis] + 1
        totals.append(max((size - 1) // stride * stride + window - size, 0))
    rows, columns = totals
    if rows % 2 or columns % 2:
        input = F.pad(input, (0, columns % 2, 0, rows % 2))
    return input, (rows // 2, columns // 2)
