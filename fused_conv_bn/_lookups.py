"""Writes a list of lookups for the binary, which runs them several times as fast as Python would.

csrc/python/lookups.h says what each does.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from fused_conv_bn import _C

# Takes the arguments. Returns a tuple for each result, or None if a check fails or a lookup raises.
Reader = Callable[[tuple[Any, ...]], tuple[tuple[Any, ...], ...] | None]


class Lookups:
    """Each value has a number, and the arguments have the first."""

    def __init__(self, arguments: int) -> None:
        self._arguments = arguments
        self._constants: dict[int, tuple[int, Any]] = {}  # By their ids, with their numbers.
        self.rows: dict[tuple[str, tuple[int, ...]], int] = {}  # In order, and each once.

    def constant(self, value: Any) -> int:
        return self._constants.setdefault(id(value), (~len(self._constants), value))[0]

    def add(self, lookup: str, *operands: int) -> int:
        return self.rows.setdefault((lookup, operands), self._arguments + len(self.rows))

    def reader(self, *results: Sequence[int], present: Sequence[int] = ()) -> Reader:
        """The last result has those of ``present`` that are not None."""
        constants = tuple(value for _, value in self._constants.values())
        groups = [*((result, False) for result in results), (present, True)]
        lookups = _C.Lookups(len(constants), self._arguments, list(self.rows), groups)
        return functools.partial(lookups.run, constants)
