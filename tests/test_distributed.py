"""`process_group`, with real processes. The oracle is the concatenated batch."""

import dataclasses
import datetime
import gc
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing
from torch import nn

import fused_conv_bn
from tests import oracle, routes
from tests.layers import STATE, Layer, copied, fused, in_float64, leaves
from tests.routes import DENSE_STORED, DEPTHWISE_STORED, LIBRARY, STORED, UNSTORED, Route
from tests.test_wide_execution import layer_for, step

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


def check_second_order(rank, device):
    torch.manual_seed(0)
    sizes = [1, 3, 0]
    whole = Layer((4, 3, 4, 4), 5, dtype=torch.float64, activation=nn.SiLU()).arguments(device)
    own = copied({**whole, "input": whole["input"].split(sizes)[rank]})
    outputs = fused({**own, "process_group": dist.group.WORLD}), oracle.formulas(whole).output
    for arguments, output in zip((own, whole), outputs, strict=True):
        (gradient,) = torch.autograd.grad(output.sin().sum(), arguments["input"], create_graph=True)
        gradient.square().sum().backward()
    torch.testing.assert_close(own["input"].grad, whole["input"].grad.split(sizes)[rank])


def check_compiled(device):
    torch.manual_seed(dist.get_rank())
    arguments = {**Layer(dtype=torch.float64).arguments(device), "process_group": dist.group.WORLD}
    compiled = torch.compile(fused, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(step(copied(arguments), compiled), step(arguments))


def check_reference_route(rank, device):
    for sizes in ([2, 2, 2], [1, 3, 0], [0, 0, 4]):
        check_split(rank, sizes, device)
    check_too_few(rank, device)
    check_second_order(rank, device)
    if torch.__version__ >= "2.11":  # Earlier ones may break the graph at a collective.
        check_compiled(device)


def share(arguments, sizes, rank):
    """The rank's part of each tensor that has a batch dimension."""
    batched = [name for name in ("input", "residual", "scale") if torch.is_tensor(arguments[name])]
    return {**arguments, **{name: arguments[name].split(sizes)[rank] for name in batched}}


def check_kernels(rank, way, layer, sizes, reference_rank=None):
    """An empty rank takes the reference route, and so does `reference_rank`."""
    torch.manual_seed(0)
    whole = dataclasses.replace(layer, size=(sum(sizes), *layer.size[1:])).arguments("cuda")
    whole["input"].data[: sizes[0]] += 1  # So that no rank's own statistics pass for the total.
    own, exact = copied(share(whole, sizes, rank)), in_float64(whole)
    if rank == reference_rank or sizes[rank] == 0:
        way = Route("reference")
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        with way.forced(training=True):
            output = fused({**own, "process_group": dist.group.WORLD})
        expected = oracle.formulas(exact).output
        results = [(output, expected.split(sizes)[rank])]
        if leaves(own):
            grad_output = torch.randn_like(expected).to(output.dtype)
            output.backward(grad_output.split(sizes)[rank])
            expected.backward(grad_output.double())
    channels = output.shape[1]
    messages = [(RANKS, channels, 4), (channels, 2)]
    exchanges_gradients = bool({"input", "weight"} & set(leaves(own)))
    assert [c.args[0].shape for c in all_reduce.call_args_list] == messages[
        : 1 + exchanges_gradients
    ]

    for name, leaf in leaves(own).items():
        if name in ("input", "residual"):
            results.append((leaf.grad, exact[name].grad.split(sizes)[rank]))
        else:
            dist.all_reduce(total := leaf.grad.float().contiguous())
            results.append((total, exact[name].grad))
    results += [(own[name], exact[name]) for name in STATE]
    rounding = 2.0**-17 if layer.dtype == torch.float32 else 2 * oracle.ROUNDING[layer.dtype]
    for index, (ours, theirs) in enumerate(results):
        error, size = (ours - theirs).double().norm(), theirs.double().norm()
        assert error <= rounding * size + 1e-9, f"result {index} of {layer}: {error} in {size}"


def check_kernel_route(rank, way):
    layer = layer_for(way, activation=nn.SiLU())
    for sizes in ([4, 4, 4], [1, 30, 0], [0, 0, 5]):
        check_kernels(rank, way, layer, sizes)
    residual = "before" if way.adds_residual else None
    variants = [
        dict(residual=residual, scale="per_sample", momentum=None),
        dict(requires_grad=("bias", "bn_weight")),
        dict(requires_grad=()),
    ]
    if way.family == "thin":
        in_float32 = dict(dtype=torch.float32, layout="nchw", requires_grad=Layer.requires_grad)
        variants.append(
            dict(in_float32, size=(1, 3, 5, 5), residual=residual, activation=nn.ReLU())
        )
    for options in variants:
        check_kernels(rank, way, dataclasses.replace(layer, **options), [3, 9, 2], reference_rank=2)

    arguments = {**layer.arguments("cuda"), "process_group": dist.group.WORLD}
    with way.forced(training=True), pytest.raises(NotImplementedError, match="reference"):
        torch.autograd.grad(fused(arguments).sum(), arguments["weight"], create_graph=True)


def worker(rank, address, check, *arguments):
    torch.backends.cudnn.allow_tf32 = False
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", address, timeout, world_size=RANKS, rank=rank)
    check(rank, *arguments)
    # A group that outlives the interpreter aborts it, and tracebacks keep this one alive.
    gc.collect()
    dist.barrier()
    dist.destroy_process_group()


@pytest.fixture
def on_every_rank(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    address = f"file://{tmp_path}/store"
    return lambda *job: torch.multiprocessing.spawn(worker, (address, *job), nprocs=RANKS)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_even_uneven_and_empty_ranks(device, on_every_rank):
    on_every_rank(check_reference_route, device)


@routes.parametrize(LIBRARY, STORED, UNSTORED, DENSE_STORED, DEPTHWISE_STORED)
def test_the_kernels_merge_with_any_route_in_one_collective_each_way(way, on_every_rank):
    on_every_rank(check_kernel_route, way)


@pytest.fixture
def nccl_group(tmp_path, monkeypatch):
    """Of this process alone. gloo would wait for the device itself."""
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", f"file://{tmp_path}/store", world_size=1, rank=0)
    yield dist.group.WORLD
    dist.destroy_process_group()


@pytest.mark.hopper
@pytest.mark.gpu
def test_the_host_never_waits_and_the_gram_route_declines(nccl_group):
    arguments = layer_for(routes.GRAM, momentum=None).arguments("cuda")
    arguments["process_group"] = nccl_group
    with fused_conv_bn.use_route("gram"), pytest.raises(RuntimeError, match="one process"):
        fused(arguments)
    with DENSE_STORED.forced(training=True):
        fused(arguments)  # The first collective sets up the communicator.
        torch.cuda.set_sync_debug_mode("error")
        try:
            fused(arguments).sum().backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert arguments["num_batches_tracked"] == 5
