"""The max pool behind a fused layer. PyTorch's would be a tenth of a fused ResNet-50's step."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fused_conv_bn import _C, _planning
from fused_conv_bn._call import Pair
from fused_conv_bn._kernels import DTYPE_NAMES
from fused_conv_bn._layout import Layout, conform, dense_layout, empty, pixel_vectors

_LARGEST_KERNEL = 15  # A byte names a tap.


class _Pool(NamedTuple):
    kernels: _C.MaxPool
    input: Layout
    output: Layout
    winners: Layout
    kernel: Pair
    stride: Pair
    padding: Pair


def max_pool(module: nn.MaxPool2d, input: Any) -> Any:
    """``module(input)``, for a module that has no hooks."""
    if _planning.context_obstacle() or _planning.forced_route == "reference":
        return module(input)
    pool = _plan_for(module, input)
    if pool is None:
        return module(input)
    if input.requires_grad and torch.is_grad_enabled():
        return _MaxPool.apply(input, pool)
    return _forward(pool, input, None)


def _plan_for(module: nn.MaxPool2d, input: Any) -> _Pool | None:
    if type(input) is not Tensor or not input.is_cuda or input.dim() != 4:
        return None
    if (
        module.return_indices
        or module.ceil_mode
        or input.get_device() != torch._C._cuda_getDevice()
    ):
        return None
    sizes = module.kernel_size, module.stride, module.padding, module.dilation
    kernel, stride, padding, dilation = pairs = tuple(map(_pair, sizes))
    if None in pairs or dilation != (1, 1) or input.layout != torch.strided:
        return None
    layout = Layout(tuple(input.shape), input.stride(), input.dtype)
    return _plan(layout, input.get_device(), kernel, stride, padding)


def _pair(size: Any) -> Pair | None:
    pair = (size, size) if type(size) is int else size
    valid = type(pair) is tuple and len(pair) == 2 and type(pair[0]) is type(pair[1]) is int
    return pair if valid else None


@functools.lru_cache(maxsize=256)
def _plan(input: Layout, device: int, kernel: Pair, stride: Pair, padding: Pair) -> _Pool | None:
    """None for what the kernels cannot serve, which includes all that PyTorch refuses."""
    (batch, channels, *image), dtype, vectors = input.shape, input.dtype, pixel_vectors(input)
    facts = _planning.device_facts(device, _planning.allow_wgmma)
    if isinstance(facts, str) or dtype not in DTYPE_NAMES or vectors is None:
        return None
    axes = []
    for size, k, s, p in zip(image, kernel, stride, padding, strict=True):
        if not (0 < s <= size and 0 <= 2 * p <= k and 0 < k <= min(_LARGEST_KERNEL, size)):
            return None
        axes.append((size, (size + 2 * p - k) // s + 1, s, k, p))
    output = dense_layout((batch, channels, axes[0][1], axes[1][1]), dtype, channels_last=True)
    if pixel_vectors(output) is None:
        return None
    kernels = _C.MaxPool(facts, _C.DType.__members__[DTYPE_NAMES[dtype]], batch, vectors, *axes)
    return _Pool(
        kernels, input, output, output._replace(dtype=torch.uint8), kernel, stride, padding
    )


def _stream(tensor: Tensor) -> int:
    return torch._C._cuda_getCurrentRawStream(tensor.get_device())


def _forward(pool: _Pool, input: Tensor, winners: Tensor | None) -> Tensor:
    input = conform(input, pool.input)
    output = empty(*pool.output)
    pool.kernels.forward((_stream(input), input, output, winners))
    return output


class _MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, pool: _Pool) -> Tensor:
        winners = empty(*pool.winners)
        ctx.save_for_backward(winners)
        ctx.pool = pool
        return _forward(pool, input, winners)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        pool, (winners,) = ctx.pool, ctx.saved_tensors
        if winners.dtype != torch.uint8 or winners.shape != pool.output.shape:
            raise RuntimeError(
                "a max pool ran on our kernels, but its recomputation for backward did not. Under "
                "activation checkpointing, call backward inside the use_route block."
            )
        if not _planning.kernels_can_differentiate(grad_output):
            return _reference_backward(pool, grad_output, winners), None
        grad_output, winners = conform(grad_output, pool.output), conform(winners, pool.winners)
        grad_input = empty(*pool.input)
        pool.kernels.backward((_stream(grad_output), grad_output, winners, grad_input))
        return grad_input, None


def _reference_backward(pool: _Pool, grad_output: Tensor, winners: Tensor) -> Tensor:
    """In differentiable PyTorch operations."""
    rows, columns = (
        torch.arange(size, device=winners.device) * stride - padding
        for size, stride, padding in zip(winners.shape[2:], pool.stride, pool.padding, strict=True)
    )
    taps, width = winners.long(), pool.input.shape[3]
    indices = (rows[:, None] + taps // pool.kernel[1]) * width + columns + taps % pool.kernel[1]
    unread = winners.new_empty_strided(*pool.input[:2], dtype=grad_output.dtype)
    gradient: Tensor = torch.ops.aten.max_pool2d_with_indices_backward(
        grad_output, unread, pool.kernel, pool.stride, pool.padding, (1, 1), False, indices
    )
    return gradient
