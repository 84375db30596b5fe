"""The squeeze-and-excitation block behind a fused layer, as one autograd node.

PyTorch's would be half of a fused EfficientNet's step, on the GPU and on the host alike. Our
kernels make the passes over the image. The two 1x1 convolutions between them see one pixel, and run
as matrix products in their weights' own dtype.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fused_conv_bn import _C, _checks, _planning
from fused_conv_bn._kernels import DTYPE_NAMES
from fused_conv_bn._layout import Layout, conform, dense_layout, empty, pixel_vectors
from fused_conv_bn.modules import _weight_and_bias

# Each activation, and its backward as a function of the gradient and the activation's input.
ACTIVATIONS: dict[str, tuple[Any, Any]] = {
    "relu": (torch.relu, lambda g, x: torch.ops.aten.threshold_backward.default(g, x, 0)),
    "silu": (F.silu, torch.ops.aten.silu_backward.default),
}
_without_autocast = torch._C._DisableAutocast  # type: ignore[attr-defined]


class _Block(NamedTuple):
    kernels: _C.Excitation
    device: int
    image: Layout
    small: Layout  # Of means, logits and their gradients.
    sums: Layout  # Of those, or of each slice's share of them.
    activation: str
    hard_gate: bool


def run(
    activation: str,
    hard_gate: bool,
    pool: nn.AdaptiveAvgPool2d | None,
    reduce: nn.Conv2d,
    expand: nn.Conv2d,
    input: Any,
) -> Tensor | None:
    """``input * gate(expand(activation(reduce(mean))))``, or None for a call left to PyTorch."""
    if _planning.context_obstacle() or _planning.forced_route == "reference":
        return None
    if type(input) is not Tensor or not input.is_cuda or input.layout != torch.strided:
        return None
    if input.get_device() != torch._C._cuda_getDevice():
        return None
    if torch.are_deterministic_algorithms_enabled():  # cuBLAS may then demand a setting.
        return None
    layout = Layout(tuple(input.shape), input.stride(), input.dtype)
    block = _plan(layout, input.get_device(), activation, hard_gate)
    if block is None or (pool is not None and pool.output_size not in (1, (1, 1))):
        return None
    parameters = _parameters(reduce, expand, input)
    if parameters is None:
        return None
    if torch.is_grad_enabled():
        output: Tensor = _apply(input, *parameters, block)
        return output
    return _forward(block, input, *parameters)[0]


@functools.lru_cache(maxsize=256)
def _plan(image: Layout, device: int, activation: str, hard_gate: bool) -> _Block | None:
    facts, vectors = _planning.device_facts(device, _planning.allow_wgmma), pixel_vectors(image)
    if isinstance(facts, str) or image.dtype not in DTYPE_NAMES or vectors is None:
        return None
    dtype, (batch, channels, *size) = _C.DType.__members__[DTYPE_NAMES[image.dtype]], image.shape
    kernels = _C.Excitation(facts, dtype, hard_gate, batch, math.prod(size), vectors)
    small = dense_layout((batch, channels), torch.float32)
    sums = dense_layout((kernels.slices, batch, channels), torch.float32)
    return _Block(
        kernels, device, image, small, sums if kernels.slices > 1 else small, activation, hard_gate
    )


def _parameters(reduce: nn.Conv2d, expand: nn.Conv2d, input: Tensor) -> list[Any] | None:
    """Both weights and biases, unless the convolutions do more than multiply, or would raise."""
    parameters = [*_weight_and_bias(reduce), *_weight_and_bias(expand)]
    first = parameters[0]
    if type(first) not in _checks.PLAIN_TYPES or first.dim() != 4 or first.dtype not in DTYPE_NAMES:
        return None
    dtype, device, channels, hidden = first.dtype, input.device, input.shape[1], first.shape[0]
    if not hidden or input.dtype is not (_checks.autocast_dtype("cuda") or dtype):
        return None
    for conv in (reduce, expand):
        if (conv.stride, conv.padding, conv.dilation, conv.groups) != ((1, 1), (0, 0), (1, 1), 1):
            return None
    shapes = (hidden, channels, 1, 1), (hidden,), (channels, hidden, 1, 1), (channels,)
    for tensor, shape in zip(parameters, shapes, strict=True):
        if tensor is None and len(shape) == 1:
            continue
        if type(tensor) not in _checks.PLAIN_TYPES or tensor.layout != torch.strided:
            return None
        if (tensor.shape, tensor.dtype, tensor.device) != (shape, dtype, device):
            return None
        if not tensor.is_contiguous():
            return None
    return parameters


def _squeeze(
    block: _Block, input: Tensor, grad_output: Tensor | None, logits: Tensor | None
) -> Tensor:
    sums, stream = empty(*block.sums), torch._C._cuda_getCurrentRawStream(block.device)
    block.kernels.squeeze((stream, input, grad_output, logits, sums))
    return sums if block.sums is block.small else sums.sum(0)


def _excite(block: _Block, input: Tensor, logits: Tensor, grad_means: Tensor | None) -> Tensor:
    output, stream = empty(*block.image), torch._C._cuda_getCurrentRawStream(block.device)
    block.kernels.excite((stream, input, logits, grad_means, output))
    return output


def _forward(block: _Block, input: Tensor, *parameters: Any) -> tuple[Tensor, ...]:
    """The output, and the small tensors that backward needs."""
    reduce_weight, reduce_bias, expand_weight, expand_bias = parameters
    input = conform(input, block.image)
    with _without_autocast():
        means = _squeeze(block, input, None, None).to(reduce_weight.dtype)
        hidden = F.linear(means, reduce_weight.flatten(1), reduce_bias)
        activated = ACTIVATIONS[block.activation][0](hidden)
        logits = conform(F.linear(activated, expand_weight.flatten(1), expand_bias), block.small)
    return _excite(block, input, logits, None), means, hidden, activated, logits


def _linear_backward(
    gradient: Tensor, input: Tensor, weight: Tensor, needs: tuple[bool, ...]
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    grad_weight = None
    if needs[0]:  # DistributedDataParallel compares the strides of dimensions of size 1 too.
        grad_weight = torch.mm(gradient.t(), input).view(weight.shape)
        if weight.is_contiguous():
            grad_weight = grad_weight.as_strided(weight.shape, weight.stride())
    return torch.mm(gradient, weight.flatten(1)), grad_weight, gradient.sum(0) if needs[1] else None


class _Excitation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *tensors, ctx.block = arguments
        output, *small = _forward(ctx.block, *tensors)
        ctx.save_for_backward(*tensors, *small)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        block, needs, saved = ctx.block, ctx.needs_input_grad, ctx.saved_tensors
        input, reduce_weight, _, expand_weight, _, means, hidden, activated, logits = saved
        if input.shape != block.image.shape or logits.shape != block.small.shape:
            raise RuntimeError(
                "a squeeze-and-excitation block ran on our kernels, but its recomputation for "
                "backward did not. Under activation checkpointing, call backward inside the "
                "use_route block."
            )
        if not _planning.kernels_can_differentiate(grad_output):
            return *_reference_backward(block, saved[:5], grad_output, needs), None
        input, grad_output = conform(input, block.image), conform(grad_output, block.image)
        logits = conform(logits, block.small)
        with _without_autocast():
            gradient = _squeeze(block, input, grad_output, logits).to(means.dtype)
            gradient, *of_expand = _linear_backward(gradient, activated, expand_weight, needs[3:5])
            gradient = ACTIVATIONS[block.activation][1](gradient, hidden)
            gradient, *of_reduce = _linear_backward(gradient, means, reduce_weight, needs[1:3])
        grad_input = None
        if needs[0]:
            grad_input = _excite(block, grad_output, logits, conform(gradient, block.small))
        return grad_input, *of_reduce, *of_expand, None


_apply = super(torch.autograd.Function, _Excitation).apply  # type: ignore[misc]


def _reference_backward(
    block: _Block, tensors: tuple[Any, ...], grad_output: Tensor, needs: tuple[bool, ...]
) -> list[Tensor | None]:
    """By autograd, from the block's inputs, so that it can be differentiated or batched."""
    differentiable = torch.is_grad_enabled()
    with torch.enable_grad(), _without_autocast():
        # A shared weight may have shaped the input too. Through aliases, that path stays out.
        aliases = [None if tensor is None else tensor.view_as(tensor) for tensor in tensors]
        input, reduce_weight, reduce_bias, expand_weight, expand_bias = aliases
        means = input.mean((2, 3), dtype=torch.float32).to(reduce_weight.dtype)
        hidden = F.linear(means, reduce_weight.flatten(1), reduce_bias)
        activated = ACTIVATIONS[block.activation][0](hidden)
        logits = F.linear(activated, expand_weight.flatten(1), expand_bias).float()
        gate = F.hardsigmoid(logits) if block.hard_gate else logits.sigmoid()
        output = (input * gate[..., None, None]).to(input.dtype)
        wanted = [alias for alias, need in zip(aliases, needs, strict=False) if need]
        gradients = iter(
            torch.autograd.grad(output, wanted, grad_output, create_graph=differentiable)
        )
    return [next(gradients) if need else None for need in needs[:5]]
