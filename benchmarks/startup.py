"""The time to the end of the first training step, in a new process."""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor

import torch

from benchmarks.model import Instance, Workload
from benchmarks.table import Row, Tables, measure_each


def _first_step(workload: Workload, form: str, cache: str) -> float:
    """Seconds, from the model on the GPU. cuDNN's search would add the same to every form."""
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache, TRITON_CACHE_DIR=f"{cache}/triton")
    instance = Instance(workload)
    torch.cuda.synchronize()
    start = time.perf_counter()
    instance.step(form)()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def measure(workload: Workload) -> Row:
    """torch.compile runs twice: with an empty cache, and with the one that this leaves."""
    forms = {"ours": "ours", "eager": "eager", "compile": "compile", "compile, cached": "compile"}
    row: Row = {"model": workload.model}
    with tempfile.TemporaryDirectory() as cache:
        for column, form in forms.items():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                row[column] = process.submit(_first_step, workload, form, cache).result()
    return row


def run(names: Sequence[str], batch: int, size: int) -> Tables:
    cases = [(Workload(name, True, batch, size),) for name in names]
    return {"startup": measure_each("Time to the first training step; seconds", measure, cases)}
