"""A graph's gradients in differentiable PyTorch operations.

It serves double backward, and gradients that the kernels cannot read, such as batched ones. It
builds the graph's forward again, for autograd to differentiate. Each node takes its values from
what the kernels kept, so masks and winners are the forward's own, and nothing is read that users
may have overwritten. Batch statistics are computed again: as constants they would make the second
order silently wrong.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_conv_bn._activations import Activation
from fused_conv_bn._graph import Excite, Graph, Layer, Mean, Node, Pool, Scalars
from fused_conv_bn._layout import aligned
from fused_conv_bn._reference import activations
from fused_conv_bn._torch_compat import without_modes_or_transforms

Kept = Mapping[str, Tensor]


class _Graft(torch.autograd.Function):
    """One tensor's values with another's history."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, history: Tensor) -> Tensor:
        return values.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, gradient


def _grafted(values: Tensor, history: Tensor | None) -> Tensor:
    if history is None:
        return values
    grafted: Tensor = _Graft.apply(values.reshape(history.shape), history)
    return grafted


def gradients(
    graph: Graph,
    scalars: Sequence[Scalars],
    kept: Sequence[Kept],
    histories: Mapping[int, Tensor],
    grad_output: Tensor,
) -> tuple[Tensor, ...]:
    """Of the arguments that need one. No gradient changes with an argument that has no history."""
    differentiable, device = torch.is_grad_enabled(), grad_output.device
    with torch.enable_grad(), torch.autocast(device.type, enabled=False):
        with without_modes_or_transforms():
            builder = _Builder(graph, histories, device)
            arguments = list(builder.histories.values())
            for node, numbers, tensors in zip(graph.nodes, scalars, kept, strict=True):
                if graph.values[node.output].gradient is not None:
                    builder.add(node, numbers, tensors)
        output = builder.histories[graph.nodes[-1].output]
        return torch.autograd.grad(output, arguments, grad_output, create_graph=differentiable)


class _Builder:
    """For each value that needs a gradient, it has a tensor of which only the history counts."""

    def __init__(self, graph: Graph, given: Mapping[int, Tensor], device: torch.device) -> None:
        self._values = graph.values
        self.histories: dict[int | None, Tensor] = {}
        for id in graph.arguments:
            (shape, _, dtype), gradient = graph.values[id]
            if gradient is not None:
                zeros = torch.zeros((), dtype=dtype, device=device).expand(shape)
                history = _grafted(zeros, given.get(id))
                self.histories[id] = history if history.requires_grad else history.requires_grad_()

    def add(self, node: Node, scalars: Scalars, kept: Kept) -> None:
        if isinstance(node, Layer):
            output = self._layer(node, scalars, kept)
        elif isinstance(node, Pool):
            output = self._pool(node, kept)
        elif isinstance(node, Mean):
            output = self.histories[node.input].float().mean((2, 3), keepdim=True)
        else:
            output = self._excite(node, scalars, kept)
        self.histories[node.output] = output.to(self._values[node.output].layout.dtype)

    def _value(self, node: Layer | Excite, name: str, kept: Kept) -> Tensor:
        id = getattr(node, name)
        if name == "input" and name not in kept:  # Its layer has just computed it again.
            return self.histories[id]
        return _grafted(kept[name].reshape(self._values[id].layout.shape), self.histories.get(id))

    def _convolved(self, node: Layer, kept: Kept) -> Tensor:
        if node.geometry is None:
            return self._value(node, "input", kept)
        history, (rows, columns) = self.histories.get(node.input), node.geometry.extra_padding
        if history is not None and (rows or columns):
            history = F.pad(history, (0, columns, 0, rows))
        # An input that was not saved has just been computed again by its layer.
        input = _grafted(kept["input"].squeeze(2), history) if "input" in kept else history
        assert input is not None
        weight = self._value(node, "weight", kept)
        return torch.conv2d(aligned(input), aligned(weight), None, *node.geometry[:4])

    def _layer(self, node: Layer, scalars: Scalars, kept: Kept) -> Tensor:
        y = self._convolved(node, kept).float()
        eps, scale, slope, _ = scalars
        axes, per_channel = [0, *range(2, y.dim())], (-1, *[1] * (y.dim() - 2))

        def plus(total: Tensor, name: str) -> Tensor:
            """Values that were not kept are in the mean, or the gradients ignore them."""
            vector = (
                self._value(node, name, kept)
                if name in kept
                else self.histories.get(getattr(node, name))
            )
            return total if vector is None else total + vector.reshape(per_channel)

        y = plus(y, "bias")
        if node.training:
            centered = y - y.mean(axes, keepdim=True)
            z = centered * torch.rsqrt(centered.square().mean(axes, keepdim=True) + eps)
        else:
            mean, rstd = kept["statistics"].reshape(-1, 2).unbind(1)
            z = (y - mean.reshape(per_channel)) * rstd.reshape(per_channel)
        if node.bn_weight is not None:
            z = z * self._value(node, "bn_weight", kept).reshape(per_channel)
        z = plus(z, "bn_bias") * scale
        if node.sample_scale is not None:
            z = z * self._value(node, "sample_scale", kept)

        residual, activation = self.histories.get(node.residual), Activation(node.activation, slope)
        if residual is not None and not node.residual_after_activation:
            z, residual = z + residual, None
        if "pre_activation" in kept:
            z = _grafted(kept["pre_activation"].float(), z)
        if "mask" in kept:
            output = z * activations.derivative(activation, kept["mask"].reshape(z.shape).float())
            if node.residual is None:  # The next layer may need its values.
                output = _grafted(activations.value(activation, z.detach()), output)
        else:
            output = activations.value(activation, z)
        return output if residual is None else output + residual

    def _pool(self, node: Pool, kept: Kept) -> Tensor:
        input, shape = self.histories[node.input], self._values[node.output].layout.shape
        if node.average is not None:
            counts_padding, divisor = node.average
            window = node.kernel, node.stride, node.padding, node.ceil_mode
            # In channels_last and with padding, torch 2.11's CUDA gradient is wrong.
            return F.avg_pool2d(
                input.float().contiguous(), *window, counts_padding, divisor or None
            )
        winners = kept["winners"].flatten().view(torch.uint8)[: math.prod(shape)]
        taps = winners.view(shape[0], *shape[2:], shape[1]).movedim(-1, 1).long()
        rows, columns = (
            torch.arange(size, device=input.device) * stride - padding
            for size, stride, padding in zip(shape[2:], node.stride, node.padding, strict=True)
        )
        rows, columns = rows[:, None] + taps // node.kernel[1], columns + taps % node.kernel[1]
        indices = (rows * input.shape[3] + columns).flatten(2)
        return input.float().flatten(2).gather(2, indices).view(shape)

    def _excite(self, node: Excite, scalars: Scalars, kept: Kept) -> Tensor:
        def linear(input: Tensor, name: str) -> Tensor:
            weight = self._value(node, f"{name}_weight", kept).flatten(1).float()
            has_bias = f"{name}_bias" in kept
            bias = self._value(node, f"{name}_bias", kept).float() if has_bias else None
            return F.linear(input, weight, bias)

        input = self._value(node, "input", kept).float()
        hidden = linear(input.mean((2, 3)), "reduce")
        logits = linear(
            activations.value(Activation(node.activation, scalars[2]), hidden), "expand"
        )
        gate = F.hardsigmoid(logits) if node.hard_gate else logits.sigmoid()
        return input * gate[..., None, None]
