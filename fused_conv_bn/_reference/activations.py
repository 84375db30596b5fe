"""The activations' values in PyTorch operations."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_conv_bn._activations import Activation

_Formula = Callable[[Tensor, float], Tensor]  # Of z and the slope.

_FORMULAS: dict[str, _Formula] = {
    "none": lambda z, _: z,
    "relu": lambda z, _: F.relu(z),
    "relu6": lambda z, _: F.relu6(z),
    "leaky_relu": lambda z, slope: F.leaky_relu(z, slope),
    "silu": lambda z, _: F.silu(z),
    "hardswish": lambda z, _: F.hardswish(z),
    "gelu": lambda z, _: F.gelu(z),
    "gelu_tanh": lambda z, _: F.gelu(z, approximate="tanh"),
    "mish": lambda z, _: F.mish(z),
    "elu": lambda z, alpha: F.elu(z, alpha),
}


def value(activation: Activation, z: Tensor, slopes: Tensor | None = None) -> Tensor:
    if slopes is not None:
        return F.prelu(z, slopes).to(z.dtype)
    return _FORMULAS[activation.name](z, activation.slope)


# A new tensor can cost a CPU as much as the activation. These are the forms that torch.nn has.
_IN_PLACE: dict[str, _Formula] = {
    "relu": lambda z, _: torch.relu_(z),
    "relu6": lambda z, _: F.hardtanh_(z, 0.0, 6.0),
    "leaky_relu": F.leaky_relu_,
    "silu": lambda z, _: F.silu(z, inplace=True),
    "hardswish": lambda z, _: F.hardswish(z, inplace=True),
}


def value_in_place(activation: Activation, z: Tensor, slopes: Tensor | None = None) -> Tensor:
    """May overwrite ``z``, where autograd would not have to copy it first."""
    name = activation.name
    if name in _IN_PLACE and slopes is None and (name == "relu" or not z.requires_grad):
        return _IN_PLACE[name](z, activation.slope)
    return value(activation, z, slopes)
