"""Whole torchvision and timm models after fuse(), beside eager PyTorch and torch.compile."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from benchmarks.model import Instance, Workload, alone
from benchmarks.table import Row, Tables, measure_each, show
from benchmarks.timing import kernel_spans, wall_time

DEFAULT_MODELS = ["resnet50", "mobilenet_v2", "resnet18", "efficientnet_b0"]
BATCHES = [32, 64, 128, 256, 512, 1024]
KERNEL_ROWS = 30


class Case(NamedTuple):
    training: bool
    batch: int | None  # None for --batch.
    autocast: bool = True
    compiled: bool = False


CASES = {
    "train": Case(True, None, compiled=True),
    "infer": Case(False, None, compiled=True),
    "train-small": Case(True, 32),
    "infer-small": Case(False, 1),
    "train-float32": Case(True, None, autocast=False),
    "infer-float32": Case(False, None, autocast=False),
}


def _time_and_memory(workload: Workload, form: str) -> tuple[float, float]:
    """Milliseconds and GiB. The first calls compile, and let cuDNN try its algorithms."""
    with alone(workload):
        step = Instance(workload).step(form)
        for _ in range(3):
            step()
        torch.cuda.reset_peak_memory_stats()
        time = wall_time(step, calls=10 if workload.batch <= 64 else 3, rounds=5)
        return time / 1000, torch.cuda.max_memory_allocated() / 2**30


def measure(label: str, workload: Workload, compiled: bool) -> Row:
    compile_time, compile_peak = _time_and_memory(workload, "compile") if compiled else (None, None)
    eager_time, eager_peak = _time_and_memory(workload, "eager")
    time, peak = _time_and_memory(workload, "ours")
    return {
        "model": workload.model,
        "case": label,
        "batch": workload.batch,
        "ours": time,
        "eager": eager_time,
        "compile": compile_time,
        "over eager": eager_time / time,
        "over compile": compile_time and compile_time / time,
        "our GiB": peak,
        "eager GiB": eager_peak,
        "compile GiB": compile_peak,
        "memory ratio": peak / eager_peak,
    }


def kernel_rows(workload: Workload) -> Iterator[Row]:
    """Our step's kernels, summed by name."""
    times = kernel_spans(Instance(workload).step("ours"), calls=1)
    ranked = sorted(times.items(), key=lambda item: -sum(item[1]))
    rest = [time for _, spans in ranked[KERNEL_ROWS:] for time in spans]
    total = [time for _, spans in ranked for time in spans]
    for name, spans in (*ranked[:KERNEL_ROWS], ("the rest", rest), ("all", total)):
        name = name.removeprefix("void ")[:120].ljust(120)
        yield {"kernel": name, "launches": len(spans), "time": sum(spans) / 1000}


def run(
    names: Sequence[str], labels: Sequence[str], batch: int, size: int, compile: bool, kernels: bool
) -> Tables:
    cases = [
        (label, Workload(name, training, own_batch or batch, size, autocast), compile and compiled)
        for name in names
        for label, (training, own_batch, autocast, compiled) in CASES.items()
        if label in labels
    ]
    tables = {"models": measure_each("Whole models; milliseconds, and peak memory", measure, cases)}
    for label, workload, _ in cases if kernels else []:
        title = f"Kernels of {workload.model}, {label}"
        tables[title] = show(f"{title}; milliseconds", kernel_rows(workload))
    return tables


def run_batches(names: Sequence[str], size: int) -> Tables:
    cases = [("train", Workload(name, True, n, size), False) for name in names for n in BATCHES]
    title = "Training at each batch size; milliseconds, and peak memory"
    return {"batches": measure_each(title, measure, cases)}
