"""Sends a call down the route of its plan."""

import torch
from torch import Tensor

from fused_conv_bn import _autograd, _checks, _launch, _library, _planning, _reference
from fused_conv_bn._call import Call
from fused_conv_bn._planning import Kernels, Plan


def explain(call: Call) -> Plan:
    obstacle = _planning.context_obstacle()
    if obstacle is None:
        plan, _ = _planning.plan(call)
    else:
        if obstacle != _planning.JIT_TRACING:  # There, each look at a size warns.
            _checks.check(call)
        plan = _planning.reference_plan(obstacle)
    _checks.check_eps(call)
    return plan


def run(call: Call) -> Tensor:
    if _planning.context_obstacle() is not None:
        explain(call)
        return _reference.forward(call)
    _, kernels = _planning.plan(call)
    _checks.check_eps(call)
    if kernels is None:
        return _reference.forward_eagerly(call)
    if torch._C._cuda_getDevice() == kernels.device:
        return _run_kernels(kernels, call)
    with torch.cuda.device(kernels.device):
        return _run_kernels(kernels, call)


def _run_kernels(kernels: Kernels, call: Call) -> Tensor:
    input, weight, residual = call.input, call.weight, call.residual
    owns_input = False
    if weight is not None and kernels.route == "library":
        input, weight, owns_input = _library.convolve(kernels, call, weight), None, True
        if input.stride() != kernels.output.strides:  # A back end with its own idea of the layout.
            return run(call._replace(input=input, weight=None))
    elif weight is not None and kernels.needs_casts:
        if kernels.family == "thin":  # Its plan depends on the strides, which a cast may change.
            return run(call._replace(input=input.to(kernels.dtype), weight=weight.to(kernels.dtype)))
        input = input.to(kernels.dtype, memory_format=torch.channels_last)
        weight = weight.to(kernels.dtype, memory_format=torch.channels_last)
    if residual is not None and residual.dtype != kernels.dtype:
        residual = residual.to(kernels.dtype)
        call = call._replace(residual=residual)

    if not kernels.needs_grad:
        return _launch.forward(kernels, call, input, weight, owns_input)[0]
    outputs = _autograd.apply(
        input, weight, call.bias, call.bn_weight, call.bn_bias, residual, call, kernels
    )
    output: Tensor = outputs[0] if kernels.trace == "pre_activation" else outputs
    return output
