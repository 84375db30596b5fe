"""Memory formats, as PyTorch reads them from strides, and alignment."""

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

ALIGNMENT = 16


def memory_format_of(*tensors: Tensor) -> torch.memory_format:
    """channels_last if any of the tensors is: how a convolution picks its output's."""
    for tensor in tensors:
        memory_format: torch.memory_format = suggest_memory_format(tensor)
        if memory_format != torch.contiguous_format:
            return memory_format
    return torch.contiguous_format


def dense_strides(shape: tuple[int, ...], memory_format: torch.memory_format) -> tuple[int, ...]:
    order = list(range(len(shape)))
    if memory_format != torch.contiguous_format:
        order.append(order.pop(1))
    strides, size = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = size
        size *= shape[axis]
    return tuple(strides)


def aligned(tensor: Tensor) -> Tensor:
    """The tensor, or a copy if it is a misaligned view, on some of which cuDNN faults."""
    offset = tensor.storage_offset() if tensor.is_cuda and tensor.layout == torch.strided else 0
    return tensor.clone() if offset and offset * tensor.element_size() % ALIGNMENT else tensor
