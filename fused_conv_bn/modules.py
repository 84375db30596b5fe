"""The public module."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fused_conv_bn import _activations, _reference, functional

__all__ = ["ConvBatchNorm2d"]


class ConvBatchNorm2d(nn.Module):
    """``activation(scaling_factor * bn(conv(input)) + residual)`` as one layer.

    The children ``conv`` and ``bn`` are an ordinary ``nn.Conv2d`` and ``nn.BatchNorm2d``, take the
    arguments of the same names, and hold all the state. If one has hooks, or is replaced by a
    module that computes something else, the layer calls the two as PyTorch would, unfused.

    Example:
        >>> layer = ConvBatchNorm2d(3, 16, 3, padding=1, activation="relu")
        >>> layer(torch.randn(8, 3, 32, 32)).shape
        torch.Size([8, 16, 32, 32])
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | tuple[int, int],
        scaling_factor: float = 1.0,
        *,
        stride: int | tuple[int, int] = 1,
        padding: int | tuple[int, int] | str = 0,
        dilation: int | tuple[int, int] = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        activation: str | nn.Module | None = None,
        residual_after_activation: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, dilation, groups,
                         bias, padding_mode, device, dtype)  # type: ignore[arg-type]  # fmt: skip
        bn = nn.BatchNorm2d(out_channels, eps, momentum, affine, track_running_stats, device, dtype)
        self._assemble(conv, bn, scaling_factor, activation, residual_after_activation)

    @classmethod
    def from_modules(
        cls,
        conv: nn.Conv2d,
        bn: nn.BatchNorm2d,
        scaling_factor: float = 1.0,
        *,
        activation: str | nn.Module | None = None,
        residual_after_activation: bool = False,
    ) -> "ConvBatchNorm2d":
        """Makes a layer around ``conv`` and ``bn`` themselves: nothing is copied."""
        if not isinstance(conv, nn.Conv2d):
            raise TypeError(f"conv must be an nn.Conv2d, but got {type(conv).__name__}")
        if not isinstance(bn, (nn.BatchNorm2d, nn.SyncBatchNorm)):
            raise TypeError(f"bn must be an nn.BatchNorm2d, but got {type(bn).__name__}")
        if bn.num_features != conv.out_channels:
            raise ValueError(
                f"bn has {bn.num_features} features, but conv has {conv.out_channels} channels"
            )
        layer = cls.__new__(cls)
        layer._assemble(conv, bn, scaling_factor, activation, residual_after_activation)
        layer.training = bn.training
        return layer

    def _assemble(
        self,
        conv: nn.Conv2d,
        bn: nn.BatchNorm2d,
        scaling_factor: float,
        activation: str | nn.Module | None,
        residual_after_activation: bool,
    ) -> None:
        super().__init__()
        _activations.parse(activation)
        self.conv = conv
        self.bn = bn
        self.scaling_factor = scaling_factor
        self.activation = activation
        self.residual_after_activation = residual_after_activation

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        conv, bn = _members(self, self._modules, "conv", "bn")
        if not (_is_plain(conv, nn.Conv2d) and _is_plain(bn, nn.BatchNorm2d)):
            return _reference.finish(
                bn(conv(input)),
                self.scaling_factor,
                _activations.parse(self.activation),
                residual,
                self.residual_after_activation,
            )
        input, padding = _padded(conv, input)
        running_mean, running_var, counter, training, momentum = _batch_norm_state(bn)
        weight, bias = _weight_and_bias(conv)
        bn_weight, bn_bias = _weight_and_bias(bn)
        return functional.forward(
            input,
            weight,
            bias,
            bn_weight,
            bn_bias,
            running_mean,
            running_var,
            bn.eps,
            self.scaling_factor,
            training,
            momentum,
            stride=conv.stride,
            padding=padding,
            dilation=conv.dilation,
            groups=conv.groups,
            activation=self.activation,
            residual=residual,
            residual_after_activation=self.residual_after_activation,
            num_batches_tracked=counter,
        )

    def extra_repr(self) -> str:
        settings = [f"scaling_factor={self.scaling_factor}"]
        if isinstance(self.activation, str):
            settings.append(f"activation={self.activation!r}")
        if self.residual_after_activation:
            settings.append("residual_after_activation=True")
        return ", ".join(settings)


def _members(module: nn.Module, table: Mapping[str, Any], *names: str) -> list[Any]:
    """The module's attributes. Going through nn.Module.__getattr__ would be a fifth of a call."""
    return [table[name] if name in table else getattr(module, name) for name in names]


def _weight_and_bias(module: nn.Module) -> tuple[Any, Any]:
    table = module._parameters
    if "weight" in table and "bias" in table:
        return table["weight"], table["bias"]
    return module.weight, module.bias


def _padded(conv: nn.Conv2d, input: Tensor) -> tuple[Tensor, Any]:
    """The input, and the zero padding that is left for the convolution."""
    if conv.padding_mode == "zeros":
        return input, conv.padding
    return F.pad(input, conv._reversed_padding_repeated_twice, conv.padding_mode), (0, 0)


def _batch_norm_state(bn: Any) -> tuple[Any, Any, Any, bool, float | None]:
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
    (counter,) = _members(bn, table, "num_batches_tracked")
    momentum = 0.0 if bn.momentum is None and counter is None else bn.momentum
    return mean, variance, counter, True, momentum


def _is_plain(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether calling the module would do what ``kind`` does and nothing more."""
    return type(module) is kind and not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
    )
