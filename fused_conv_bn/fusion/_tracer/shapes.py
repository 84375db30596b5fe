"""The shapes of operations' results, from those of their operands.

Each formula is right for whatever PyTorch accepts. For the rest it may return or raise anything,
since the operation itself raises before traced code could ask for its result.
"""

import itertools
from collections.abc import Sequence
from typing import Any

from torch import Size, nn

_Shape = Sequence[int]


def of_attribute(module: nn.Module, name: str) -> Size:
    shape: Size = getattr(module, name).shape
    return shape


def unchanged(shape: Size) -> Size:
    return shape


def size(shape: Size, dim: int | None = None) -> Size | int:
    return shape if dim is None else shape[dim]


def numel(shape: _Shape) -> int:
    count = 1
    for length in shape:
        count = count * length
    return count


def broadcast(first: _Shape, second: _Shape) -> Size:
    pairs = itertools.zip_longest(reversed(first), reversed(second), fillvalue=1)
    return Size([other if one == 1 else one for one, other in pairs][::-1])


def concatenated(tensors: Sequence[_Shape], dim: int = 0) -> Size:
    shapes = [shape for shape in tensors if tuple(shape) != (0,)] or tensors  # PyTorch skips those.
    result = list(shapes[0])
    result[dim] = sum(shape[dim] for shape in shapes)
    return Size(result)


def padded(shape: _Shape, pad: Sequence[int], mode: str = "", value: Any = None) -> Size:
    result = list(shape)
    for axis in range(len(pad) // 2):
        result[-1 - axis] = result[-1 - axis] + pad[2 * axis] + pad[2 * axis + 1]
    return Size(result)


def zero_padded(shape: _Shape, module: Any) -> Size:
    return padded(shape, module.padding)


def filtered(shape: _Shape, weight: _Shape, stride: Any, padding: Any, dilation: Any) -> Size:
    axes = len(weight) - 2
    channels = (*shape[: -axes - 1], weight[0] if shape[-axes - 1] else 0)
    if padding == "same":
        return Size((*channels, *shape[-axes:]))
    padding = 0 if padding == "valid" else padding
    return Size((*channels, *_windows(shape, weight[2:], stride, padding, dilation, axes=axes)))


def convolved(shape: _Shape, conv: Any) -> Size:
    padding = conv.padding
    if conv.padding_mode != "zeros":
        shape, padding = padded(shape, conv._reversed_padding_repeated_twice), 0
    return filtered(shape, conv.weight.shape, conv.stride, padding, conv.dilation)


def filtered_channels(shape: _Shape, conv: Any) -> Size:
    """The first two sizes of its output, which has the rank of this shape or a higher one."""
    if len(shape) < conv.weight.dim():
        raise IndexError("the images may have no batch dimension")
    return Size((1, conv.weight.shape[0]))


def chunks(shape: _Shape, count: int) -> range:
    """As long as the tuple that the channels are cut into."""
    return splits(shape, -(-shape[1] // count))


def splits(shape: _Shape, size: int) -> range:
    return range(0, shape[1], size)


def convolved_as_tensorflow(shape: _Shape, conv: Any) -> Size:
    return filtered(shape, (conv.weight.shape[0], 0, 1, 1), conv.stride, 0, 1)


def pooled(shape: _Shape, pool: Any) -> Size:
    dilation = pool.dilation if isinstance(pool, nn.MaxPool2d) else 1
    kernel, stride = pool.kernel_size, pool.stride or pool.kernel_size
    image = _windows(shape, kernel, stride, pool.padding, dilation, pool.ceil_mode)
    return Size((*shape[:-2], *image))


def adaptively_pooled(shape: _Shape, pool: Any) -> Size:
    return resized(shape, pool.output_size)


def resized(shape: _Shape, output_size: Any) -> Size:
    wanted = _each(output_size, 2)
    image = (shape[axis] if wanted[axis] is None else wanted[axis] for axis in (-2, -1))
    return Size((*shape[:-2], *image))


def averaged(shape: _Shape, dim: Any = None, keepdim: bool = False) -> Size:
    axes = (dim,) if isinstance(dim, int) else dim or range(len(shape))
    gone = [axis % max(len(shape), 1) for axis in axes]
    if keepdim:
        return Size([1 if axis in gone else length for axis, length in enumerate(shape)])
    return Size([length for axis, length in enumerate(shape) if axis not in gone])


def _windows(
    shape: _Shape,
    kernel: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    ceil_mode: bool = False,
    axes: int = 2,
) -> list[int]:
    """How many fit along each axis of the image."""
    counts = []
    kernel, stride, padding, dilation = (
        _each(s, axes) for s in (kernel, stride, padding, dilation)
    )
    for axis in range(-axes, 0):
        room = shape[axis] + 2 * padding[axis] - dilation[axis] * (kernel[axis] - 1) - 1
        steps = room // stride[axis]
        # A window that reaches over the far edge counts if it begins before the padding there.
        if ceil_mode and room % stride[axis]:
            steps = steps + 1
        if ceil_mode and steps * stride[axis] >= shape[axis] + padding[axis]:
            steps = steps - 1
        counts.append(steps + 1)
    return counts


def _each(setting: Any, axes: int) -> Sequence[Any]:
    items = tuple(setting) if isinstance(setting, (tuple, list)) else (setting,)
    return items * axes if len(items) == 1 else items
