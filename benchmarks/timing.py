"""Ways to time a callable, in microseconds, and the device's ceilings."""

import functools
import gc
import statistics
from collections.abc import Mapping

import torch

from benchmarks.driver import Row
from fused_conv_bn._comparing import timing as shared
from fused_conv_bn._comparing.timing import Step as Step
from fused_conv_bn._comparing.timing import Times as Times


def columns(times: Mapping[str, Times], unit: float = 1) -> Row:
    """Each median, and the widest interquartile range, in per cent of its median."""
    row: Row = {}
    spreads = []
    for name, rounds in times.items():
        row[name] = statistics.median(rounds) / unit
        if len(rounds) > 1:
            low, median, high = statistics.quantiles(rounds, method="inclusive")
            spreads.append(100 * (high - low) / median)
    return {**row, "spread": max(spreads, default=None)}


def _event_time(step: Step, repeats: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(repeats):
        step()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1e3 / repeats


@functools.cache
def side_stream() -> torch.cuda.Stream:
    """Graphs cannot be captured on the default stream, so layers run on this one."""
    return torch.cuda.Stream()


def _captured(step: Step, calls: int) -> torch.cuda.CUDAGraph:
    for _ in range(3):
        step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(side_stream()):
        graph.capture_begin()
        for _ in range(calls):
            step()
        graph.capture_end()
    graph.replay()
    return graph


def gpu_times_in_turns(steps: Mapping[str, Step], calls: int, rounds: int) -> dict[str, Times]:
    """Over replays of CUDA graphs, so that the host plays no part. A GPU's clock drifts too."""
    graphs = {name: _captured(step, calls) for name, step in steps.items()}
    times: dict[str, Times] = {name: [] for name in steps}
    for _ in range(rounds):
        for name in steps:
            if len(steps) > 1:  # Another step has had the caches.
                graphs[name].replay()
            times[name].append(_event_time(graphs[name].replay, 2) / calls)
    del graphs
    free, total = torch.cuda.mem_get_info()
    if free < total // 2:
        torch.cuda.empty_cache()
    return times


def gpu_times(step: Step, calls: int = 4, rounds: int = 5) -> Times:
    return gpu_times_in_turns({"alone": step}, calls, rounds)["alone"]


def wall_times(steps: Mapping[str, Step], turn: float, rounds: int) -> dict[str, Times]:
    gc.collect()
    gc.freeze()  # Or the compiler's many objects would slow down every step's collections.
    times = shared.wall_times(steps, turn, rounds)
    gc.unfreeze()
    return times


@functools.cache
def copy_bandwidth() -> float:
    """Bytes read plus bytes written per microsecond, in a copy of 1 GiB."""
    source = torch.rand(1 << 28, device="cuda")
    target = torch.empty_like(source)
    target.copy_(source)
    copy = statistics.median(_event_time(lambda: target.copy_(source), 4) for _ in range(5))
    return 2 * source.nbytes / copy


@functools.cache
def matrix_rate(dtype: torch.dtype) -> float:
    """Operations per microsecond in a large matrix product; in TF32 for float32, as cuDNN's."""
    size = 8192
    matrix = torch.randn(size, size, device="cuda", dtype=dtype)
    torch.set_float32_matmul_precision("high")
    rate = 2 * size**3 / statistics.median(gpu_times(lambda: matrix @ matrix, calls=2, rounds=3))
    torch.set_float32_matmul_precision("highest")
    return rate
