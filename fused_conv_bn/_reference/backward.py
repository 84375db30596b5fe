"""A graph's gradients in differentiable PyTorch operations.

It serves double backward, and gradients that the kernels cannot read, such as batched ones. It
builds the graph's forward again, for autograd to differentiate. Each node takes its values from
what the kernels kept, so masks and winners are the forward's own, and nothing is read that users
may have overwritten. Batch statistics are computed again: as constants they would make the second
order silently wrong.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_conv_bn._activations import Activation
from fused_conv_bn._call import sides
from fused_conv_bn._graph import Concat, Excite, Graph, Layer, Mean, Node, Pool, Scalars, Upsample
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


def _unpadded(kept: Tensor, shape: Sequence[int]) -> Tensor:
    """Without the channels of zeros that the planner may have added."""
    return kept[tuple(map(slice, shape[:2]))]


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
        self._values, self._device = graph.values, device
        self.histories: dict[int | None, Tensor] = {}
        for id in graph.arguments:
            if graph.values[id].gradient is not None:
                history = _grafted(self._zeros(id), given.get(id))
                self.histories[id] = history if history.requires_grad else history.requires_grad_()

    def add(self, node: Node, scalars: Scalars, kept: Kept) -> None:
        if isinstance(node, Layer):
            output = self._layer(node, scalars, kept)
        elif isinstance(node, Pool):
            output = self._pool(node, kept)
        elif isinstance(node, Mean):
            output = self.histories[node.input].float().mean((2, 3), keepdim=True)
        elif isinstance(node, Concat):
            output = self._concat(node)
        elif isinstance(node, Upsample):
            output = self._upsample(node)
        else:
            output = self._excite(node, scalars, kept)
        self.histories[node.output] = output.to(self._values[node.output].layout.dtype)

    def _zeros(self, id: int) -> Tensor:
        shape, _, dtype = self._values[id].layout
        return torch.zeros((), dtype=dtype, device=self._device).expand(shape)

    def _history(self, id: int) -> Tensor:
        return self.histories[id] if id in self.histories else self._zeros(id)

    def _value(self, node: Layer | Excite, name: str, kept: Kept) -> Tensor:
        id = getattr(node, name)
        if name == "input" and name not in kept:  # It was just computed again, or is not needed.
            return self._history(id)
        shape = self._values[id].layout.shape
        return _grafted(_unpadded(kept[name], shape).reshape(shape), self.histories.get(id))

    def _convolved(self, node: Layer, kept: Kept) -> Tensor:
        if node.geometry is None:
            return self._value(node, "input", kept)
        stride, padding, dilation, groups, extra, is_transposed = node.geometry
        input, shape = self._history(node.input), self._values[node.output].layout.shape
        if any(extra):
            input = F.pad(input, sides(extra))
        # An input that was not saved has just been computed again by its layer.
        if "input" in kept:
            input = _grafted(_unpadded(kept["input"], input.shape), input)
        weight = self._value(node, "weight", kept)
        windows = zip(shape[2:], weight.shape[2:], stride, padding, dilation, strict=True)
        rest = [
            (size + 2 * p - d * (k - 1) - 1) % s * is_transposed for size, k, s, p, d in windows
        ]
        options = stride, padding, dilation, is_transposed, rest, groups
        return torch.convolution(aligned(input), aligned(weight), None, *options)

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
        elif "statistics" in kept:
            mean, rstd = kept["statistics"].reshape(-1, 2)[: y.shape[1]].unbind(1)
            z = (y - mean.reshape(per_channel)) * rstd.reshape(per_channel)
        else:
            z = y
        if node.bn_weight is not None:
            z = z * self._value(node, "bn_weight", kept).reshape(per_channel)
        z = plus(z, "bn_bias") * scale
        if node.sample_scale is not None:
            z = z * self._value(node, "sample_scale", kept)

        residual, activation = self.histories.get(node.residual), Activation(node.activation, slope)
        if residual is not None and not node.residual_after_activation:
            z, residual = z + residual, None
        if "pre_activation" in kept:
            z = _grafted(_unpadded(kept["pre_activation"], z.shape).float(), z)
        if node.slopes is not None:
            output = F.prelu(z, self._value(node, "slopes", kept).float())
        elif "mask" in kept:
            mask = _unpadded(kept["mask"], z.shape).reshape(z.shape).float()
            output = z * torch.where(mask > 0, mask, slope)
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
        winners = kept["winners"].flatten().view(torch.uint8)
        taps = _unpadded(winners.view(shape[0], *shape[2:], -1).movedim(-1, 1), shape).long()
        rows, columns = (
            torch.arange(size, device=input.device) * stride - padding
            for size, stride, padding in zip(shape[2:], node.stride, node.padding, strict=True)
        )
        rows, columns = rows[:, None] + taps // node.kernel[1], columns + taps % node.kernel[1]
        indices = (rows * input.shape[3] + columns).flatten(2)
        return input.float().flatten(2).gather(2, indices).view(shape)

    def _concat(self, node: Concat) -> Tensor:
        pieces = [self._history(id).narrow(1, *channels).float() for id, *channels in node.pieces]
        grouped = torch.unflatten(torch.cat(pieces, 1), 1, (node.groups, -1))
        return grouped.transpose(1, 2).flatten(1, 2)

    def _upsample(self, node: Upsample) -> Tensor:
        shape, is_linear = self._values[node.output].layout.shape, node.interpolation != "nearest"
        output: Tensor = F.interpolate(
            self.histories[node.input].float(),
            size=None if all(node.factors) else shape[2:],
            scale_factor=node.factors if all(node.factors) else None,
            mode="bilinear" if is_linear else "nearest",
            align_corners=node.interpolation != "linear" if is_linear else None,
        )
        return output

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
