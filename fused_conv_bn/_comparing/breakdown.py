"""What ran? One step of the fused model under the profiler."""

from collections import Counter
from typing import Any

import torch
from torch.profiler import ProfilerActivity

from fused_conv_bn._comparing.forms import Form
from fused_conv_bn._comparing.result import Layer, Operation
from fused_conv_bn._comparing.timing import profiling_of
from fused_conv_bn._runtime import profiling


def profile(form: Form) -> tuple[list[Layer], list[Operation]]:
    """Our layers in their order, and all other operations, the slowest first."""
    on_gpu = form.work.device.type == "cuda"
    activities = (ProfilerActivity.CPU, ProfilerActivity.CUDA)[: 1 + on_gpu]
    with profiling.collecting() as subjects, profiling_of(*activities) as recorded:
        form.step()
        torch.get_device_module(form.work.device).synchronize(form.work.device)

    ours, others, calls = Counter[str](), Counter[str](), Counter[str]()
    events = [event for event in recorded.events() if event.device_type.name == "CPU"]
    for event, microseconds in _kernel_times(events) if on_gpu else _own_times(events):
        if label := _label_around(event):
            ours[label] += microseconds
        elif event.name.startswith("aten::") or on_gpu:
            others[event.name] += microseconds
            calls[event.name] += 1

    layers = [
        Layer(*subject, None if subject.route == "reference" else ours[str(subject)] / 1000)
        for subject in subjects
    ]
    return layers, [
        Operation(name, calls[name], time / 1000) for name, time in others.most_common()
    ]


def _own_times(events: list[Any]) -> list[tuple[Any, Any]]:
    return [(event, event.self_cpu_time_total) for event in events]


def _kernel_times(events: list[Any]) -> list[tuple[Any, Any]]:
    return [
        (each, sum(kernel.duration for kernel in each.kernels)) for each in events if each.kernels
    ]


def _label_around(event: Any) -> str | None:
    """That of the layer in one of whose steps it ran."""
    while event is not None and not event.name.startswith(profiling.PREFIX):
        event = event.cpu_parent
    return None if event is None else str(event.name.rpartition(": ")[0])
