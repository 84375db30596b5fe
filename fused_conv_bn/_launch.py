"""Allocates what a plan needs and launches it. Everything is allocated before the first launch.

The plan's GPU must be the current one.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from fused_conv_bn._call import Call
from fused_conv_bn._kernels import Kernels
from fused_conv_bn._layout import conform, dense_layout, empty
from fused_conv_bn._library import convolution_backward

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_WHOLE, _BEFORE_EXCHANGE, _AFTER_EXCHANGE = range(3)  # Phase, in csrc/run.h.


class Saved(NamedTuple):
    """What backward needs. A tensor that it will not read is None."""

    input: Tensor  # On the library route, y.
    weight: Tensor | None
    bias: Tensor | None
    bn_weight: Tensor | None
    bn_bias: Tensor | None
    sample_scale: Tensor | None
    y: Tensor | None  # On the stored route.
    trace: Tensor | None
    statistics: Tensor


def forward(
    kernels: Kernels, call: Call, input: Tensor, weight: Tensor | None, owns_input: bool
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor | None]:
    """Returns the output; y, the trace and the statistics if backward needs them; the weight read.

    On the library route ``input`` is y, which ``owns_input`` lets the output overwrite.
    """
    layout, residual, scale = kernels.output, call.residual, call.scale
    if residual is not None:
        residual = conform(residual, layout)
    master = None
    if weight is None:
        input = conform(input, layout)
    elif kernels.master_weight is not None and weight.data_ptr():
        input = conform(input, kernels.operands[0])
        master, weight = weight, empty(*kernels.operands[1])
    elif not kernels.reads_any_strides:
        input, weight = conform(input, kernels.operands[0]), conform(weight, kernels.operands[1])
    output = input if owns_input else empty(*layout)
    y, trace, statistics, workspace = [
        None if buffer is None else empty(*buffer) for buffer in kernels.forward_buffers
    ]
    sample_scale = None
    if type(scale) is not float and isinstance(scale, Tensor):
        sample_scale, scale = scale, 1.0

    arguments = (
        torch._C._cuda_getCurrentRawStream(kernels.device),
        input, weight, master, call.bias, call.bn_weight, call.bn_bias,
        call.running_mean, call.running_var, call.num_batches_tracked, sample_scale, residual,
        output if y is None else y, output, trace, statistics, workspace,
        call.eps, scale, call.activation.slope, call.momentum,
    )  # fmt: skip
    if kernels.synchronized:
        _forward_with_exchange(kernels, arguments, call.process_group)
    else:
        kernels.plan.forward(_WHOLE, arguments)
    return output, y, trace, statistics, weight


def backward(
    kernels: Kernels,
    saved: Sequence[Any],
    grad_output: Tensor,
    scale: float,
    slope: float,
    needs: Sequence[bool],
    needs_z: bool,
    group: "ProcessGroup | None" = None,
) -> list[Tensor | None]:
    """The gradients of input, weight, bias, bn_weight and bn_bias, as ``needs`` asks, and of z.

    ``saved`` has the members of ``Saved``, and z is the activation's input.
    """
    input, weight, _, bn_weight, bn_bias, sample_scale, y, trace, statistics = saved
    layout, vectors, needs_operands = kernels.output, kernels.vector_gradients, needs[0] or needs[1]
    # A saved-tensor hook may hand a tensor back with other strides, so none are taken on trust.
    grad_output = conform(grad_output, layout)
    if weight is None or y is not None:
        y = conform(input if weight is None else y, layout)
    if kernels.trace == "pre_activation":
        trace = conform(trace, layout)
    grad_bias = empty(*vectors[0]) if needs[2] else None
    grad_bn_weight = empty(*vectors[1]) if needs[3] else None
    grad_bn_bias = empty(*vectors[2]) if needs[4] else None
    grad_z = empty(*layout) if needs_z else None

    grad_y = grad_input = grad_weight = None
    operands: tuple[object, ...] = ()
    if kernels.fuses_gradients:
        grad_input = empty(*kernels.operands[0]) if needs[0] else None
        grad_weight = empty(*(kernels.master_weight or kernels.operands[1])) if needs[1] else None
        operands = _operands(kernels, input, weight, grad_input, grad_weight)
        # The Gram route needs it only as room for the gradient of z.
        if kernels.needs_grad_y and (not needs_z if y is None else needs_operands):
            grad_y = empty(*layout)
    elif y is None:  # It is recomputed, and its gradient takes its place.
        operands, y = _operands(kernels, input, weight, None, None), empty(*layout)
        grad_y = y if needs_operands else None
    elif needs_operands:
        grad_y = empty(*layout)

    workspace = empty(*kernels.backward_workspace)
    arguments = (
        torch._C._cuda_getCurrentRawStream(kernels.device),
        grad_output, y, trace, statistics,
        None if bn_weight is None else bn_weight.contiguous(),
        None if bn_bias is None else bn_bias.contiguous(),
        None if sample_scale is None else sample_scale.contiguous(),
        workspace, grad_y, grad_bias, grad_bn_weight, grad_bn_bias, grad_z, scale, slope,
        *operands,
    )  # fmt: skip
    if kernels.synchronized and needs_operands:
        _backward_with_exchange(kernels, arguments, workspace, group)
    else:
        kernels.plan.backward(_WHOLE, arguments)

    if weight is None:
        grad_input = grad_y
    elif grad_y is not None and not kernels.fuses_gradients:
        assert kernels.geometry is not None
        del arguments, operands, workspace  # cuDNN can use their memory.
        grad_input, grad_weight = convolution_backward(
            grad_y, input, weight, kernels.geometry, needs
        )
    return [grad_input, grad_weight, grad_bias, grad_bn_weight, grad_bn_bias, grad_z]


def _operands(
    kernels: Kernels,
    input: Tensor,
    weight: Tensor,
    grad_input: Tensor | None,
    grad_weight: Tensor | None,
) -> tuple[object, ...]:
    """The further arguments of a backward that convolves."""
    of_input, of_weight = kernels.operands
    if not kernels.reads_any_strides:
        input, weight = conform(input, of_input), conform(weight, of_weight)
    strides = *input.stride(), *weight.stride(), *of_weight.strides
    has_master = kernels.master_weight is not None
    return input, weight, grad_input, grad_weight, *strides, has_master


# _synchronized.py describes the two messages, which the reference route exchanges too.
def _forward_with_exchange(
    kernels: Kernels, arguments: tuple[object, ...], group: "ProcessGroup | None"
) -> None:
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    table = empty(*dense_layout((ranks, kernels.output.shape[1], 4), torch.float32))
    arguments = (*arguments, table, rank, ranks)
    kernels.plan.forward(_BEFORE_EXCHANGE, arguments)
    dist.all_reduce(table, group=group)
    kernels.plan.forward(_AFTER_EXCHANGE, arguments)


def _backward_with_exchange(
    kernels: Kernels, arguments: tuple[object, ...], workspace: Tensor, group: "ProcessGroup | None"
) -> None:
    corrections = workspace[: 8 * kernels.output.shape[1]].view(torch.float32).view(-1, 2)
    kernels.plan.backward(_BEFORE_EXCHANGE, arguments)
    dist.all_reduce(corrections, group=group)
    kernels.plan.backward(_AFTER_EXCHANGE, arguments)
