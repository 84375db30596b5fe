"""`process_group`, with real processes. The oracle is the concatenated batch."""

import datetime
import gc

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing
from torch import nn

from tests import oracle
from tests.layers import STATE, Layer, copied, fused, leaves

RANKS = 3


def check_split(rank, sizes, device):
    torch.manual_seed(0)
    layer = Layer((sum(sizes), 3, 3, 3), 5, dtype=torch.float64, activation=nn.SiLU())
    whole = layer.arguments(device)
    own = copied({**whole, "input": whole["input"].split(sizes)[rank]})
    output, expected = (
        fused({**own, "process_group": dist.group.WORLD}),
        oracle.formulas(whole).output,
    )
    output.sin().sum().backward()
    expected.sin().sum().backward()

    torch.testing.assert_close(output, expected.split(sizes)[rank])
    torch.testing.assert_close(own.pop("input").grad, whole["input"].grad.split(sizes)[rank])
    for name, parameter in leaves({**own, "input": None}).items():
        dist.all_reduce(parameter.grad)
        torch.testing.assert_close(parameter.grad, whole[name].grad)
    torch.testing.assert_close([own[name] for name in STATE], [whole[name] for name in STATE])


def check_too_few(rank, device):
    arguments = Layer((1, 3, 3, 3), 5).arguments(device)
    before, input = copied(arguments), arguments["input"]
    arguments["process_group"] = dist.group.WORLD
    with pytest.raises(ValueError, match="more than 1 value"):
        fused({**arguments, "input": input[: int(rank == 1)]})
    assert arguments["num_batches_tracked"] == before["num_batches_tracked"]
    assert fused({**arguments, "input": input[:0]}).shape == (0, 5, 1, 1)
    assert all(torch.equal(arguments[name], before[name]) for name in STATE[:2])


def worker(rank, address, device):
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", address, timeout, world_size=RANKS, rank=rank)
    for sizes in ([2, 2, 2], [1, 3, 0], [0, 0, 4]):
        check_split(rank, sizes, device)
    check_too_few(rank, device)
    # A group that outlives the interpreter aborts it, and tracebacks keep this one alive.
    gc.collect()
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_even_uneven_and_empty_ranks(device, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(worker, (f"file://{tmp_path}/store", device), nprocs=RANKS)
