"""Worker processes that prepare rows side by side, and then time them one at a time.

The rows go in waves, one to a worker. No timing starts until the whole wave is prepared, and every
other worker is then blocked on its pipe. So a timing has both the GPU and the host to itself.
"""

import contextlib
import multiprocessing
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable, Generator, Sequence
from multiprocessing.connection import Connection, wait
from multiprocessing.context import ForkServerContext
from typing import Any, NamedTuple

Row = dict[str, Any]
Case = tuple[Any, ...]
Measure = Callable[[], Row]
Prepare = Callable[..., Measure]  # Takes a case as its arguments. It must be picklable.


class Lost(NamedTuple):
    """Stands in for the row of a worker that failed, died or ran out of time."""

    reason: str


def new_processes() -> ForkServerContext:
    """Each is forked from one that has done the slow imports, and has not touched the GPU."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["fused_conv_bn", "torchvision"])
    return context


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.killpg(0, signal.SIGKILL)


def _serve(pipe: Connection, set_up: Callable[[], None]) -> None:
    """Answers a case with None once it is prepared, its turn with the row, a failure with text."""
    os.setpgid(0, 0)  # The compiler's processes join this group, and are ended with it.
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        set_up()
        while True:
            prepare, case = pipe.recv()
            measure = prepare(*case)
            pipe.send(None)
            pipe.recv()
            row = measure()
            del measure
            pipe.send(row)
    except SystemExit as refusal:
        pipe.send(str(refusal))
    except Exception:
        pipe.send(traceback.format_exc())


class _Worker:
    def __init__(self, set_up: Callable[[], None]) -> None:
        context = new_processes()
        self.pipe, other_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(other_end, set_up))
        self.process.start()
        other_end.close()

    def send(self, message: object) -> None:
        with contextlib.suppress(OSError):  # It has died, which `receive` reports.
            self.pipe.send(message)

    def receive(self, deadline: float) -> Any:
        """The answer, or in text why there is none. After a failure the worker is stopped."""
        if not wait([self.pipe, self.process.sentinel], max(0, deadline - time.monotonic())):
            self.stop()
            return "it ran past --timeout"
        answer: Any = ""
        with contextlib.suppress(EOFError, OSError):
            if self.pipe.poll():
                answer = self.pipe.recv()
        if answer == "":
            self.process.join(1)
        if isinstance(answer, str):
            self.stop()
            return answer or f"its worker died with exit code {self.process.exitcode}"
        return answer

    @property
    def stopped(self) -> bool:
        return self.pipe.closed

    def stop(self) -> None:
        if self.stopped:
            return
        assert self.process.pid is not None
        self.process.kill()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.join()
        self.pipe.close()


class Driver(NamedTuple):
    jobs: int
    timeout: float  # Seconds for a wave to be prepared, and again for each timing.
    set_up: Callable[[], None]  # Runs first in each worker.

    def rows(
        self, prepare: Prepare, cases: Sequence[Case], isolated: bool
    ) -> Generator[Row | Lost, None, None]:
        """One for each case, in order. With ``isolated``, no two cases share a process."""
        workers: list[_Worker] = []
        try:
            for start in range(0, len(cases), self.jobs):
                wave = cases[start : start + self.jobs]
                workers = [worker for worker in workers if not worker.stopped]
                while len(workers) < len(wave):
                    workers.append(_Worker(self.set_up))
                for worker, case in zip(workers, wave, strict=False):
                    worker.send((prepare, case))
                deadline = time.monotonic() + self.timeout
                failures = [worker.receive(deadline) for worker in workers[: len(wave)]]
                for worker, answer in zip(workers, failures, strict=False):
                    if answer is None:
                        worker.send("your turn")
                        answer = worker.receive(time.monotonic() + self.timeout)
                    if isolated:
                        worker.stop()
                    yield Lost(answer) if isinstance(answer, str) else answer
        finally:
            for worker in workers:
                worker.stop()
