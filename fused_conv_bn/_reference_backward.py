"""The layer's gradients in differentiable PyTorch operations.

It serves double backward and gradients that the kernels cannot read, such as batched ones, and it
is the tests' second opinion of the fused backward. It starts again from the layer's inputs: a saved
``y`` or saved statistics would be constants to autograd, and the second order silently wrong.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fused_conv_bn import _activations
from fused_conv_bn._activations import Activation
from fused_conv_bn._call import Geometry
from fused_conv_bn._layout import aligned
from fused_conv_bn._library import convolution_backward


class Layer(NamedTuple):
    """What the gradients depend on. With no ``weight``, ``input`` is y."""

    input: Tensor
    weight: Tensor | None
    geometry: Geometry | None
    bias: Tensor | None
    bn_weight: Tensor | None
    bn_bias: Tensor | None
    frozen: Tensor | None  # (C, 2): running mean less the bias, and rstd. None: batch statistics.
    eps: float
    scale: float | Tensor
    activation: Activation
    residual_after_activation: bool
    derivative: Tensor | None  # The activation's, where a residual went into it.


class Gradients(NamedTuple):
    input: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    bn_weight: Tensor | None
    bn_bias: Tensor | None
    residual: Tensor | None


def backward(
    layer: Layer, grad_output: Tensor, grad_z: Tensor | None, needs: tuple[bool, ...]
) -> Gradients:
    """``grad_z`` is a further gradient of the activation's input; ``needs`` is as ``Gradients``."""
    y = layer.input
    if layer.weight is not None and layer.geometry is not None:
        with torch.autocast(y.device.type, enabled=False):
            y = torch.conv2d(aligned(y), aligned(layer.weight), None, *layer.geometry[:4])
    y = y.to(torch.promote_types(y.dtype, torch.float32))
    axes, per_channel = [0, *range(2, y.dim())], (-1, *[1] * (y.dim() - 2))

    def spread(vector: Tensor | None, absent: float) -> Tensor | float:
        return absent if vector is None else vector.to(y.dtype).reshape(per_channel)

    if layer.frozen is None:
        centered = y - y.mean(axes, keepdim=True)
        rstd = torch.rsqrt(centered.square().mean(axes, keepdim=True) + layer.eps)
    else:
        centered = y - spread(layer.frozen[:, 0], 0)
        if layer.bias is not None:  # Its value is in the mean already; this is for its gradient.
            centered = centered + spread(layer.bias - layer.bias.detach(), 0)
        rstd = layer.frozen[:, 1].reshape(per_channel)
    normalized, gamma = centered * rstd, spread(layer.bn_weight, 1)

    derivative = layer.derivative
    if derivative is None:
        z = layer.scale * (normalized * gamma + spread(layer.bn_bias, 0))
        derivative = _activations.derivative(layer.activation, z)
    g = grad_output.to(y.dtype) * derivative
    if grad_z is not None:
        g = g + grad_z
    h = g * layer.scale
    grad_bn_bias, grad_bn_weight = h.sum(axes), (h * normalized).sum(axes)
    if layer.frozen is None:
        sums = spread(grad_bn_bias, 0) + normalized * spread(grad_bn_weight, 0)
        grad_y = gamma * rstd * (h - sums / (y.numel() // y.shape[1]))
        grad_bias = torch.zeros_like(grad_bn_bias)
    else:
        grad_y = gamma * rstd * h
        grad_bias = grad_y.sum(axes)

    grad_y = grad_y.to(layer.input.dtype)
    of_convolution: tuple[Tensor | None, Tensor | None] = (grad_y, None)
    if layer.weight is not None and layer.geometry is not None and any(needs[:2]):
        of_convolution = convolution_backward(
            grad_y, layer.input, layer.weight, layer.geometry, needs
        )
    grad_residual = grad_output if layer.residual_after_activation else g
    gradients = (*of_convolution, grad_bias, grad_bn_weight, grad_bn_bias, grad_residual)
    return Gradients(
        *(grad if need else None for grad, need in zip(gradients, needs, strict=False))
    )
