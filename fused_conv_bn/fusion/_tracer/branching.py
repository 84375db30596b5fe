"""Answers traced code's questions about the call itself: its sizes, and who makes it."""

import enum
from collections.abc import Collection
from typing import Any

import torch

from fused_conv_bn._torch_compat import surely
from fused_conv_bn.fusion._tracer.guards import Guards
from fused_conv_bn.fusion._tracer.nodes import Node, Untraceable
from fused_conv_bn.fusion._tracer.sizes import Sizes

_MOST_REVERSALS = 4


class Scope(enum.Enum):
    """The calls that a trace is for, which settles what traced code may branch on."""

    THESE_SIZES = enum.auto()  # Sizes, and that no compiler is tracing.
    GUESSED_SIZES = enum.auto()  # The same, but the arguments are made up.
    COMPILED = enum.auto()  # That a compiler is tracing.
    ANY_CALL = enum.auto()  # Neither.


class WrongGuess(BaseException):
    """A branch on a made-up size led straight to an error. Its argument is the branch's number."""


class Branches:
    def __init__(
        self, guards: Guards, sizes: Sizes, scope: Scope, reversed: Collection[int]
    ) -> None:
        """The branches with the numbers in ``reversed`` go against the made-up sizes."""
        self._guards, self._sizes, self._scope, self._reversed = guards, sizes, scope, reversed
        self.count = 0  # Of those on sizes, with the ones that were taken back.
        self.asked_for_compiler = False
        self.is_last_step = False  # Nothing but sizes has been traced since the latest one.

    def truth(self, node: Node, refusal: str) -> bool:
        variable, example = self._work_out(node, refusal)
        outcome = bool(example) != (self.count in self._reversed)
        if type(example) is bool:
            self._take(f"not {self._guards.name(surely)}({variable} == {outcome})")
        else:
            self._take(f"bool({variable}) != {outcome}")
        return outcome

    def length(self, node: Node, refusal: str) -> int:
        variable, example = self._work_out(self._sizes.items_of(node), refusal)
        self._take(f"len({variable}) != {len(example)}")
        return len(example)

    def blame_guess(self) -> None:
        """For an error. A failed check of a made-up size calls for a trace in which it passes."""
        may_reverse = self._scope is Scope.GUESSED_SIZES and len(self._reversed) < _MOST_REVERSALS
        if may_reverse and self.is_last_step and self.count - 1 not in self._reversed:
            raise WrongGuess(self.count - 1)

    def is_compiling(self) -> bool | None:
        """None where the trace must serve either way."""
        if self._scope is Scope.ANY_CALL:
            return None
        self.asked_for_compiler, answer = True, self._scope is Scope.COMPILED
        self._guards.identical(f"{self._guards.name(torch.compiler.is_compiling)}()", answer)
        return answer

    def require_eager(self, refusal: str) -> None:
        """Comes before guards that torch.compile cannot follow."""
        if self.is_compiling() is not False:
            raise Untraceable(refusal)

    def _work_out(self, node: Node, refusal: str) -> tuple[str, Any]:
        if self._scope in (Scope.COMPILED, Scope.ANY_CALL) or not self._sizes.is_number(node):
            raise Untraceable(refusal)
        return self._sizes.work_out(node)

    def _take(self, otherwise: str) -> None:
        self._guards.forbid(otherwise)
        self.count += 1
        self.is_last_step = True
