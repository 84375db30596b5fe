"""The squeeze-and-excitation block behind a fused layer, as one autograd node.

PyTorch's would be half of a fused EfficientNet's step, on the GPU and on the host alike.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fused_conv_bn import _C, _activations, _checks, _planning
from fused_conv_bn._activations import Activation
from fused_conv_bn._kernels import DTYPE_NAMES
from fused_conv_bn._layout import Layout, conform, dense_layout, empty, pixel_vectors
from fused_conv_bn.modules import _weight_and_bias

_POINTWISE = ((1, 1), (0, 0), (1, 1), 1)  # Stride, padding, dilation and groups.


class Recipe(NamedTuple):
    """What the trace fixed."""

    activation: Activation
    hard_gate: bool


class _Block(NamedTuple):
    kernels: _C.Excitation
    recipe: Recipe
    device: int
    image: Layout
    parameters: tuple[Layout | None, ...]  # Each convolution's weight and bias.
    state: Layout


def run(
    recipe: Recipe,
    pool: nn.AdaptiveAvgPool2d | None,
    reduce: nn.Conv2d,
    expand: nn.Conv2d,
    input: Any,
) -> Tensor | None:
    """``input * gate(expand(activation(reduce(mean))))``, or None for a call left to PyTorch."""
    if _planning.context_obstacle() or _planning.forced_route == "reference":
        return None
    if type(input) is not Tensor or not input.is_cuda:
        return None
    if pool is not None and pool.output_size not in (1, (1, 1)):
        return None
    for conv in (reduce, expand):
        if (conv.stride, conv.padding, conv.dilation, conv.groups) != _POINTWISE:
            return None
    tensors = input, *_weight_and_bias(reduce), *_weight_and_bias(expand)
    device, layouts = torch._C._cuda_getDevice(), []
    for tensor in tensors:
        if tensor is not None and not _is_plain(tensor, device):
            return None
        layouts.append(None if tensor is None else (tensor.shape, tensor.stride(), tensor.dtype))
    block = _plan(recipe, device, _checks.autocast_dtype("cuda"), *layouts)
    if block is None:
        return None
    return _apply(*tensors, block) if torch.is_grad_enabled() else _forward(block, *tensors)[0]


def _is_plain(tensor: Tensor, device: int) -> bool:
    if type(tensor) not in _checks.PLAIN_TYPES or tensor.layout is not torch.strided:
        return False
    return tensor.get_device() == device and tensor.data_ptr() != 0 and not tensor.is_neg()


@functools.lru_cache(maxsize=256)
def _plan(recipe: Recipe, device: int, autocast: torch.dtype | None, *given: Any) -> _Block | None:
    """None for what the kernels cannot serve, which includes all that PyTorch refuses."""
    image, *parameters = (layout and Layout(tuple(layout[0]), *layout[1:]) for layout in given)
    first, facts = parameters[0], _planning.device_facts(device, _planning.allow_wgmma)
    if isinstance(facts, str) or pixel_vectors(image) is None or None in parameters[::2]:
        return None
    if not {image.dtype, first.dtype} <= DTYPE_NAMES.keys() or len(first.shape) != 4:
        return None
    (batch, channels, *size), hidden = image.shape, first.shape[0]
    shapes = (hidden, channels, 1, 1), (hidden,), (channels, hidden, 1, 1), (channels,)
    for layout, shape in zip(parameters, shapes, strict=True):
        if layout and not layout.agrees_with(dense_layout(shape, first.dtype)):
            return None
    if image.dtype != (autocast or first.dtype):
        return None
    kernels = _C.Excitation.plan(
        facts,
        *(_C.DType.__members__[DTYPE_NAMES[layout.dtype]] for layout in (image, first)),
        _C.Activation.__members__[recipe.activation.name],
        recipe.activation.slope,
        recipe.hard_gate,
        (batch, math.prod(size), channels, hidden),
    )
    if kernels is None:
        return None
    state = dense_layout([kernels.state_floats], torch.float32)
    return _Block(kernels, recipe, device, image, tuple(parameters), state)


def _forward(block: _Block, input: Tensor, *parameters: Tensor | None) -> tuple[Tensor, Tensor]:
    """The output, and the small tensors that backward needs."""
    input, output, state = conform(input, block.image), empty(*block.image), empty(*block.state)
    stream = torch._C._cuda_getCurrentRawStream(block.device)
    block.kernels.forward((stream, input, *parameters, state, output))
    return output, state


class _Excitation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *tensors, ctx.block = arguments
        output, state = _forward(ctx.block, *tensors)
        ctx.save_for_backward(*tensors, state)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        block, needs, (*tensors, state) = ctx.block, ctx.needs_input_grad, ctx.saved_tensors
        if state.shape != block.state.shape or state.dtype is not torch.float32:
            raise RuntimeError(
                "a squeeze-and-excitation block ran on our kernels, but its recomputation for "
                "backward did not. Under activation checkpointing, call backward inside the "
                "use_route block."
            )
        if not _planning.kernels_can_differentiate(grad_output):
            return *_reference_backward(block.recipe, tensors, grad_output, needs), None
        layouts = block.image, *block.parameters
        gradients = [
            empty(*each) if need else None for each, need in zip(layouts, needs[:5], strict=True)
        ]
        block.kernels.backward((
            torch._C._cuda_getCurrentRawStream(block.device),
            conform(tensors[0], block.image), tensors[1].contiguous(), tensors[3].contiguous(),
            state.contiguous(), conform(grad_output, block.image), empty(*block.state), *gradients,
        ))  # fmt: skip
        return *gradients, None


_apply = super(torch.autograd.Function, _Excitation).apply  # type: ignore[misc]


def _reference_backward(
    recipe: Recipe, tensors: list[Any], grad_output: Tensor, needs: tuple[bool, ...]
) -> list[Tensor | None]:
    """By autograd, from the block's inputs, so that it can be differentiated or batched."""
    differentiable = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast("cuda", enabled=False):
        # A shared weight may have shaped the input too. Through aliases, that path stays out.
        aliases: list[Any] = [None if each is None else each.view_as(each) for each in tensors]
        widened: list[Any] = [None if each is None else each.float() for each in aliases]
        input, *parameters = widened
        hidden = F.linear(input.mean((2, 3)), parameters[0].flatten(1), parameters[1])
        activated = _activations.value(recipe.activation, hidden)
        logits = F.linear(activated, parameters[2].flatten(1), parameters[3])
        gate = F.hardsigmoid(logits) if recipe.hard_gate else logits.sigmoid()
        output = (input * gate[..., None, None]).to(tensors[0].dtype)
        wanted = [alias for alias, need in zip(aliases, needs, strict=False) if need]
        gradients = iter(
            torch.autograd.grad(output, wanted, grad_output, create_graph=differentiable)
        )
    return [next(gradients) if need else None for need in needs[:5]]
