"""The time to the end of the first training step, in a new process."""

import os
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor

import torch

from benchmarks.driver import Row, new_processes
from benchmarks.model import Instance, Workload
from benchmarks.run import Run
from benchmarks.timing import Times, columns

ROUNDS = 3


def _first_step(workload: Workload, form: str, cache: str) -> float:
    """Seconds, from the model on the GPU. cuDNN's search would add the same to every form."""
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache, TRITON_CACHE_DIR=f"{cache}/triton")
    instance = Instance(workload)
    torch.cuda.synchronize()
    start = time.perf_counter()
    instance.step(form)()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def measure(workload: Workload, compile: bool, rounds: int = ROUNDS) -> Row:
    """torch.compile runs once with an empty cache, and then with the one that this leaves."""
    forms = {"ours": "ours", "eager": "eager"}
    if compile:
        forms |= {"compile": "compile", "compile, cached": "compile"}
    times: dict[str, Times] = {column: [] for column in forms}
    with tempfile.TemporaryDirectory() as cache:
        for column, form in forms.items():
            for _ in range(1 if column == "compile" else rounds):
                with ProcessPoolExecutor(1, new_processes()) as process:
                    first_step = process.submit(_first_step, workload, form, cache)
                    times[column].append(first_step.result())
    return {"model": workload.model, "batch": workload.batch, **columns(times)}


def run(run: Run, names: Sequence[str], batch: int, size: int, compile: bool) -> None:
    cases = [(Workload(name, "train", batch, size), compile) for name in names]
    run.measure("startup", "Time to the first training step; seconds", measure, cases)
