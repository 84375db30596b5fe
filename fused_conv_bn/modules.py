"""The public module."""

import functools

import torch
from torch import Tensor, nn

from fused_conv_bn import _activations, _module_state, functional
from fused_conv_bn._call import Call
from fused_conv_bn._reference import activations
from fused_conv_bn._reference.forward import finish
from fused_conv_bn._runtime import dispatch
from fused_conv_bn._torch_compat import has_global_hooks

__all__ = ["ConvBatchNorm2d"]


class ConvBatchNorm2d(nn.Module):
    """``activation(scaling_factor * bn(conv(input)) + residual)`` as one layer.

    The children ``conv`` and ``bn`` are an ordinary ``nn.Conv2d`` and ``nn.BatchNorm2d``, take the
    arguments of the same names, and hold all the state. If one has hooks, is patched, or is
    replaced by a module that computes something else, the layer calls the two, unfused.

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
                 self.residual_after_activation, counter, None),
        )  # fmt: skip

    def _obstacle(self) -> str | None:
        """Why the children must be called."""
        conv, bn = _module_state.members(self, self._modules, "conv", "bn")
        if not _module_state.is_plain(conv, nn.Conv2d):
            return "its conv is not a plain Conv2d without hooks"
        if not _module_state.is_plain(bn, nn.BatchNorm2d):
            return "its bn is not a plain BatchNorm2d without hooks"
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
