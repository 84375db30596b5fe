"""The activations' values and derivatives in PyTorch operations."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_conv_bn._activations import Activation


def _silu_derivative(z: Tensor, _: float) -> Tensor:
    gate = torch.sigmoid(z)
    return gate * (1 + z * (1 - gate))


def _gelu_derivative(z: Tensor, _: float) -> Tensor:
    density = torch.exp(-z * z / 2) / math.sqrt(2 * math.pi)
    return (1 + torch.erf(z / math.sqrt(2))) / 2 + z * density


def _gelu_tanh_derivative(z: Tensor, _: float) -> Tensor:
    linear, cubic = math.sqrt(8 / math.pi), 0.044715
    gate = torch.sigmoid(linear * z * (1 + cubic * z * z))
    return gate * (1 + z * (1 - gate) * linear * (1 + 3 * cubic * z * z))


def _mish_derivative(z: Tensor, _: float) -> Tensor:
    gate = torch.tanh(F.softplus(z))
    return gate + z * torch.sigmoid(z) * (1 - gate * gate)


_Formula = Callable[[Tensor, float], Tensor]

# name: (value, derivative), each of (z, slope)
_FORMULAS: dict[str, tuple[_Formula, _Formula]] = {
    "none": (lambda z, _: z, lambda z, _: torch.ones_like(z)),
    "relu": (lambda z, _: F.relu(z), lambda z, _: (~(z <= 0)).to(z.dtype)),
    "relu6": (lambda z, _: F.relu6(z), lambda z, _: (~((z <= 0) | (z >= 6))).to(z.dtype)),
    "leaky_relu": (
        lambda z, slope: F.leaky_relu(z, slope),
        lambda z, slope: torch.where(z > 0, 1.0, torch.full_like(z, slope)),
    ),
    "silu": (lambda z, _: F.silu(z), _silu_derivative),
    "hardswish": (
        lambda z, _: F.hardswish(z),
        lambda z, _: torch.where(z <= -3, 0.0, torch.where(z < 3, z / 3 + 0.5, 1.0)),
    ),
    "gelu": (lambda z, _: F.gelu(z), _gelu_derivative),
    "gelu_tanh": (lambda z, _: F.gelu(z, approximate="tanh"), _gelu_tanh_derivative),
    "mish": (lambda z, _: F.mish(z), _mish_derivative),
    "elu": (
        lambda z, alpha: F.elu(z, alpha),
        lambda z, alpha: torch.where(z <= 0, alpha * z.clamp(max=0).exp(), 1.0),
    ),
}


def value(activation: Activation, z: Tensor, slopes: Tensor | None = None) -> Tensor:
    if slopes is not None:
        return F.prelu(z, slopes).to(z.dtype)
    return _FORMULAS[activation.name][0](z, activation.slope)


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


def derivative(activation: Activation, z: Tensor) -> Tensor:
    return _FORMULAS[activation.name][1](z, activation.slope)
