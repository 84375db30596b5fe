"""The reference route: the layer in plain PyTorch operations."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_conv_bn._call import Call
from fused_conv_bn._layout import aligned, dense_layout
from fused_conv_bn._reference import activations, synchronized


def reference_forward(call: Call) -> Tensor:
    """Fit to be traced and transformed."""
    y = _convolve(call, call.input, call.weight)
    normalized = _normalize(call, y, _count_batch(call), _batch_norm)
    activate = functools.partial(activations.value, call.activation, slopes=call.slopes)
    return finish(normalized, call.scale, activate, call.residual, call.residual_after_activation)


def eager_reference_forward(call: Call) -> Tensor:
    """The operations of a plain model, at their speed. A failure leaves the statistics alone."""
    input, weight = call.input, call.weight
    if input.is_cuda and weight is not None:
        input, weight = aligned(input), aligned(weight)
    y = _convolve(call, input, weight)
    if not call.training:
        return _finish_in_place(call, _safe_batch_norm(call, y, 0.0))
    statistics = [(t, t.clone()) for t in (call.running_mean, call.running_var) if t is not None]
    momentum = _count_batch(call)
    try:
        return _finish_in_place(call, _normalize(call, y, momentum, _safe_batch_norm))
    except BaseException:
        for running, before in statistics:
            running.data.copy_(before)
        if call.num_batches_tracked is not None:
            call.num_batches_tracked.sub_(1)
        raise


def finish(
    normalized: Tensor,
    scale: float | Tensor,
    activate: Callable[[Tensor], Tensor],
    residual: Tensor | None,
    residual_after_activation: bool,
    add: Callable[[Tensor, Tensor], Tensor] = torch.add,
) -> Tensor:
    """Everything after BatchNorm. ``add`` joins the residual before the activation."""
    z = normalized
    if isinstance(scale, Tensor) or scale != 1:
        z = (z * scale).to(normalized.dtype)
    if residual is None:
        return activate(z)
    if residual.dtype != z.dtype:
        residual = residual.to(z.dtype)
    return activate(z) + residual if residual_after_activation else activate(add(z, residual))


def _finish_in_place(call: Call, normalized: Tensor) -> Tensor:
    activate = functools.partial(activations.value_in_place, call.activation, slopes=call.slopes)
    residual, after_activation = call.residual, call.residual_after_activation
    if residual is not None and not after_activation and residual.shape != normalized.shape:
        return finish(normalized, call.scale, activate, residual, False)
    return finish(normalized, call.scale, activate, residual, after_activation, Tensor.add_)


def _convolve(call: Call, input: Tensor, weight: Tensor | None) -> Tensor:
    # The ranks exchange moments without the bias.
    bias = None if call.training and call.process_group is not None else call.bias
    if weight is None:
        return input
    convolve: Any = F.conv2d if weight.dim() == 4 else F.conv1d if weight.dim() == 3 else F.conv3d
    y: Tensor = convolve(input, weight, bias, call.stride, call.padding, call.dilation, call.groups)
    return y


def _count_batch(call: Call) -> float:
    """Returns the momentum."""
    if call.training and call.num_batches_tracked is not None:
        call.num_batches_tracked.add_(1)
        if call.momentum is None:
            return 1 / float(call.num_batches_tracked)
    return 0.0 if call.momentum is None else call.momentum


def _normalize(
    call: Call, y: Tensor, momentum: float, batch_norm: Callable[[Call, Tensor, float], Tensor]
) -> Tensor:
    if call.training and call.process_group is not None:
        batch_norm = synchronized.batch_norm
    return batch_norm(call, y, momentum)


def _batch_norm(call: Call, y: Tensor, momentum: float) -> Tensor:
    if y.dim() > 5:  # cuDNN would refuse it.
        return _batch_norm(call, y.flatten(2), momentum).view(y.shape)
    vectors = (call.running_mean, call.running_var, call.bn_weight, call.bn_bias)
    return F.batch_norm(y, *vectors, call.training, momentum, call.eps)


def _safe_batch_norm(call: Call, y: Tensor, momentum: float) -> Tensor:
    """PyTorch's BatchNorm, steered around the inputs on which its kernels go wrong."""
    if y.is_cuda:
        if y.numel() and y.layout == torch.strided and not _suits_cuda(call, y):
            return _native_batch_norm(call, y, momentum)
    elif call.weight is None and y.requires_grad and _misleads_the_cpu(y):
        y = y.clone(memory_format=torch.contiguous_format)
    return _batch_norm(call, y, momentum)


def _misleads_the_cpu(y: Tensor) -> bool:
    """Its backward takes channels_last with odd strides in dimensions of size 1 for NCHW."""
    if y.dim() not in (4, 5) or y.layout != torch.strided or 1 not in y.shape:
        return False
    is_dense = not y.is_contiguous() and y.movedim(1, -1).is_contiguous()
    return is_dense and y.stride() != dense_layout(y.shape, y.dtype, channels_last=True).strides


def _suits_cuda(call: Call, y: Tensor) -> bool:
    """cuDNN's kernels fault on misaligned tensors. The native ones misread strided vectors, and
    their backward fails on a bias without a weight."""
    for vector in (call.bn_weight, call.bn_bias, call.running_mean, call.running_var):
        if vector is not None and (vector.stride() != (1,) or vector.storage_offset()):
            return False
    return not y.storage_offset() and (call.bn_weight is not None or call.bn_bias is None)


def _native_batch_norm(call: Call, y: Tensor, momentum: float) -> Tensor:
    vectors = (call.bn_weight, call.bn_bias, call.running_mean, call.running_var)
    weight, bias, *statistics = (v if v is None else v.flatten().contiguous() for v in vectors)
    if weight is None and bias is not None:
        weight = torch.ones_like(bias)
    mean, variance = statistics
    options = (call.training, momentum, call.eps)
    normalized = torch.native_batch_norm(y, weight, bias, mean, variance, *options)[0]
    for running, updated in zip(vectors[2:], statistics, strict=True):
        if call.training and running is not None and updated is not None:
            running.data.copy_(updated.view(running.shape))
    return normalized
