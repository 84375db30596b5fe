"""The kernel routes as an autograd.Function."""

from typing import Any

import torch
from torch import Tensor

from fused_conv_bn import _activations, _launch, _reference_backward
from fused_conv_bn._call import Call
from fused_conv_bn._launch import Saved
from fused_conv_bn._planning import Kernels, context_obstacle
from fused_conv_bn._reference_backward import Layer


class FusedLayer(torch.autograd.Function):
    """On the library route ``input`` is y and ``weight`` is None: PyTorch's own node convolves.

    Users may write into the output and the residual afterwards, so neither is saved. A saved
    pre-activation is a second output, which gives it the history that double backward needs.
    """

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        bn_weight: Tensor | None,
        bn_bias: Tensor | None,
        residual: Tensor | None,
        call: Call,
        kernels: Kernels,
    ) -> Tensor | tuple[Tensor, Tensor | None]:
        output, y, trace, statistics = _launch.forward(kernels, call, input, weight, False)
        scale = call.scale
        sample_scale, scale = (scale, 1.0) if isinstance(scale, Tensor) else (None, scale)
        if call.training or not ctx.needs_input_grad[2]:
            bias = None
        if trace is not None or call.activation.name == "none":
            bn_bias = None
        ctx.save_for_backward(
            input, weight, bias, bn_weight, bn_bias, sample_scale, y, trace, statistics
        )
        ctx.kernels = kernels
        ctx.options = (call.training, call.eps, scale, call.activation)
        ctx.residual_after_activation = call.residual_after_activation
        if kernels.trace != "pre_activation":
            return output
        ctx.set_materialize_grads(False)
        return output, trace

    @staticmethod
    def backward(
        ctx: Any, grad_output: Tensor | None, grad_z: Tensor | None = None
    ) -> tuple[Tensor | None, ...]:
        saved = _restore(ctx)
        if grad_output is None:
            grad_output = saved.input.new_zeros(()).expand(ctx.kernels.output.shape)
        plain = type(grad_output) is Tensor and torch._C._has_storage(grad_output)
        if plain and grad_z is None and not torch.is_grad_enabled() and not context_obstacle():
            return *_fused_backward(ctx, saved, grad_output), None, None
        layer = _layer(ctx, saved)
        gradients = _reference_backward.backward(layer, grad_output, grad_z, ctx.needs_input_grad)
        return *gradients, None, None


# Function.apply only adds the handling of torch.func, which never gets this far, and a quarter of
# the call's time.
apply = super(torch.autograd.Function, FusedLayer).apply  # type: ignore[misc]


def _restore(ctx: Any) -> Saved:
    """The saved tensors, which activation checkpointing may have made anew."""
    saved = Saved(*ctx.saved_tensors)
    statistics, kernels = saved.statistics, ctx.kernels
    if statistics.shape != kernels.statistics_shape or statistics.dtype != torch.float32:
        raise RuntimeError(
            f"forward took the {kernels.route!r} route, but its recomputation for backward took "
            "another. Under activation checkpointing, call backward inside the use_route block."
        )
    return saved


def _fused_backward(ctx: Any, saved: Saved, grad_output: Tensor) -> list[Tensor | None]:
    kernels, needs = ctx.kernels, ctx.needs_input_grad
    _, _, scale, activation = ctx.options
    # Where no activation stands between, the residual's gradient is the output's.
    masks_residual = kernels.trace != "none" and not ctx.residual_after_activation
    wanted = (*needs[:5], needs[5] and masks_residual)
    gradients = _launch.backward(kernels, saved, grad_output, scale, activation.slope, wanted)
    if saved.weight is not None and gradients[0] is not None and not kernels.fuses_gradients:
        gradients[:2] = _reference_backward.convolution_backward(
            gradients[0], saved.input, saved.weight, kernels.geometry, needs
        )
    if needs[5] and not masks_residual:
        gradients[5] = grad_output
    return gradients


def _layer(ctx: Any, saved: Saved) -> Layer:
    kernels = ctx.kernels
    training, eps, scale, activation = ctx.options
    derivative = None
    if kernels.trace == "mask":
        # Only the kernels know the mask's order: have them apply it to ones.
        with torch.no_grad(), torch._C._DisableTorchDispatch(), torch._C._DisableFuncTorch():
            ones = saved.input.new_ones(()).expand(kernels.output.shape)
            only_last = (*[False] * 5, True)
            passes = _launch.backward(kernels, saved, ones, scale, 0.0, only_last)[-1]
        assert passes is not None
        derivative = _activations.derivative(activation, passes.float())
    elif saved.trace is not None:
        derivative = _activations.derivative(activation, saved.trace.float())
    return Layer(
        input=saved.input,
        weight=saved.weight,
        geometry=kernels.geometry,
        bias=saved.bias,
        bn_weight=saved.bn_weight,
        bn_bias=saved.bn_bias,
        frozen=None if training else saved.statistics.view(-1, 2),
        eps=eps,
        scale=scale if saved.sample_scale is None else saved.sample_scale,
        activation=activation,
        residual_after_activation=ctx.residual_after_activation,
        derivative=derivative,
    )
