"""BatchNorm over the batches of a process group: one collective forward, one backward."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from fused_conv_bn import _checks
from fused_conv_bn._call import Call


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Any) -> Tensor:
        ctx.group = group
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _AllReduce.apply(grad, ctx.group), None


def batch_norm(call: Call, y: Tensor, momentum: float) -> Tensor:
    """Normalises ``y`` with the statistics of all ranks' batches, of which any may be empty."""
    channels = y.shape[1]
    axes, per_channel = [0, *range(2, y.dim())], (channels, *[1] * (y.dim() - 2))
    values = y.to(torch.promote_types(y.dtype, torch.float32))
    own_count = y.numel() // channels
    own_mean = values.sum(axes) / max(own_count, 1)
    own_squares = (values - own_mean.view(per_channel)).square().sum(axes)

    # Each rank fills its own row of a table, so the sum of the tables is an all-gather.
    rank, ranks = dist.get_rank(call.process_group), dist.get_world_size(call.process_group)
    row = F.pad(torch.cat([own_mean, own_squares]).double(), (1, 0), value=own_count)
    table = _AllReduce.apply(F.pad(row[None], (0, 0, rank, ranks - rank - 1)), call.process_group)
    counts, means, squares = table.split([1, channels, channels], dim=1)
    counts = counts.detach()
    count = counts.sum()
    # Where the total is 0 or 1, every rank gets here, and elsewhere the host need not wait for it.
    total = int(count) if own_count <= 1 else None
    if total == 1:
        raise _checks.too_few_values(y.shape)
    mean = (counts * means).sum(0) / count.clamp(min=1)
    variance = (squares + counts * (means - mean).square()).sum(0) / count.clamp(min=1)

    if call.running_mean is not None and call.running_var is not None and total != 0:
        with torch.no_grad():
            unbiased = variance * count / (count - 1)
            for running, now in ((call.running_mean, mean), (call.running_var, unbiased)):
                running.data.copy_((1 - momentum) * running + momentum * now)

    gain = torch.rsqrt(variance + call.eps)
    if call.bn_weight is not None:
        gain = gain * call.bn_weight
    centered = values - mean.to(values.dtype).view(per_channel)
    normalized: Tensor = centered * gain.to(values.dtype).view(per_channel)
    if call.bn_bias is not None:
        normalized = normalized + call.bn_bias.view(per_channel)
    return normalized.to(y.dtype)
