"""The public modules."""

import functools
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from fused_conv_bn import _activations, _module_state, _usual_call, functional
from fused_conv_bn._call import Call
from fused_conv_bn._reference import activations
from fused_conv_bn._reference.forward import finish
from fused_conv_bn._runtime import dispatch
from fused_conv_bn._torch_compat import has_global_hooks

__all__ = ["ConvBatchNorm1d", "ConvBatchNorm2d", "ConvBatchNorm3d"]

_Layer = TypeVar("_Layer", bound="_ConvBatchNorm")
_Size = int | tuple[int, ...]


class _ConvBatchNorm(nn.Module):
    _CONV: ClassVar[Any]
    _NORM: ClassVar[Any]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: _Size,
        scaling_factor: float = 1.0,
        *,
        stride: _Size = 1,
        padding: _Size | str = 0,
        dilation: _Size = 1,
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
        conv = self._CONV(in_channels, out_channels, kernel_size, stride, padding, dilation, groups,
                          bias, padding_mode, device, dtype)  # fmt: skip
        bn = self._NORM(out_channels, eps, momentum, affine, track_running_stats, device, dtype)
        self._assemble(conv, bn, scaling_factor, activation, residual_after_activation)

    @classmethod
    def from_modules(
        cls: type[_Layer],
        conv: nn.Module,
        bn: nn.Module,
        scaling_factor: float = 1.0,
        *,
        activation: str | nn.Module | None = None,
        residual_after_activation: bool = False,
    ) -> _Layer:
        """Makes a layer around ``conv`` and ``bn`` themselves: nothing is copied."""
        if not isinstance(conv, cls._CONV):
            raise TypeError(
                f"conv must be an nn.{cls._CONV.__name__}, but got {type(conv).__name__}"
            )
        if not isinstance(bn, (cls._NORM, nn.SyncBatchNorm)):
            raise TypeError(f"bn must be an nn.{cls._NORM.__name__}, but got {type(bn).__name__}")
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
        conv: Any,
        bn: Any,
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
        if (output := _usual_call.run(self, input, residual)) is not None:
            return output
        conv, bn = _module_state.members(self, self._modules, "conv", "bn")
        if self._obstacle():
            return self._call_children(input, residual)
        input, padding = _module_state.padded(conv, input)
        running_mean, running_var, counter, training, momentum = _module_state.batch_norm_state(bn)
        weight, bias = _module_state.weight_and_bias(conv)
        bn_weight, bn_bias = _module_state.weight_and_bias(bn)
        return dispatch.run_for(
            bn,
            Call(input, functional._required(weight), bias, bn_weight, bn_bias, running_mean,
                 running_var, bn.eps, self.scaling_factor, training, momentum, conv.stride, padding,
                 conv.dilation, conv.groups, _activations.parse(self.activation), residual,
                 self.residual_after_activation, counter, None,
                 _activations.slopes_of(self.activation)),
        )  # fmt: skip

    def _obstacle(self) -> str | None:
        """Why the children must be called."""
        conv, bn = _module_state.members(self, self._modules, "conv", "bn")
        if not _module_state.is_plain(conv, self._CONV):
            return f"its conv is not a plain {self._CONV.__name__} without hooks"
        if not _module_state.is_plain(bn, self._NORM):
            return f"its bn is not a plain {self._NORM.__name__} without hooks"
        activation = self._modules.get("activation")
        if activation is not None:
            _activations.parse(activation)
            if not _module_state.is_plain(activation, type(activation)):
                return "its activation has a hook or was patched"
        return "a global module hook is registered" if has_global_hooks() else None

    def _call_children(self, input: Tensor, residual: Tensor | None) -> Tensor:
        by_name = functools.partial(activations.value, _activations.parse(self.activation))
        return finish(
            self.bn(self.conv(input)),
            self.scaling_factor,
            self.activation if isinstance(self.activation, nn.Module) else by_name,
            residual,
            self.residual_after_activation,
        )

    def extra_repr(self) -> str:
        settings = [f"scaling_factor={self.scaling_factor}"]
        if isinstance(self.activation, str):
            settings.append(f"activation={self.activation!r}")
        if self.residual_after_activation:
            settings.append("residual_after_activation=True")
        return ", ".join(settings)


class ConvBatchNorm2d(_ConvBatchNorm):
    """``activation(scaling_factor * bn(conv(input)) + residual)`` as one layer.

    The children ``conv`` and ``bn`` are an ordinary ``nn.Conv2d`` and ``nn.BatchNorm2d``, take the
    arguments of the same names, and hold all the state. If one has hooks, is patched, or is
    replaced by a module that computes something else, the layer calls the two, unfused.

    Example:
        >>> layer = ConvBatchNorm2d(3, 16, 3, padding=1, activation="relu")
        >>> layer(torch.randn(8, 3, 32, 32)).shape
        torch.Size([8, 16, 32, 32])
    """

    _CONV, _NORM = nn.Conv2d, nn.BatchNorm2d


class ConvBatchNorm1d(_ConvBatchNorm):
    """As :class:`ConvBatchNorm2d`, with an ``nn.Conv1d`` and an ``nn.BatchNorm1d``.

    Example:
        >>> ConvBatchNorm1d(40, 64, 5, padding=2, activation="silu")(torch.randn(8, 40, 100)).shape
        torch.Size([8, 64, 100])
    """

    _CONV, _NORM = nn.Conv1d, nn.BatchNorm1d


class ConvBatchNorm3d(_ConvBatchNorm):
    """As :class:`ConvBatchNorm2d`, with an ``nn.Conv3d`` and an ``nn.BatchNorm3d``.

    Example:
        >>> ConvBatchNorm3d(3, 16, 3, activation="relu")(torch.randn(2, 3, 8, 16, 16)).shape
        torch.Size([2, 16, 6, 14, 14])
    """

    _CONV, _NORM = nn.Conv3d, nn.BatchNorm3d
