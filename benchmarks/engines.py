"""Our convolution with statistics, and behind a BatchNorm and ReLU, beside cuDNN's fused engines.

Those take no bfloat16, so all is in float16 and channels_last. Both sides stop at partial or plain
sums, and each is timed at its best: cuDNN with one of its first plans, and we with a prologue or
with a pass before the convolution.
"""

import contextlib
import dataclasses
import itertools
import statistics
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

import fused_conv_bn
from benchmarks.driver import Row
from benchmarks.layer import NHWC, Layer
from benchmarks.networks import groups_of, read_networks, total
from benchmarks.run import Run
from benchmarks.table import show
from benchmarks.timing import Step, Times, columns, gpu_times
from fused_conv_bn import _C
from fused_conv_bn._runtime import profiling
from fused_conv_bn._runtime.program import Program
from fused_conv_bn.fusion._regions import cutting

FORMS = {"statistics": False, "prologue": True}
MOST_PLANS = 3  # Of those that cuDNN's heuristic puts first. Each is compiled.


def _our_times(conv: nn.Conv2d, input: Tensor, has_prologue: bool, may_pend: bool) -> Times:
    """Of the convolution's step, and of the layer before's last pass if that runs."""
    channels = conv.in_channels
    before = [nn.Conv2d(channels, channels, 1).half(), nn.BatchNorm2d(channels), nn.ReLU()]
    model = nn.Sequential(*before * has_prologue, conv, nn.BatchNorm2d(conv.out_channels)).cuda()
    timed: list[Times] = []

    def run(program: Program, which: int, launcher: _C.Launcher, *arguments: Any) -> int | None:
        steps, last = program.binary.steps(which), len(program.graph.nodes) - 1

        def around(index: int, launch: Callable[[], None]) -> None:
            launch()
            if steps[index].name.startswith("store" if steps[index].node == last else "apply"):
                timed.append(gpu_times(launch))

        return launcher.run_stepwise(around, *arguments)

    with (
        mock.patch.multiple(profiling, is_on=lambda: True, run=run),
        mock.patch.object(cutting, "segments", lambda _, members, __: [members]),
        fused_conv_bn.use_route("stored"),
        torch.set_grad_enabled(may_pend),  # Only where backward follows does a value stay pending.
    ):
        fused_conv_bn.fuse(model)(input)
    return [sum(each) for each in zip(*timed, strict=True)]


def _cudnn_steps(conv: nn.Conv2d, input: Tensor, has_prologue: bool) -> Iterator[Step]:
    import cudnn  # The package nvidia-cudnn-frontend.

    handle, half = cudnn.create_handle(), cudnn.data_type.HALF
    cudnn.set_stream(handle=handle, stream=torch.cuda.current_stream().cuda_stream)
    graph = cudnn.pygraph(
        io_data_type=half, intermediate_data_type=half, compute_data_type=cudnn.data_type.FLOAT,
        handle=handle,
    )  # fmt: skip
    tensors = {}

    def bound(tensor: Tensor, result: Any = None) -> Any:
        _, channels, height, width = shape = list(tensor.shape)
        strides = [height * width * channels, 1, width * channels, channels]
        dtype = half if tensor.dtype == torch.float16 else cudnn.data_type.FLOAT
        if result is None:
            node = graph.tensor(dim=shape, stride=strides, data_type=dtype)
        else:
            node = result.set_output(True).set_data_type(dtype).set_dim(shape).set_stride(strides)
        tensors[node] = tensor
        return node

    image = bound(input)
    if has_prologue:
        gain, shift = (
            bound(input.new_empty(1, conv.in_channels, 1, 1).normal_()) for _ in range(2)
        )
        image = graph.relu(input=graph.bias(input=graph.scale(input=image, scale=gain), bias=shift))
    y = graph.conv_fprop(
        image=image, weight=bound(conv.weight.detach()), padding=list(conv.padding),
        stride=list(conv.stride), dilation=list(conv.dilation),
    )  # fmt: skip
    bound(conv(input).detach(), y)
    for sums in graph.genstats(input=y):
        bound(torch.zeros(1, conv.out_channels, 1, 1, device="cuda"), sums)
    graph.validate()
    graph.build_operation_graph()
    graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    graph.check_support()

    def step(plan: int) -> Step:
        graph.build_plan_at_index(plan)
        size = graph.get_workspace_size_plan_at_index(plan)
        workspace = torch.empty(size + 16, dtype=torch.uint8, device="cuda")
        addresses = {node: tensor.data_ptr() for node, tensor in tensors.items()}
        return lambda: graph.execute_plan_at_index(
            addresses, workspace.data_ptr(), plan, handle=handle
        )

    for plan in range(graph.get_execution_plan_count()):
        with contextlib.suppress(cudnn.cudnnGraphNotSupportedError):
            yield step(plan)


def measure(layer: Layer) -> Row:
    sizes = layer.size[1], layer.out_channels, layer.kernel, layer.stride, layer.padding
    conv = nn.Conv2d(*sizes, bias=False).to("cuda", torch.float16, memory_format=NHWC)  # type: ignore[call-overload]
    input = torch.randn(layer.size, device="cuda", dtype=torch.float16).to(memory_format=NHWC)
    times = {}
    for form, has_prologue in FORMS.items():
        ours = (_our_times(conv, input, has_prologue, pends) for pends in {False, has_prologue})
        times[f"our {form}"] = min(ours, key=statistics.median)
        steps = itertools.islice(_cudnn_steps(conv, input, has_prologue), MOST_PLANS)
        times[f"cuDNN's {form}"] = min(map(gpu_times, steps), key=statistics.median)
    return {"layer": str(layer), **columns(times)}


def convolutions(network: str = "resnet50") -> Counter[Layer]:
    """All but the stem, with their counts."""
    found = Counter[Layer]()
    for layer, count in read_networks([network])[network].items():
        if layer.kinds() != ["stem"]:
            found[dataclasses.replace(layer, activation=None, residual=False)] += count
    return found


def summarize(rows: list[Row]) -> Iterator[Row]:
    """In milliseconds, for each kind of layer."""
    for name, own in groups_of({"resnet50": convolutions()}, rows):
        totals = {
            f"{who} {form}": total(f"{who} {form}", own)
            for form in FORMS
            for who in ("our", "cuDNN's")
        }
        yield {"layers": name, **totals}


def run(run: Run) -> None:
    title = "ResNet-50's convolutions, float16 channels_last; microseconds"
    rows = run.measure("engines", title, measure, [(layer,) for layer in convolutions()])
    show("Their sums; milliseconds", summarize(rows))
