"""The public functions."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from torch import Tensor, nn

from fused_conv_bn import _activations
from fused_conv_bn._call import Call, Size
from fused_conv_bn._runtime import dispatch, gate
from fused_conv_bn._runtime.gate import Plan
from fused_conv_bn._runtime.program import ROUTES

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

__all__ = ["batch_norm", "explain", "forward", "use_route"]


def forward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    bn_weight: Tensor | None,
    bn_bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    eps: float = 1e-5,
    scale: float | Tensor = 1.0,
    training: bool = False,
    momentum: float | None = 0.1,
    *,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
    activation: str | nn.Module | None = None,
    residual: Tensor | None = None,
    residual_after_activation: bool = False,
    num_batches_tracked: Tensor | None = None,
    process_group: "ProcessGroup | None" = None,
) -> Tensor:
    """Computes ``activation(scale * F.batch_norm(F.conv2d(input, weight, bias)) + residual)``.

    The output has the dtype and memory format that ``F.conv2d`` gives, under autocast too. With a
    3D or 5D ``weight``, and an ``input`` of the same rank, it is ``F.conv1d`` or ``F.conv3d``.

    Args:
        input: ``(N, in_channels, H, W)``.
        weight: ``(out_channels, in_channels / groups, kH, kW)``.
        bias, bn_weight, bn_bias: each ``(out_channels,)`` or ``None``.
        running_mean, running_var: ``(out_channels,)``. Training updates them, and allows ``None``.
        eps: added to the variance.
        scale: a number, or a tensor that broadcasts; ``(N, 1, 1, 1)`` is fused.
        training: normalise with the batch's statistics instead of the running ones.
        momentum: the batch's share of the running statistics; ``None`` for a cumulative average,
            which needs ``num_batches_tracked``.
        stride, padding, dilation, groups: as in ``F.conv2d``.
        activation: ``"relu"``, ``"relu6"``, ``"leaky_relu"``, ``"silu"``, ``"hardswish"``,
            ``"gelu"``, ``"mish"``, ``"elu"``, an instance of the matching ``torch.nn`` module, an
            ``nn.PReLU``, or ``None``.
        residual: added before the activation, after a cast to the output's dtype.
        residual_after_activation: add it behind the activation instead.
        num_batches_tracked: raised by one in training.
        process_group: in training, take the statistics over the batches of all its ranks.

    Example:
        >>> import torch
        >>> x, w = torch.randn(8, 3, 32, 32), torch.randn(16, 3, 3, 3)
        >>> forward(x, w, None, None, None, None, None, training=True, activation="relu").shape
        torch.Size([8, 16, 30, 30])
    """
    return dispatch.run(
        Call(input, _required(weight), bias, bn_weight, bn_bias, running_mean, running_var, eps,
             scale, training, momentum, stride, padding, dilation, groups,
             _activations.parse(activation), residual, residual_after_activation,
             num_batches_tracked, process_group, _activations.slopes_of(activation))
    )  # fmt: skip


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float | None = 0.1,
    eps: float = 1e-5,
    *,
    scale: float | Tensor = 1.0,
    activation: str | nn.Module | None = None,
    residual: Tensor | None = None,
    residual_after_activation: bool = False,
    num_batches_tracked: Tensor | None = None,
    process_group: "ProcessGroup | None" = None,
) -> Tensor:
    """Computes ``activation(scale * F.batch_norm(input, ...) + residual)``.

    ``input`` is ``(N, C, ...)``. The positional arguments are those of ``F.batch_norm``, and the
    others those of :func:`forward`.

    Example:
        >>> import torch
        >>> batch_norm(torch.randn(8, 4, 5, 5), None, None, training=True, activation="silu").shape
        torch.Size([8, 4, 5, 5])
    """
    return dispatch.run(
        Call(input, None, None, weight, bias, running_mean, running_var, eps, scale, training,
             momentum, 1, 0, 1, 1, _activations.parse(activation), residual,
             residual_after_activation, num_batches_tracked, process_group,
             _activations.slopes_of(activation))
    )  # fmt: skip


def explain(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    bn_weight: Tensor | None,
    bn_bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    eps: float = 1e-5,
    scale: float | Tensor = 1.0,
    training: bool = False,
    momentum: float | None = 0.1,
    *,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
    activation: str | nn.Module | None = None,
    residual: Tensor | None = None,
    residual_after_activation: bool = False,
    num_batches_tracked: Tensor | None = None,
    process_group: "ProcessGroup | None" = None,
) -> Plan:
    """Tells how :func:`forward` would run with these arguments. It launches and changes nothing.

    Returns:
        A plan with ``.route`` and ``.reason``. Route names other than ``"reference"`` may change.

    Example:
        >>> import torch
        >>> x, w = torch.randn(8, 3, 32, 32), torch.randn(16, 3, 3, 3)
        >>> explain(x, w, None, None, None, None, None, training=True)
        Plan(route='reference', reason='input is on the cpu device')
    """
    return dispatch.explain(
        Call(input, _required(weight), bias, bn_weight, bn_bias, running_mean, running_var, eps,
             scale, training, momentum, stride, padding, dilation, groups,
             _activations.parse(activation), residual, residual_after_activation,
             num_batches_tracked, process_group, _activations.slopes_of(activation))
    )  # fmt: skip


@contextlib.contextmanager
def use_route(name: str) -> Iterator[None]:
    """Makes every call in the process take the route ``name``, for tests and measurements.

    A call that the route cannot serve raises ``RuntimeError`` with the reason.

    Example:
        >>> import torch
        >>> with use_route("reference"):
        ...     y = batch_norm(torch.randn(8, 4), None, None, training=True)
    """
    if name not in ROUTES:
        raise ValueError(f"name must be one of {', '.join(ROUTES)}, but got {name!r}")
    previous, gate.forced_route = gate.forced_route, name
    try:
        yield
    finally:
        gate.forced_route = previous


def _required(weight: Tensor) -> Tensor:
    if weight is None:
        raise TypeError("weight must be a Tensor, but got None; batch_norm takes no convolution")
    return weight
