"""From a call to its plan, through the gate in front of the kernels."""

import functools
import math
import operator
import os
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fused_conv_bn import _C, _checks, _graph, _support
from fused_conv_bn._call import Call
from fused_conv_bn._graph import Graph
from fused_conv_bn._layout import Layout, dense_layout, has_channels_last
from fused_conv_bn._runtime import architecture, cache, program
from fused_conv_bn._runtime.program import DTYPES, Obstacle, Program, Target
from fused_conv_bn._torch_compat import (
    allows_tf32_convolutions,
    are_functorch_transforms_active,
    count_dispatch_modes,
    count_function_modes,
    has_storage,
    is_cudnn_enabled,
    is_forward_ad_active,
    is_function_mode_active,
    is_in_backward,
    jit_tracing_state,
    surely,
    surely_equal,
)

DEVICE_TYPE = "cuda"
COMPILING = "torch.compile or torch.export is tracing"
FUNCTION_MODE = "a torch function mode is active"
JIT_TRACING = "torch.jit.trace is tracing"
_NVIDIA_ALLOWS_TF32 = os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"  # cuDNN obeys it.

forced_route: str | None = None
allow_wgmma = True  # Tests turn it off to run other GPUs' kernels on a Hopper.
red_zones = False  # Tests turn it on to find stray accesses inside the arenas.
preferred_family = ""  # Tests name one, where several serve a route.
_had_function_mode = False


@dataclass(frozen=True, slots=True)
class Plan:
    """The route that a call takes, and why."""

    route: str
    reason: str


_Planned = tuple[Plan, Program | None]


def has_function_mode() -> bool:
    """``backward()`` leaves the modes, so a recomputation gets the last forward's answer."""
    global _had_function_mode
    if not _had_function_mode and not count_function_modes():
        return False
    found = is_function_mode_active()
    if torch.compiler.is_compiling() or found == _had_function_mode:
        return found
    if not is_in_backward():
        _had_function_mode = found
    return found or _had_function_mode


def context_obstacle() -> str | None:
    """Addresses bypass PyTorch, so nothing that watches or rewrites its calls may be active."""
    return _dispatcher_obstacle() or (FUNCTION_MODE if has_function_mode() else None)


def _dispatcher_obstacle() -> str | None:
    if torch.compiler.is_compiling():
        return COMPILING
    if jit_tracing_state() is not None:
        return JIT_TRACING
    if are_functorch_transforms_active():
        return "a torch.func transform is active"
    if count_dispatch_modes():
        return "a dispatch mode is active"
    if is_forward_ad_active():
        return "forward-mode differentiation is active"
    return None


def kernels_can_differentiate(grad_output: Tensor) -> bool:
    """Not in double backward, and not for a batched gradient or one that is being traced."""
    if torch.is_grad_enabled() or _dispatcher_obstacle() is not None:
        return False
    return type(grad_output) is Tensor and has_storage(grad_output)


def may_reach_kernels(input: Tensor) -> bool:
    """False for an eager call that is sure to take the reference route unasked."""
    if forced_route is not None or torch.compiler.is_compiling():
        return True
    if not input.is_cuda or input.dtype not in DTYPES:
        return False
    return not isinstance(device_facts(input.get_device(), allow_wgmma), str)


def reference_plan(reason: str) -> Plan:
    if forced_route not in (None, "reference"):
        raise RuntimeError(f"route {forced_route!r} cannot serve this call: {reason}")
    return Plan("reference", reason)


def allows_tf32() -> bool:
    """Without cuDNN, PyTorch's convolutions do not follow its switch."""
    return allows_tf32_convolutions() and is_cudnn_enabled() and _NVIDIA_ALLOWS_TF32


def settings() -> tuple[str | None, bool, bool, bool, str]:
    """The members of Target."""
    return forced_route, allow_wgmma, red_zones, allows_tf32(), preferred_family


def plan(call: Call) -> _Planned:
    """Checks and plans a call, or remembers having done so for its signature."""
    tensors = [tensor for tensor in _pick_tensors(call) if tensor is not None]
    if type(call.scale) is not float and isinstance(call.scale, Tensor):
        tensors.append(call.scale)
    try:
        outline = _outline(call)
    except (AttributeError, IndexError, TypeError, RuntimeError, ValueError):
        return _make_plan(call)  # A bad argument, or a tensor with no sizes.
    return _cache.get(outline, tensors, _make_plan, call)


def _picker(*names: str) -> Callable[[Call], Any]:
    return operator.itemgetter(*map(Call._fields.index, names))


_pick_tensors = _picker("input", "weight", "bias", "bn_weight", "bn_bias", "running_mean",
                        "running_var", "residual", "num_batches_tracked", "slopes")  # fmt: skip
_pick_options = _picker("stride", "padding", "dilation", "groups", "training",
                        "residual_after_activation")  # fmt: skip


def _outline(call: Call) -> Hashable:
    input, weight = call.input, call.weight
    return (
        input.shape,
        None if weight is None else weight.shape,
        _C.signature(call, _pick_options(call)),
        call.activation.name,
        None if call.process_group is None else _graph.ranks_of(call),
        cache.modes(input),
        settings(),
    )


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
    if checked.dtype not in DTYPES:
        return f"there are no kernels for {checked.dtype}"
    if surely(call.input.numel() == 0):
        return "input is empty"
    if call.input.dim() > 5:
        return "input has more than five dimensions"
    if call.training and call.process_group is not None:
        if math.prod(checked.shape) == checked.shape[1]:
            return "this rank has one value per channel, so the host must check the group's total"
    if any(vector.dim() != 1 for vector in call.channel_vectors().values()):
        return "a parameter or a running statistic is not one-dimensional"
    if call.slopes is not None and (call.slopes.dim() != 1 or call.slopes.dtype not in DTYPES):
        return "the activation's weight is not a vector of floats"
    if call.residual is not None and not surely_equal(call.residual.shape, checked.shape):
        return "residual is broadcast"
    if isinstance(call.scale, Tensor):
        per_sample = (checked.shape[0], *[1] * (len(checked.shape) - 1))
        fits = surely_equal(call.scale.shape, per_sample)
        if not fits or call.scale.dtype not in DTYPES:
            return "scale is neither a number nor one float for each sample"
        if call.scale.requires_grad and torch.is_grad_enabled():
            return "scale requires grad"
    counter = call.num_batches_tracked
    if counter is not None and (counter.dtype, counter.device) != (torch.int64, call.input.device):
        return "num_batches_tracked is not an int64 tensor on input's device"
    if counter is not None and call.training and not torch.compiler.is_compiling():
        if counter.is_inference() and not torch.is_inference_mode_enabled():
            return "num_batches_tracked is an inference tensor, which PyTorch refuses to update"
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
    architecture.limit(facts)
    return facts


def plan_graph(graph: Graph, device: int, target: Target | None = None) -> Program | Obstacle:
    target = target or Target(*settings())
    facts = device_facts(device, target.wgmma)
    return (
        Obstacle(0, facts) if isinstance(facts, str) else program.plan(graph, facts, device, target)
    )


def describe(call: Call, checked: _checks.Checked) -> Graph:
    layouts = {name: Layout.of(tensor) for name, tensor in _graph.tensors_of(call).items()}
    if "residual" in layouts and layouts["residual"].dtype not in DTYPES:  # PyTorch casts it first.
        layouts["residual"] = layouts["residual"]._replace(dtype=checked.dtype)
    of_weight = has_channels_last(layouts["weight"]) if "weight" in layouts else None
    channels_last = _graph.computes_channels_last(has_channels_last(layouts["input"]), of_weight)
    layouts["output"] = dense_layout(checked.shape, checked.dtype, channels_last)
    return _graph.of_call(call, checked, layouts, channels_last)


def _make_plan(call: Call) -> _Planned:
    checked = _checks.check(call)
    obstacle = "forced" if forced_route == "reference" else tensor_obstacle(call, checked)
    if obstacle is not None:
        return reference_plan(obstacle), None
    planned = plan_graph(describe(call, checked), call.input.get_device())
    if isinstance(planned, Obstacle):
        return reference_plan(planned.reason), None
    (decision,) = planned.binary.decisions
    return Plan(decision.route, decision.reason), planned


_cache = cache.SignatureCache[_Planned]()
