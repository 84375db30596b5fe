"""Is it faster? Ways to time a step, in microseconds, and to find its memory.

The benchmarks use them too.
"""

import gc
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Mapping

import torch
from torch.profiler import ProfilerActivity

from fused_conv_bn._comparing.forms import Form
from fused_conv_bn._comparing.result import Speed
from fused_conv_bn._runtime import profiling
from fused_conv_bn._torch_compat import keep_gpu_busy

Step = Callable[[], object]
Times = list[float]  # One for each round.

WARM_UP_CALLS = 6  # Our launches are replayed by then.
_GPU = torch.device("cuda")
_PROFILED_CALLS = 3
_BUSY = 0.85  # The share of a step in which the GPU works, if it is the limit.


def wall_time(step: Step, calls: int, device: torch.device = _GPU) -> float:
    """Per call in a plain loop, up to the end of the last call's GPU work."""
    wait = torch.get_device_module(device).synchronize
    wait(device)
    start = time.perf_counter()
    for _ in range(calls):
        step()
    wait(device)
    return (time.perf_counter() - start) * 1e6 / calls


def wall_times(
    steps: Mapping[str, Step], turn: float, rounds: int, device: torch.device = _GPU
) -> dict[str, Times]:
    """The steps take turns of about ``turn`` microseconds, since a host's speed drifts."""
    times: dict[str, Times] = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            if device.type == "cuda":  # In a few calls, the host gets ahead of the GPU.
                calls = max(5, round(turn / wall_time(step, 2, device)))
            else:
                calls = max(1, round(turn / times[name][-1])) if times[name] else 1
            times[name].append(wall_time(step, calls, device))
    return times


def median_times(steps: Mapping[str, Step], device: torch.device) -> dict[str, float]:
    gc.collect()
    times = wall_times(steps, turn=50_000, rounds=5 if device.type == "cuda" else 3, device=device)
    return {name: statistics.median(rounds) for name, rounds in times.items()}


def kernel_spans(step: Step, calls: int) -> dict[str, list[float]]:
    """Each kernel's times. One that starts early counts from the end of the one before."""
    step()
    with profiling.muted(), profiling_of(ProfilerActivity.CUDA) as profile:
        keep_gpu_busy(5_000_000)  # The host gets ahead meanwhile.
        for _ in range(calls):
            step()
        torch.cuda.synchronize()
    on_gpu = (event for event in profile.events() if event.device_type.name == "CUDA")
    events = [event for event in on_gpu if not event.is_user_annotation]
    times, previous_end = defaultdict(list), 0.0
    for event in sorted(events, key=lambda event: event.time_range.end):
        span = event.time_range
        if "spin_kernel" not in event.name:
            times[event.name].append(span.end - max(span.start, previous_end))
        previous_end = span.end
    return times


def profiling_of(*activities: ProfilerActivity) -> torch.profiler.profile:
    # It has one cycle. Without acc_events, the profiler warns that it would forget others.
    return torch.profiler.profile(activities=activities, acc_events=True)


def memory_in_use(device: torch.device = _GPU) -> int:
    gc.collect()
    return torch.cuda.memory_allocated(device)


def peak_memory(step: Step, device: torch.device = _GPU) -> int:
    """In bytes. It counts all that the process holds."""
    gc.collect()
    torch.cuda.reset_peak_memory_stats(device)
    step()
    return torch.cuda.max_memory_allocated(device)


def speeds(
    forms: Mapping[str, Form], times: Mapping[str, float], peaks: Mapping[str, int | None]
) -> dict[str, Speed]:
    found = {}
    for name, form in forms.items():
        busy, limit = None, "CPU"
        if form.work.device.type == "cuda":
            with torch.cuda.device(form.work.device):
                spans = kernel_spans(form.step, _PROFILED_CALLS)
            # The profiler sees no kernels where it may not use CUPTI.
            busy = sum(map(sum, spans.values())) / _PROFILED_CALLS / 1000 if spans else None
            limit = (
                "unknown" if not busy else "GPU" if 1000 * busy > _BUSY * times[name] else "host"
            )
        found[name] = Speed(times[name] / 1000, busy, peaks[name], limit)
    return found
