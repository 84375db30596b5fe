"""What each process of test_fuse_distributed.py runs under torchrun. Its argument is the device."""

import copy
import datetime
import gc
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from fused_conv_bn import fuse
from tests.models import ResNet, fused_layers, images, twins

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def train(model, input):
    """Two steps. Returns the fused layers of the last forward."""
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        optimizer.zero_grad()
        with fused_layers() as layers:
            loss = model(input).square().mean()
        loss.backward()
        optimizer.step()
    return layers


def own_images(device):
    return images(device, 4 * dist.get_world_size()).split(4)[dist.get_rank()]


def check_data_parallel(device):
    (fused, plain), input = twins(ResNet(), device), own_images(device)
    assert len(train(nn.parallel.DistributedDataParallel(fused), input)) == ResNet.LAYERS
    train(nn.parallel.DistributedDataParallel(plain), input)
    torch.testing.assert_close(fused.state_dict(), plain.state_dict(), **CLOSE)


def check_fully_shard(device, fuse_first):
    model, input = ResNet().to(device), own_images(device)
    plain, mesh = copy.deepcopy(model), DeviceMesh.from_group(dist.group.WORLD, device)
    if fuse_first:
        fuse(model)
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    if not fuse_first:
        fuse(model)
    assert len(train(model, input)) == ResNet.LAYERS
    train(nn.parallel.DistributedDataParallel(plain, broadcast_buffers=False), input)
    for shard, whole in zip(model.parameters(), plain.parameters(), strict=True):
        own = whole.tensor_split([-(-len(whole) // mesh.size()) * r for r in (1, 2)])
        torch.testing.assert_close(shard.to_local(), own[dist.get_rank()], **CLOSE)
    torch.testing.assert_close(list(model.buffers()), list(plain.buffers()), **CLOSE)


def check_sync_batch_norm(device, sizes):
    """The oracle is the plain model on the concatenated batch."""
    fused, plain = twins(ResNet(), device)
    nn.SyncBatchNorm.convert_sync_batchnorm(fused)
    input, rank = images(device, sum(sizes)), dist.get_rank()
    with fused_layers() as layers:
        output = fused(input.split(sizes)[rank])
    expected = plain(input)
    output.sin().sum().backward()
    expected.sin().sum().backward()
    assert len(layers) == ResNet.LAYERS
    torch.testing.assert_close(output, expected.split(sizes)[rank], **CLOSE)
    torch.testing.assert_close(fused.state_dict(), plain.state_dict(), **CLOSE)
    for ours, theirs in zip(fused.parameters(), plain.parameters(), strict=True):
        dist.all_reduce(ours.grad)
        torch.testing.assert_close(ours.grad, theirs.grad, **CLOSE)


def check_uneven_ranks(device, group):
    """[1] and [3, 5, 11], and nothing on a third rank if the group has one."""
    model = nn.Sequential(nn.Conv2d(1, 1, 1, bias=False), nn.SyncBatchNorm(1, process_group=group))
    nn.init.ones_(model[0].weight)
    values = torch.tensor([[1.0], [3.0, 5.0, 11.0], []][dist.get_rank()], device=device)
    fuse(model.to(device))(values.view(-1, 1, 1, 1)).sum().backward()
    statistics = [model[1].running_mean.item(), model[1].running_var.item()]
    torch.testing.assert_close(statistics, [0.5, 2.767], rtol=0, atol=1e-3)


def check_everything(device):
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False
    check_data_parallel(device)
    if device == "cuda" or hasattr(torch.cpu.Stream, "record_event"):  # FSDP2 needs it.
        for fuse_first in (True, False):
            check_fully_shard(device, fuse_first)
    for sizes in ([2, 2, 2], [1, 3, 0]):
        check_sync_batch_norm(device, sizes)
    check_uneven_ranks(device, None)
    first_two = dist.new_group([0, 1])
    if dist.get_rank() < 2:
        check_uneven_ranks(device, first_two)


if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=120))
    check_everything(sys.argv[1])
    print("passed")
    gc.collect()  # A group that outlives the interpreter aborts it.
    dist.barrier()
    dist.destroy_process_group()
