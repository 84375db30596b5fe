"""Sends a call down the route of its plan."""

import torch
from torch import Tensor, nn

from fused_conv_bn import _checks
from fused_conv_bn._call import Call
from fused_conv_bn._reference.forward import eager_reference_forward, reference_forward
from fused_conv_bn._runtime import autograd, compiling, gate, profiling
from fused_conv_bn._runtime.gate import Plan
from fused_conv_bn._runtime.program import DTYPES
from fused_conv_bn._torch_compat import is_exporting


def explain(call: Call) -> Plan:
    if torch.compiler.is_dynamo_compiling() and not is_exporting():
        plan: Plan = torch.compiler.disable(explain)(call)  # The planner cannot be traced.
        return plan
    obstacle = gate.context_obstacle()
    if obstacle is None:
        plan, _ = gate.plan(call)
    else:
        if obstacle != gate.JIT_TRACING:  # There, each look at a size warns.
            _checks.check(call)
        plan = gate.reference_plan(obstacle)
    _checks.check_eps(call)
    return plan


def run_for(module: nn.Module, call: Call) -> Tensor:
    """Under the profiler, the layer carries the module's name."""
    if not torch.compiler.is_dynamo_compiling() and profiling.is_on():
        return profiling.named(profiling.names_of([module]), run, call)
    return run(call)


def run(call: Call) -> Tensor:
    if gate.context_obstacle() is not None:
        if torch.compiler.is_dynamo_compiling():
            return compiling.run(call)
        explain(call)
        return reference_forward(call)
    plan, program = gate.plan(call)
    if call.eps <= 0:
        _checks.check_eps(call)
    if program is None:
        output = eager_reference_forward(call)
        if profiling.is_on():
            profiling.note_reference(output.shape, plan.reason)
        return output
    if call.residual is not None and call.residual.dtype not in DTYPES:
        return run(call._replace(residual=call.residual.to(program.output.dtype)))
    scale = 1.0 if type(call.scale) is not float and isinstance(call.scale, Tensor) else call.scale
    scalars = ((call.eps, scale, call.activation.slope, call.momentum),)
    return autograd.run(program, program.pick_arguments(call), scalars, call.process_group)
