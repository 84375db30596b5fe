"""Runs one chain alone, with its modules' tensors, modes and settings of the moment."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from fused_conv_bn import _checks
from fused_conv_bn._activations import Activation
from fused_conv_bn._call import Call, Pair
from fused_conv_bn._layout import Layout
from fused_conv_bn._module_state import batch_norm_state, padded, weight_and_bias
from fused_conv_bn._runtime import dispatch, gate
from fused_conv_bn._torch_compat import surely_equal
from fused_conv_bn.fusion._known import StochasticDepth

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


# How the residual joins: `z += residual`, `z + residual` or `residual + z`.
Add = Literal["in_place", "right", "left"]


class Recipe(NamedTuple):
    """What the trace fixed."""

    same_padding: bool
    frozen_eps: float | None
    scale: float
    stochastic_depth: StochasticDepth | None
    activation: Activation
    residual_after_activation: bool
    add: Add | None
    ranks: tuple[int, ...] = (4,)  # Of the inputs that its modules take.
    is_transposed: bool = False


def run(
    recipe: Recipe, prelu: Any, conv: Any, norm: Any, input: Any, residual: Any = None
) -> Tensor | None:
    """Returns None, having done nothing, where the modules' own code is safer or as fast."""
    if type(input) is not Tensor:
        return None
    # All ranks must send the same messages, whatever runs there.
    if not gate.may_reach_kernels(input) and not isinstance(norm, nn.SyncBatchNorm):
        return None
    if input.dim() not in recipe.ranks:
        return None
    state = norm_state(recipe, conv, norm, input)
    if state is None:
        return None
    bn_weight, bn_bias, mean, variance, eps, training, momentum, counter = state
    group = _process_group(norm) if isinstance(norm, nn.SyncBatchNorm) and norm.training else None

    source = input
    if conv is None:
        weight = bias = None
        stride, padding, dilation, groups = 1, 0, 1, 1
    else:
        weight, bias = weight_and_bias(conv)
        stride, dilation, groups = conv.stride, conv.dilation, conv.groups
        if isinstance(weight, Tensor) and weight.dim() != input.dim():
            return None
        input, padding = (
            _same_padded(conv, weight, input) if recipe.same_padding else padded(conv, input)
        )
    if residual is not None:  # PyTorch's own add promotes, broadcasts or refuses any other.
        if residual.dtype != output_dtype(source, conv) or residual.layout != torch.strided:
            return None
        shape = _output_shape(input, weight, stride, padding, dilation)
        if shape is None or not surely_equal(residual.shape, shape):
            return None

    scale: float | Tensor = recipe.scale
    if recipe.stochastic_depth is not None:
        scale = drawn_scale(recipe, source, source.shape, output_dtype(source, conv))
    output = dispatch.run_for(
        norm,
        Call(input, weight, bias, bn_weight, bn_bias, mean, variance, eps, scale, training,
             momentum, stride, padding, dilation, groups, recipe.activation, residual,
             recipe.residual_after_activation, counter, group, prelu and prelu.weight)
    )  # fmt: skip
    if residual is None or recipe.add == "in_place":
        return output
    return _laid_out_as_sum(recipe, output, residual)


def norm_state(recipe: Recipe, conv: Any, norm: Any, input: Tensor) -> tuple[Any, ...] | None:
    """Its weight, bias, running mean and variance, eps, training flag, momentum and counter."""
    eps = recipe.frozen_eps
    if eps is None:
        eps = norm.eps
        weight, bias = weight_and_bias(norm)
        mean, variance, counter, training, momentum = batch_norm_state(norm)
    else:
        buffers = norm._buffers
        weight, bias = buffers["weight"], buffers["bias"]
        mean, variance = buffers["running_mean"], buffers["running_var"]
        counter, training, momentum = None, False, 0.0
        if not _acts_as_batch_norm(input, conv, weight, bias, mean, variance):
            return None
    return None if eps <= 0 else (weight, bias, mean, variance, eps, training, momentum, counter)


def _output_shape(
    input: Tensor, weight: Tensor | None, stride: Any, padding: Any, dilation: Any
) -> tuple[int, ...] | None:
    """None unless the settings have the forms that a convolution's constructor gives them."""
    if weight is None:
        return input.shape
    sizes = list(input.shape[2:])
    try:
        for axis in range(0 if padding == "same" else len(sizes)):
            both_sides = 0 if padding == "valid" else 2 * padding[axis]
            window = dilation[axis] * (weight.shape[2 + axis] - 1) + 1
            sizes[axis] = (sizes[axis] + both_sides - window) // stride[axis] + 1
    except (TypeError, ValueError, IndexError, ZeroDivisionError):
        return None
    return input.shape[0], weight.shape[0], *sizes


def _laid_out_as_sum(recipe: Recipe, total: Tensor, residual: Tensor) -> Tensor:
    if torch.compiler.is_compiling():
        left, right = (residual, total) if recipe.add == "left" else (total, residual)
        alike = surely_equal(left.stride(), total.stride())
        return total if alike else torch.empty_like(left + right).copy_(total)
    strides = output_strides(recipe, Layout.of(total), residual.stride())
    if strides == total.stride():
        return total
    return total.new_empty_strided(total.shape, strides).copy_(total)


def output_strides(recipe: Recipe, own: Layout, residual: tuple[int, ...]) -> tuple[int, ...]:
    """Those of PyTorch's sum, on which a later ``view`` may rely."""
    if recipe.add == "in_place":
        return own.strides
    both = (residual, own.strides) if recipe.add == "left" else (own.strides, residual)
    return _sum_strides(own.shape, *both)


@functools.lru_cache(maxsize=1024)
def _sum_strides(shape: tuple[int, ...], *strides: tuple[int, ...]) -> tuple[int, ...]:
    left, right = (torch.empty_strided(shape, each, device="meta") for each in strides)
    for memory_format in (torch.contiguous_format, torch.channels_last, torch.channels_last_3d):
        if all(operand.is_contiguous(memory_format=memory_format) for operand in (left, right)):
            return torch.empty_like(left, memory_format=memory_format).stride()
    return (left + right).stride()


def output_dtype(input: Tensor, conv: nn.Module | None) -> torch.dtype:
    if conv is None or input.dtype == torch.float64:
        return input.dtype
    return _checks.autocast_dtype("cuda" if input.is_cuda else input.device.type) or input.dtype


def _acts_as_batch_norm(input: Tensor, conv: nn.Module | None, *vectors: Tensor) -> bool:
    """A frozen norm's arithmetic promotes dtypes and differentiates its statistics."""
    dtype, (weight, bias, mean, variance) = output_dtype(input, conv), vectors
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


def drawn_scale(recipe: Recipe, like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Draws what torchvision and timm draw for stochastic depth."""
    depth, batch, ones = recipe.stochastic_depth, shape[0], (1,) * (len(shape) - 1)
    assert depth is not None
    noise = like.new_empty((batch if depth.per_sample else 1, *ones), dtype=dtype)
    noise = noise.bernoulli_(depth.survival)
    if depth.rescales:
        noise = noise.div_(depth.survival)
    noise = noise if depth.per_sample else noise.repeat(batch, *ones)
    return noise if recipe.scale == 1 else noise.float() * recipe.scale


def same_padding(conv: nn.Conv2d, weight: Tensor, input: Tensor) -> tuple[Pair, Pair]:
    """TensorFlow's, which depends on the input's size: both sides', and the far side's extra."""
    totals = []
    for axis in (0, 1):
        size, stride = input.shape[2 + axis], conv.stride[axis]
        window = (weight.shape[2 + axis] - 1) * conv.dilation[axis] + 1
        totals.append(max((size - 1) // stride * stride + window - size, 0))
    rows, columns = totals
    return (rows // 2, columns // 2), (rows % 2, columns % 2)


def _same_padded(conv: nn.Conv2d, weight: Tensor, input: Tensor) -> tuple[Tensor, Any]:
    padding, (rows, columns) = same_padding(conv, weight, input)
    return F.pad(input, (0, columns, 0, rows)) if rows or columns else input, padding
