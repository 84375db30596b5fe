from collections.abc import Callable, Sequence
from typing import Any

SOURCE_DIGEST: str
ROUTES: list[str]
DTYPES: list[str]
THIN_CHANNELS: int
BUFFER_ALIGNMENT: int

_Place = tuple[int, int, str, list[int], list[int]]

class DeviceFacts:
    shared_bytes: int
    wgmma: bool
    dependent_launch: bool
    architecture: int
    l2_bytes: int
    dram_bytes_per_cycle: float
    fast_float64: bool
    def __init__(
        self,
        index: int,
        multiprocessors: int,
        shared_bytes: int,
        wgmma: bool,
        dependent_launch: bool,
        architecture: int,
        l2_bytes: int,
        dram_bytes_per_cycle: float,
        fast_float64: bool,
    ) -> None: ...

class Step:
    name: str
    node: int
    cycles: float
    tiles: list[tuple[str, int]]
    is_backwards: bool

class Decision:
    route: str
    family: str
    reason: str

class Launcher:
    scratch_bytes: int
    red_zones: list[tuple[int, int]]
    def run(
        self,
        stream: int,
        tensors: list[Any],
        scalars: tuple[tuple[float, float, float, float | None], ...],
        host: Callable[..., None],
        /,
    ) -> int | None: ...
    def run_stepwise(
        self, around: Callable[[int, Callable[[], None]], None], /, *arguments_of_run: Any
    ) -> int | None: ...

class Program:
    decisions: list[Decision]
    saved_bytes: int
    saved_arguments: list[int]
    gradients: list[int]
    passed_gradients: list[int]
    masked: dict[int, _Place]
    cycles: float
    calls_library: bool
    kept: list[dict[str, _Place]]
    saved: list[tuple[str, int]]
    def scratch_bytes(self, which: int, /) -> int: ...
    def steps(self, which: int, /) -> list[Step]: ...
    def launcher(
        self, which: int, stream: int, switches: Sequence[bool], allocate: Callable[[int], Any], /
    ) -> Launcher: ...

class Lookups:
    def __init__(
        self,
        constants: int,
        arguments: int,
        rows: Sequence[tuple[str, Sequence[int]]],
        results: Sequence[tuple[Sequence[int], bool]],
        /,
    ) -> None: ...
    def run(
        self, constants: tuple[Any, ...], arguments: tuple[Any, ...], /
    ) -> tuple[tuple[Any, ...], ...] | None: ...

def plan(
    graph: Any, device: DeviceFacts, route: str | None, red_zones: bool, tf32: bool, family: str, /
) -> Program | tuple[int, str]: ...
def signature(arguments: tuple[Any, ...], values: tuple[Any, ...], /) -> tuple[Any, ...]: ...
def count_replays() -> dict[str, int]: ...
def inspect_device(index: int, /) -> DeviceFacts: ...
def describe_build() -> str: ...
