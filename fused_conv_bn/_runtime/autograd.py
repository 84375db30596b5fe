"""Runs a program, as one autograd node if backward may follow."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fused_conv_bn._checks import PLAIN_TYPES
from fused_conv_bn._graph import Scalars
from fused_conv_bn._layout import conform, empty
from fused_conv_bn._reference import backward as reference
from fused_conv_bn._runtime import execute, host_steps, operators, profiling
from fused_conv_bn._runtime.gate import kernels_can_differentiate
from fused_conv_bn._runtime.program import Program
from fused_conv_bn._torch_compat import (
    TensorGuards,
    current_device,
    direct_apply,
    is_in_backward,
    without_modes_or_transforms,
)

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def run(
    program: Program,
    arguments: Sequence[Tensor],
    scalars: tuple[Scalars, ...],
    group: "ProcessGroup | None" = None,
) -> Tensor:
    if current_device() != program.device:
        with torch.cuda.device(program.device):
            return run(program, arguments, scalars, group)
    given = arguments
    if is_in_backward():  # SignatureCache may have answered with the program of other strides.
        values = program.graph.values
        layouts = [values[id].layout for id in program.graph.arguments]
        arguments = list(map(conform, given, layouts))
    if not program.needs_grad:
        return execute.forward(program, arguments, scalars, group)
    links = [_link(given[index]) for index in program.linked]
    call = program, arguments, scalars, group, links
    output: Tensor = _apply(call, *given[: program.differentiable])
    return output


class _Link(torch.autograd.Function):
    """Has a tensor's history, but neither its values nor its memory."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return empty(tuple(tensor.shape), (0,) * tensor.dim(), tensor.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


class FusedRegion(torch.autograd.Function):
    """Users may write into the output and a residual afterwards, so neither is saved. Of the
    arguments that are not, double backward needs only the history.
    """

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *_: Tensor) -> Tensor:
        program, arguments, scalars, group, links = call
        if program.stamp is None:  # It has no elements. A recomputation must save the same.
            program.stamp = arguments[0].new_empty((0, program.fingerprint), dtype=torch.uint8)
        arena = empty(*program.arena)
        output = execute.forward(program, arguments, scalars, group, arena)
        ctx.save_for_backward(program.stamp, arena, *program.pick_saved(arguments))
        ctx.call = program, scalars, group
        ctx.names = profiling.current_names() if profiling.is_on() else ()
        ctx.histories = program.pick_held(arguments), links
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        if not torch.compiler.is_dynamo_compiling():
            if ctx.names:
                return profiling.named(ctx.names, _backward, ctx, grad_output)
            return _backward(ctx, grad_output)
        program, scalars, _ = ctx.call  # Compiled autograd is tracing.
        if program.is_synchronized:
            return torch.compiler.disable(_backward)(ctx, grad_output)  # type: ignore[no-any-return]
        return None, *operators.gradients(program, ctx.saved_tensors[1:], grad_output, scalars, ())


_link, _apply = direct_apply(_Link), direct_apply(FusedRegion)  # torch.func never gets this far.


def _backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    # This runs on autograd's thread, whose core is cold: every call and object counts.
    program, scalars, group = ctx.call
    stamped, guards = ctx.saved_tensors, program.saved_guards
    saved = (
        stamped[1:]
        if guards is not None and guards.check(*stamped)
        else _restored(program, stamped)
    )
    if kernels_can_differentiate(grad_output):
        return None, *execute.backward(program, saved, grad_output, scalars, group)
    if program.is_synchronized:
        raise NotImplementedError(
            "With a process_group, the kernels' backward cannot be differentiated, batched or "
            "traced. Run forward under use_route('reference') on every rank."
        )
    held, links = ctx.histories
    positions = (*program.saved, *program.held, *program.linked)
    ids = [program.graph.arguments[position] for position in positions]
    histories = dict(zip(ids, (*stamped[2:], *held, *links), strict=True))
    return None, *reference.gradients(
        program.graph, scalars, _kept(program, saved, scalars), histories, grad_output
    )


def _restored(program: Program, stamped: Sequence[Tensor]) -> Sequence[Tensor]:
    stamp, *saved = stamped
    if stamp.shape != (0, program.fingerprint):
        routes = ", ".join(dict.fromkeys(repr(each.route) for each in program.binary.decisions))
        raise RuntimeError(
            f"forward took the {routes} route, but its recomputation for backward took another. "
            "Under activation checkpointing, call backward inside the use_route block."
        )
    with without_modes_or_transforms():
        restored = execute.restored(program, saved)
    is_whole = all(a is b and type(a) in PLAIN_TYPES for a, b in zip(saved, restored, strict=True))
    if is_whole and TensorGuards is not None and type(stamp) is Tensor:
        program.saved_guards = TensorGuards(
            *stamped, dynamic_dims_sizes=None, dynamic_dims_strides=None
        )
    return restored


def _kept(
    program: Program, saved: Sequence[Tensor], scalars: tuple[Scalars, ...]
) -> list[dict[str, Tensor]]:
    tensors: list[Any] = [None, *saved]
    with torch.no_grad(), without_modes_or_transforms():
        kept = [
            {name: host_steps.view(tensors, place) for name, place in places.items()}
            for places in program.binary.kept
        ]
        for node, mask in execute.masks(program, saved, scalars).items():
            kept[node]["mask"] = mask
    return kept
