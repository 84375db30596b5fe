"""What makes a module plain, so that a layer may stand in for it, and what it holds right now."""

from collections.abc import Callable, Mapping
from inspect import isbuiltin
from types import FunctionType
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
TENSORS = ("weight", "bias", "running_mean", "running_var")
STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def origin(function: Callable[..., Any]) -> str:
    """Where a function was written. A wrapper that took over its name does not pass for it."""
    if not isinstance(function, FunctionType) or hasattr(function, "__wrapped__"):
        return ""
    return f"{function.__globals__.get('__name__')}.{function.__qualname__}"


def _stock(owner: Any, *names: str) -> dict[str, Any]:
    """PyTorch's own functions of these names, or None for one that has been patched already."""
    functions = {name: getattr(owner, name) for name in names}
    return {
        name: function if isbuiltin(function) or origin(function).startswith("torch.nn.") else None
        for name, function in functions.items()
    }


# A module is plain while it has no hooks and all of these are PyTorch's: the methods that lead to
# `forward`, those that a layer's `forward` calls, and the function that does the layer's work.
CALL_METHODS = _stock(nn.Module, "__call__", "_call_impl")
CONVOLUTIONS = {nn.Conv1d: "conv1d", nn.Conv2d: "conv2d", nn.Conv3d: "conv3d"}
TRANSPOSED = {getattr(nn, f"ConvTranspose{n}d"): f"conv_transpose{n}d" for n in (1, 2, 3)}
# With the ranks of the inputs that each takes and the kernels do too.
NORMS = {
    nn.BatchNorm1d: (2, 3),
    nn.BatchNorm2d: (4,),
    nn.BatchNorm3d: (5,),
    nn.SyncBatchNorm: (2, 3, 4, 5),
}
HELPERS: dict[type, dict[str, Any]] = {
    **{kind: _stock(kind, "_conv_forward") for kind in CONVOLUTIONS},
    **{kind: _stock(kind, "_output_padding") for kind in TRANSPOSED},
    **{kind: _stock(kind, "_check_input_dim") for kind in NORMS},
}
FUNCTIONS: dict[type, dict[str, Any]] = {
    **{kind: _stock(F, name) for kind, name in (CONVOLUTIONS | TRANSPOSED).items()},
    **{kind: _stock(F, "batch_norm") for kind in NORMS},
    nn.ReLU: _stock(F, "relu"),
    nn.ReLU6: _stock(F, "hardtanh"),
    nn.LeakyReLU: _stock(F, "leaky_relu"),
    nn.SiLU: _stock(F, "silu"),
    nn.Hardswish: _stock(F, "hardswish"),
    nn.GELU: _stock(F, "gelu"),
    nn.Mish: _stock(F, "mish"),
    nn.ELU: _stock(F, "elu"),
    nn.PReLU: _stock(F, "prelu"),
}
FORWARDS = {kind: _stock(kind, "forward") for kind in FUNCTIONS}


def _patched(module: nn.Module, methods: dict[str, Any]) -> str | None:
    """The first of the methods that the module or its class has replaced."""
    for name, function in methods.items():
        if name in module.__dict__ or getattr(type(module), name) is not function:
            return name
    return None


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def call_obstacle(module: nn.Module, allows_hooks: bool = False) -> str | None:
    """Why calling the module may do more than call its ``forward``."""
    if name := _patched(module, CALL_METHODS):
        return f"it has a {name} of its own"
    if module._compiled_call_impl is not None:
        return "it is compiled"
    return "it has a hook" if has_hooks(module) and not allows_hooks else None


def forward_obstacle(module: nn.Module, kind: type) -> str | None:
    """Why ``kind.forward`` may do something else for this module than the layer would."""
    if name := _patched(module, HELPERS.get(kind, {})):
        return f"calls a {name} of its own"
    for name, function in FUNCTIONS[kind].items():
        if getattr(F, name) is not function:
            return f"calls F.{name}, which has been patched"
    own: Any = type(module)
    if own is not kind and (
        any(hasattr(own, name) for name in TENSORS)
        or own.__getattribute__ is not object.__getattribute__
        or own.__getattr__ is not nn.Module.__getattr__
    ):
        return "takes a parametrized or computed tensor"
    return None


def is_plain(module: nn.Module, kind: type) -> bool:
    """Whether calling the module would do what PyTorch's ``kind`` does, and nothing more."""
    return isinstance(module, kind) and not (
        _patched(module, FORWARDS[kind]) or call_obstacle(module) or forward_obstacle(module, kind)
    )


def members(module: nn.Module, table: Mapping[str, Any], *names: str) -> list[Any]:
    """The module's attributes. Going through nn.Module.__getattr__ would be a fifth of a call."""
    return [table[name] if name in table else getattr(module, name) for name in names]


def weight_and_bias(module: nn.Module) -> tuple[Any, Any]:
    table = module._parameters
    if "weight" in table and "bias" in table:
        return table["weight"], table["bias"]
    return module.weight, module.bias


def padded(conv: Any, input: Tensor) -> tuple[Tensor, Any]:
    """The input, and the zero padding that is left for the convolution."""
    if conv.padding_mode == "zeros":
        return input, conv.padding
    none = (0,) * (input.dim() - 2)
    return F.pad(input, conv._reversed_padding_repeated_twice, conv.padding_mode), none


def batch_norm_state(bn: Any) -> tuple[Any, Any, Any, bool, float | None]:
    """The running mean and variance, counter, training flag and momentum that apply now."""
    table = bn._buffers
    if "running_mean" in table and "running_var" in table:
        mean, variance = table["running_mean"], table["running_var"]
    else:
        mean, variance = bn.running_mean, bn.running_var
    if not bn.training:
        return mean, variance, None, mean is None and variance is None, 0.0
    if not bn.track_running_stats:
        return None, None, None, True, 0.0
    (counter,) = members(bn, table, "num_batches_tracked")
    momentum = 0.0 if bn.momentum is None and counter is None else bn.momentum
    return mean, variance, counter, True, momentum
