"""Refuses what PyTorch refuses, with its exception types and a message that names the argument."""

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_conv_bn._call import Call, Geometry, Sizes
from fused_conv_bn._torch_compat import surely, surely_equal

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_HALF_TYPES = (torch.float16, torch.bfloat16)
_FLOAT_TYPES = (*_HALF_TYPES, torch.float32, torch.float64)
_IMAGES = {3: "3D (N, C, L)", 4: "4D (N, C, H, W)", 5: "5D (N, C, D, H, W)"}
_OPTIONAL_TENSORS = (
    "weight",
    "bias",
    "bn_weight",
    "bn_bias",
    "running_mean",
    "running_var",
    "residual",
    "num_batches_tracked",
)


class Checked(NamedTuple):
    """What the checks found out about the convolution's output."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    geometry: Geometry | None


def check(call: Call) -> Checked:
    """Everything that follows from the call's signature, so that the verdict can be cached."""
    _check_types(call)
    if call.weight is None:
        checked = Checked(tuple(call.input.shape), call.input.dtype, None)
        if surely(call.input.numel() == 0):  # F.batch_norm takes any empty tensor.
            _check_broadcasts(call, checked)
            return checked
        if call.input.dim() < 2:
            raise RuntimeError(f"input must have at least 2 dimensions, but has {call.input.dim()}")
    else:
        checked = _check_convolution(call, call.weight)
    if checked.dtype not in _FLOAT_TYPES:
        raise NotImplementedError(f"input must be a floating-point tensor, but is {checked.dtype}")
    if call.normalizes:
        _check_batch_norm(call, checked)
    if call.slopes is not None:
        _check_slopes(call.slopes, call.input, checked)
    _check_broadcasts(call, checked)
    return checked


def check_eps(call: Call) -> None:
    """The one check of a value, so no cached verdict covers it."""
    if call.training and call.eps <= 0:
        raise ValueError(f"eps must be positive in training, but is {call.eps}")
    if call.eps < 0:
        raise ValueError(f"eps must not be negative, but is {call.eps}")


def autocast_dtype(device_type: str) -> torch.dtype | None:
    if device_type != "meta" and torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    return None


def too_few_values(shape: Sequence[int]) -> ValueError:
    return ValueError(
        "Expected more than 1 value per channel when training, but input gives BatchNorm a tensor "
        f"of size {list(shape)}"
    )


def _public_name(call: Call, name: str) -> str:
    """``batch_norm`` calls BatchNorm's parameters ``weight`` and ``bias``."""
    return name.removeprefix("bn_") if call.weight is None else name


def _wrong_type(name: str, expected: str, value: object) -> TypeError:
    return TypeError(f"{name} must be {expected}, but got {type(value).__name__}")


def _is_number(value: object) -> bool:
    if isinstance(value, Tensor):
        return value.dim() == 0 and not value.requires_grad
    return isinstance(value, (float, int, torch.SymFloat, numbers.Real))


def _is_integer(value: object) -> bool:
    return isinstance(value, (int, torch.SymInt, numbers.Integral)) and not isinstance(value, bool)


def _check_types(call: Call) -> None:
    if not isinstance(call.input, Tensor):
        raise _wrong_type("input", "a Tensor", call.input)
    for name in _OPTIONAL_TENSORS:
        value = getattr(call, name)
        if value is not None and not isinstance(value, Tensor):
            raise _wrong_type(_public_name(call, name), "a Tensor", value)
    if not _is_number(call.eps):
        raise _wrong_type("eps", "a number", call.eps)
    if not isinstance(call.scale, Tensor) and not _is_number(call.scale):
        raise _wrong_type("scale", "a number or a Tensor", call.scale)
    for name in ("training", "residual_after_activation"):
        if not isinstance(getattr(call, name), bool):
            raise _wrong_type(name, "a bool", getattr(call, name))
    if call.momentum is not None and not _is_number(call.momentum):
        raise _wrong_type("momentum", "a number or None", call.momentum)
    updates = call.training and call.running_mean is not None
    if call.momentum is None and updates and call.num_batches_tracked is None:
        raise TypeError("momentum=None needs num_batches_tracked, to average over the batches")
    if call.process_group is not None and not isinstance(
        call.process_group, torch.distributed.ProcessGroup
    ):
        raise _wrong_type("process_group", "a ProcessGroup or None", call.process_group)


def _sizes(name: str, value: object, least: int, axes: int) -> Sizes:
    items: list[Any] = list(value) if isinstance(value, (tuple, list)) else [value]
    if not all(_is_integer(item) for item in items):
        raise TypeError(f"{name} must be an int or an int for each axis, but got {value!r}")
    if len(items) not in (1, axes):
        counts = "1 entry" if axes == 1 else f"1 or {axes} entries"
        raise RuntimeError(f"{name} must have {counts}, but got {value!r}")
    if any(item < least for item in items):
        raise RuntimeError(f"{name} must be at least {least}, but got {value!r}")
    return tuple(items) * (axes // len(items))


def _geometry(call: Call, kernel: Sequence[int]) -> Geometry:
    axes, is_transposed = len(kernel), call.output_padding is not None
    stride, none = _sizes("stride", call.stride, 1, axes), (0,) * axes
    dilation = _sizes("dilation", call.dilation, 1, axes)
    if not isinstance(call.padding, str) or is_transposed:
        padding = _sizes("padding", call.padding, 0, axes)
        return Geometry(stride, padding, dilation, call.groups, none, is_transposed)
    if call.padding == "valid":
        return Geometry(stride, none, dilation, call.groups, none)
    if call.padding != "same":
        raise RuntimeError(f"padding must be 'same', 'valid' or sizes, but got {call.padding!r}")
    if stride != (1,) * axes:
        raise RuntimeError(f"padding='same' needs stride 1, but stride is {call.stride!r}")
    totals = [dilation[axis] * (kernel[axis] - 1) for axis in range(axes)]
    near, extra = tuple(total // 2 for total in totals), tuple(total % 2 for total in totals)
    return Geometry(stride, near, dilation, call.groups, extra)


def _check_device(name: str, tensor: Tensor, input: Tensor) -> None:
    if tensor.device != input.device:
        raise RuntimeError(f"{name} is on {tensor.device}, but input is on {input.device}")


def _check_convolution(call: Call, weight: Tensor) -> Checked:
    input, bias, groups = call.input, call.bias, call.groups
    if weight.dim() not in _IMAGES or min(weight.shape[0], *weight.shape[2:]) < 1:
        raise RuntimeError(
            "weight must have size (out_channels, in_channels / groups, *kernel_size), with 1 to 3 "
            f"sizes of the kernel, but has size {list(weight.shape)}"
        )
    if input.dim() != weight.dim():
        # A convolution takes an image with no batch dimension; it is BatchNorm that refuses it.
        error = ValueError if input.dim() == weight.dim() - 1 else RuntimeError
        raise error(
            f"input must be {_IMAGES[weight.dim()]} for a weight of size {list(weight.shape)}, "
            f"but has size {list(input.shape)}"
        )
    if not _is_integer(groups):
        raise _wrong_type("groups", "an int", groups)
    if groups < 1 or weight.shape[0] % groups != 0:
        raise RuntimeError(
            f"groups must divide weight's {weight.shape[0]} filters, but is {groups}"
        )
    out_channels, in_channels = weight.shape[0], weight.shape[1] * groups
    if call.output_padding is not None:
        out_channels, in_channels = in_channels, out_channels
    if input.shape[1] != in_channels:
        raise RuntimeError(
            f"input must have {in_channels} channels for a weight of size "
            f"{list(weight.shape)} and groups={groups}, but has size {list(input.shape)}"
        )
    if bias is not None and tuple(bias.shape) != (out_channels,):
        raise RuntimeError(f"bias must have size [{out_channels}], but has size {list(bias.shape)}")

    dtype = _cast_dtype(input.dtype, input)
    for name, tensor in (("weight", weight), ("bias", bias)):
        if tensor is not None:
            _check_device(name, tensor, input)
            if _cast_dtype(tensor.dtype, input) != dtype:
                raise RuntimeError(f"{name} is {tensor.dtype}, but input is {input.dtype}")

    geometry = _geometry(call, weight.shape[2:])
    size_of = _transposed_size if geometry.is_transposed else _convolved_size
    sizes = [size_of(call, weight, geometry, axis) for axis in range(weight.dim() - 2)]
    return Checked((input.shape[0], out_channels, *sizes), dtype, geometry)


def _cast_dtype(dtype: torch.dtype, input: Tensor) -> torch.dtype:
    cast = autocast_dtype(input.device.type)
    return cast if cast and dtype in _FLOAT_TYPES[:3] else dtype


def _convolved_size(call: Call, weight: Tensor, geometry: Geometry, axis: int) -> int:
    input = call.input
    window = geometry.dilation[axis] * (weight.shape[2 + axis] - 1) + 1
    padding = window - 1 if call.padding == "same" else 2 * geometry.padding[axis]
    padded = input.shape[2 + axis] + padding
    is_flat = surely(input.shape[2 + axis] == 0) and surely(input.shape[0] > 0)
    if surely(padded < window) or is_flat:
        raise RuntimeError(
            f"input of size {list(input.shape)} with padding {call.padding!r} is too small for "
            f"a weight of size {list(weight.shape)} with dilation {call.dilation!r}"
        )
    return (padded - window) // geometry.stride[axis] + 1


def _transposed_size(call: Call, weight: Tensor, geometry: Geometry, axis: int) -> int:
    """Of an output that the plain convolution would turn into the input."""
    extra = _sizes("output_padding", call.output_padding, 0, weight.dim() - 2)[axis]
    stride = geometry.stride[axis]
    window = geometry.dilation[axis] * (weight.shape[2 + axis] - 1) + 1
    size = (call.input.shape[2 + axis] - 1) * stride + window - 2 * geometry.padding[axis] + extra
    if extra >= stride or size < 1 or weight.shape[1] < 1:
        raise RuntimeError(f"output_padding {call.output_padding!r} or the padding is too large")
    return size


def _check_slopes(slopes: Tensor, input: Tensor, checked: Checked) -> None:
    if slopes.dim() > 1 or slopes.numel() not in (1, checked.shape[1]):
        raise RuntimeError(
            f"activation's weight must have 1 or {checked.shape[1]} elements, "
            f"but has size {list(slopes.shape)}"
        )
    _check_device("activation's weight", slopes, input)
    if _cast_dtype(slopes.dtype, input) != _cast_dtype(checked.dtype, input):
        raise RuntimeError(f"activation's weight is {slopes.dtype}, but input is {input.dtype}")


def _check_batch_norm(call: Call, checked: Checked) -> None:
    channels = checked.shape[1]
    if call.training and call.process_group is None:
        if all(surely(size == 1) for size in (checked.shape[0], *checked.shape[2:])):
            raise too_few_values(checked.shape)
    for name in ("running_mean", "running_var"):
        tensor = getattr(call, name)
        if tensor is None and not call.training:
            raise RuntimeError(f"{name} must be given when training is False")
        if tensor is not None and tensor.requires_grad and torch.is_grad_enabled():
            raise RuntimeError(f"{name} must not require grad: BatchNorm has none for it")
    if (call.running_mean is None) != (call.running_var is None):
        raise ValueError("running_mean and running_var must both be given, or both be None")

    allowed = [checked.dtype, torch.float32] if checked.dtype in _HALF_TYPES else [checked.dtype]
    for pair in (("bn_weight", "bn_bias"), ("running_mean", "running_var")):
        dtypes = allowed
        for field in pair:
            tensor, name = getattr(call, field), _public_name(call, field)
            if tensor is None:
                continue
            if tensor.numel() != channels:
                raise RuntimeError(f"{name} must have {channels} elements, not {tensor.numel()}")
            _check_device(name, tensor, call.input)
            if tensor.dtype not in dtypes:
                expected = " or ".join(str(dtype) for dtype in dtypes)
                raise RuntimeError(f"{name} must be {expected} here, but is {tensor.dtype}")
            dtypes = [tensor.dtype]
        if call.input.device.type == "cpu":  # There, all four must agree.
            allowed = dtypes

    counter = call.num_batches_tracked
    if counter is not None and counter.numel() != 1:
        raise RuntimeError(f"num_batches_tracked must have 1 element, not {counter.numel()}")


def _check_broadcasts(call: Call, checked: Checked) -> None:
    shape = checked.shape
    for name, tensor in (("scale", call.scale), ("residual", call.residual)):
        if not isinstance(tensor, Tensor):
            continue
        if tensor.dim() > 0 or tensor.device.type != "cpu":
            _check_device(name, tensor, call.input)
        if tensor.is_complex():
            raise RuntimeError(f"{name} must be real, but is {tensor.dtype}")
        for own, other in zip(reversed(tensor.shape), reversed(shape), strict=False):
            if surely(own != other) and surely(own != 1) and surely(other != 1):
                raise RuntimeError(
                    f"{name} has size {list(tensor.shape)}, which does not broadcast with the "
                    f"output's size {list(shape)}"
                )
        if not surely_equal(tensor.shape, shape):
            shape = tuple(torch.broadcast_shapes(shape, tensor.shape))
