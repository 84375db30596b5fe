"""From a call to its plan, through the gate in front of the kernels."""

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fused_conv_bn import _C, _checks, _kernels, _support
from fused_conv_bn._cache import SignatureCache
from fused_conv_bn._call import Call
from fused_conv_bn._kernels import DTYPE_NAMES, Kernels
from fused_conv_bn._layout import Layout

DEVICE_TYPE = "cuda"
COMPILING = "torch.compile or torch.export is tracing"
JIT_TRACING = "torch.jit.trace is tracing"
_tracing_state = getattr(torch._C, "_get_tracing_state", lambda: None)  # TorchScript is going away.

forced_route: str | None = None
allow_wgmma = True  # Tests turn it off to run other GPUs' kernels on a Hopper.


@dataclass(frozen=True, slots=True)
class Plan:
    """The route that a call takes, and why."""

    route: str
    reason: str


_Planned = tuple[Plan, Kernels | None]


def context_obstacle() -> str | None:
    """Addresses bypass the dispatcher, so nothing that watches or rewrites it may be active."""
    if torch.compiler.is_compiling():
        return COMPILING
    if _tracing_state() is not None:
        return JIT_TRACING
    if torch._C._are_functorch_transforms_active():
        return "a torch.func transform is active"
    if torch._C._len_torch_dispatch_stack():
        return "a dispatch mode is active"
    if forward_ad._current_level >= 0:
        return "forward-mode differentiation is active"
    return None


def kernels_can_differentiate(grad_output: Tensor) -> bool:
    """Not in double backward, and not for a batched gradient or one that is being traced."""
    plain = type(grad_output) is Tensor and torch._C._has_storage(grad_output)
    return plain and not torch.is_grad_enabled() and context_obstacle() is None


def is_exporting() -> bool:
    """Where torch has the flag, its is_exporting() may be true under torch.compile as well."""
    if hasattr(torch.compiler, "_is_exporting_flag"):
        return bool(torch.compiler._is_exporting_flag)
    return hasattr(torch.compiler, "is_exporting") and torch.compiler.is_exporting()


def reference_plan(reason: str) -> Plan:
    if forced_route not in (None, "reference"):
        raise RuntimeError(f"route {forced_route!r} cannot serve this call: {reason}")
    return Plan("reference", reason)


def plan(call: Call) -> _Planned:
    """Checks and plans a call, or remembers having done so for its signature."""
    return _cache.get(call, (forced_route, allow_wgmma))


def tensor_obstacle(call: Call, checked: _checks.Checked) -> str | None:
    """Why the kernels cannot take these tensors."""
    if call.input.device.type != DEVICE_TYPE:
        return f"input is on the {call.input.device.type} device"
    for tensor in call.tensors():
        if type(tensor) not in _checks.PLAIN_TYPES:
            return f"an argument is a {type(tensor).__name__}, a subclass of Tensor"
        # Operators are given no negated views, and Dynamo cannot ask.
        if tensor.layout != torch.strided or (
            not torch.compiler.is_compiling() and tensor.is_neg()
        ):
            return "an argument is not a plain strided tensor"
    if checked.dtype not in DTYPE_NAMES:
        return f"there are no kernels for {checked.dtype}"
    if call.input.numel() == 0:
        return "input is empty"
    if call.training and call.process_group is not None:
        if math.prod(checked.shape) == checked.shape[1]:
            return "this rank has one value per channel, so the host must check the group's total"
    if any(vector.dim() != 1 for vector in call.channel_vectors().values()):
        return "a parameter or a running statistic is not one-dimensional"
    if call.residual is not None and call.residual.shape != checked.shape:
        return "residual is broadcast"
    if isinstance(call.scale, Tensor):
        per_sample = (checked.shape[0], *[1] * (len(checked.shape) - 1))
        if call.scale.shape != per_sample or call.scale.dtype not in DTYPE_NAMES:
            return "scale is neither a number nor one float for each sample"
        if call.scale.requires_grad and torch.is_grad_enabled():
            return "scale requires grad"
    counter = call.num_batches_tracked
    if counter is not None and (counter.dtype, counter.device) != (torch.int64, call.input.device):
        return "num_batches_tracked is not an int64 tensor on input's device"
    return None


@functools.cache
def device_facts(index: int, wgmma: bool) -> _C.DeviceFacts | str:
    """What the build can do on a GPU, or why it can do nothing."""
    if reason := _support.torch_obstacle():  # The import has warned.
        return reason
    try:
        with torch.cuda.device(index):
            facts = _C.inspect_device(index)
    except RuntimeError as error:
        reason = _support.device_obstacle(index, _C.describe_build(), str(error))
        _support.warn(reason)
        return reason
    facts.wgmma &= wgmma
    return facts


def _make_plan(call: Call) -> _Planned:
    checked = _checks.check(call)
    obstacle = "forced" if forced_route == "reference" else tensor_obstacle(call, checked)
    facts = obstacle or device_facts(call.input.device.index, allow_wgmma)
    if isinstance(facts, str):
        return reference_plan(facts), None

    options, operands = _kernels.describe(call, checked), call.operands()
    layouts = given = tuple(Layout(tuple(t.shape), t.stride(), t.dtype) for t in operands)
    if any(operand.dtype != checked.dtype for operand in operands):  # The casts are dense.
        layouts = options.operand_layouts([operand.shape for operand in given], "thin")
    plan = _kernels.plan(options, checked.shape, layouts, facts, forced_route)
    if plan.route.name == "reference":
        return reference_plan(plan.reason), None
    kernels = _kernels.prepare(
        plan, options, checked.shape, given, call.input.device.index, conforms=layouts is not given
    )
    return Plan(kernels.route, plan.reason), kernels


_cache = SignatureCache(_make_plan)
