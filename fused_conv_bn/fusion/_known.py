"""The code whose meaning is known without tracing it. Other packages' is known by name."""

import inspect
import operator
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from fused_conv_bn import _activations, _module_state
from fused_conv_bn._activations import Activation
from fused_conv_bn._torch_compat import OPERATOR_MODULES
from fused_conv_bn.fusion._tracer.nodes import Effect, Node, Place, Role, is_constant, unpack

TIMM_NORM_ACT = "timm.layers.norm_act.BatchNormAct2d.forward"
LAYERS = {
    **{f"torch.nn.modules.conv.Conv{n}d.forward": Role.CONVOLUTION for n in "123"},
    **{f"torch.nn.modules.conv.ConvTranspose{n}d.forward": Role.TRANSPOSED for n in "123"},
    "timm.layers.conv2d_same.Conv2dSame.forward": Role.SAME_CONVOLUTION,
    "torch.nn.modules.batchnorm._BatchNorm.forward": Role.NORM,
    "torch.nn.modules.batchnorm.SyncBatchNorm.forward": Role.NORM,
    TIMM_NORM_ACT: Role.NORM,  # Followed by its children `drop` and `act`.
    # It has one formula for an input that needs a gradient, and another for the rest.
    "detectron2.layers.batch_norm.FrozenBatchNorm2d.forward": Role.FROZEN_NORM,
}
NORM_CLASSES = tuple(_module_state.NORMS)
CONVOLUTION_CLASSES = (*_module_state.CONVOLUTIONS, *_module_state.TRANSPOSED)

# Of PyTorch's own modules, the trace looks into these and calls the rest.
TRANSPARENT_MODULES = (
    *(nn.Identity, nn.Sequential),
    *(nn.ReLU, nn.Hardtanh, nn.LeakyReLU, nn.SiLU, nn.Hardswish, nn.GELU, nn.Mish, nn.ELU),
)
UPSAMPLERS = (nn.Upsample, nn.UpsamplingNearest2d, nn.UpsamplingBilinear2d)
EFFECTLESS_MODULES = (
    *(nn.AvgPool2d, nn.MaxPool2d, nn.AdaptiveAvgPool2d),
    *(*UPSAMPLERS, nn.ZeroPad2d, nn.PReLU),
)
CONCATENATIONS = (torch.cat, torch.concat)
CHUNKS, SPLITS = (torch.chunk, "chunk"), (torch.split, "split")
EFFECTLESS_CALLS = (
    *(operator.add, operator.sub, operator.mul, operator.truediv, operator.floordiv),
    *(operator.getitem, getattr, "size", "contiguous", "clone"),
    *(*CONCATENATIONS, *CHUNKS, *SPLITS, unpack),
    *(F.pad, F.avg_pool2d, F.max_pool2d, F.interpolate),
)


def is_pytorchs(function: Callable[..., Any]) -> bool:
    """Whether it is an operator, which runs none of the user's code."""
    module = getattr(function, "__module__", None) or ""
    if isinstance(function, FunctionType):  # A patch may have taken over its name.
        module = function.__globals__.get("__name__", "")
    return not isinstance(function, type) and (
        module in OPERATOR_MODULES or module.startswith("torch._C")
    )


def asks_for_compiler(function: Callable[..., Any]) -> bool:
    """Whether it is torch.compiler.is_compiling, or one of that function's older names."""
    if not isinstance(function, FunctionType):
        return False
    return function.__name__ == "is_compiling" and function.__module__.startswith("torch.")


def autograd_function(function: Any) -> Any:
    """The class whose ``apply`` this is, if that runs nothing but ``forward(ctx, ...)``."""
    stock: Any = torch.autograd.Function
    kind: Any = getattr(function, "__self__", None)
    if not isinstance(kind, type(stock)) or function != kind.apply:
        return None
    if inspect.getattr_static(kind, "apply") is not inspect.getattr_static(stock, "apply"):
        return None
    is_plain = isinstance(kind.forward, FunctionType) and kind.setup_context is stock.setup_context
    return kind if is_plain else None


def callee_of(node: Node) -> Any:
    """Its target, or the class of the module that it calls."""
    return type(node.target.module) if isinstance(node.target, Place) else node.target


def is_plain_call(node: Node) -> bool:
    """Of a module, on one value. The trace gives it no effect only where guards rule out hooks."""
    has_one_value = len(node.args) == 1 and isinstance(node.args[0], Node) and not node.kwargs
    return node.effect is Effect.NONE and has_one_value


def arguments_of(node: Node, *names: str, **defaults: Any) -> dict[str, Any] | None:
    """By name, for a call of a function with these parameters. None unless they bind."""
    order = (*names, *defaults)
    given = dict(zip(order, node.args, strict=False)) | node.kwargs
    has_all = len(given) == len(node.args) + len(node.kwargs)
    return defaults | given if has_all and set(names) <= set(given) <= set(order) else None


def is_stock(module: nn.Module) -> bool:
    return type(module).__module__.startswith("torch.nn.modules.")


class StochasticDepth(NamedTuple):
    survival: float
    rescales: bool
    per_sample: bool


def _torchvision_depth(
    input: Any, p: float, mode: str, training: bool = True
) -> StochasticDepth | None:
    if not 0 <= p <= 1 or mode not in ("row", "batch"):
        raise ValueError("stochastic depth has a bad setting")
    return StochasticDepth(1.0 - p, p < 1, mode == "row") if training and p != 0 else None


def _timm_depth(
    x: Any, drop_prob: float = 0.0, training: bool = False, scale_by_keep: bool = True
) -> StochasticDepth | None:
    if drop_prob == 0 or not training:
        return None
    return StochasticDepth(1 - drop_prob, drop_prob < 1 and scale_by_keep, True)


# Each takes its function's arguments, and returns None where that returns its input.
STOCHASTIC_DEPTHS: dict[str, Callable[..., StochasticDepth | None]] = {
    "torchvision.ops.stochastic_depth.stochastic_depth": _torchvision_depth,
    "timm.layers.drop.drop_path": _timm_depth,
}


class Applied(NamedTuple):
    activation: Activation
    in_place: bool
    prelu: Place | None = None

    @property
    def saves_output(self) -> bool:
        name = self.activation.name
        return name == "relu" or (name in ("leaky_relu", "elu") and self.in_place)


def _plain(name: str, always_in_place: bool = False) -> Callable[..., Applied]:
    return lambda inplace=always_in_place: Applied(Activation(name), inplace)


def _leaky_relu(negative_slope: float = 0.01, inplace: bool = False) -> Applied:
    return Applied(Activation("leaky_relu", float(negative_slope)), inplace)


def _elu(alpha: float = 1.0, inplace: bool = False) -> Applied:
    return Applied(Activation("elu", float(alpha)), inplace)


def _hardtanh(min_val: float = -1, max_val: float = 1, inplace: bool = False) -> Applied | None:
    return Applied(Activation("relu6"), inplace) if (min_val, max_val) == (0, 6) else None


def _gelu(*, approximate: str = "none") -> Applied:
    return Applied(_activations.parse(nn.GELU(approximate)), False)


def swish(input: torch.Tensor) -> torch.Tensor:
    """With the roundings of the two operations that it stands for."""
    return input * input.sigmoid()


# Each takes its function's arguments after the first.
_ACTIVATIONS: dict[Any, Callable[..., Applied | None]] = {
    **dict.fromkeys((F.relu, torch.relu, "relu"), _plain("relu")),
    **dict.fromkeys((torch.relu_, "relu_"), _plain("relu", True)),
    F.relu6: _plain("relu6"),
    **dict.fromkeys((F.silu, swish), _plain("silu")),
    F.hardswish: _plain("hardswish"),
    F.leaky_relu: _leaky_relu,
    F.hardtanh: _hardtanh,
    F.gelu: _gelu,
    F.mish: _plain("mish"),
    F.elu: _elu,
}


def activation_of(node: Node) -> Applied | None:
    if isinstance(node.target, Place) and callee_of(node) is nn.PReLU:
        applied = Applied(Activation("leaky_relu"), False, node.target)
        return applied if is_plain_call(node) else None
    read = _ACTIVATIONS.get(node.target)
    if read is None or not is_constant((node.args[1:], node.kwargs)):
        return None
    try:
        return read(*node.args[1:], **node.kwargs)
    except (TypeError, ValueError, RuntimeError):  # The call itself will say what is wrong.
        return None


SIGMOIDS = (nn.Sigmoid, torch.sigmoid, F.sigmoid, "sigmoid")
ADDS = (operator.add, torch.add, "add", operator.iadd, "add_")
PRODUCTS = (operator.mul, torch.mul, "mul", operator.imul, "mul_")
QUOTIENTS = (operator.truediv, torch.div, "div", operator.itruediv, "div_")
IN_PLACE = (*ADDS[3:], *PRODUCTS[3:], *QUOTIENTS[3:])
