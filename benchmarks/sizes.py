"""A new image size on every call: the time of a step, and whether memory levels off."""

import itertools
import math
import random
import resource
from collections.abc import Sequence

import torch

from benchmarks.driver import Row
from benchmarks.model import Instance, Workload, use_default_stream
from benchmarks.run import Run
from benchmarks.timing import columns
from fused_conv_bn._comparing.timing import wall_time

BATCH, CALLS = 2, 500


def measure(workload: Workload, form: str, calls: int) -> Row:
    """It needs a new process, or it would find another form's plans in cuDNN's cache."""
    use_default_stream()
    torch.backends.cudnn.benchmark = False  # It would search on every call.
    instance = Instance(workload)
    step, largest = instance.step(form), instance.input
    step()
    sides = range(workload.size - math.isqrt(calls) - 1, workload.size)
    sizes = random.Random(0).sample(list(itertools.product(sides, sides)), calls)
    times, memory = [], {}
    for label, part in (("half way", sizes[: calls // 2]), ("at the end", sizes[calls // 2 :])):
        for height, width in part:
            instance.input = largest[..., :height, :width].clone()
            times.append(wall_time(step, calls=1))
        memory[f"GPU MiB {label}"] = torch.cuda.memory_reserved() // 2**20
        memory[f"host MiB {label}"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 2**10
    return {**workload._asdict(), "form": form, **columns({"time": times}, unit=1000), **memory}


def run(run: Run, workloads: Sequence[Workload]) -> None:
    cases = [(workload, form, CALLS) for workload in workloads for form in ("ours", "eager")]
    title = f"A new image size on each of {CALLS} calls; milliseconds"
    run.measure("sizes", title, measure, cases, isolated=True)
