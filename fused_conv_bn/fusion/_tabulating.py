"""Turns the commonest forms of guard into lookups that the binary runs.

The lines of Python remain the definition, and are what torch.compile traces.
"""

import ast
import re
import sys
import textwrap
from typing import Any

import torch

from fused_conv_bn._lookups import Lookups

# How a stretch of a trace is given its modules.
_GIVEN = re.compile(r"\w+ = (args\[\d+\])")


class _OtherForm(Exception):
    pass


def tabulated(guards: list[str], body: list[str], namespace: dict[str, Any]) -> list[str]:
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
    eager = [
        f"found = look_up(({', '.join(arguments)},))",
        "if found is None: return MISS",
        f"[{', '.join(needed)}] = found[0]",
        *left,
    ]
    return [*first, "if is_traced():", *map(indented, later), "else:", *map(indented, eager), *body]


def indented(line: str) -> str:
    return textwrap.indent(line, "    ")


class _Table:
    def __init__(self, arguments: list[str], namespace: dict[str, Any]) -> None:
        self._namespace, self.lookups = namespace, Lookups(len(arguments))
        self.variables = {name: number for number, name in enumerate(arguments)}

    def take(self, line: str) -> bool:
        rows = self.lookups.rows
        count = len(rows)
        try:
            match ast.parse(line).body:
                case [ast.Assign([ast.Name(variable)], value)]:
                    self.variables[variable] = self._value(value)
                case [ast.If(condition, [ast.Return(ast.Name("MISS"))], [])]:
                    self._forbid(condition)
                case _:
                    raise _OtherForm
        except _OtherForm:
            while len(rows) > count:
                rows.popitem()
            return False
        return True

    def _forbid(self, condition: ast.expr) -> None:
        add, value = self.lookups.add, self._value
        match condition:
            case ast.BoolOp(ast.Or(), conditions):
                for each in conditions:
                    self._forbid(each)
            case ast.Compare(left, [ast.IsNot()], [right]):
                add("is", value(left), value(right))
            case ast.Compare(ast.Call(ast.Name("tuple"), [keys], []), [ast.NotEq()], [right]):
                add("equals", add("tuple", value(keys)), value(right))
            case ast.UnaryOp(ast.Not(), ast.Call(ast.Name("same"), [left, right], [])):
                kind = type(self._constant(right))
                if kind not in (int, float, str):
                    raise _OtherForm
                add("is", add("type", value(left)), self.lookups.constant(kind))
                add("equals", value(left), value(right))
            case ast.Compare(ast.Constant(str()) as key, [ast.In()], [mapping]):
                add("lacks", value(mapping), value(key))
            case ast.Subscript(mapping, ast.Constant(str()) as key):
                add("empty_item", value(mapping), value(key))
            case _:
                raise _OtherForm

    def _value(self, expression: ast.expr) -> int:
        add, value, constant = self.lookups.add, self._value, self.lookups.constant
        match expression:
            case ast.Name(name) if name in self.variables:
                return self.variables[name]
            case ast.Subscript(ast.Name("args")) if ast.unparse(expression) in self.variables:
                return self.variables[ast.unparse(expression)]
            case ast.Attribute(owner, name):
                return add("attribute", value(owner), constant(sys.intern(name)))
            case ast.Subscript(container, ast.Constant() as key):
                return add("item", value(container), value(key))
            case ast.Call(ast.Name("type"), [subject], []):
                return add("type", value(subject))
            case ast.Call(ast.Attribute(mapping, "get"), [ast.Constant() as key, *default], []):
                otherwise = value(*default) if default else constant(None)
                return add("get", value(mapping), value(key), otherwise)
        return constant(self._constant(expression))

    def _constant(self, expression: ast.expr) -> Any:
        match expression:
            case ast.Name(name) if name in self._namespace:
                return self._namespace[name]
            case ast.Constant(value):
                return sys.intern(value) if type(value) is str else value
            case ast.Tuple(items):
                return tuple(map(self._constant, items))
        raise _OtherForm
