"""How users name the activations."""

from typing import NamedTuple

from torch import Tensor, nn


class Activation(NamedTuple):
    name: str  # One of kActivationNames, in csrc/python/graph.h.
    slope: float = 0.0  # LeakyReLU's, or ELU's alpha. PReLU is a LeakyReLU with `slopes`.


_BY_NAME = {
    None: Activation("none"),
    "relu": Activation("relu"),
    "relu6": Activation("relu6"),
    "leaky_relu": Activation("leaky_relu", 0.01),
    "silu": Activation("silu"),
    "hardswish": Activation("hardswish"),
    "gelu": Activation("gelu"),
    "mish": Activation("mish"),
    "elu": Activation("elu", 1.0),
}
_PLAIN_MODULES = {
    nn.ReLU: "relu",
    nn.ReLU6: "relu6",
    nn.SiLU: "silu",
    nn.Hardswish: "hardswish",
    nn.Mish: "mish",
    nn.PReLU: "leaky_relu",
}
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
    if type(activation) is nn.ELU:
        return Activation("elu", float(activation.alpha))
    if type(activation) is nn.GELU:
        if activation.approximate in _GELU_FORMS:
            return _GELU_FORMS[activation.approximate]
        raise RuntimeError(
            f"activation's approximate must be 'none' or 'tanh', but got {activation.approximate!r}"
        )
    raise TypeError(
        "activation must be None, a name, or an instance of nn.ReLU, nn.ReLU6, nn.LeakyReLU, "
        f"nn.PReLU, nn.SiLU, nn.Hardswish, nn.GELU, nn.Mish or nn.ELU, but got {activation!r}"
    )


def slopes_of(activation: str | nn.Module | None) -> Tensor | None:
    return activation.weight if type(activation) is nn.PReLU else None
