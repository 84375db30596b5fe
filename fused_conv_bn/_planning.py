"""From a call to its plan, through the gate in front of the kernels."""

import functools
import math
import warnings
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fused_conv_bn import _C, _checks
from fused_conv_bn._cache import SignatureCache
from fused_conv_bn._call import Call, Geometry
from fused_conv_bn._layout import Layout, dense_layout, memory_format_of

ROUTES = tuple(_C.Route.__members__)
_DTYPES = {
    torch.float32: _C.DType.float32,
    torch.float16: _C.DType.float16,
    torch.bfloat16: _C.DType.bfloat16,
}
JIT_TRACING = "torch.jit.trace is tracing"
_tracing_state = getattr(torch._C, "_get_tracing_state", lambda: None)  # TorchScript is going away.

forced_route: str | None = None
allow_wgmma = True  # Tests turn it off to run other GPUs' kernels on a Hopper.


@dataclass(frozen=True, slots=True)
class Kernels:
    """The C++ plan, and what Python needs of it on every call."""

    plan: _C.Plan
    route: str
    family: str
    output: Layout
    # Of input and weight as their gradients have them. Only the thin family reads any other.
    operands: tuple[Layout, ...]
    dtype: torch.dtype
    device: int
    geometry: Geometry | None
    needs_grad: bool
    needs_casts: bool  # Autocast would cast the input or the weight.
    padded_group_channels: int
    fuses_gradients: bool
    needs_grad_y: bool
    trace: str
    mask_bytes: int
    forward_workspace_bytes: int
    backward_workspace_bytes: int
    statistics_shape: tuple[int, ...]
    vector_dtypes: tuple[torch.dtype | None, ...]  # Of bias, bn_weight and bn_bias.


@dataclass(frozen=True, slots=True)
class Plan:
    """The route that a call takes, and why."""

    route: str
    reason: str


_Planned = tuple[Plan, Kernels | None]


def context_obstacle() -> str | None:
    """Addresses bypass the dispatcher, so nothing that watches or rewrites it may be active."""
    if torch.compiler.is_compiling():
        return "torch.compile or torch.export is tracing"
    if _tracing_state() is not None:
        return JIT_TRACING
    if torch._C._are_functorch_transforms_active():
        return "a torch.func transform is active"
    if torch._C._len_torch_dispatch_stack():
        return "a dispatch mode is active"
    if forward_ad._current_level >= 0:
        return "forward-mode differentiation is active"
    return None


def reference_plan(reason: str) -> Plan:
    if forced_route not in (None, "reference"):
        raise RuntimeError(f"route {forced_route!r} cannot serve this call: {reason}")
    return Plan("reference", reason)


def plan(call: Call) -> _Planned:
    """Checks and plans a call, or remembers having done so for its signature."""
    return _cache.get(call, (forced_route, allow_wgmma))


def _tensor_obstacle(call: Call, checked: _checks.Checked) -> str | None:
    """Why the kernels cannot take these tensors."""
    if not call.input.is_cuda:
        return f"input is on the {call.input.device.type} device"
    for tensor in call.tensors():
        if type(tensor) not in _checks.PLAIN_TYPES:
            return f"an argument is a {type(tensor).__name__}, a subclass of Tensor"
        if tensor.layout != torch.strided or tensor.is_neg():
            return "an argument is not a plain strided tensor"
    if checked.dtype not in _DTYPES:
        return f"there are no kernels for {checked.dtype}"
    if call.input.numel() == 0:
        return "input is empty"
    if call.training and call.process_group is not None:
        return "statistics are synchronised over a process group"
    if any(vector.dim() != 1 for vector in call.channel_vectors().values()):
        return "a parameter or a running statistic is not one-dimensional"
    if call.residual is not None and call.residual.shape != checked.shape:
        return "residual is broadcast"
    if isinstance(call.scale, Tensor):
        per_sample = (checked.shape[0], *[1] * (len(checked.shape) - 1))
        if call.scale.shape != per_sample or call.scale.dtype not in _DTYPES:
            return "scale is neither a number nor one float for each sample"
        if call.scale.requires_grad and torch.is_grad_enabled():
            return "scale requires grad"
    counter = call.num_batches_tracked
    if counter is not None and (counter.dtype, counter.device) != (torch.int64, call.input.device):
        return "num_batches_tracked is not an int64 tensor on input's device"
    return None


@functools.cache
def _device_facts(index: int, wgmma: bool) -> _C.DeviceFacts | str:
    """What the build can do on a GPU, or why it can do nothing."""
    try:
        with torch.cuda.device(index):
            facts = _C.inspect_device(index)
    except RuntimeError as error:
        reason = (
            f"this build ({_C.describe_build()}) cannot run on "
            f"{torch.cuda.get_device_name(index)} ({error})"
        )
        warnings.warn(f"fused_conv_bn uses plain PyTorch: {reason}", stacklevel=1)
        return reason
    facts.wgmma &= wgmma
    return facts


def describe_problem(call: Call, checked: _checks.Checked, channels_last: bool) -> _C.Problem:
    problem = _C.Problem()
    problem.dtype = _DTYPES[checked.dtype]
    batch, channels, *image = checked.shape
    problem.set_output((batch, channels, math.prod(image[:-1]), math.prod(image[-1:])))
    if call.weight is not None and checked.geometry is not None:
        stride, padding, dilation, problem.groups, problem.uneven_padding = checked.geometry
        input, weight = call.input, call.weight
        problem.set_convolution(
            input.shape, input.stride(), weight.shape[2:], weight.stride(), stride, padding, dilation
        )
    problem.channels_last = channels_last
    problem.batch_statistics = call.training
    problem.needs_grad = torch.is_grad_enabled() and any(t.requires_grad for t in call.tensors())
    problem.input_needs_grad = problem.needs_grad and call.input.requires_grad
    problem.activation = _C.Activation.__members__[call.activation.name]
    problem.has_residual = call.residual is not None
    problem.residual_after_activation = call.residual_after_activation
    vectors = call.channel_vectors()
    if isinstance(call.scale, Tensor):
        vectors["sample_scale"] = call.scale
        problem.has_sample_scale = True
    for name, vector in vectors.items():
        setattr(problem, name, _C.Vector(_DTYPES[vector.dtype], vector.stride(0)))
    return problem


def _output_format(call: Call) -> torch.memory_format:
    if call.weight is None:
        return memory_format_of(call.input)
    if not torch.backends.cudnn.enabled:
        return torch.contiguous_format
    return memory_format_of(call.input, call.weight)


def _make_plan(call: Call) -> _Planned:
    checked = _checks.check(call)
    obstacle = "forced" if forced_route == "reference" else _tensor_obstacle(call, checked)
    facts = obstacle or _device_facts(call.input.device.index, allow_wgmma)
    if isinstance(facts, str):
        return reference_plan(facts), None

    memory_format = _output_format(call)
    problem = describe_problem(call, checked, memory_format != torch.contiguous_format)
    plan = _C.Plan(problem, facts, _C.Route.__members__[forced_route] if forced_route else None)
    route, family = plan.route.name, plan.family.name
    if route == "reference":
        return reference_plan(plan.reason), None
    operands = [call.input] if call.weight is None else [call.input, call.weight]
    vectors = (call.bias, call.bn_weight, call.bn_bias)
    kernels = Kernels(
        plan=plan,
        route=route,
        family=family,
        output=dense_layout(checked.shape, memory_format),
        operands=tuple(
            dense_layout(t.shape, memory_format_of(t) if family == "thin" else memory_format)
            for t in operands
        ),
        dtype=checked.dtype,
        device=call.input.device.index,
        geometry=checked.geometry,
        needs_grad=problem.needs_grad,
        needs_casts=any(operand.dtype != checked.dtype for operand in operands),
        padded_group_channels=plan.padded_group_channels,
        fuses_gradients=plan.fuses_gradients,
        needs_grad_y=plan.needs_grad_y,
        trace=plan.trace.name,
        mask_bytes=plan.mask_bytes,
        forward_workspace_bytes=plan.forward_workspace_bytes,
        backward_workspace_bytes=plan.backward_workspace_bytes,
        # The trailing ones tell backward which route made the tensors that it is given.
        statistics_shape=(plan.statistics_bytes // 4, *[1] * ROUTES.index(route)),
        vector_dtypes=tuple(None if vector is None else vector.dtype for vector in vectors),
    )
    return Plan(route, plan.reason), kernels


_cache = SignatureCache(_make_plan)
