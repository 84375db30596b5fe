"""The activations: how users name them, and their values and derivatives in PyTorch operations."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Activation(NamedTuple):
    name: str  # A member of _C.Activation.
    slope: float = 0.0


_BY_NAME = {
    None: Activation("none"),
    "relu": Activation("relu"),
    "relu6": Activation("relu6"),
    "leaky_relu": Activation("leaky_relu", 0.01),
    "silu": Activation("silu"),
    "hardswish": Activation("hardswish"),
    "gelu": Activation("gelu"),
}
_PLAIN_MODULES = {nn.ReLU: "relu", nn.ReLU6: "relu6", nn.SiLU: "silu", nn.Hardswish: "hardswish"}
_GELU_FORMS = {"none": Activation("gelu"), "tanh": Activation("gelu_tanh")}


def parse(activation: str | nn.Module | None) -> Activation:
    """Reads the ``activation`` argument. A subclass may compute anything, so it is refused."""
    if activation is None or isinstance(activation, str):
        if activation in _BY_NAME:
            return _BY_NAME[activation]
        names = ", ".join(repr(name) for name in _BY_NAME)
        raise ValueError(f"activation must be one of {names}, but got {activation!r}")
    if type(activation) in _PLAIN_MODULES:
        return _BY_NAME[_PLAIN_MODULES[type(activation)]]
    if type(activation) is nn.LeakyReLU:
        return Activation("leaky_relu", float(activation.negative_slope))
    if type(activation) is nn.GELU:
        if activation.approximate in _GELU_FORMS:
            return _GELU_FORMS[activation.approximate]
        raise RuntimeError(
            f"activation's approximate must be 'none' or 'tanh', but got {activation.approximate!r}"
        )
    raise TypeError(
        "activation must be None, a name, or an instance of nn.ReLU, nn.ReLU6, nn.LeakyReLU, "
        f"nn.SiLU, nn.Hardswish or nn.GELU, but got {activation!r}"
    )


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
}


def value(activation: Activation, z: Tensor) -> Tensor:
    return _FORMULAS[activation.name][0](z, activation.slope)


def derivative(activation: Activation, z: Tensor) -> Tensor:
    return _FORMULAS[activation.name][1](z, activation.slope)
