"""Sends a call down the route of its plan."""

import torch
from torch import Tensor

from fused_conv_bn import _autograd, _checks, _compiling, _launch, _library, _planning, _reference
from fused_conv_bn._call import Call
from fused_conv_bn._kernels import Kernels
from fused_conv_bn._planning import Plan


def explain(call: Call) -> Plan:
    if torch.compiler.is_dynamo_compiling() and not _planning.is_exporting():
        plan: Plan = torch.compiler.disable(explain)(call)  # The planner cannot be traced.
        return plan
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
        if torch.compiler.is_dynamo_compiling():
            return _compiling.run(call)
        explain(call)
        return _reference.forward(call)
    _, kernels = _planning.plan(call)
    if call.eps <= 0:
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
    if not kernels.needs_grad:  # The launch casts what it must.
        return _launch.forward(kernels, call, input, weight, owns_input)[0]

    dtype = kernels.output.dtype
    if weight is not None:  # Autocast's casts, but for that of a master weight.
        layout = torch.preserve_format if kernels.family == "thin" else torch.channels_last
        if input.dtype is not dtype:
            input = input.to(dtype, memory_format=layout)
        if weight.dtype is not dtype and kernels.master_weight is None:
            weight = weight.to(dtype, memory_format=layout)
    if residual is not None and residual.dtype is not dtype:
        residual = residual.to(dtype)
        call = call._replace(residual=residual)
    outputs = _autograd.apply(
        input, weight, call.bias, call.bn_weight, call.bn_bias, residual, call, kernels
    )
    output: Tensor = outputs[0] if kernels.trace == "pre_activation" else outputs
    return output
