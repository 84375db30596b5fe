"""The kernel routes as an autograd.Function."""

from typing import Any

import torch
from torch import Tensor

from fused_conv_bn import _activations, _launch, _reference_backward
from fused_conv_bn._call import Call
from fused_conv_bn._kernels import Kernels
from fused_conv_bn._launch import Saved
from fused_conv_bn._planning import kernels_can_differentiate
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
        output, y, trace, statistics, read = _launch.forward(kernels, call, input, weight, False)
        if kernels.master_weight is not None:  # Only double backward needs the weight itself.
            ctx.master_weight, weight = weight, read
        scale, sample_scale, activation = call.scale, None, call.activation
        if type(scale) is not float and isinstance(scale, Tensor):
            sample_scale, scale = scale, 1.0
        if call.training or not ctx.needs_input_grad[2]:
            bias = None
        if trace is not None or activation.name == "none":
            bn_bias = None
        ctx.save_for_backward(
            input, weight, bias, bn_weight, bn_bias, sample_scale, y, trace, statistics
        )
        ctx.fused = (kernels, scale, activation.slope, call.process_group)
        ctx.reference = (call.training, call.eps, activation, call.residual_after_activation)
        if kernels.trace != "pre_activation":
            return output
        ctx.set_materialize_grads(False)
        return output, trace

    @staticmethod
    def backward(
        ctx: Any, grad_output: Tensor | None, grad_z: Tensor | None = None
    ) -> tuple[Tensor | None, ...]:
        # This runs on autograd's thread, whose core is cold: every call and object counts.
        saved, needs = ctx.saved_tensors, ctx.needs_input_grad
        kernels, scale, slope, group = ctx.fused
        statistics = saved[-1]
        if statistics.shape != kernels.statistics_shape or statistics.dtype is not torch.float32:
            raise RuntimeError(
                f"forward took the {kernels.route!r} route, but its recomputation for backward "
                "took another. Under activation checkpointing, call backward inside the use_route "
                "block."
            )
        if grad_output is None:
            grad_output = saved[0].new_zeros(()).expand(kernels.output.shape)
        if grad_z is not None or not kernels_can_differentiate(grad_output):
            layer = _layer(ctx, Saved(*saved))
            return *_reference_backward.backward(layer, grad_output, grad_z, needs), None, None
        needs_z = needs[5] and kernels.masks_residual
        gradients = _launch.backward(
            kernels, saved, grad_output, scale, slope, needs, needs_z, group
        )
        if needs[5] and not needs_z:
            gradients[5] = grad_output
        return *gradients, None, None


# Function.apply only adds the handling of torch.func, which never gets this far, and a quarter of
# the call's time.
apply = super(torch.autograd.Function, FusedLayer).apply  # type: ignore[misc]


def _layer(ctx: Any, saved: Saved) -> Layer:
    kernels, scale, _, _ = ctx.fused
    training, eps, activation, residual_after_activation = ctx.reference
    if kernels.synchronized:
        raise NotImplementedError(
            "With a process_group, the kernels' backward cannot be differentiated, batched or "
            "traced. Run forward under use_route('reference') on every rank."
        )
    derivative = None
    if kernels.trace == "mask":
        # Only the kernels know the mask's order: have them apply it to ones.
        with torch.no_grad(), torch._C._DisableTorchDispatch(), torch._C._DisableFuncTorch():
            ones = saved.input.new_ones(()).expand(kernels.output.shape)
            passes = _launch.backward(kernels, saved, ones, scale, 0.0, [False] * 5, True)[-1]
        assert passes is not None
        derivative = _activations.derivative(activation, passes.float())
    elif saved.trace is not None:
        derivative = _activations.derivative(activation, saved.trace.float())
    weight = saved.weight
    if weight is not None and kernels.master_weight is not None:  # Gives the cast its history.
        weight = weight + (ctx.master_weight - ctx.master_weight.detach()).to(weight.dtype)
    return Layer(
        input=saved.input,
        weight=weight,
        geometry=kernels.geometry,
        bias=saved.bias,
        bn_weight=saved.bn_weight,
        bn_bias=saved.bn_bias,
        frozen=None if training else saved.statistics.view(-1, 2),
        eps=eps,
        scale=scale if saved.sample_scale is None else saved.sample_scale,
        activation=activation,
        residual_after_activation=residual_after_activation,
        derivative=derivative,
    )
