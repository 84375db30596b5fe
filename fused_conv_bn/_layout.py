"""Memory formats, as PyTorch reads them from strides, and alignment."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

ALIGNMENT = 16


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def memory_format_of(*tensors: Tensor) -> torch.memory_format:
    """channels_last if any of the tensors is: how a convolution picks its output's."""
    for tensor in tensors:
        memory_format: torch.memory_format = suggest_memory_format(tensor)
        if memory_format != torch.contiguous_format:
            return memory_format
    return torch.contiguous_format


def dense_layout(shape: Sequence[int], memory_format: torch.memory_format) -> Layout:
    order = list(range(len(shape)))
    if memory_format != torch.contiguous_format:
        order.append(order.pop(1))
    strides, size = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = size
        size *= shape[axis]
    return Layout(tuple(shape), tuple(strides))


def conform(tensor: Tensor, layout: Layout) -> Tensor:
    """The tensor itself if it is aligned and has the layout, or else a copy that does."""
    strides, address = tensor.stride(), tensor.data_ptr()
    if address and address % ALIGNMENT == 0 and not tensor.is_neg():
        if strides == layout.strides or all(
            size == 1 or own == wanted for own, size, wanted in zip(strides, *layout, strict=True)
        ):
            return tensor
    return tensor.new_empty_strided(*layout, dtype=tensor.dtype).copy_(tensor)


def aligned(tensor: Tensor) -> Tensor:
    """The tensor, or a copy if it is a misaligned view, on some of which cuDNN faults."""
    offset = tensor.storage_offset() if tensor.is_cuda and tensor.layout == torch.strided else 0
    return tensor.clone() if offset and offset * tensor.element_size() % ALIGNMENT else tensor
