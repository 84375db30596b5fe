"""Under torch.profiler, labels each program and each of its steps with its modules' names.

Callers ask ``is_on`` first. Nothing else here runs while the profiler is off.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from fused_conv_bn import _C
from fused_conv_bn._runtime.program import FORWARD, Program
from fused_conv_bn._torch_compat import is_profiler_enabled, profiler_range

PREFIX = "fused_conv_bn "
Names = tuple[str, ...]  # One for each node of a program.
_Result = TypeVar("_Result")

is_on = is_profiler_enabled


class Subject(NamedTuple):
    """What a label is about."""

    name: str
    shape: tuple[int, ...]  # Of its output.
    route: str
    reason: str

    def __str__(self) -> str:
        return f"{PREFIX}{self.name} {'x'.join(map(str, self.shape))} {self.route}"


class _Running(threading.local):
    names: Names = ()


_running = _Running()
_paths = WeakIdKeyDictionary()  # Of each module, in the model that was last fused.
_collections: list[dict[Subject, None]] = []
_is_muted = False


def name_modules(model: nn.Module) -> None:
    for path, module in model.named_modules():
        _paths[module] = path


def names_of(modules: Sequence[nn.Module | None]) -> Names:
    """None stands for a function."""
    return tuple(
        "function" if each is None else _paths.get(each) or type(each).__name__ for each in modules
    )


def current_names() -> Names:
    return _running.names


def named(names: Names, function: Callable[..., _Result], *arguments: Any) -> _Result:
    """Calls a function that runs one program, whose nodes have these names."""
    outer, _running.names = _running.names, names
    try:
        return function(*arguments)
    finally:
        _running.names = outer


def run(program: Program, which: int, launcher: _C.Launcher, *arguments: Any) -> int | None:
    """In place of ``launcher.run``."""
    if _is_muted:
        return launcher.run(*arguments)
    subjects, steps = _subjects(program), program.binary.steps(which)
    titles = list(map(_title, subjects))

    def around(index: int, launch: Callable[[], None]) -> None:
        with profiler_range(f"{titles[steps[index].node]}: {steps[index].name}"):
            launch()

    ends = " to ".join(dict.fromkeys((subjects[0].name, subjects[-1].name)))
    with profiler_range(f"{PREFIX}{'forward' if which == FORWARD else 'backward'} of {ends}"):
        return launcher.run_stepwise(around, *arguments)


def note_reference(shape: Sequence[int], reason: str) -> None:
    """For a layer that has run as PyTorch's own operations, which have their own labels."""
    _title(Subject(_names(1)[0], tuple(shape), "reference", reason))


def _names(count: int) -> Names:
    return _running.names if len(_running.names) == count else ("layer",) * count


def _subjects(program: Program) -> list[Subject]:
    nodes, values = program.graph.nodes, program.graph.values
    return [
        Subject(name, values[node.output].layout.shape, decision.route, decision.reason)
        for name, node, decision in zip(
            _names(len(nodes)), nodes, program.binary.decisions, strict=True
        )
    ]


def _title(subject: Subject) -> str:
    for collection in _collections:
        collection[subject] = None
    return str(subject)


@contextlib.contextmanager
def collecting() -> Iterator[dict[Subject, None]]:
    """Its keys are all that runs meanwhile, in order."""
    _collections.append({})
    try:
        yield _collections[-1]
    finally:
        _collections.pop()


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """Launches go unlabelled, and so are replayed as they are without the profiler."""
    global _is_muted
    before, _is_muted = _is_muted, True
    try:
        yield
    finally:
        _is_muted = before
