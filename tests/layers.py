"""Describes a layer and makes random arguments for it."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

import fused_conv_bn

ACTIVATIONS = [
    None,
    nn.ReLU(),
    nn.ReLU6(),
    nn.LeakyReLU(0.2),
    nn.SiLU(),
    nn.Hardswish(),
    nn.GELU(),
    nn.GELU("tanh"),
    nn.Mish(),
    nn.ELU(0.7),
]
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
HALF_DTYPES = DTYPES[1:]
DIFFERENTIABLE = ("input", "weight", "bias", "bn_weight", "bn_bias", "residual")
STATE = ("running_mean", "running_var", "num_batches_tracked")
GEOMETRY = ("stride", "padding", "dilation", "groups")
CONVOLUTIONS = {3: F.conv1d, 4: F.conv2d, 5: F.conv3d}  # By the weight's rank.


def arrange(tensor, layout):
    """The tensor's values, as "nchw", "nhwc", or a "sliced" or "transposed" view."""
    if layout == "nhwc" and tensor.dim() in (4, 5):
        formats = {4: torch.channels_last, 5: torch.channels_last_3d}
        return tensor.clone(memory_format=formats[tensor.dim()])
    if layout == "sliced":
        larger = tensor.new_zeros([size + 1 for size in tensor.shape] + [2])
        return larger[(*[slice(1, None)] * tensor.dim(), 0)].copy_(tensor)
    if layout == "transposed":
        return tensor.transpose(0, -1).contiguous().transpose(0, -1)
    return tensor.clone(memory_format=torch.contiguous_format)


@dataclass(frozen=True)
class Layer:
    size: tuple = (4, 3, 13, 11)
    out_channels: int | None = 24  # None: no convolution.
    kernel: tuple = (3, 3)
    stride: int | tuple = 1
    padding: int | tuple | str = 0
    dilation: int | tuple = 1
    groups: int = 1
    dtype: torch.dtype = torch.float32
    parameter_dtype: torch.dtype | None = None  # BatchNorm's; None is float32.
    autocast: bool = False  # Then the tensors are float32 and `dtype` is autocast's.
    layout: str = "nchw"
    weight_layout: str | None = None
    other_layout: str | None = None  # Of the residual and the output's gradient.
    misalignment: int = 0
    training: bool = True
    momentum: float | None = 0.1
    activation: nn.Module | None = None
    slopes: int = 0  # How many a PReLU has, which takes the activation's place.
    residual: str | None = None  # "before" or "after" the activation.
    scale: float | str = 1.0  # Or "per_sample".
    absent: tuple = ()
    requires_grad: tuple = DIFFERENTIABLE

    def arguments(self, device):
        """`forward`'s, by name."""
        dtype = torch.float32 if self.autocast else self.dtype
        vector_dtype = self.parameter_dtype or torch.promote_types(dtype, torch.float32)
        channels = self.out_channels or self.size[1]

        def normal(size, dtype):
            return torch.randn(size, device=device).to(dtype)

        arguments = {
            "input": arrange(normal(self.size, dtype) + 0.25, self.layout),
            "weight": None,
            "bias": None,
            "bn_weight": normal(channels, vector_dtype) + 1,
            "bn_bias": normal(channels, vector_dtype),
            "running_mean": normal(channels, vector_dtype),
            "running_var": normal(channels, vector_dtype).abs() + 0.5,
            "num_batches_tracked": torch.tensor(3, device=device),
            "eps": 1e-5,
            "scale": self.scale,
            "training": self.training,
            "momentum": self.momentum,
            "activation": self.activation,
            "residual": None,
            "residual_after_activation": self.residual == "after",
        }
        shape = self.size
        if self.out_channels:
            weight = normal((channels, self.size[1] // self.groups, *self.kernel), dtype)
            weight = arrange(weight / weight[0].numel() ** 0.5, self.weight_layout or self.layout)
            geometry = {name: getattr(self, name) for name in GEOMETRY}
            arguments.update(weight=weight, bias=normal(channels, dtype), **geometry)
            convolve = CONVOLUTIONS[weight.dim()]
            shape = convolve(arguments["input"].to("meta"), weight.to("meta"), **geometry).shape
        if self.slopes:
            arguments["slopes"] = (
                normal(self.slopes, dtype).div(2).requires_grad_(bool(self.requires_grad))
            )
        if self.residual:
            arguments["residual"] = arrange(normal(shape, dtype), self.other_layout or self.layout)
        if self.scale == "per_sample":
            kept = torch.rand(shape[0], *[1] * (len(shape) - 1), device=device)
            arguments["scale"] = ((kept > 0.2) * (kept + 0.5)).to(dtype)
        arguments.update(dict.fromkeys(self.absent))
        for name in self.requires_grad:
            if arguments[name] is not None:
                arguments[name].requires_grad_()
        return arguments


def half_layer(way, **options):
    """A 16-bit channels_last layer, in the mode that the route needs."""
    mode = dict(training=False, requires_grad=()) if way.name == "folded" else {}
    return Layer(**{"dtype": torch.bfloat16, "layout": "nhwc", **options, **mode})


def fused(arguments):
    """`forward`, or `batch_norm` where there is no weight."""
    if "slopes" in arguments:
        arguments = {**arguments, "activation": nn.PReLU()}
        arguments["activation"]._parameters["weight"] = arguments.pop("slopes")
    if arguments["weight"] is not None:
        return fused_conv_bn.forward(**arguments)
    renamed = {**arguments, "weight": arguments["bn_weight"], "bias": arguments["bn_bias"]}
    del renamed["bn_weight"], renamed["bn_bias"]
    return fused_conv_bn.batch_norm(**renamed)


def requested_bytes(which="current"):
    """`memory_allocated` counts whole blocks, which earlier tests can leave 1 MiB too large."""
    return torch.cuda.memory_stats()[f"requested_bytes.all.{which}"]


def copied(arguments, convert=torch.clone):
    """New leaves with the same values, each passed through `convert`."""
    return {
        name: convert(value.detach()).requires_grad_(value.requires_grad)
        if isinstance(value, torch.Tensor)
        else value
        for name, value in arguments.items()
    }


def in_float64(arguments):
    return copied(
        arguments, lambda t: t.to(torch.float64 if t.is_floating_point() else t.dtype, copy=True)
    )


def leaves(arguments):
    tensors = {name: arguments.get(name) for name in (*DIFFERENTIABLE, "slopes")}
    return {name: t for name, t in tensors.items() if t is not None and t.requires_grad}


@torch.no_grad()
def move_mean(arguments, deviations):
    """Moves the mean of an unpadded y about that far from zero, and frozen statistics with it."""
    weight, gain = arguments["weight"], 1.0
    if weight is not None:
        gain = weight.abs_().flatten(1).double().sum(1)
    shift = deviations / torch.as_tensor(gain).mean().item()
    arguments["input"] += shift
    if not arguments["training"]:
        arguments["running_mean"] += gain * shift
