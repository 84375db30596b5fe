"""The reference route: the layer in plain PyTorch operations."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_conv_bn import _activations, _synchronized
from fused_conv_bn._activations import Activation
from fused_conv_bn._call import Call
from fused_conv_bn._layout import aligned, memory_format_of

_STATE = ("running_mean", "running_var", "num_batches_tracked")


def forward(call: Call) -> Tensor:
    """Fit to be traced and transformed."""
    return _finish(call, _normalize(call, _convolve(call), _batch_norm))


def forward_eagerly(call: Call) -> Tensor:
    """Works on copies of the running statistics, so that any failure leaves them as they were."""
    if call.weight is not None:
        call = call._replace(input=aligned(call.input), weight=aligned(call.weight))
    originals = {name: getattr(call, name) for name in _STATE if getattr(call, name) is not None}
    copies = {name: tensor.clone() for name, tensor in originals.items()} if call.training else {}
    output = _finish(call, _normalize(call._replace(**copies), _convolve(call), _safe_batch_norm))
    for name, copy in copies.items():
        originals[name].data.copy_(copy)  # As in PyTorch, the version counter does not move.
    return output


def finish(
    normalized: Tensor,
    scale: float | Tensor,
    activation: Activation,
    residual: Tensor | None,
    residual_after_activation: bool,
) -> Tensor:
    """Everything after BatchNorm."""
    z = normalized
    if isinstance(scale, Tensor) or scale != 1:
        z = (z * scale).to(normalized.dtype)
    if residual is None:
        return _activations.value(activation, z)
    if residual_after_activation:
        return _activations.value(activation, z) + residual.to(z.dtype)
    return _activations.value(activation, z + residual.to(z.dtype))


def _finish(call: Call, normalized: Tensor) -> Tensor:
    return finish(
        normalized, call.scale, call.activation, call.residual, call.residual_after_activation
    )


def _convolve(call: Call) -> Tensor:
    if call.training and call.process_group is not None:  # The ranks exchange moments without it.
        call = call._replace(bias=None)
    if call.weight is None:
        if call.bias is None:
            return call.input
        # The library route has convolved already, without the bias.
        return call.input + call.bias.to(call.input.dtype)[:, None, None]
    return F.conv2d(
        call.input, call.weight, call.bias, call.stride, call.padding, call.dilation, call.groups
    )


def _normalize(
    call: Call, y: Tensor, batch_norm: Callable[[Call, Tensor, float], Tensor]
) -> Tensor:
    momentum = call.momentum
    if call.training and call.num_batches_tracked is not None:
        call.num_batches_tracked.add_(1)
        if momentum is None:
            momentum = 1 / float(call.num_batches_tracked)
    if call.training and call.process_group is not None:
        batch_norm = _synchronized.batch_norm
    return batch_norm(call, y, 0.0 if momentum is None else momentum)


def _batch_norm(call: Call, y: Tensor, momentum: float) -> Tensor:
    vectors = (call.running_mean, call.running_var, call.bn_weight, call.bn_bias)
    return F.batch_norm(y, *vectors, call.training, momentum, call.eps)


def _safe_batch_norm(call: Call, y: Tensor, momentum: float) -> Tensor:
    """PyTorch's BatchNorm, steered around the inputs on which its kernels go wrong."""
    if y.numel() == 0 or y.layout != torch.strided:
        return _batch_norm(call, y, momentum)
    if y.is_cuda:
        # cuDNN's faults on misaligned tensors. The native one misreads strided vectors, and its
        # backward fails on a bias without a weight.
        vectors = (call.bn_weight, call.bn_bias, call.running_mean, call.running_var)
        weight, bias, mean, variance = (
            v if v is None else v.flatten().contiguous() for v in vectors
        )
        if weight is None and bias is not None:
            weight = torch.ones_like(bias)
        options = (call.training, momentum, call.eps)
        return torch.native_batch_norm(y, weight, bias, mean, variance, *options)[0]
    if y.dim() < 4:
        return _batch_norm(call, y, momentum)
    # The CPU's channels_last kernels lose accuracy at a large mean, and take some strides of size-1
    # dimensions for the wrong layout. A 3D tensor never reaches them.
    normalized = _batch_norm(call, y.flatten(2).contiguous(), momentum).view(y.shape)
    return normalized.clone(memory_format=memory_format_of(y))
