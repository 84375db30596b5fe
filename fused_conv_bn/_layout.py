"""Memory formats, as PyTorch reads them from strides, alignment and allocation."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

ALIGNMENT = 16


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    def agrees_with(self, other: "Layout") -> bool:
        """Whether they differ in nothing but the strides of dimensions of size 1."""
        alike = (self.shape, self.dtype) == (other.shape, other.dtype)
        return alike and _strides_agree(self.shape, self.strides, other.strides)


def _dispatched_empty(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cuda")


# Allocates a layout on the current GPU. Inductor's function skips the dispatcher and keeps the GIL.
# It is private to PyTorch, so nothing but speed depends on it.
empty: Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor] = getattr(
    torch._C._dynamo.guards, "_empty_strided_cuda", _dispatched_empty
)


def memory_format_of(*tensors: Tensor) -> torch.memory_format:
    """channels_last if any of the tensors is: how a convolution picks its output's."""
    for tensor in tensors:
        memory_format: torch.memory_format = suggest_memory_format(tensor)
        if memory_format != torch.contiguous_format:
            return memory_format
    return torch.contiguous_format


def is_channels_last(*tensors: Tensor) -> bool:
    return memory_format_of(*tensors) != torch.contiguous_format


def dense_layout(shape: Sequence[int], dtype: torch.dtype, channels_last: bool = False) -> Layout:
    order = list(range(len(shape)))
    if channels_last:
        order.append(order.pop(1))
    strides, size = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = size
        size *= shape[axis]
    return Layout(tuple(shape), tuple(strides), dtype)


def pixel_vectors(layout: Layout) -> int | None:
    """The 16-byte vectors in a pixel, for a dense channels_last image that has fewer than 2**30."""
    shape, strides, dtype = layout
    if len(shape) != 4 or not 0 < math.prod(shape) * dtype.itemsize < ALIGNMENT << 30:
        return None
    vectors, rest = divmod(shape[1] * dtype.itemsize, ALIGNMENT)
    return None if rest or strides != dense_layout(shape, dtype, True).strides else vectors


def conform(tensor: Tensor, layout: Layout) -> Tensor:
    """The tensor itself if it is aligned and has the layout, or else a copy that does."""
    shape, strides, dtype = layout
    address = tensor.data_ptr()
    if tensor.dtype is dtype and address and not address % ALIGNMENT and not tensor.is_neg():
        own = tensor.stride()
        if own == strides or _strides_agree(shape, own, strides):
            return tensor
    return empty(shape, strides, dtype).copy_(tensor)


def _strides_agree(shape: Sequence[int], first: Sequence[int], second: Sequence[int]) -> bool:
    for size, one, other in zip(shape, first, second, strict=True):
        if one != other and size != 1:
            return False
    return True


def aligned(tensor: Tensor) -> Tensor:
    """The tensor, or a copy if it is a misaligned view, on some of which cuDNN faults."""
    offset = tensor.storage_offset() if tensor.is_cuda and tensor.layout == torch.strided else 0
    return tensor.clone() if offset and offset * tensor.element_size() % ALIGNMENT else tensor
