"""Turns the commonest forms of guard into lookups that the binary runs.

The lines of Python remain the definition, and are what torch.compile traces. A model has thousands,
so they are read with patterns, which is faster than `ast`. A line is taken only if it comes apart
into whole names and literals, so a pattern that cuts through a string or a bracket does no harm.
"""

import ast
import re
import sys
from typing import Any

import torch

from fused_conv_bn._lookups import Lookups

# How a stretch of a trace is given its modules.
_GIVEN = re.compile(r"\w+ = (args\[\d+\])")
_DEFINITION = re.compile(r"(\w+) = (.+)").fullmatch
_CHECK = re.compile(r"if (.+): return MISS").fullmatch

_HAS_ITEM = re.compile(r"(\w+)\[('\w+')\]").fullmatch
_HAS_KEY = re.compile(r"('\w+') in (\w+)").fullmatch
_IS_NOT = re.compile(r"(.+) is not (.+)").fullmatch
_OTHER_KEYS = re.compile(r"tuple\((.+)\) != (\(.*\))").fullmatch
_NOT_SAME = re.compile(r"not same\((.+), (.+)\)").fullmatch

_TYPE = re.compile(r"type\((\w+|args\[\d+\])\)").fullmatch
_ATTRIBUTE = re.compile(r"(.+)\.(\w+)").fullmatch
_ITEM = re.compile(r"(.+)\[(.+)\]").fullmatch
_GET = re.compile(r"(.+)\.get\((.+?)(?:, (\w+))?\)").fullmatch


class _OtherForm(Exception):
    pass


def tabulated(
    guards: list[str], body: list[str], namespace: dict[str, Any], is_traceable: bool
) -> list[str]:
    """Lines that do what the guards and then the body do. Adds what they need to the namespace."""
    arguments = ["module", *(match[1] for match in map(_GIVEN.fullmatch, guards) if match)]
    table = _Table(arguments, namespace)
    first: list[str] = []  # They tell most variants apart.
    later: list[str] = []
    left: list[str] = []
    for line in guards:
        is_taken = table.take(line)
        (later if table.lookups.rows else first).append(line)
        if later and not is_taken:
            left.append(line)
    if not later:
        return [*first, *body]
    words = set(re.findall(r"\w+", " ".join((*left, *body)))).difference(arguments)
    needed = {name: number for name, number in table.variables.items() if name in words}
    namespace["look_up"] = table.lookups.reader(list(needed.values()))
    namespace["is_traced"] = torch.compiler.is_dynamo_compiling
    checks = [
        f"found = look_up(({', '.join(arguments)},))",
        "if found is None: return MISS",
        f"[{', '.join(needed)}] = found[0]",
        *left,
    ]
    if is_traceable:
        checks = ["if is_traced():", *map(indented, later), "else:", *map(indented, checks)]
    return [*first, *checks, *body]


def indented(lines: str) -> str:
    return "    " + lines.replace("\n", "\n    ")


class _Table:
    def __init__(self, arguments: list[str], namespace: dict[str, Any]) -> None:
        self._namespace, self.lookups = namespace, Lookups(len(arguments))
        self.variables = {name: number for number, name in enumerate(arguments)}
        self._constants: dict[str, int] = {}  # By their text.

    def take(self, line: str) -> bool:
        rows = self.lookups.rows
        count = len(rows)
        try:
            if found := _CHECK(line):
                for condition in found[1].split(" or "):
                    self._forbid(condition)
            elif found := _DEFINITION(line):
                self.variables[found[1]] = self._value(found[2])
            else:
                raise _OtherForm
        except _OtherForm:
            while len(rows) > count:
                rows.popitem()
            return False
        return True

    def _forbid(self, condition: str) -> None:
        add, value = self.lookups.add, self._value
        if found := _HAS_ITEM(condition):
            add("empty_item", value(found[1]), value(found[2]))
        elif found := _HAS_KEY(condition):
            add("lacks", value(found[2]), value(found[1]))
        elif found := _IS_NOT(condition):
            add("is", value(found[1]), value(found[2]))
        elif found := _OTHER_KEYS(condition):
            add("equals", add("tuple", value(found[1])), value(found[2]))
        elif found := _NOT_SAME(condition):
            kind = type(self._constant(found[2]))
            if kind not in (int, float, str):
                raise _OtherForm
            add("is", add("type", value(found[1])), self.lookups.constant(kind))
            add("equals", value(found[1]), value(found[2]))
        else:
            raise _OtherForm

    def _value(self, expression: str) -> int:
        if expression in self.variables:
            return self.variables[expression]
        if expression in self._constants:
            return self._constants[expression]
        add, value, constant = self.lookups.add, self._value, self.lookups.constant
        if found := _TYPE(expression):
            return add("type", value(found[1]))
        if found := _ATTRIBUTE(expression):
            return add("attribute", value(found[1]), constant(sys.intern(found[2])))
        if found := _ITEM(expression):
            return add("item", value(found[1]), value(found[2]))
        if found := _GET(expression):
            return add("get", value(found[1]), value(found[2]), value(found[3] or "None"))
        number = self._constants[expression] = constant(self._constant(expression))
        return number

    def _constant(self, expression: str) -> Any:
        if expression in self._namespace:
            return self._namespace[expression]
        try:
            value = ast.literal_eval(expression)
        except (SyntaxError, ValueError):
            raise _OtherForm from None
        if repr(value) != expression:  # Such as two arguments, which would pass for a tuple.
            raise _OtherForm
        return sys.intern(value) if type(value) is str else value
